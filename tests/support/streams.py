"""Stand-ins for CUDA's streams and events, so that the feeder's thread can run on a CPU."""

import threading
from contextlib import contextmanager

import torch

from dcfast_loaders.loading import feeder


class FakeStream:
    def __init__(self):
        self.awaited = []

    def wait_event(self, event):
        self.awaited.append(event)


class FakeEvent:
    def __init__(self, **_):
        self.stream = None

    def record(self, stream):
        self.stream = stream

    def synchronize(self):
        pass


class FakeCuda(threading.local):
    """As in CUDA, each thread has a current device and a current stream of its own."""

    device = None
    stream = default = FakeStream()

    @contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before


def give_feeder(loader, monkeypatch):
    """Have a CPU's loader make its batches as a GPU's does."""
    cuda = FakeCuda()
    monkeypatch.setattr(feeder, "side_stream", lambda *_: FakeStream())
    monkeypatch.setattr(torch.cuda, "Event", FakeEvent)
    monkeypatch.setattr(torch.cuda, "stream", cuda.on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: cuda.stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(cuda, "device", device))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, on: setattr(t, "used_on", on))
    loader._feeder = feeder.Feeder(loader.job.device)
    return cuda
