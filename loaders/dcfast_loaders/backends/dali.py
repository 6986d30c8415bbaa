"""DALI decodes and crops plain JPEGs, on the GPU where there is one.

One file that DALI cannot read ends its pipeline, and its decoders differ from Pillow on rare
kinds of image. So workers read each header first, and crop whatever is not a plain JPEG themselves.
"""

# DALI makes its operators and constants when it is imported, where mypy cannot see them.
# mypy: disable-error-code="attr-defined"

import logging
import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types
from torch import Tensor

from dcfast_loaders.backends.folder import crop_alone, fill
from dcfast_loaders.errors import BadImageError, DataError
from dcfast_loaders.loader import Loader, LoaderSpec, RawBatch, to_device
from dcfast_loaders.workers import CropPool, Indices

logger = logging.getLogger(__name__)

BATCHES_AHEAD = 2
# More failures than this in one batch are DALI's own, and not the images'.
MAX_FAILURES = 10
FILTERS = {"bicubic": types.INTERP_CUBIC, "bilinear": types.INTERP_LINEAR}


class Part(NamedTuple):
    """Some rows of a batch, with their crops (rows, size, size, 3) for each view."""

    rows: Indices
    crops: list[Any]


class DaliLoader(Loader):
    name = "dali"

    def __init__(self, job: LoaderSpec) -> None:
        super().__init__(job)
        # The workers are forked before DALI starts its threads.
        self._pool = CropPool(job.split, partial(_probe, job), job.sizes, job.rows, job.workers)
        self._pipeline = _build(job)
        self._thread = ThreadPoolExecutor(1, "dcfast-dali")

    def _load(self, epoch: int, steps: Indices) -> Generator[RawBatch, None, None]:
        ahead: deque[tuple[Indices, Indices, Part, Future[list[Part]]]] = deque()
        try:
            for asked, (probed, crops) in zip(steps, self._pool.run(steps, epoch), strict=True):
                indices, extents = probed[:, 0], probed[:, 1:]
                plain, other = np.flatnonzero(extents[:, 0]), np.flatnonzero(extents[:, 0] == 0)
                done = Part(other, [view.permute(0, 2, 3, 1)[other] for view in crops])
                boxes = self.job.boxes(epoch, asked[plain], extents[plain])
                decoding = self._thread.submit(self._decode, plain, indices[plain], boxes)
                ahead.append((asked, indices, done, decoding))
                if len(ahead) > BATCHES_AHEAD:
                    yield self._join(epoch, *ahead.popleft())
            while ahead:
                yield self._join(epoch, *ahead.popleft())
        finally:
            for *_, decoding in ahead:
                decoding.cancel()

    def close(self) -> None:
        super().close()
        self._thread.shutdown()
        self._pool.close()
        self._pipeline = None

    def _decode(self, rows: Indices, indices: Indices, boxes: NDArray[np.int64]) -> list[Part]:
        """Decode these samples, leaving out any that DALI fails on."""
        if not len(rows):
            return []
        names = [self.job.split.names[index] for index in indices]
        try:
            return [Part(rows, self._run(names, boxes))]
        except RuntimeError:
            parts = []
        for place, name in enumerate(names):
            alone = slice(place, place + 1)
            try:
                parts.append(Part(rows[alone], self._run([name], boxes[:, alone])))
            except RuntimeError as error:
                if place - len(parts) >= MAX_FAILURES:
                    raise DataError(f"DALI fails on {name} and many others: {error}") from error
                logger.info("DALI cannot decode %s, so Pillow is given it.", name)
        return parts

    def _run(self, names: list[str], boxes: NDArray[np.int64]) -> list[Any]:
        paths = [np.frombuffer(os.fsencode(name), np.uint8) for name in names]
        try:
            return self._pipeline.run(paths=paths, boxes=boxes.swapaxes(0, 1).astype("i4", "C"))
        except RuntimeError:
            self._pipeline = _build(self.job)
            raise

    def _join(
        self, epoch: int, asked: Indices, indices: Indices, done: Part, decoding: Future[list[Part]]
    ) -> RawBatch:
        job = self.job
        parts = [
            Part(rows, [torch.from_dlpack(view.as_tensor()) for view in crops])
            for rows, crops in decoding.result()
        ]
        parts += [done] if len(done.rows) else []
        failed = set(range(len(asked))).difference(*(part.rows.tolist() for part in parts))
        for row in sorted(failed):
            indices[row], crops = crop_alone(job, asked[row], epoch)
            parts.append(Part(np.array([row]), crops))
        views = [
            [to_device(part.crops[v], job.device) for part in parts] for v in range(len(job.views))
        ]
        if len(parts) > 1:
            order = torch.from_numpy(np.concatenate([part.rows for part in parts]).argsort())
            views = [[torch.cat(pieces)[to_device(order, job.device)]] for pieces in views]
        return RawBatch(indices, [whole.permute(0, 3, 1, 2) for (whole,) in views])


def _probe(
    job: LoaderSpec, crops: list[Tensor], asked: Indices, epoch: int
) -> tuple[list[tuple[int, int, int]], dict[int, str]]:
    """Return each row's index, height and width. Rows that are cropped here have zero sides."""
    probed, faults = [], {}
    for row, index in enumerate(asked.tolist()):
        try:
            plain = job.split.store.plain_jpeg(int(job.split.rows[index]))
        except BadImageError:
            plain = None
        if plain:
            probed.append((index, *plain[1]))
        else:
            (read,), found = fill(
                job, [v[row : row + 1] for v in crops], asked[row : row + 1], epoch
            )
            probed.append((read, 0, 0))
            faults.update(found)
    return probed, faults


def _build(job: LoaderSpec) -> Any:
    on_gpu, gpu = job.device.type == "cuda", job.device.index
    pipeline = Pipeline(
        batch_size=job.rows,
        num_threads=max(1, job.workers),
        device_id=(torch.cuda.current_device() if gpu is None else gpu) if on_gpu else None,
        prefetch_queue_depth=1,
        exec_dynamic=True,  # Its outputs stay valid after the next run, and need no copy.
    )
    with pipeline:
        boxes = fn.external_source(name="boxes", dtype=types.INT32, ndim=2)
        files = fn.io.file.read(fn.external_source(name="paths", dtype=types.UINT8, ndim=1))
        images = fn.decoders.image(
            files,
            device="mixed" if on_gpu else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,  # As libjpeg does.
        )
        crops: list[Any] = []
        for view, spec in enumerate(job.views):
            # Resizing a region instead would let the filter see past the box's edge.
            crop = fn.slice(images, start=boxes[view, :2], shape=boxes[view, 2:], axes=[0, 1])
            # One direction at a time, to round between them as the other loaders do.
            resize: Any = partial(
                fn.resize, mode="stretch", interp_type=FILTERS[spec.interpolation]
            )
            crops.append(resize(resize(crop, resize_x=spec.size), resize_y=spec.size))
        pipeline.set_outputs(*crops)
    pipeline.build()
    return pipeline
