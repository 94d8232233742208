"""`torch.compile(model, backend="tvmstack")`, for inference. Dynamo captures graphs, and we build each."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import fx

from tvm_stack import api
from tvm_stack.artifact.keys import OwnBuild
from tvm_stack.engine.tensor.inputs import check_shapes
from tvm_stack.errors import BuildError, RequestError, UnsupportedModelError
from tvm_stack.frontend.torch.context import to_numpy, to_torch
from tvm_stack.support.host import thread_count
from tvm_stack.support.scratch import scratch_folder

_OPTIONS = {"device", "freezing", "quant", "target", "threads"}
_THREAD_BYTES = 2**23  # hashing less is not worth starting a thread for


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **rest: Any,
) -> Callable[..., Any]:
    """`options` may give `target` and `quant` as for `build`, and `device` and `threads` as for `load`.

    `freezing` promises that no weight is edited behind torch's back, which spares a call from reading them.
    """
    if unknown := sorted({*(options or {})} - _OPTIONS | {name for name, value in rest.items() if value}):
        raise BuildError(
            f"The tvmstack backend has no {unknown[0]}. Its options are {', '.join(sorted(_OPTIONS))}."
        )
    return _Compiled(graph, example_inputs, dict(options or {}))


class _Compiled:
    """Dynamo passes weights as arguments. We build them in, and build again when they change."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]) -> None:
        self._graph, self._options, self._lock = graph, options, threading.Lock()
        self._threads = thread_count(options.get("threads"))
        nodes = graph.graph.find_nodes(op="placeholder")
        self._described = [node.meta.get("example_value", x) for node, x in zip(nodes, examples, strict=True)]
        tensors = [place for place, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        self._weights = [place for place in tensors if _is_weight(nodes[place], examples[place])]
        self._inputs = [place for place in tensors if place not in self._weights]
        # A dynamic size arrives as a number beside the tensor that has it.
        axes = {
            size.node.expr: (index, axis)
            for index, place in enumerate(self._inputs)
            for axis, size in enumerate(self._described[place].shape)
            if isinstance(size, torch.SymInt)
        }
        self._sizes = {
            place: axes[x.node.expr]
            for place, x in enumerate(self._described)
            if isinstance(x, torch.SymInt) and x.node.expr in axes
        }
        self._numbers = [
            place for place in range(len(nodes)) if place not in tensors and place not in self._sizes
        ]
        results = graph.graph.output_node().args[0]
        self._results = [x.meta["example_value"] if isinstance(x, fx.Node) else x for x in results]
        self._built: dict[Any, list[_Built]] = {}  # by the numbers and the weights' addresses

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        weights, inputs = ([args[place] for place in places] for places in (self._weights, self._inputs))
        key = tuple(repr(args[place]) for place in self._numbers), tuple(map(id, weights))
        weights += [*self._graph.parameters(), *self._graph.buffers()]  # those that Dynamo does not pass
        frozen = self._options.get("freezing")
        state: list[Any] = list(map(_version, weights)) if frozen else _digests(weights, self._threads)
        with self._lock:
            built = self._built[key] = [found for found in self._built.get(key, []) if found.state == state]
            for found in built:
                if (outputs := found.run(inputs)) is not None:
                    break
            else:
                built.append(_Built(self._module(args), inputs, self._dynamic_shapes(), state, self._options))
                outputs = built[-1].run(inputs)
                assert outputs is not None, "a build takes its own example"
        needing = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
        tensors = iter(
            _NoBackward.apply(outputs, *needing) if needing and torch.is_grad_enabled() else outputs
        )
        return tuple(
            next(tensors) if isinstance(x, torch.Tensor) else self._number(x, args) for x in self._results
        )

    def _number(self, result: Any, args: Sequence[Any]) -> Any:
        """A size that the code after a break in the graph needs."""
        if not isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool):
            return result
        pairs = zip(self._described, args, strict=True)
        value = result.node.expr.subs({x.node.expr: arg for x, arg in pairs if isinstance(x, torch.SymInt)})
        if value.free_symbols:
            raise UnsupportedModelError(
                "The graph returns a tensor's value as a number, which cannot be compiled."
            )
        return result.node.pytype(value)

    def _dynamic_shapes(self) -> Any:
        shapes = (self._described[place].shape for place in self._inputs)
        auto = torch.export.Dim.AUTO
        return (
            tuple(
                {a: auto for a, size in enumerate(shape) if isinstance(size, torch.SymInt)}
                for shape in shapes
            ),
        )

    def _module(self, args: Sequence[Any]) -> torch.nn.Module:
        graph, places, sizes = self._graph, self._inputs, self._sizes
        fixed = [
            None if place in places else x.detach().cpu().clone() if isinstance(x, torch.Tensor) else x
            for place, x in enumerate(args)
        ]

        class Graph(torch.nn.Module):
            def forward(self, *inputs: torch.Tensor) -> Any:
                filled = dict(enumerate(fixed)) | dict(zip(places, inputs, strict=True))
                filled |= {place: inputs[index].shape[axis] for place, (index, axis) in sizes.items()}
                return tuple(x for x in graph.forward(*filled.values()) if isinstance(x, torch.Tensor))

        return Graph()


