"""DALI decodes and crops plain JPEGs, on the GPU where there is one.

One file that DALI cannot read ends its pipeline, its decoders differ from Pillow on rare kinds of
image, and it cannot decode at a smaller scale. So workers read each file, hand DALI the bytes of
the plain JPEGs that are not large, and crop the other images themselves.
"""

# DALI makes its operators and constants when it is imported, where mypy cannot see them.
# mypy: disable-error-code="attr-defined"

import logging
from collections import deque
from collections.abc import Generator, Iterator
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from PIL import Image
from torch import Tensor

from dcfast_kernels.augment.geometry import fill_values, overlap
from dcfast_loaders.dataset import survey
from dcfast_loaders.loading.backends.folder import fill
from dcfast_loaders.loading.crop_pool import CropPool, Indices
from dcfast_loaders.loading.feeder import to_device
from dcfast_loaders.loading.loader import Loader, LoaderSpec, RawBatch
from dcfast_loaders.loading.views import ViewSpec
from dcfast_loaders.system.errors import BadImageError, DataError

logger = logging.getLogger(__name__)

IN_FLIGHT = 3
# A worker's files may take this much a row on average. Only what is written takes memory.
FILE_BYTES = 2**21
# This many failures in a row, on batches that Pillow reads whole, are DALI's own.
MAX_FAILURES = 10
FILTERS = {"bicubic": types.INTERP_CUBIC, "bilinear": types.INTERP_LINEAR}
BLANK_SIDE = 32

# The columns of the workers' answers. A row that they have cropped has no bytes.
INDEX, HEIGHT, WIDTH, ROWS_BEFORE, START, BYTES = range(6)


class Fed(NamedTuple):
    """A batch in DALI's queue."""

    indices: Indices
    plain: NDArray[np.bool_]
    crops: list[Tensor]
    """For each view, the rows that are not plain, as (rows, height, width, 3)."""


class PipelineError(Exception):
    """DALI failed on the oldest batch in its queue."""


class DaliLoader(Loader):
    name = "dali"
    _pool: CropPool

    def __init__(self, job: LoaderSpec) -> None:
        super().__init__(job)
        # The workers are forked before DALI starts its threads.
        self._pool = CropPool(
            job.split, partial(_read, job), job.sizes, job.rows, job.workers, spare=FILE_BYTES
        )
        self._pipeline = _build(job)
        self._queue: deque[Fed | None] = deque()
        """What the pipeline holds. None is a blank, or a batch of an epoch that was abandoned."""
        self._failures = 0
        self._blank = _blank_jpeg()

    def _load(self, epoch: int, steps: Indices) -> Generator[RawBatch, None, None]:
        done = 0
        while done < len(steps):
            try:
                for batch in self._decode(epoch, steps[done:]):
                    done, self._failures = done + 1, 0
                    yield batch
            except PipelineError as error:
                was_wanted = self._queue[0] is not None
                self._pipeline, self._queue = _build(self.job), deque()
                if was_wanted:
                    yield self._without_dali(epoch, steps[done], error)
                    done += 1
                else:
                    self._count_failure(error)

    def close(self) -> None:
        super().close()
        self._pipeline = None

    def _decode(self, epoch: int, steps: Indices) -> Iterator[RawBatch]:
        self._queue = queue = deque[Fed | None]([None] * len(self._queue))
        upcoming = zip(steps, self._pool.run(steps, epoch, True), strict=True)
        left = len(steps)
        while left:
            # Each run starts one more batch, so past the epoch's end DALI is given blanks.
            while len(queue) < IN_FLIGHT:
                if read := next(upcoming, None):
                    queue.append(self._feed(epoch, read[0], *read[1]))
                else:
                    self._feed_blank()
                    queue.append(None)
            try:
                outputs = self._pipeline.run()
            except (RuntimeError, ValueError, IndexError) as error:
                raise PipelineError(str(error)) from error
            if fed := queue.popleft():
                left -= 1
                yield self._join(fed, outputs)

    def _feed(self, epoch: int, asked: Indices, read: Indices, buffers: list[Tensor]) -> Fed:
        *crops, spare = buffers
        plain, files = read[:, BYTES] > 0, spare.flatten().numpy()
        if plain.any():
            starts = (np.arange(len(read)) - read[:, ROWS_BEFORE]) * FILE_BYTES + read[:, START]
            spans = np.column_stack([starts, starts + read[:, BYTES]])[plain].tolist()
            extents = read[plain, HEIGHT : WIDTH + 1]
            boxes = self.job.boxes(epoch, asked[plain], extents)
            self._feed_files([files[start:end] for start, end in spans], boxes, extents)
        else:
            self._feed_blank()
        others = np.flatnonzero(~plain)
        return Fed(read[:, INDEX], plain, [view.permute(0, 2, 3, 1)[others] for view in crops])

    def _feed_blank(self) -> None:
        boxes = np.tile([0, 0, BLANK_SIDE, BLANK_SIDE], (len(self.job.views), 1, 1))
        self._feed_files([self._blank], boxes, np.array([[BLANK_SIDE, BLANK_SIDE]]))

    def _feed_files(self, files: list[NDArray[np.uint8]], boxes: Indices, extents: Indices) -> None:
        """DALI copies them, so the workers may write over them."""
        self._pipeline.feed_input("files", files)
        crops = [
            np.hstack(overlap(own, extents, size))
            for own, size in zip(boxes, self.job.sizes, strict=True)
        ]
        self._pipeline.feed_input("crops", np.stack(crops, 1).astype(np.int32, "C"))

    def _join(self, fed: Fed, outputs: list[Any]) -> RawBatch:
        device = self.job.device
        if fed.plain.all():
            views = [_copy_out(output, self.job) for output in outputs]
        elif not fed.plain.any():
            views = [to_device(crops, device) for crops in fed.crops]
        else:
            places = (~fed.plain).argsort(kind="stable").argsort()
            order = to_device(torch.from_numpy(places), device)
            views = [
                torch.cat([_copy_out(output, self.job), to_device(crops, device)])[order]
                for output, crops in zip(outputs, fed.crops, strict=True)
            ]
        return RawBatch(fed.indices, [view.permute(0, 3, 1, 2) for view in views])

    def _without_dali(self, epoch: int, asked: Indices, error: PipelineError) -> RawBatch:
        """DALI does not say which image it failed on, so the workers crop the whole batch."""
        ((read, (*crops, _)),) = self._pool.run([asked], epoch, False)
        if np.array_equal(read[:, INDEX], asked):
            self._count_failure(error)
        return RawBatch(read[:, INDEX], [to_device(view, self.job.device) for view in crops])

    def _count_failure(self, error: PipelineError) -> None:
        self._failures += 1
        reason = " ".join(str(error).split())
        if self._failures >= MAX_FAILURES:
            raise DataError(
                f"DALI has failed on {MAX_FAILURES} batches in a row of {self.job.split.path}. "
                f"Set data.loader to folder. It says: {reason}"
            ) from error
        logger.warning("DALI failed on a batch, so Pillow is given it. It says: %s", reason)


