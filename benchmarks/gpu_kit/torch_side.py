"""The work of PyTorch and Transformers: the function that the argument names, with JSON in and JSON out.

This runs as a script, and imports nothing from the kit, whose packages could clash with torch's.
"""

import importlib.util
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

_LABEL = "PyTorch's plain operators in bf16, under CUDA graphs. This is not vLLM, whose kernels are fused."
_COLD_BYTES = 2**29  # copies of a matrix take turns in this much memory, several times any L2 cache
_REPLAYS = 5

Work = Callable[[], Any]


class Absent(Exception):
    """This machine lacks what the work needs."""


def _need(name: str) -> Any:
    if not importlib.util.find_spec(name):
        raise Absent(f"{sys.executable} has no {name}. --torch-python names another Python.")
    return importlib.import_module(name)


def logits(config: dict[str, Any], tokens: list[int], positions: list[int], recipe: str, output: str) -> Any:
    """On the CPU in f32, so that the answer owes nothing to the card under test."""
    torch, transformers, numpy = map(_need, ("torch", "transformers", "numpy"))
    settings, arrays = transformers.AutoConfig.for_model(**config), numpy.load(recipe)

    def seeded(name: str, shape: Any) -> Any:
        values = torch.from_numpy(arrays[f"{name}/values"])
        if len(shape) == 1:
            return values
        return values.unfold(0, shape[1], 1)[torch.from_numpy(arrays[f"{name}/starts"])]

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()
    model.load_state_dict({name: seeded(name, x.shape) for name, x in model.named_parameters()}, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(settings)  # its frequencies are not parameters
    with torch.no_grad():
        found = model(torch.tensor([tokens]), logits_to_keep=torch.tensor(positions), use_cache=False)
    numpy.save(output, found.logits[0].numpy())
    return {"torch": str(torch.__version__), "transformers": transformers.__version__}


def baseline(kind: str, index: int, config: dict[str, Any], steps: dict[str, Any], matmuls: Any) -> Any:
    """Seconds of the whole model's `steps`, and of each matrix at each count of rows."""
    torch = _need("torch")
    if not torch.cuda.is_available():
        raise Absent(f"PyTorch {torch.__version__} sees no GPU.")
    # A build for ROCm answers as `torch.cuda` too, and the other vendor's would time another card.
    if (built := "rocm" if torch.version.hip else "cuda") != kind:
        raise Absent(f"PyTorch {torch.__version__} is for {built}, and this run is on {kind}.")
    torch.cuda.set_device(index)
    with torch.no_grad():
        return {
            "label": _LABEL,
            "torch": str(torch.__version__),
            **measure(config, steps, matmuls, "cuda", _seconds),
        }


def measure(config: Any, steps: Any, matmuls: Any, device: str, seconds: Callable[[Work], float]) -> Any:
    torch, found = _need("torch"), dict[str, Any]()
    for name, (rows, columns, counts) in matmuls.items():
        count = min(-(-_COLD_BYTES // (2 * rows * columns)), 32)
        copies = [_normal(device, rows, columns) for _ in range(count)]
        for tokens in counts:
            x = _normal(device, tokens, columns)
            each = seconds(lambda x=x, copies=copies: [x @ matrix.T for matrix in copies]) / count  # type: ignore[misc]
            found.setdefault(name, {})[tokens] = each
    times: dict[str, float | None] = dict.fromkeys(steps)  # None where the card is too small
    try:
        model = Decoder(config, device)
        for name, step in steps.items():
            times[name] = seconds(model.step(*step))
    except torch.OutOfMemoryError:
        pass
    return {"steps": times, "matmuls": found}


class Decoder:
    """Qwen3's work for a step, on random weights. Its keys are contiguous, and it samples greedily."""

    def __init__(self, config: dict[str, Any], device: str) -> None:
        self._heads = heads = config["num_attention_heads"], *[config["num_key_value_heads"]] * 2
        self._device, self._head_dim = device, config["head_dim"]
        hidden, mlp, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        shapes = (sum(heads) * width, hidden), (hidden, heads[0] * width), (2 * mlp, hidden), (hidden, mlp)
        self._layers = [[_normal(device, *x) for x in shapes] for _ in range(config["num_hidden_layers"])]
        self._head = _normal(device, config["vocab_size"], hidden)

    def step(self, sequences: int, tokens: int, context: int) -> Work:
        """Either `tokens` is 1, or it is the whole context."""
        torch, width = _need("torch"), self._head_dim
        functional, shape = torch.nn.functional, (2, sequences, self._heads[1], context, width)
        caches = [_normal(self._device, *shape) for _ in self._layers]
        cos, sin = _normal(self._device, 2, tokens, width)
        inputs = _normal(self._device, sequences, tokens, self._head.shape[1])

        def norm(x: Any) -> Any:
            return functional.rms_norm(x, x.shape[-1:])

        def rotated(x: Any) -> Any:
            return x * cos + x.roll(width // 2, -1) * sin

        def work() -> Any:
            x = inputs
            for (qkv, out, up, down), (keys, values) in zip(self._layers, caches, strict=True):
                q, k, v = (norm(x) @ qkv.T).unflatten(-1, (-1, width)).transpose(1, 2).split(self._heads, 1)
                keys[:, :, -tokens:], values[:, :, -tokens:] = rotated(norm(k)), v
                mixed = functional.scaled_dot_product_attention(
                    rotated(norm(q)), keys, values, is_causal=tokens > 1, enable_gqa=True
                )
                x = x + mixed.transpose(1, 2).flatten(2) @ out.T
                gate, value = (norm(x) @ up.T).chunk(2, -1)
                x = x + (functional.silu(gate) * value) @ down.T
            return (norm(x[:, -1]) @ self._head.T).argmax(-1)

        return work


def _normal(device: str, *shape: int) -> Any:
    torch = _need("torch")
    return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5)


def _seconds(work: Work) -> float:
    torch = _need("torch")
    stream, graph, times = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # libraries set themselves up at a first call, which no graph can hold
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        work()
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # so that the card is busy when the first event comes
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


if __name__ == "__main__":
    try:
        print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
    except Absent as reason:
        print(json.dumps({"absent": str(reason)}))
