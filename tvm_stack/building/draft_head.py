"""A build's draft head: finding it, joining it to the model's graph, and checking the two together."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import DraftHead, Manifest
from tvm_stack.artifact.profiles import CpuProfile
from tvm_stack.building.check import LOOSEST, TOLERANCE, StepInterpreter, largest_error
from tvm_stack.building.options import BuildOptions
from tvm_stack.checkpoints.draft_heads import read_eagle, read_mtp
from tvm_stack.checkpoints.hub import locate
from tvm_stack.compiler.passes.draft_head import shortlist, with_draft_head
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.errors import BuildError, TvmStackError, UnsupportedModelError, first_line
from tvm_stack.formats import FORMATS
from tvm_stack.frontend.decoder.draft_head import DraftSource
from tvm_stack.frontend.decoder.latent import cache_latents
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.decoder.to_relax import Precision, to_relax
from tvm_stack.frontend.decoder.trace import trace
from tvm_stack.ir.calls import attention_layers, module_weights, recurrent_layers
from tvm_stack.ops import PAGE_SIZE
from tvm_stack.quant.interpreter import Array, layer_inputs
from tvm_stack.quant.mend_pass import Mends, apply_mends
from tvm_stack.quant.passthrough import KeptValues
from tvm_stack.quant.regroup import regroup
from tvm_stack.quant.store import Shifted
from tvm_stack.support.progress import Progress

_LENGTH, _ATTEMPTS = 20, 3  # tokens, past the end of a page; texts, since a near tie may change an expert


class HeadBuild:
    """A head that was asked for and cannot be followed fails the build. A checkpoint's own is left out."""

    def __init__(self, model: SourceModel, options: BuildOptions, progress: Progress) -> None:
        """Adds the head's tensors to the model's, so that they are rounded and stored alike."""
        self._model, self._options, self._progress = model, options, progress
        self._head: DraftSource | None = None
        self._main: tvm.IRModule | None = None
        if options.draft_head == "none" or not (options.draft_head or model.mtp_tensors):
            return
        with self._or_left_out():
            if options.ranks > 1 or not any(isinstance(each, CpuProfile) for each in options.profiles):
                raise UnsupportedModelError("a head runs only on a CPU target, without --tensor-parallel")
            if options.draft_head:
                location = locate(options.draft_head)
                stored = read_eagle(location, model.config.get_text_config().num_hidden_layers)
            else:
                location, stored = model.location, read_mtp(model.config, model.mtp_tensors)
            self._head = DraftSource(model, stored, location)
            model.tensors |= self._head.tensors

    def trace(self, precision: Precision, kept: KeptValues) -> None:
        """Follows the model's first import, which settles the context."""
        if not (head := self._head) or self._main:
            return
        with self._or_left_out():
            head.max_context = self._model.max_context
            if precision.kept:  # its quantized matrices keep their formats too, and its floats are rounded
                exact = {name: each.encoding and each.encoding.exact for name, each in head.tensors.items()}
                formats = {name: FORMATS[form] for name, form in exact.items() if form}
                precision = dataclasses.replace(precision, kept={**formats, **precision.kept})
            graph = cache_latents(to_relax(head, *trace(head), precision))
            if head.max_context < self._model.max_context or recurrent_layers(graph):
                raise UnsupportedModelError("it has recurrent layers, or a shorter context than the model")
            dump = self._options.dump and self._options.dump / "draft-head"
            self._main = PassRunner(dump).run(graph, [regroup(kept), *graph_passes()[:-1]])
            if not self._options.draft_head:
                self._progress.note("Keeping the MTP head, to guess tokens. `--draft-head none` drops it.")

    def joined(self, main: tvm.IRModule, check_error: float) -> tvm.IRModule | None:
        """The checked graph of the model and its head. `main` is the model's, with its final formats."""
        if not (head := self._head) or not self._main:
            return None
        with self._or_left_out(), self._progress.stage("Checking the draft head"):
            # What it shares takes the model's formats, which may have been mended since its trace.
            weights = module_weights(main)
            mends = Mends({w.name: w.format.name for w in weights}, {w.name: w.shifts for w in weights})
            own = apply_mends(mends)(self._main)
            names = {id(value): name for name, value in self._model.named_parameters()}
            graph = with_draft_head(main, own, [names[id(norm.weight)] for _, norm in head.taps])
            if not set(weights) <= set(module_weights(graph)):
                raise UnsupportedModelError("it would store a matrix that it shares in another way")
            allowed = min(max(TOLERANCE, 20 * check_error), LOOSEST)
            if not (error := _check(graph, self._model, head, allowed)) <= allowed:
                raise UnsupportedModelError(
                    f"the imported graph differs from Transformers' layers by {error:.2g} of the spread"
                )
            return graph
        return None

    def described(self, manifest: Manifest, graph: tvm.IRModule) -> Manifest:
        source = manifest.source
        if not self._head or not self._main:
            declined = self._options.draft_head if self._model.mtp_tensors else None
            return replace(manifest, source=replace(source, draft_head=declined))
        if self._options.draft_head:
            source = replace(source, draft_head=self._head.location.source.model)
        head = DraftHead(self._head.kind, attention_layers(self._main), shortlist(graph))
        return replace(manifest, source=source, language=replace(manifest.model, draft_head=head))

    @contextlib.contextmanager
    def _or_left_out(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a head may be anything, and Transformers' code fails in many ways
            if isinstance(error, OSError):
                raise
            ours = isinstance(error, TvmStackError)
            reason = str(error) if ours else f"{type(error).__name__}: {first_line(error)}"
            if name := self._options.draft_head:
                raise BuildError(f"Cannot use the draft head {name}: {reason.rstrip('.')}.") from error
            self._head = self._main = None
            warnings.warn(
                f"The checkpoint's MTP head is left out: {reason.rstrip('.')}. The answers are the same "
                "without it. `--draft-head none` leaves it out with no warning.",
                stacklevel=3,
            )


def _check(graph: tvm.IRModule, model: SourceModel, head: DraftSource, allowed: float) -> float:
    """The largest error in the model's logits, the head's logits and the head's next hidden states."""
    for seed in range(_ATTEMPTS):
        size = min(_LENGTH, model.rotary.rule.threshold if model.rotary.rule else model.max_context) + 1
        tokens = np.random.default_rng(seed).integers(head.config.vocab_size, size=size, dtype=np.int32)
        interpreter = StepInterpreter(Shifted(model))
        pairs = zip(_ours(interpreter, graph, tokens), _theirs(model, head, tokens), strict=True)
        error = float(np.max([largest_error(ours, theirs) for ours, theirs in pairs]))
        if error <= allowed or not interpreter.met_near_tie:
            break
    return error


def _ours(interpreter: StepInterpreter, graph: tvm.IRModule, tokens: Array) -> list[Array]:
    positions = np.arange(len(tokens) - 1, dtype=np.int32)
    table = np.arange(-(-len(positions) // PAGE_SIZE))[None]
    interpreter.plan, rows = [positions, np.zeros_like(positions), table], tvm.runtime.tensor(positions)
    with interpreter.running(graph, opt_level=0) as vm:
        states = vm["layers"](*layer_inputs(graph, tokens[:-1], positions, np.full_like(positions, 2)))
        own = vm["draft_layers"](tvm.runtime.tensor(tokens[1:]), rows, vm["draft_input"](states[-1]))
        return [each.numpy() for each in (vm["head"](rows, *states), *vm["draft_head"](rows, *own))]


def _theirs(model: SourceModel, head: DraftSource, tokens: Array) -> list[Array]:
    inputs: dict[Any, torch.Tensor] = {}

    def note(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        inputs[module] = (args[0] if args else options["hidden_states"])[0].clone()

    with contextlib.ExitStack() as hooks:
        for module, _ in head.taps:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        (logits,) = model.logits(tokens[None, :-1])
    taps = torch.cat([inputs[module] for module, _ in head.taps], dim=1)
    with head.running():
        *results, _ = head.outputs(torch.from_numpy(tokens[1:]).long(), [head.first_state(taps), taps])
    return [logits, *(each.numpy() for each in results)]
