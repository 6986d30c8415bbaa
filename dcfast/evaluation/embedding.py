"""Features for any images, in memory or in a file that NumPy opens."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast.evaluation.encoders import EvalEncoder, open_eval_encoder
from dcfast.evaluation.features import Features, extract_features
from dcfast.models.spec import EncoderSpec
from dcfast.pixels import encoder_format, image_format
from dcfast.runs.folder import prepare_output
from dcfast.runtime.world import World
from dcfast_loaders import Split, atomic_write, open_images, wrap_dataset

log = logging.getLogger(__name__)

# At 1,024, what malloc kept of the gathered blocks came to a quarter of a gigabyte on two ranks.
GATHERED_ROWS = 128


@dataclass(frozen=True)
class Preprocess:
    """Turns a path, a PIL image, a tensor or an array into the tensor that an encoder takes."""

    spec: EncoderSpec

    def __call__(self, image: Any) -> Tensor:
        split = wrap_dataset([image], labels=False).train
        return self.spec.preprocessing(split.with_format(image_format(self.spec, split)), 0)


def encoder_for(encoder: EvalEncoder, split: Split, settings: DataSettings) -> EvalEncoder:
    encoder = encoder.fitted(settings)
    return encoder.reading(encoder_format(encoder.spec, split, settings, learns=False))


def embed_split(
    encoder: EvalEncoder, split: Split, world: World
) -> tuple[NDArray[np.float32], list[str]]:
    """The features and the paths of the readable images, on every rank."""
    found = _own_share(encoder, split, world)
    if world.size > 1:
        indices, order = world.all_gather_rows(found.indices).sort()
        found = Features(world.all_gather_rows(found.values)[order], indices)
    return found.values.numpy(), [split.names[index] for index in found.indices.tolist()]


def _own_share(encoder: EvalEncoder, split: Split, world: World) -> Features:
    share = extract_features(encoder.network, encoder.spec, split, world)
    if not share.total(world):
        raise UserError(f"None of the images in {split.path} can be read.")
    return share


def embed_images(
    run: Path, images: Path, out: Path, settings: DataSettings, world: World, *, force: bool
) -> None:
    encoder, split = open_eval_encoder(run), open_images(images)
    prepare_output(out, force=force, inputs=[run, images])
    share = _own_share(encoder_for(encoder, split, settings), split, world)
    shape = share.total(world), share.values.shape[1]
    blocks = share.gathered_blocks(world, GATHERED_ROWS)
    if world.is_main:
        _write_npz(out, blocks, shape, split)
    else:
        for _ in blocks:  # Reading a block is what sends this rank's rows of it.
            pass
    log.info("Wrote %d × %d features to %s.", *shape, out)


def _write_npz(
    path: Path, blocks: Iterable[Features], shape: tuple[int, int], split: Split
) -> None:
    """`np.savez` needs each array whole, and the other ranks hold most of this one."""
    positions: list[int] = []
    with atomic_write(path) as file, ZipFile(file, "w") as archive:
        with archive.open("features.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(member, header)
            for block in blocks:
                member.write(block.values.cpu().numpy().tobytes())
                positions += block.indices.tolist()
        with archive.open("paths.npy", "w", force_zip64=True) as member:
            npy.write_array(member, np.array([split.names[index] for index in positions]))
