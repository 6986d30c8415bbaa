"""What each of the four loaders must do."""

import gc
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import ExifTags, Image

from dcfast_loaders import BadImageError, DataError, ViewSpec, open_dataset
from support.needs import outside_data
from support.pictures import LOADERS, build, level_gap, split_for, write_picture, write_pictures


@pytest.fixture(scope="module", params=LOADERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def loader(name, hundred, device):
    with build(name, split_for(name, hundred), device=device) as loader:
        yield loader


def same(first, second):
    return torch.equal(first.indices, second.indices) and level_gap(first, second) == 0


def test_no_epoch_is_skipped_and_each_sample_comes_once(loader, device):
    epochs = [list(loader.epoch(epoch)) for epoch in range(3)]
    assert sum(map(len, epochs)) == 3 * loader.steps_per_epoch == 30
    for batches in epochs:
        assert sorted(torch.cat([batch.indices for batch in batches]).tolist()) == list(range(100))
        for batch in batches:
            assert [view.shape for view in batch.views] == [(10, 3, 16, 16), (10, 3, 12, 12)]
            assert batch.views[0].device.type == device.type
            assert batch.labels.tolist() == (batch.indices // 25).tolist()


def test_one_seed_gives_the_views_of_the_folder_loader(loader, hundred):
    with build("folder", open_dataset(hundred).train, workers=0) as reference:
        for ours, theirs in zip(loader.epoch(1), reference.epoch(1), strict=True):
            assert torch.equal(ours.indices, theirs.indices)
            assert level_gap(ours, theirs) < 1


def test_an_epoch_can_start_at_any_step(loader):
    whole = list(loader.epoch(2))
    for start in (0, 7, 10):
        rest = list(loader.epoch(2, start))
        assert len(rest) == 10 - start
        assert all(map(same, rest, whole[start:]))


def test_ranks_share_each_batch_even_unevenly(name, loader, device):
    whole = list(loader.epoch(0))
    for rank in (0, 2):
        with build(name, loader.job.split, rank=rank, world_size=3, device=device) as share:
            for part, batch in zip(share.epoch(0), whole, strict=True):
                assert torch.equal(part.indices, batch.indices[rank::3])
                for ours, theirs in zip(part.views, batch.views, strict=True):
                    # A GPU's blur rounds by tile, and the tiles follow the batch's widest blur.
                    slack = 0.2 if device.type == "cuda" else 0
                    assert torch.allclose(ours, theirs[rank::3], rtol=0, atol=slack)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_graph_can_be_captured_while_the_loader_works(loader, device):
    expected = list(loader.epoch(0))
    for batch, alone in zip(loader.epoch(0), expected, strict=True):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            time.sleep(0.05)
            doubled = 2 * batch.views[0]
        graph.replay()
        assert torch.equal(doubled, 2 * alone.views[0])


def test_a_subset_reads_its_own_samples(name, loader, hundred):
    chosen = np.arange(99, 60, -3)
    with (
        build(name, loader.job.split.subset(chosen)) as ours,
        build("folder", open_dataset(hundred).train.subset(chosen), workers=0) as theirs,
    ):
        batch = next(ours.epoch(0))
        assert batch.labels.tolist() == (chosen[batch.indices] // 25).tolist()
        assert level_gap(batch, next(theirs.epoch(0))) < 1


def test_abandoned_iterators_leak_nothing(loader):
    process = psutil.Process()

    def abandon(times):
        for epoch in range(times):
            next(loader.epoch(epoch))
        gc.collect()
        counts = threading.active_count(), process.num_fds(), len(process.children())
        return counts, process.memory_info().rss

    first = next(loader.epoch(0))
    (counts, memory), (later_counts, later_memory) = abandon(5), abandon(100)
    assert later_counts == counts
    assert later_memory - memory < 8 * 2**20
    assert same(next(loader.epoch(0)), first)


def test_an_epoch_that_was_superseded_refuses_to_go_on(loader):
    old = loader.epoch(0)
    next(old)
    next(loader.epoch(1))
    with pytest.raises(RuntimeError, match="another epoch"):
        next(old)


def test_global_state_is_left_alone(name, loader):
    generator, legacy = torch.get_rng_state(), np.random.get_state()[2]
    children = len(psutil.Process().children())
    with build(name, loader.job.split, workers=2) as fresh:
        assert level_gap(next(fresh.epoch(0)), next(loader.epoch(0))) < 1
    assert torch.equal(torch.get_rng_state(), generator)
    assert np.random.get_state()[2] == legacy
    assert torch.get_num_threads() == 1
    assert len(psutil.Process().children()) == children


def test_bad_files_are_named_once_and_replaced_alike(name, hundred, tmp_path, caplog):
    root = shutil.copytree(hundred, tmp_path / "data")
    whole = (root / "class0/000.jpg").read_bytes()
    bad = {
        "class0/003.jpg": b"",
        "class1/030.jpg": whole[:-40],
        "class2/060.jpg": b"not found",
        # Whole at both ends, so that only decoding it shows the damage.
        "class3/080.jpg": whole.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff"),
    }
    for path, data in bad.items():
        (root / path).write_bytes(data)
    with build("folder", open_dataset(root).train, workers=0) as reference:
        expected = list(reference.epoch(1))
    split = split_for(name, root)
    caplog.clear()
    with build(name, split) as loader:
        assert len(list(loader.epoch(0))) == 10
        for ours, theirs in zip(loader.epoch(1), expected, strict=True):
            assert torch.equal(ours.indices, theirs.indices)
            assert not {3, 30, 60, 80} & set(ours.indices.tolist())
            assert level_gap(ours, theirs) < 1
    assert [caplog.text.count(path) for path in bad] == [1, 1, 1, 1]


@pytest.mark.parametrize("good", [0, 20])
def test_many_bad_files_stop_the_run(name, tmp_path, good):
    write_pictures(tmp_path, [f"good{number}.jpg" for number in range(good)])
    for number in range(20):
        (tmp_path / f"bad{number}.jpg").write_text("<html>")
    with (
        pytest.raises(DataError, match=r"bad\d+\.jpg"),
        build(name, split_for(name, tmp_path)) as loader,
    ):
        list(loader.epoch(0))


def test_a_fine_checkerboard_turns_gray_and_any_views_work(name, tmp_path):
    board = (np.indices((200, 300)).sum(0) % 2 * 255).astype(np.uint8)
    for suffix in ("png", "jpg"):
        Image.fromarray(board).convert("RGB").save(tmp_path / f"board.{suffix}", quality=100)
    views = [ViewSpec(size, crop_scale=(0.5, 1), jitter=0) for size in (32, 32, 17, 9, 9)]
    with build(name, split_for(name, tmp_path), views, batch_size=2) as loader:
        (batch,) = loader.epoch(0)
    assert [view.shape[-1] for view in batch.views] == [32, 32, 17, 9, 9]
    assert max((view - 127.5).abs().max() for view in batch.views) < 3


def left_out_of_the_same_pictures(name, root, count):
    split, files = split_for(name, root), split_for("folder", root)
    views = [ViewSpec(24, crop_scale=(1, 1), flip=0, jitter=0, gray=0)]
    assert len(split) == count
    with (
        build(name, split, views, batch_size=count) as loader,
        build("folder", files, views, batch_size=count, workers=0) as other,
    ):
        (ours,), (theirs,) = loader.epoch(0), other.epoch(0)
    assert torch.equal(ours.indices, theirs.indices)
    assert level_gap(ours, theirs) < 1
    return {split.names[i] for i in set(range(count)) - set(ours.indices.tolist())}


def test_every_format_and_orientation_gives_the_same_picture(name, tmp_path):
    picture = Image.open(write_picture(tmp_path / "plain.png", size=(61, 47)))
    modes = {"jpg": ["RGB", "L", "CMYK"], "png": ["1", "P", "LA", "RGBA"], "tif": ["RGB", "CMYK"]}
    for suffix, own in (modes | {"bmp": ["RGB", "P"], "gif": ["P"], "webp": ["RGB"]}).items():
        for mode in own:
            picture.convert(mode).save(tmp_path / f"{mode}.{suffix}")
    picture.save(tmp_path / "progressive.jpg", progressive=True, subsampling=0)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        picture.save(tmp_path / f"turned{orientation}.jpg", exif=exif)
    assert not left_out_of_the_same_pictures(name, tmp_path, 23)


def test_every_real_format_gives_the_same_picture(name, real_data, tmp_path, caplog):
    root, count = shutil.copytree(real_data / "formats", tmp_path / "formats"), 224
    if name == "ffcv":  # A pack refuses deep files.
        store = open_dataset(root).train.store
        for row, path in enumerate(store.names):
            with suppress(BadImageError):
                if store.header(row).is_deep:
                    Path(path).unlink()
                    count -= 1
    assert count == (188 if name == "ffcv" else 224)
    left_out = left_out_of_the_same_pictures(name, root, count)
    assert left_out <= {str(root / "bmpsuite/rgb32bf.bmp")}
    assert all(path in caplog.text for path in left_out)


@pytest.mark.parametrize("kind", ["generated", "real"])
def test_photographs_give_the_same_views(name, kind, generated_photos):
    root = outside_data("photos") if kind == "real" else generated_photos
    views = [ViewSpec(224, blur=1.0), ViewSpec(96, blur=0.1, solarize=0.2)]
    with (
        build(name, split_for(name, root), views, batch_size=24) as loader,
        build("folder", open_dataset(root).train, views, batch_size=24, workers=0) as other,
    ):
        last = loader.steps_per_epoch - 1
        ours, theirs = next(loader.epoch(0, last)), next(other.epoch(0, last))
    assert torch.equal(ours.indices, theirs.indices)
    assert level_gap(ours, theirs) < 1
