"""Features for any images, in a file that NumPy opens."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from dcfast.artifacts.files import partial_path
from dcfast.errors import UserError
from dcfast.evaluation.encoders import open_eval_encoder
from dcfast.evaluation.features import Features, extract_features
from dcfast.runs.folder import prepare_output
from dcfast.runtime.world import World
from dcfast_loaders import Split, open_images

log = logging.getLogger(__name__)

# At 1,024, what malloc kept of the gathered blocks came to a quarter of a gigabyte on two ranks.
GATHERED_ROWS = 128


def embed_images(run: Path, images: Path, out: Path, world: World, *, force: bool) -> None:
    encoder, split = open_eval_encoder(str(run)), open_images(images)
    prepare_output(out, force=force, inputs=[run, images])
    share = extract_features(encoder.network, encoder.spec, split, world)
    shape = share.total(world), share.values.shape[1]
    if not shape[0]:
        raise UserError(f"None of the images in {images} can be read.")
    blocks = share.gathered_blocks(world, GATHERED_ROWS)
    if world.is_main:
        partial = partial_path(out)
        try:
            _write_npz(partial, blocks, shape, split)
            partial.replace(out)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(out)) from None
        finally:
            partial.unlink(missing_ok=True)
    else:
        for _ in blocks:  # Reading a block is what sends this rank's rows of it.
            pass
    log.info("Wrote %d × %d features to %s.", *shape, out)


def _write_npz(
    path: Path, blocks: Iterable[Features], shape: tuple[int, int], split: Split
) -> None:
    """`np.savez` needs each array whole, and the other ranks hold most of this one."""
    positions: list[int] = []
    with path.open("wb") as file:
        with ZipFile(file, "w") as archive:
            with archive.open("features.npy", "w", force_zip64=True) as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                for block in blocks:
                    member.write(block.values.cpu().numpy().tobytes())
                    positions += block.indices.tolist()
            with archive.open("paths.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.array([split.names[index] for index in positions]))
        file.flush()
        os.fsync(file.fileno())
