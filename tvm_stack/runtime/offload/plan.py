"""Choosing a split from the memory that is free."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.devices import Choice, best_cpu_library, free_host_memory
from tvm_stack.runtime.memory import SHARE_OF_FREE, MemoryPlan, format_bytes
from tvm_stack.runtime.offload.split import GIB, Split, movable
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.step_size import MODEST_TOKENS

_LEAST_CONTEXT = 2048  # tokens; a card that holds the weights and this much keeps them all
_SPLIT_CONTEXT = 8192  # once weights must leave, they make room for this much
_COPYING_TOKENS = 2048  # in a step; each step of a prompt copies the weights, so long ones pay

Planner = Callable[[Split | None], MemoryPlan]  # for the card; raises a DeviceError if that does not fit


def choose_split(manifest: Manifest, choice: Choice, options: LoadOptions, planner: Planner) -> Split | None:
    """None if the model stays whole. Raises a DeviceError if it fits in neither way."""
    card, asked = choice.card, options.cpu_offload_gb
    if not card or asked == 0:
        return None
    # Moving weights frees nothing where memory is shared. A software device plays a card of a given size.
    if card.integrated and not (card.software and (asked or options.memory)):
        if asked:
            raise DeviceError(f"{card.name} shares the host's memory, so leave out --cpu-offload-gb.")
        return None
    if asked:
        return _Splits(manifest, choice.library, options, planner).of_size(asked * GIB)
    try:
        whole = planner(None)
    except DeviceError as error:
        return _Splits(manifest, choice.library, options, planner).in_place_of(error)
    if options.max_context or whole.max_context >= min(_LEAST_CONTEXT, manifest.model.max_context):
        return None
    return _Splits(manifest, choice.library, options, planner).roomy()


class _Splits:
    def __init__(self, manifest: Manifest, library: Library, options: LoadOptions, planner: Planner) -> None:
        self._model, self._library, self._options, self._planner = manifest.model, library, options, planner
        cpu = best_cpu_library(manifest)
        moved = tuple(movable(library, cpu))
        cpu = cpu if any(each.twin for each in moved) else None
        # The CPU and the card round differently, so a deterministic model gives each matrix to one of them.
        copies = [True] if not cpu else [False] if options.deterministic else [True, False]
        self._widest = [Split(moved, cpu, each) for each in copies if moved]  # best first
        self._host_bytes = int(free_host_memory() * SHARE_OF_FREE)
        self._too_large: list[tuple[int, int]] = []  # for the host alone: the bytes needed, and of weights

    def of_size(self, size: float) -> Split:
        """The fewest weights that take so many bytes, or else all."""
        if not self._widest:
            raise DeviceError(f"--cpu-offload-gb is given. {self._unmovable()}")
        totals = list(itertools.accumulate(each.op.matrix.stored_bytes for each in self._widest[0].moved))
        count, problem = bisect.bisect_left(totals, size) + 1, ""
        for split in (_first(widest, count) for widest in self._widest):
            try:
                if self._host_holds(split, self._planner(split)):
                    return split
                problem = f"{self._shortage()} Lower --cpu-offload-gb."
            except DeviceError as error:
                problem = f"With {format_bytes(split.weight_bytes)} of weights on the host: {error}"
        raise DeviceError(problem)

    def in_place_of(self, error: DeviceError) -> Split:
        """For a model that does not load whole. If no split is roomy, all that can leaves the card."""
        if not self._widest:
            raise DeviceError(f"{error} {self._unmovable()}")
        if split := self.roomy():
            return split
        for split in self._widest:
            try:
                if self._host_holds(split, self._planner(split)):
                    return split
            except DeviceError as again:
                if str(again) == str(error):  # the weights have nothing to do with it
                    raise
        raise DeviceError(f"{error} {self._shortage()}")

    def roomy(self) -> Split | None:
        """The fewest weights that reach the first aim that can be reached."""
        for widest in self._aims():
            counts = range(1, len(widest.moved) + 1)
            if self._reaches(widest):
                count = bisect.bisect_left(counts, True, key=lambda n: self._reaches(_first(widest, n)))
                if self._host_holds(split := _first(widest, counts[count]), self._planner(split)):
                    return split
        return None

    def _aims(self) -> Iterator[Split]:
        options = self._options
        for context, tokens in (
            (_SPLIT_CONTEXT, _COPYING_TOKENS),
            (_SPLIT_CONTEXT, MODEST_TOKENS),
            (_LEAST_CONTEXT, MODEST_TOKENS),
            (_LEAST_CONTEXT, None),
        ):
            context = options.max_context or min(context, self._model.max_context)
            for widest in self._widest:
                if widest.copies or tokens != _COPYING_TOKENS:
                    step = tokens and min(
                        options.step_tokens or min(tokens, context), self._library.max_step_tokens
                    )
                    yield replace(widest, max_context=context, step_tokens=step)

    def _reaches(self, split: Split) -> bool:
        try:
            return self._planner(split).step.tokens >= (split.step_tokens or 0)
        except DeviceError:
            return False

    def _host_holds(self, split: Split, plan: MemoryPlan) -> bool:
        if (needed := split.host_bytes(self._library, plan.step.tokens)) > self._host_bytes:
            self._too_large.append((needed, split.weight_bytes))
        return needed <= self._host_bytes

    def _shortage(self) -> str:
        if not self._too_large:
            return "It does not fit even with its layers' matrices on the host."
        needed, weights = map(format_bytes, min(self._too_large))
        spare = format_bytes(self._host_bytes)
        return f"To keep {weights} of weights, the host would need {needed}, and it can spare {spare}."

    def _unmovable(self) -> str:
        if any(each.kernel for each in self._library.parameters):
            return "None of this model's weights can stay on the host."
        return (
            "This library is from a release that keeps no weights on the host; renew it with "
            f"`tvmstack build ARTIFACT --target {self._library.target} --target cpu`."
        )


def _first(split: Split, count: int) -> Split:
    moved = split.moved[:count]
    return replace(split, moved=moved, host=split.host if any(each.twin for each in moved) else None)
