"""PyTorch's matmul and attention, timed on request: a line of JSON in, and a line out.

This runs as a script, and imports nothing from the kit, whose packages could clash with torch's.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

functional = torch.nn.functional


def workloads(request: dict[str, Any], device: str) -> list[Callable[[], Any]]:
    """The same operation on each of several copies of its large input."""

    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=getattr(torch, request["dtype"]), device=device)

    def linear() -> Callable[[], Any]:
        matrix = normal(request["rows"], request["columns"]).mul_(request["columns"] ** -0.5)
        return lambda: functional.linear(x, matrix)

    def attention() -> Callable[[], Any]:
        shape = request["sequences"], request["kv_heads"], request["context"], request["head_dim"]
        keys, values = normal(*shape), normal(*shape)
        causal = request["tokens"] > 1  # then the tokens are the whole context; a lone one sees all of it
        return lambda: functional.scaled_dot_product_attention(
            x, keys, values, is_causal=causal, enable_gqa=True
        )

    if request["op"] == "linear":
        x, make = normal(request["tokens"], request["columns"]), linear
    else:
        x = normal(request["sequences"], request["heads"], request["tokens"], request["head_dim"])
        make = attention
    return [make() for _ in range(request["copies"])]


class Timer:
    def __init__(self) -> None:
        self._calls: list[Callable[[], Any]] = []  # these keep the graph's inputs alive
        self._graph: Any = None

    def start(self, request: dict[str, Any]) -> dict[str, Any]:
        if not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")
        # A build for ROCm answers as `torch.cuda` too, and the other vendor's would time another card.
        if (built := "rocm" if torch.version.hip else "cuda") != request["kind"]:
            raise RuntimeError(
                f"PyTorch {torch.__version__} is for {built}, and the card for {request['kind']}"
            )
        torch.cuda.set_device(request["index"])
        return {"version": str(torch.__version__), "card": torch.cuda.get_device_name()}

    def prepare(self, request: dict[str, Any]) -> None:
        self._calls = workloads(request, "cuda") * request["passes"]
        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        with torch.cuda.stream(
            stream
        ):  # libraries set themselves up at a first call, which no graph can hold
            for _ in range(3):
                self._calls[0]()
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            for call in self._calls:
                call()

    def seconds(self, request: dict[str, Any]) -> float:
        """For the whole graph."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()
        start.record()
        for _ in range(request["repeats"]):
            self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / request["repeats"]

    def release(self, request: dict[str, Any]) -> None:
        self._calls, self._graph = [], None
        torch.cuda.empty_cache()


def serve() -> None:
    answers, timer = os.fdopen(os.dup(1), "w"), Timer()
    os.dup2(2, 1)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = {"value": getattr(timer, request["do"])(request)}
        except Exception as error:  # the kit records it, and goes on without this figure
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
