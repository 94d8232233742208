"""Stands in for a PyTorch with a GPU, on which every operation takes a millisecond."""

import contextlib
import os
from unittest import mock

__version__ = "fake"
float16, randn, nn, cuda = None, mock.MagicMock(), mock.MagicMock(), mock.MagicMock()
cuda.get_device_name.return_value = "fake"
version = mock.Mock(hip=os.environ.get("FAKE_TORCH_HIP"))
_clock = {"milliseconds": 0}


class Graph:
    def replay(self):
        _clock["milliseconds"] += self.operations


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.time = _clock["milliseconds"]

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return end.time - self.time


@contextlib.contextmanager
def _capture(graph, stream):
    before = len(nn.functional.method_calls)
    yield
    graph.operations = len(nn.functional.method_calls) - before


cuda.CUDAGraph, cuda.Event, cuda.graph = Graph, Event, _capture