def _read(
    job: LoaderSpec, buffers: list[Tensor], asked: Indices, epoch: int, for_dali: bool
) -> tuple[list[tuple[int, ...]], dict[int, str]]:
    """Lay the files for DALI end to end in the spare bytes of these rows, and crop the rest."""
    *crops, spare = buffers
    files, end = spare.flatten().numpy(), 0
    answers: list[tuple[int, ...]] = []
    faults: dict[int, str] = {}
    for row, index in enumerate(asked.tolist()):
        try:
            jpeg = job.split.store.plain_jpeg(int(job.split.rows[index])) if for_dali else None
        except BadImageError:
            jpeg = None
        if jpeg and job.reduction.factor(*jpeg[1]) == 1 and end + len(jpeg[0]) <= len(files):
            start, end = end, end + len(jpeg[0])
            files[start:end] = np.frombuffer(jpeg[0], np.uint8)
            answers.append((index, *jpeg[1], row, start, end - start))
        else:
            own = slice(row, row + 1)
            (index,), found = fill(job, job.read, [v[own] for v in crops], asked[own], epoch)
            answers.append((index, 0, 0, 0, 0, 0))
            faults.update(found)
    return answers, faults


def _copy_out(output: Any, job: LoaderSpec) -> Tensor:
    """Not through DLPack: DALI frees such a tensor by waiting for the whole GPU in a thread.

    That would break any CUDA graph that is being captured.
    """
    source, device = output.as_tensor(), job.device
    crops = torch.empty(source.shape(), dtype=torch.uint8, device=device)
    feed_ndarray(source, crops, torch.cuda.current_stream(device) if crops.is_cuda else None)
    # DALI is given only 8-bit JPEGs. The deep images among them are cropped by the workers.
    return crops / 255 if job.split.format.keeps_depth else crops


def _blank_jpeg() -> NDArray[np.uint8]:
    Image.new("RGB", (BLANK_SIDE, BLANK_SIDE)).save(file := BytesIO(), "JPEG")
    return np.frombuffer(file.getvalue(), np.uint8).copy()


def _build(job: LoaderSpec) -> Any:
    on_gpu = job.device.type == "cuda"
    pipeline = Pipeline(
        batch_size=job.rows,
        num_threads=max(1, job.workers),
        device_id=job.device.index if on_gpu else None,
        prefetch_queue_depth=IN_FLIGHT,
        exec_dynamic=True,
    )
    # The hardware decoder stalls the GPU whenever it has to enlarge its buffers.
    sides = [
        max(extent) for extent in survey.extents(job.split) if job.reduction.factor(*extent) == 1
    ]
    hint = max(sides, default=0)
    with pipeline:
        crops = fn.external_source(name="crops", dtype=types.INT32, ndim=2)
        images = fn.decoders.image(
            fn.external_source(name="files", dtype=types.UINT8, ndim=1),
            device="mixed" if on_gpu else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,  # As libjpeg does.
            preallocate_height_hint=hint,
            preallocate_width_hint=hint,
        )
        views = [_cut(images, crops[view], spec, job) for view, spec in enumerate(job.views)]
        pipeline.set_outputs(*views)
    pipeline.build()
    return pipeline


def _cut(images: Any, crop: Any, spec: ViewSpec, job: LoaderSpec) -> Any:
    """One view's operators. `crop` is a box within the image, and then its place in the view."""
    # Resizing a region instead would let the filter see past the box's edge.
    box = fn.slice(images, start=crop[:2], shape=crop[2:4], axes=[0, 1])
    padding = job.padding(spec)
    height, width = spec.sides if padding is None else (1.0 * crop[6], 1.0 * crop[7])
    # One direction at a time, to round between them as the other loaders do.
    resize: Any = partial(fn.resize, mode="stretch", interp_type=FILTERS[spec.interpolation])
    resized = resize(resize(box, resize_x=width), resize_y=height)
    if padding is None:
        return resized
    return fn.slice(
        resized,
        start=-crop[4:6],
        shape=spec.sides,
        axes=[0, 1],
        out_of_bounds_policy="pad",
        fill_values=fill_values(padding, deep=False),
    )
