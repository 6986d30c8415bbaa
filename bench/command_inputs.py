"""The images and the encoders that whole commands are timed on."""

import time
from functools import cache
from itertools import cycle, islice

import numpy as np
import torch
from torch import nn

from dcfast.export.classifier_file import Classifier, save_classifier
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder
from dcfast_loaders import ORDINARY
from dcfast_loaders.system.hashing import SETTLE_NS
from large_photos import mosaics
from support.shards import Sample, write_shards

DINO = "vit_small_patch14_dinov2"
SIDES = {"resnet18": 224, "small": 32, DINO: 224}
PHOTOS, LARGE, TINY = "photographs", "12-megapixel photographs", "32-pixel images"
CLASSES, TARS, PARQUETS = "classes of 10 images", "tar shards", "Parquet shards"
IMAGES_PER_CLASS, IMAGES_PER_SHARD = 10, 4
HEAD_CLASSES = 10


class Inputs:
    def __init__(self, photos, tiny, folder):
        self._sources, self._folder = {PHOTOS: photos, TINY: tiny}, folder
        self.images, self.model = cache(self._images), cache(self._model)

    def _images(self, kind, count):
        root = self._folder / f"{kind}-{count}"
        if kind in (TARS, PARQUETS):
            files = self._files(TINY, "train", count * IMAGES_PER_SHARD)
            rows = [Sample(f"{n}.png", data, n % 2) for n, (_, data) in enumerate(files)]
            write_shards(root, ".tar" if kind == TARS else ".parquet", {"train": rows}, count)
        else:
            total = count * IMAGES_PER_CLASS if kind == CLASSES else count
            for split, images in {"train": total - total // 5, "val": total // 5}.items():
                for number, (source, data) in enumerate(self._files(kind, split, images)):
                    label = str(number % count) if kind == CLASSES else source.parent.name
                    file = root / split / label / f"{number}{source.suffix}"
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(data)
        time.sleep(SETTLE_NS / 1e9)  # dcfast caches nothing about a file that may yet change.
        return root

    def _files(self, kind, split, count):
        """Each ends in bytes of its own, which a decoder ignores, so that none is a duplicate."""
        paths = sorted(
            self._sources[PHOTOS if kind in (PHOTOS, LARGE) else TINY].glob(f"{split}/*/*")
        )
        paths = [paths[place] for place in np.random.RandomState(0).permutation(len(paths))]
        contents = (
            cycle(mosaics(paths)) if kind == LARGE else (p.read_bytes() for p in cycle(paths))
        )
        for number, (path, data) in enumerate(islice(zip(cycle(paths), contents), count)):
            yield path, data + b"%d" % number

    def _model(self, backbone, is_classifier):
        """Random weights take as long as trained ones."""
        framing = {"image_size": SIDES[backbone], "fit": "crop", "eval_crop": 1.0}
        pixels = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
        spec = EncoderSpec(
            backbone=backbone, small_stem=False, pixel_format=ORDINARY, **framing, **pixels
        )
        torch.manual_seed(0)
        encoder = spec.build().eval()
        path = self._folder / f"{backbone}-{is_classifier}.safetensors"
        if is_classifier:
            head = nn.Linear(encoder.feature_width, HEAD_CLASSES)
            classes = tuple(map(str, range(HEAD_CLASSES)))
            save_classifier(path, Classifier(encoder, head, classes, spec, spec.image_size), "0")
        else:
            StoredEncoder(encoder, spec).save(path)
        return path