class _Built:
    def __init__(
        self,
        module: torch.nn.Module,
        inputs: list[torch.Tensor],
        shapes: Any,
        state: list[Any],
        options: dict[str, Any],
    ) -> None:
        self.state = state
        with scratch_folder() as folder:
            artifact = api.build(
                module,
                options.get("target") or _targets_here(),
                options.get("quant"),
                output=f"{folder}/artifact",
                example_inputs=tuple(inputs),
                dynamic_shapes=shapes if inputs else False,
            )
            self._model = api.load(
                artifact, options.get("device", "auto"), threads=options.get("threads"), trust=OwnBuild()
            )

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """Gives the outputs, or None if the graph was built for other sizes."""
        try:
            check_shapes(self._model.info, [x.shape for x in inputs])
        except RequestError:
            return None
        outputs = self._model.run(
            {spec.name: to_numpy(x) for spec, x in zip(self._model.inputs, inputs, strict=True)}
        )
        return [to_torch(output).to(inputs[0].device if inputs else "cpu") for output in outputs.values()]


class _NoBackward(torch.autograd.Function):
    """Raises in a backward pass, or training would go on with no gradients and no error."""

    @staticmethod
    def forward(context: Any, outputs: list[torch.Tensor], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> None:
        raise UnsupportedModelError("The tvmstack backend is for inference, and computes no gradients.")


def _is_weight(node: fx.Node, tensor: torch.Tensor) -> bool:
    source = getattr(node.meta.get("grapharg"), "source", None)
    return isinstance(tensor, torch.nn.Parameter) or "._buffers[" in str(getattr(source, "name", ""))


def _digests(weights: Sequence[torch.Tensor], threads: int) -> list[bytes]:
    """Hashes every byte, since an edit through `.data`, NumPy or shared memory leaves no other trace."""
    threads = max(min(threads, sum(x.nbytes for x in weights) // _THREAD_BYTES), 1)

    def digest(part: int) -> bytes:
        """Of that part of each weight."""
        state = xxhash.xxh3_128()
        for weight in weights:
            flat = weight if weight.is_cpu and weight.is_contiguous() else weight.detach().cpu().contiguous()
            start, end = (flat.nbytes * edge // threads for edge in (part, part + 1))
            # By address, as `numpy()` would forbid the user to resize the tensor ever after.
            state.update((ctypes.c_char * (end - start)).from_address(flat.data_ptr() + start))
        return state.digest()

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(digest, range(1, threads))
        return [digest(0), *others]


def _version(weight: torch.Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _targets_here() -> list[str]:
    """The artifact never leaves this machine, so one variant for its processor is enough."""
    from tvm_stack.machine import best_cpu_profile, default_targets

    return [best_cpu_profile().name if name == "cpu" else name for name in default_targets()]
