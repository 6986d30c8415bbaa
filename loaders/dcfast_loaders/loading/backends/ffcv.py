"""FFCV decodes what `dcfast pack` wrote, in our order. The crops are cut on the device."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import ffcv
import numba
import numpy as np
import torch
from ffcv.memory_managers import OSCacheManager
from ffcv.pipeline import PipelineSpec
from numpy.typing import NDArray
from torch import Tensor

from dcfast_loaders.loading.backends.ffcv_decoder import WholeImageDecoder
from dcfast_loaders.loading.backends.folder import cut_crops
from dcfast_loaders.loading.crop_pool import Indices
from dcfast_loaders.loading.feeder import to_device, upload_pinned
from dcfast_loaders.loading.loader import Loader, LoaderSpec, RawBatch
from dcfast_loaders.loading.order import read_or_replace
from dcfast_loaders.sources.packing import PackStore
from dcfast_loaders.system.errors import DataError
from dcfast_loaders.system.memory import free_memory

BATCHES_AHEAD = 1
# Asking Numba for more is an error.
NUMBA_THREADS = vars(numba.config)["NUMBA_NUM_THREADS"]


@numba.njit(nogil=True)
def _read_allocation(start: int, storage: tuple) -> NDArray:
    file, starts, sizes = storage
    return file[start : start + sizes[np.searchsorted(starts, start)]]


# FFCV's own version changes a type that Numba shares across the process. Functions compiled for
# that type can then no longer be found, and a second loader fails with a KeyError.
OSCacheManager.compile_reader = lambda _: _read_allocation


class Decoded(NamedTuple):
    """A batch's images end to end, and the orders that `WholeImageDecoder` has answered."""

    pixels: Tensor
    orders: NDArray[np.int64]


class FfcvLoader(Loader):
    """Calls FFCV's compiled pipeline from a thread of its own.

    FFCV's iterator hangs when it fails, has buffers of one size, and takes new CUDA streams each
    epoch, of which one would sooner or later be the stream that captures a graph.
    """

    name = "ffcv"

    def __init__(self, job: LoaderSpec) -> None:
        super().__init__(job)
        assert isinstance(job.split.store, PackStore)
        self._file = job.split.store.file
        stored = self._file.extents(job.split.rows)
        self._factors = np.array([job.reduction.factor(*extent) for extent in stored.tolist()])
        self._extents = -(-stored // self._factors[:, None])
        _check_room(job, 3 * self._extents.prod(1).mean() * job.rows)
        threads = torch.get_num_threads()
        self._loader = ffcv.Loader(
            str(self._file.path),
            job.rows,
            num_workers=min(max(1, job.workers), NUMBA_THREADS),
            os_cache=True,
            seed=0,  # Unused, but without one FFCV draws from NumPy's global generator.
            pipelines={"image": PipelineSpec("image", WholeImageDecoder()), "label": None},
        )
        torch.set_num_threads(threads)  # FFCV sets them to its own count of workers.
        with (memory := self._loader.memory_manager.schedule_epoch([])):
            self._storage = memory.state
        # Where the device is the CPU, other threads also spare the step the cropping.
        self._croppers = None
        if job.device.type == "cpu":
            self._croppers = ThreadPoolExecutor(self._loader.num_workers, "dcfast-crop")
        self._thread = ThreadPoolExecutor(
            1, "dcfast-ffcv", _start_thread, (self._loader.num_workers, job.device)
        )

    def _load(self, epoch: int, steps: Indices) -> Generator[RawBatch, None, None]:
        upcoming = iter(steps)
        ahead: deque[Future[Decoded | RawBatch]] = deque()
        try:
            for asked in steps:
                for later in islice(upcoming, BATCHES_AHEAD + 1 - len(ahead)):
                    ahead.append(self._thread.submit(self._prepare, epoch, later))
                ready = ahead.popleft().result()
                yield self._unpack(epoch, asked, ready) if isinstance(ready, Decoded) else ready
        finally:
            for decoding in ahead:
                decoding.cancel()

    def close(self) -> None:
        super().close()
        self._thread.shutdown(cancel_futures=True)
        if self._croppers:
            self._croppers.shutdown()

    def _prepare(self, epoch: int, asked: Indices) -> Decoded | RawBatch:
        decoded = self._decode(asked)
        if not self._croppers:
            return decoded
        indices, images, boxes = self._unpack(epoch, asked, decoded)
        assert boxes is not None
        crops = [torch.empty(len(asked), *size, 3, dtype=torch.uint8) for size in self.job.sizes]
        views = [view.permute(0, 3, 1, 2) for view in crops]

        def cut(start: int) -> None:
            rows = slice(start, None, self._loader.num_workers)
            cut_crops(self.job, [view[rows] for view in views], images[0][rows], boxes[:, rows])

        list(self._croppers.map(cut, range(self._loader.num_workers)))
        return RawBatch(indices, views)

    def _decode(self, asked: Indices) -> Decoded:
        job, extents = self.job, self._extents[asked]
        sizes = 3 * extents.prod(1)
        starts, answers = sizes.cumsum() - sizes, np.zeros_like(sizes)
        rows, factors = job.split.rows[asked], self._factors[asked]
        orders = np.column_stack([rows, factors, extents, starts, answers])
        pinned = job.device.type == "cuda"
        pixels = torch.empty(int(sizes.sum()), dtype=torch.uint8, pin_memory=pinned)
        ((stage, _),), _ = self._loader.code
        # The graph's one operation is the decoder, which takes a buffer and no shared state.
        stage(orders, self._loader.reader.metadata, self._storage, pixels.numpy(), None)
        return Decoded(pixels, orders)

    def _unpack(self, epoch: int, asked: Indices, decoded: Decoded) -> RawBatch:
        job, indices = self.job, asked.copy()
        pixels, images = upload_pinned(decoded.pixels, job.device), []
        for row, (_, _, height, width, start, is_decoded) in enumerate(decoded.orders.tolist()):
            if is_decoded:
                images.append(pixels.as_strided((3, height, width), (1, 3 * width, 3), start))
                continue
            faults: dict[int, str] = {}
            indices[row], image = read_or_replace(
                job.read, int(asked[row]), len(job.split), job.seed, epoch, faults
            )
            job.split.report(faults)
            images.append(to_device(image, job.device))
        boxes = job.boxes(epoch, asked, [image.shape[1:] for image in images])
        return RawBatch(indices, [images] * len(job.views), boxes)


def _start_thread(workers: int, device: torch.device) -> None:
    numba.set_num_threads(workers)
    if device.type == "cuda":  # Or pinning would open a context on the first GPU.
        torch.cuda.set_device(device)


def _check_room(job: LoaderSpec, batch_bytes: float) -> None:
    needed, room = (BATCHES_AHEAD + 2) * batch_bytes, free_memory() / 2
    if needed > room:
        raise DataError(
            f"The ffcv loader holds whole images, and a few batches of those in {job.split.path} "
            f"take about {needed / 1e9:.1f} GB, with room for {room / 1e9:.1f} GB. "
            "Pack them with --max-side, or set data.loader to folder."
        )
