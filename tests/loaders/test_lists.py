"""File lists and class lists, as spreadsheets and editors save them."""

import shutil
from importlib.resources import files

import pytest

from dcfast_loaders import DataError, open_dataset, open_images
from support.pictures import class_names, write_pictures

NAMES = ["im/café 1.jpg", "im/b, c.PNG", "im/d.jpg"]
LABELS = ["épi", "hot dog", "épi"]
CLEAN = 'path,label\nim/café 1.jpg,épi\n"im/b, c.PNG",hot dog\nim/d.jpg,épi\n'
BARE = CLEAN.partition("\n")[2]
SEMICOLONS = "path;label\nim/café 1.jpg;épi\nim/b, c.PNG;hot dog\nim/d.jpg;épi\n"
PANDAS = ',Class,File\n0,épi,./im/café 1.jpg\n1,hot\xa0dog,"im/b, c.PNG"\n2,épi,im/d.jpg'

SAVED = {
    "clean": CLEAN.encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").replace("/", "\\").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "unicode text": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "semicolons": f"sep=;\n{SEMICOLONS}".encode(),
    "no header": BARE.rstrip().encode(),
    "titles and blanks": f"My images,\n,\n{CLEAN},\n\n# The end\n".encode(),
    "padding": SEMICOLONS.replace(";", " ; ").replace("\n", " ;;\n").encode(),
    "pandas": PANDAS.encode(),
    "no quotes": SEMICOLONS.replace("\n", "\r\n").encode(),
    "row commented out": f"{SEMICOLONS}# im/e.jpg;ant\n".encode(),
    "note of two lines": CLEAN.replace("label", "label,note").replace("dog", 'dog,"a\nb"').encode(),
    "repeated header": CLEAN.replace("im/d", "path,label\nim/d").encode(),
}


@pytest.fixture
def listed(tmp_path):
    write_pictures(tmp_path, NAMES)

    def listed(content):
        path = tmp_path / "list.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return listed


@pytest.mark.parametrize("saved", SAVED)
def test_a_list_gives_the_same_samples_however_it_was_saved(listed, tmp_path, saved, caplog):
    dataset = open_dataset(listed(SAVED[saved]))
    assert list(dataset.train.names) == [str(tmp_path / name) for name in NAMES]
    assert class_names(dataset, dataset.train) == LABELS
    assert not caplog.text


def test_plain_lists_and_caffes(listed, tmp_path):
    plain = open_dataset(listed("\n".join(NAMES))).train
    assert plain.labels is None
    assert list(plain.names) == list(open_images(listed(CLEAN)).names)
    caffe = open_dataset(listed("".join(f"{n} {i % 2}.0\n" for i, n in enumerate(NAMES))))
    assert (caffe.classes, caffe.train.labels.tolist()) == (("0", "1"), [0, 1, 0])
    moved = shutil.copytree(tmp_path / "im", tmp_path / "moved/im").parent
    absolute = open_dataset(listed("\n".join(str(moved / name) for name in NAMES))).train
    assert plain.fingerprint == caffe.train.fingerprint == absolute.fingerprint


@pytest.mark.parametrize("header", ["", "label;split;path\n"])
def test_a_split_column(listed, header):
    rows = zip(LABELS, ["train", "Train", "test"], NAMES, strict=True)
    dataset = open_dataset(listed(header + "\n".join(map(";".join, rows))))
    assert (len(dataset.train), class_names(dataset, dataset.val)) == (2, ["épi"])


def test_what_is_passed_over_is_reported(listed, caplog):
    dataset = open_dataset(listed(CLEAN.replace("label", "breed") + "im/e,épi\n"))
    assert (len(dataset.train), dataset.classes) == (3, ())
    assert "no column headed 'label'" in caplog.text
    assert "row 5: 'im/e,épi'" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names no image"),
        (b"PK\x03\x04\x00\x00\x81\x8d", "not a text file"),
        (CLEAN.replace("im/", "other/"), "list's own folder"),
        ("x" * 5000 + ".jpg", "None of the first images"),
        (CLEAN.replace("hot dog", "hot, dog"), "row 3: more cells than the header"),
        (BARE.replace("\n", ",7\n"), "several columns"),
        ("path,split\nim/d.jpg,spare", "row 2: the split is 'spare'"),
        ("path,split\nim/d.jpg,val", "no image whose split is train"),
        (CLEAN.replace('PNG"', "PNG"), "quot"),
    ],
    ids=range(9),
)
def test_a_list_that_cannot_be_read_names_the_cause(listed, content, message):
    with pytest.raises(DataError, match=message):
        open_dataset(listed(content))


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    classes = ["n01000001", "n01000002", "n01000003", "hot dog", "dog"]
    names = [f"{split}/{name}/1.jpg" for split in ("train", "val") for name in classes]
    return write_pictures(tmp_path_factory.mktemp("imagenet"), names)


@pytest.mark.parametrize(
    "content",
    [
        b"n01000003\nhot dog\n",
        "# Mine\r\n\r\n  HOT DOG \r\nn01000003".encode("utf-16"),
        b'\xef\xbb\xbfwnid;count\n"hot dog";1\nn01000003;1\n;\n',
        b"n01000003 tench, Tinca tinca\nhot dog\nhot dog\n",
        b"n01000003, hot dog",
        b"My classes\n\nnumber,class\n0,n01000003\n1,hot dog\n",
    ],
)
def test_a_class_list_narrows_both_splits(imagenet, listed, content):
    dataset = open_dataset(imagenet, classes=listed(content))
    assert dataset.classes == ("hot dog", "n01000003")
    for split in (dataset.train, dataset.val):
        assert [name.split("/")[-2] for name in split.names] == class_names(dataset, split)
        assert split.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dog\nbig dog", "lack: 'big dog'"),
        ("dog, hot dgo", "lack: 'hot dgo'"),
        ("dog,hot dog\nn01000001,n0", "lack: 'n0'"),
        ("\n", "lists no classes"),
    ],
)
def test_a_class_list_that_does_not_fit_is_an_error(imagenet, listed, content, message):
    with pytest.raises(DataError, match=message):
        open_dataset(imagenet, classes=listed(content))


def test_a_count_is_not_taken_for_a_class_that_is_a_number(tmp_path, listed):
    root = write_pictures(tmp_path / "digits", [f"{c}/{n}.png" for c in range(4) for n in (0, 1)])
    assert open_dataset(root, classes=listed("class,count\n0,2\n1,3\n")).classes == ("0", "1")
    with pytest.raises(DataError, match="several columns"):
        open_dataset(root, classes=listed("0,2\n1,3\n"))


def test_the_bundled_list_picks_imagenet_100(tmp_path):
    path = files("dcfast") / "recipes/imagenet100.txt"
    wnids = [line for line in path.read_text().splitlines() if line.startswith("n")]
    write_pictures(tmp_path, [f"{wnid}/1.jpg" for wnid in [*wnids, "n0"]] + ["n0/2.jpg"])
    assert len(open_dataset(tmp_path, classes=path).classes) == 100
