"""Features for any images, in a file that NumPy opens."""

import io
import logging
from pathlib import Path

import numpy as np

from dcfast.artifacts.atomic import prepare_output, write_bytes
from dcfast.errors import UserError
from dcfast.evaluation.features import extract_features
from dcfast.evaluation.subject import open_subject
from dcfast.runtime.world import World
from dcfast_loaders import open_images

log = logging.getLogger(__name__)


def embed_images(run: Path, images: Path, out: Path, world: World, *, force: bool) -> None:
    encoder, split = open_subject(str(run)), open_images(images)
    prepare_output(out, force=force)
    features = extract_features(encoder.network, encoder.spec, split, world).gathered(world)
    if not len(features.indices):
        raise UserError(f"None of the images in {images} can be read.")
    if world.is_main:
        paths = np.array([split.names[index] for index in features.indices.tolist()])
        archive = io.BytesIO()
        np.savez(archive, features=features.values.numpy(), paths=paths)
        write_bytes(out, archive.getvalue())
    log.info("Wrote %d × %d features to %s.", *features.values.shape, out)
