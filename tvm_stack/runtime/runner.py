"""One step on the Relax VM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.errors import RequestError
from tvm_stack.ops.recurrent import NO_SLOT, own_slots, plan_runs
from tvm_stack.runtime.batch import Batch, Draw, HeadRunner, PageGroup, Result
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.draft_head import VmDraftHead
from tvm_stack.runtime.kv_plan import whole_sequences
from tvm_stack.runtime.loaded import LoadedProgram
from tvm_stack.runtime.memory import MemoryPlan, format_bytes, scratch_sizes
from tvm_stack.runtime.program import loading
from tvm_stack.runtime.step_size import most_pairs
from tvm_stack.runtime.tensors import allocate_pools, host_tensor
from tvm_stack.runtime.threads import start_workers
from tvm_stack.support.phrases import counted

_FEW_VALUES = 64  # Python checks so many sooner than NumPy starts


class VmRunner(LoadedProgram):
    """Runs any library, and gives its logits to the host."""

    samples = has_ranks = False
    _spare_pages = 0

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        choice: Choice,
        plan: MemoryPlan,
        threads: int,
        deterministic: bool = False,
    ) -> None:
        library, model = choice.library, manifest.model
        # A library that allocates only at the start needs no pool, which would outlive the model.
        pooled = not (library.step and library.step.replayable)
        super().__init__(folder, manifest, choice, threads, deterministic, pooled)
        self.plan = plan
        self.deterministic = deterministic or choice.kind == "cpu"
        mixed = manifest.keep or manifest.size_budget
        self.weight_format = f"{manifest.quant} mixed" if mixed else manifest.quant
        self.kv_format = model.kv_dtype
        self.vocab_size, self.page_size = model.vocab_size, model.page_size
        self.max_context = min(plan.max_context, model.max_context)
        self.groups: Sequence[PageGroup] = [plan.group(group.window) for group in library.paged]
        self.slots = plan.slots if library.slot_pools else None
        self.num_pages = min(group.pages for group in self.groups)
        self.max_step_tokens, self.head_rows, self.max_batch = plan.step.within(library)
        self.on_gpu, self.max_step_pairs = choice.kind != "cpu", most_pairs(choice.kind)
        self.length_rule = model.length_rule
        self._input_vocab_size = model.input_vocab_size
        vm = self._vm
        with loading(folder, choice):
            self._pools = tvm_ffi.Array(self._allocate_pools())
            self._constants["pools"] = [self._pools]
            if library.step:
                sizes = scratch_sizes(library, plan.step)
                # The `scratch` of a library that lists no buffers takes no argument.
                scratch = vm["scratch"](tvm_ffi.Shape(sizes)) if sizes else vm["scratch"]()
                self._constants["scratch"] = [scratch]
        self._layers, self._head = self._entry_point("layers", vm), self._entry_point("head", vm)
        self._inputs: dict[str | int, tuple[NDArray[np.int32], tvm.runtime.Tensor]] = {}
        self._draft_head, self._built_with_head = None, bool(model.draft_head)
        if model.draft_head and not self.on_gpu:
            self._draft_head = VmDraftHead(
                lambda name: self._entry_point(name, vm),
                plan.step.within(library),
                model.draft_head.shortlist,
            )
        self.draft_head: HeadRunner | None = self._draft_head
        self._pending: tuple[Any, NDArray[np.int32]] | None = None

    @property
    def summary(self) -> str:
        choice, plan = self.choice, self.plan
        total = plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes + plan.slot_bytes
        recurrent = f" + recurrent state {format_bytes(plan.slot_bytes)}" if plan.slots else ""
        lines = [
            f"Memory: weights {format_bytes(plan.weight_bytes)} + scratch {format_bytes(plan.scratch_bytes)} "
            f"+ KV {format_bytes(plan.kv_bytes)}{recurrent} = {format_bytes(total)}; "
            f"{self._capacity()}, and steps of up to {self.max_step_tokens}.",
        ]
        if any(group.window for group in self.groups):
            count = whole_sequences(self.groups, self.max_context, self.max_step_tokens, self.page_size)
            lines.append(
                "Pages behind a window are freed, which leaves room for "
                f"{counted(count, 'sequence')} of the whole context."
            )
        if self.slots:
            lines.append(
                f"Recurrent state has {self.slots.pages} slots: one for each running sequence, "
                "and the rest for cached prefixes and guesses."
            )
        if self._built_with_head and not self.draft_head:
            lines.append("The draft head is not used, since it runs only on a CPU.")
        if self.deterministic and choice.kind != "cpu":
            lines.append("Deterministic: sums keep one order at all batch sizes, which is slower.")
        return self._summary(f"a context of {plan.max_context} tokens", lines)

    @property
    def overlaps(self) -> bool:
        return False

    def _capacity(self) -> str:
        if not self.choice.library.page_pools:
            return "no attention"
        if not any(group.window for group in self.groups):
            return f"{self.num_pages * self.page_size} tokens of KV"
        parts = []
        for (window, pages, _), state in zip(self.groups, self.choice.library.paged, strict=True):
            count = len(state.pools)
            kind = f"a window of {window}" if window else "full attention"
            parts.append(f"{pages * self.page_size} tokens of KV in {counted(count, 'layer')} with {kind}")
        return ", ".join(parts)

    def _allocate_pools(self) -> list[tvm.runtime.Tensor]:
        """In the order of the layers."""
        library, made = self.choice.library, dict[int, tvm.runtime.Tensor]()
        counts = [group.pages + self._spare_pages for group in self.groups]
        for state, count in zip(
            library.state, [*counts, self.slots.pages] if self.slots else counts, strict=True
        ):
            part = msgspec.structs.replace(library, pools=tuple(library.pools[pool] for pool in state.pools))
            made.update(zip(state.pools, allocate_pools(part, count, self._device), strict=True))
        return [made[pool] for pool in sorted(made)]

    def allow(self, ids: slice | NDArray[np.intp]) -> None:
        """It draws no tokens, so there is nothing to restrict."""

    def submit(self, batch: Batch, draws: Sequence[Draw | None] | None = None) -> None:
        if self._draft_head:
            self._draft_head.taps = None  # so that this step takes their memory
        self._pending = self._run_layers(self._layers, batch), batch.wanted
        if self._draft_head:
            self._draft_head.taps = self._pending[0][-1]

    def results(self) -> Iterator[Result]:
        assert self._pending, "results follows submit"
        (states, wanted), self._pending = self._pending, None
        size, on_host = self.head_rows, self.choice.kind == "cpu"
        for start in range(0, len(wanted), size):
            logits = self._head(rows=[self._upload("rows", wanted[start : start + size])], states=states)
            yield from np.asarray(np.from_dlpack(logits), np.float32) if on_host else logits.numpy()

    def reset(self) -> None:
        self._pending = None

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """It has no other ranks to lose."""

    def close(self) -> None:
        """It has no other ranks to end, and its memory goes when the last reference to it does."""

    def trace(self, batch: Batch, observe: Callable[[str, bool, Sequence[Any]], None]) -> None:
        """A slow step that calls observe(name, before, arguments) on both sides of each function.

        It overwrites pages, so no engine may have used them.
        """
        vm = self._traced_vm(lambda name, _, before, given: observe(name, before, given), pooled=False)
        states = self._run_layers(self._entry_point("layers", vm), batch)
        self._entry_point("head", vm)(rows=[self._upload("rows", batch.wanted)], states=states)
        self._inputs.clear()  # `observe` may have kept them
        self._device.sync()

    def _run_layers(self, layers: Any, batch: Batch) -> Any:
        batch = self._checked(batch)
        start_workers(self.threads)
        upload = self._upload
        return layers(
            tokens=[upload("tokens", batch.tokens)],
            positions=[upload("positions", batch.positions)],
            lengths=[upload("lengths", batch.lengths)] if self.length_rule else [],
            sequences=[upload("sequences", batch.sequences)],
            tables=[upload(group, table) for group, table in enumerate(batch.tables)],
            slots=[upload("runs", plan_runs(batch.sequences, batch.sources)), upload("slots", batch.slots)]
            if self.slots
            else [],
        )

    def _upload(self, key: str | int, array: NDArray[np.int32]) -> tvm.runtime.Tensor:
        """On a CPU it overwrites the last tensor of that key, if that has the same shape."""
        if self.on_gpu:
            return tvm.runtime.tensor(array, self._device)
        if (last := self._inputs.get(key)) is None or last[0].shape != array.shape:
            last = self._inputs[key] = host_tensor(array.shape)
        last[0][...] = array
        return last[1]

    def _checked(self, batch: Batch, drawn_rows: int = 0) -> Batch:
        """Fills in what it left out. Kernels trust its indices, and a bad one would leave its buffer."""
        if batch.tables.ndim == 2:
            batch = replace(batch, tables=np.repeat(batch.tables[None], len(self.groups), axis=0))
        elif batch.tables.shape[:-2] != (len(self.groups),):
            raise RequestError(
                f"A step's tables have the shape {batch.tables.shape}, and must be one table, or one for "
                f"each of the {len(self.groups)} groups of layers."
            )
        if self.length_rule and len(batch.lengths) != len(batch.tokens):
            if len(batch.lengths):
                raise RequestError(
                    f"A step has {len(batch.tokens)} tokens and {len(batch.lengths)} lengths, "
                    "and must have a length for each token, or none."
                )
            batch = replace(batch, lengths=batch.positions + 1)
        ids = batch.tokens
        if drawn_rows:
            ids = ids[(ids >= 0) | (ids < -drawn_rows)]
        count, (_, sequences, width) = len(batch.tokens), batch.tables.shape
        if not 0 < count <= self.max_step_tokens:
            raise RequestError(f"A step has {count} tokens, and must have 1 to {self.max_step_tokens}.")
        for name, values, end in (
            ("token id", ids, self._input_vocab_size),
            ("position", batch.positions, min(self.max_context, width * self.page_size)),
            ("sequence", batch.sequences, sequences),
            *(("page", table, group.pages) for table, group in zip(batch.tables, self.groups, strict=True)),
            ("wanted row", batch.wanted, count),
        ):
            _check_range(name, values, end)
        return _with_checked_slots(batch, self.slots.pages) if self.slots else batch


def _with_checked_slots(batch: Batch, slots: int) -> Batch:
    sequences, count = batch.sequences, batch.tables.shape[1]
    if np.count_nonzero(np.diff(sequences)) >= np.count_nonzero(np.bincount(sequences)):
        raise RequestError("A step must have each sequence's tokens side by side.")
    if not len(batch.slots):
        sources, own = own_slots(batch.positions, sequences, count)
        batch = replace(batch, sources=sources, slots=own)
    if batch.sources.shape != (count,) or batch.slots.shape != sequences.shape:
        raise RequestError(
            "A step must have a source for each sequence and a slot for each token, or neither."
        )
    _check_range("slot", batch.slots, slots)
    _check_range("source slot", batch.sources[batch.sources != NO_SLOT], slots)
    return batch


def _check_range(name: str, values: NDArray[np.int32], end: int) -> None:
    if values.size <= _FEW_VALUES:
        listed = values.ravel().tolist()
        fits = not listed or (min(listed) >= 0 and max(listed) < end)
    else:
        fits = values.view(np.uint32).max() < end  # as unsigned, a negative is huge
    if not fits:
        bad = values[(values < 0) | (values >= end)][0]
        raise RequestError(f"The {name} {bad} is out of range: it must be from 0 to {end - 1}.")
