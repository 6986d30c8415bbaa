"""Tiny data sets in the layouts of PASCAL VOC and COCO."""

import json
import re

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 48, 64


def write_picture(path, box):
    """Noise, with a bright rectangle at left, top, right and bottom."""
    pixels = np.random.RandomState(0).randint(0, 90, (HEIGHT, WIDTH, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=95)


def box_of(number):
    return 2 + number, 4, 30 + number, 28 + number


def write_voc(root, year="VOC2012", sets=None):
    """The last image of each set has no object. Each object has a part with a box of its own."""
    folder = root / "VOCdevkit" / year
    for part in ("Annotations", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    for split, count in (sets or {"train": 5, "val": 5}).items():
        names = [f"{split}{number}" for number in range(count)]
        (folder / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(names) + "\n")
        for number, name in enumerate(names):
            left, top, right, bottom = box = box_of(number)
            write_picture(folder / "JPEGImages" / f"{name}.jpg", box)
            thing = (
                "<object><part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax>"
                "<ymax>2</ymax></bndbox></part><name>dog</name><difficult>0</difficult><bndbox>"
                f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax>"
                f"<ymax>{bottom}</ymax></bndbox></object>"
            )
            (folder / "Annotations" / f"{name}.xml").write_text(
                f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
                f"{thing if number < count - 1 else ''}</annotation>"
            )
    return root


def write_coco(root, count=5):
    """The last image of each split has no object, and the one before it only a crowd."""
    (root / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        images, objects = [], []
        for number in range(count):
            left, top, right, bottom = box = box_of(number)
            write_picture(root / split / f"{number}.jpg", box)
            images.append(
                {"id": number, "file_name": f"{number}.jpg", "height": HEIGHT, "width": WIDTH}
            )
            crowd = number == count - 2
            outline = [[left, top, right, top, right, bottom, left, bottom]]
            everywhere = {"size": [HEIGHT, WIDTH], "counts": [0, HEIGHT * WIDTH]}
            objects.append(
                {
                    "id": number,
                    "image_id": number,
                    "category_id": 18,
                    "bbox": [0, 0, WIDTH, HEIGHT]
                    if crowd
                    else [left, top, right - left, bottom - top],
                    "segmentation": everywhere if crowd else outline,
                    "iscrowd": int(crowd),
                }
            )
        instances = {
            "images": images,
            "annotations": objects[:-1],
            "categories": [{"id": 3, "name": "car"}, {"id": 18, "name": "dog"}],
        }
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(instances))
    return root


def write_scenes(root):
    """Both layouts, with up to six overlapping objects of two classes in each image.

    Some objects are difficult or crowds, and the last two images of a split have none.
    """
    random = np.random.RandomState(0)
    voc, coco = write_voc(root / "voc", sets={"train": 2, "val": 30}), write_coco(root / "coco", 25)
    names = {3: "car", 18: "dog"}

    def scene():
        for number in range(random.randint(1, 7)):
            corner, extent = random.randint(0, 20, 2), random.randint(10, 29, 2)
            category = int(random.choice(list(names)))
            yield category, [*corner.tolist(), *extent.tolist()], int(number == 4)

    for number in range(28):
        things = "".join(
            f"<object><name>{names[category]}</name><difficult>{hard}</difficult><bndbox>"
            f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
            "</bndbox></object>"
            for category, (x, y, w, h), hard in scene()
        )
        path = voc / f"VOCdevkit/VOC2012/Annotations/val{number}.xml"
        path.write_text(re.sub("<object>.*</object>", things, path.read_text()))

    path = coco / "annotations/instances_val2017.json"
    instances = json.loads(path.read_text())
    things = [
        {
            "image_id": number,
            "category_id": category,
            "bbox": [x, y, w, h],
            "segmentation": [[x, y + h / 2, x + w / 3, y, x + w, y + h / 4, x + w / 2, y + h]],
            "area": w * h / 2,
            "iscrowd": crowd,
        }
        for number in range(23)
        for category, (x, y, w, h), crowd in scene()
    ]
    instances["annotations"] = [{"id": id, **thing} for id, thing in enumerate(things, 1)]
    path.write_text(json.dumps(instances | {"info": {}}))
    return root
