"""One step on the Relax VM."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from tvm_stack.artifact.entry_points import CROSS
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality
from tvm_stack.errors import RequestError
from tvm_stack.formats import ArrayType
from tvm_stack.ops.recurrent import plan_runs
from tvm_stack.runtime.batch import Batch, Draw, HeadRunner, PageGroup, Result, Tower, token_inputs
from tvm_stack.runtime.batch_checks import BatchChecker, check_range
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.draft_head import VmDraftHead
from tvm_stack.runtime.kv_plan import whole_sequences
from tvm_stack.runtime.loaded import LoadedProgram
from tvm_stack.runtime.memory import MemoryPlan, format_bytes, scratch_sizes
from tvm_stack.runtime.program import loading
from tvm_stack.runtime.step_size import most_pairs
from tvm_stack.runtime.tensors import allocate_pools, host_tensor, zeros
from tvm_stack.runtime.threads import start_workers
from tvm_stack.runtime.towers import VmTower, load_towers
from tvm_stack.support.phrases import counted

Observe = Callable[[str, bool, Sequence[Any]], None]


class VmRunner(LoadedProgram):
    """Runs any library, and gives its logits to the host."""

    samples = has_ranks = False
    _spare_pages = 0
    _has_towers = True  # false on any rank but the first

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
        self.input_vocab_size, self.media_width = model.input_vocab_size, model.media_width
        self.rotary_axes, self.two_way, self.max_source = model.rotary_axes, model.two_way, model.max_source
        self.cross = plan.media.pages if model.max_source else None
        self.row_pages = None if model.max_source else plan.media.pages
        self._token_inputs = token_inputs(model)
        pages = [group.pages for group in self.groups] + ([self.cross.pages + 1] if self.cross else [])
        slots = self.slots.pages if self.slots else 0
        self._checked = BatchChecker(model, self.max_context, self.max_step_tokens, pages, slots)
        vm = self._vm
        with loading(folder, choice):
            self._pools = tvm_ffi.Array(self._allocate_pools())
            self._constants["pools"] = [self._pools]
            if model.media_width:  # a step's rows, or a part of a source's
                kind = ArrayType((self.max_step_tokens, model.media_width), "float32")
                self._constants["media"] = [zeros(kind, library, self._device)]
            if library.step:
                sizes = scratch_sizes(library, plan.step)
                # The `scratch` of a library that lists no buffers takes no argument.
                scratch = vm["scratch"](tvm_ffi.Shape(sizes)) if sizes else vm["scratch"]()
                self._constants["scratch"] = [scratch]
        self._layers = self._sized_entry_point("layers", "tokens")
        self._head = self._sized_entry_point("head", "rows")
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
        self._towers: dict[Modality, VmTower] = {}
        if self._has_towers:
            runner, room = weakref.proxy(self), plan.media.scratch_bytes  # so that its memory goes with it
            settings = room, threads, deterministic, lambda: runner.synchronize()
            self._towers = load_towers(folder, manifest, choice, *settings)
        self.towers: Mapping[Modality, Tower] = self._towers

    @property
    def summary(self) -> str:
        choice, plan = self.choice, self.plan
        recurrent = f" + recurrent state {format_bytes(plan.slot_bytes)}" if plan.slots else ""
        towers = f" + encoding {format_bytes(plan.media.total_bytes)}" if plan.media.pages else ""
        lines = [
            f"Memory: weights {format_bytes(plan.weight_bytes)} + scratch {format_bytes(plan.scratch_bytes)} "
            f"+ KV {format_bytes(plan.kv_bytes)}{recurrent}{towers} = {format_bytes(plan.total_bytes)}; "
            f"{self._capacity()}, and steps of up to {self.max_step_tokens}.",
            *self._tower_lines(),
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

    def _tower_lines(self) -> list[str]:
        media = self.plan.media
        if not self._towers or not media.pages:
            return []
        kept = f"{media.pages.pages * self.page_size} rows" + (" on the host" if self.on_gpu else "")
        if self.cross:
            count = self.cross.pages // -(-self.max_source // self.page_size)
            kept = f"{counted(count, 'source')} of {self.max_source} rows"
        names = " and ".join(self._towers)
        sizes = media.weight_bytes, media.scratch_bytes + media.item_bytes, media.page_bytes
        weights, scratch, pages = map(format_bytes, sizes)
        return [
            f"Encoding {names}: weights {weights} + scratch {scratch} + {pages} for {kept}.",
            *(line for tower in self._towers.values() for line in tower.runner.choice.selection.summary),
        ]

    def _allocate_pools(self) -> list[tvm.runtime.Tensor]:
        """In the order of the layers."""
        library, made = self.choice.library, dict[int, tvm.runtime.Tensor]()
        counts = [group.pages + self._spare_pages for group in self.groups]
        counts += [self.cross.pages + 1] if self.cross else []
        counts += [self.slots.pages] if self.slots else []
        for state, count in zip(library.state, counts, strict=True):
            part = msgspec.structs.replace(library, pools=tuple(library.pools[pool] for pool in state.pools))
            made.update(zip(state.pools, allocate_pools(part, count, self._device), strict=True))
            for pool in state.pools if state.kind == "cross" else ():  # the page of tokens without a source
                blank = np.zeros(library.pools[pool].shape, library.pools[pool].dtype)
                offset = (count - 1) * blank.nbytes
                made[pool]._create_view(blank.shape, relative_byte_offset=offset).copyfrom(blank)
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

    def write_cross(
        self, rows: NDArray[np.float32], pages: NDArray[np.int32], observe: Observe | None = None
    ) -> None:
        """With `observe`, it is slow, as `trace` is."""
        if not self.cross or rows.shape[1:] != (self.media_width,) or len(rows) > len(pages) * self.page_size:
            raise RequestError(f"Rows of the shape {rows.shape} are no source for {len(pages)} pages.")
        check_range("page", pages, self.cross.pages)
        start_workers(self.threads)
        cross = self._entry_point(CROSS, self._observed_vm(observe) if observe else self._vm)
        for start in range(0, len(rows), self.max_step_tokens):
            states = self._send_rows(part := rows[start : start + self.max_step_tokens])
            positions = np.arange(start, start + len(part), dtype=np.int32)
            plan = {"positions": positions, "sequences": np.zeros_like(positions), "tables": pages[None]}
            given = {name: [tvm.runtime.tensor(array, self._device)] for name, array in plan.items()}
            with self._in_order():
                cross(states=[states], **given)
            self.synchronize()

    def reset(self) -> None:
        self._pending = None

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """It has no other ranks to lose."""

    def close(self) -> None:
        """It has no other ranks to end, and its memory goes when the last reference to it does."""
        for tower in self._towers.values():
            tower.runner.empty_pool()  # which would outlive them

    def trace(self, batch: Batch, observe: Observe) -> None:
        """A slow step that calls observe(name, before, arguments) on both sides of each function.

        It overwrites pages, so no engine may have used them.
        """
        vm = self._observed_vm(observe, len(batch.tokens))
        states = self._run_layers(self._entry_point("layers", vm), batch)
        self._entry_point("head", vm)(rows=[self._upload("rows", batch.wanted)], states=states)
        self._inputs.clear()  # `observe` may have kept them
        self._device.sync()

    def _observed_vm(self, observe: Observe, tokens: int | None = None) -> Any:
        return self._traced_vm(lambda name, _, before, given: observe(name, before, given), False, tokens)

    def _in_order(self) -> AbstractContextManager[Any]:
        """Kernels that are launched within it take their turn with the steps."""
        return nullcontext()

    def _send_rows(self, rows: NDArray[np.float32]) -> tvm.runtime.Tensor:
        """Fills the start of `media`, and gives that. The wait is nothing beside the work on those rows."""
        self.synchronize()
        return self._constants["media"][0]._create_view(rows.shape).copyfrom(rows)

    def _run_layers(self, layers: Any, batch: Batch) -> Any:
        batch = self._checked(batch)
        start_workers(self.threads)
        upload = self._upload
        if len(batch.media):
            self._send_rows(batch.media)
        return layers(
            tokens=[upload("tokens", batch.tokens)],
            positions=[upload("positions", batch.positions)],
            sequences=[upload("sequences", batch.sequences)],
            tables=[upload(group, table) for group, table in enumerate(batch.tables)],
            slots=[upload("runs", plan_runs(batch.sequences, batch.sources)), upload("slots", batch.slots)]
            if self.slots
            else [],
            **{name: [upload(name, getattr(batch, name))] for name in self._token_inputs},
        )

    def _upload(self, key: str | int, array: NDArray[np.int32]) -> tvm.runtime.Tensor:
        """On a CPU it overwrites the last tensor of that key, if that has the same shape."""
        if self.on_gpu:
            return tvm.runtime.tensor(array, self._device)
        if (last := self._inputs.get(key)) is None or last[0].shape != array.shape:
            last = self._inputs[key] = host_tensor(array.shape)
        last[0][...] = array
        return last[1]
