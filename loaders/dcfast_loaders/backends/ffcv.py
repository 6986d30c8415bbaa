"""FFCV reads what `dcfast pack` wrote, in our order and with our crop boxes."""

from collections.abc import Generator
from contextlib import suppress
from queue import Empty

import ffcv
import numba
import numpy as np
import torch
from ffcv.loader.epoch_iterator import EpochIterator
from ffcv.memory_managers import OSCacheManager
from ffcv.pipeline import PipelineSpec
from numpy.typing import NDArray

from dcfast_loaders.backends.ffcv_decoder import BoxDecoder
from dcfast_loaders.backends.folder import crop_alone
from dcfast_loaders.loader import Loader, LoaderSpec, RawBatch, to_device
from dcfast_loaders.packing import PackStore
from dcfast_loaders.workers import Indices

BATCHES_AHEAD = 1
# Asking Numba for more is an error.
NUMBA_THREADS = vars(numba.config)["NUMBA_NUM_THREADS"]
# Boxes are drawn for this many samples at a time, to bound the memory that the draws take.
PLAN_ROWS = 2**14


@numba.njit(nogil=True)
def _read_allocation(start: int, storage: tuple) -> NDArray:
    file, starts, sizes = storage
    return file[start : start + sizes[np.searchsorted(starts, start)]]


# FFCV's own version changes a type that Numba shares across the process. Functions compiled for
# that type can then no longer be found, and a second loader fails with a KeyError.
OSCacheManager.compile_reader = lambda _: _read_allocation


class FfcvLoader(Loader):
    name = "ffcv"

    def __init__(self, job: LoaderSpec) -> None:
        super().__init__(job)
        assert isinstance(job.split.store, PackStore)
        self._file = job.split.store.file
        threads = torch.get_num_threads()
        self._loader = ffcv.Loader(
            str(self._file.path),
            job.rows,
            num_workers=min(max(1, job.workers), NUMBA_THREADS),
            os_cache=True,
            seed=0,  # Unused, but without one FFCV draws from NumPy's global generator.
            pipelines={"image": PipelineSpec("image", BoxDecoder(job.views)), "label": None},
            batches_ahead=BATCHES_AHEAD,
        )
        torch.set_num_threads(threads)  # FFCV sets them to its own count of workers.

    def _load(self, epoch: int, steps: Indices) -> Generator[RawBatch, None, None]:
        samples = steps.ravel()
        blocks = np.split(samples, range(PLAN_ROWS, len(samples), PLAN_ROWS))
        reader = _Reader(self._loader, np.concatenate([self._plan(epoch, b) for b in blocks]))
        try:
            for asked in steps:
                yield self._unpack(epoch, asked, reader.take())
        finally:
            reader.stop()

    def _plan(self, epoch: int, indices: Indices) -> NDArray[np.int64]:
        rows = self.job.split.rows[indices]
        return np.column_stack([rows, *self.job.boxes(epoch, indices, self._file.extents(rows))])

    def _unpack(self, epoch: int, asked: Indices, out: NDArray[np.uint8]) -> RawBatch:
        job, indices, flat = self.job, asked.copy(), torch.from_numpy(out)
        for row in np.flatnonzero(out[:, -1] == 0):
            indices[row], crops = crop_alone(job, asked[row], epoch)
            flat[row, :-1] = torch.cat([crop.flatten() for crop in crops])
        views = to_device(flat, job.device)[:, :-1].split([3 * size**2 for size in job.sizes], 1)
        square = (v.unflatten(1, (size, size, 3)) for v, size in zip(views, job.sizes, strict=True))
        return RawBatch(indices, [view.permute(0, 3, 1, 2) for view in square])


class _Reader(EpochIterator):
    """FFCV's thread hangs its reader when it fails, and lives on when it is abandoned."""

    _error: Exception | None = None

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            self._error = error
            self.output_queue.put(None)

    def take(self) -> NDArray[np.uint8]:
        batch = next(self, None)
        if batch is None:
            raise RuntimeError("FFCV's reader has failed.") from self._error
        return batch[0]

    def stop(self) -> None:
        self.iter_ixes = iter(())
        while self.is_alive():
            with suppress(Empty):
                self.output_queue.get_nowait()
            self.join(0.005)
