"""Dividing one memory budget between models, each of which then plans its own share.

Each model states what it needs at three levels: to load at all, to be of use, and to have ample room. All
reach one level before any goes on to the next, so all weights come before any KV cache or scratch.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.tensors import Dimension
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loader import Loads, plan_for
from tvm_stack.runtime.memory import SHARE_OF_FREE, format_bytes, parameter_bytes, parse_bytes
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.tensor.memory import StepMemory

_CONTEXTS = (1, 2048, 32768)  # tokens of a language model at each level
_AMPLE_ROWS = 256  # a tensor model keeps the buffers of four steps, each of up to 64 rows
_SHARE_OF_TENSORS = 0.25  # of the budget, for the steps of all tensor models at any of the levels


class Claim(NamedTuple):
    loads: Loads  # the model, and any draft model after it
    options: LoadOptions

    @property
    def manifest(self) -> Manifest:
        return self.loads[0][0]

    @property
    def choice(self) -> Choice:
        return self.loads[0][1]


def shared_out(claims: Sequence[Claim]) -> list[LoadOptions]:
    """Each model's options, held to its device and to its share of that one's memory. None is loaded yet."""
    options: dict[int, LoadOptions] = {}
    for places in groups_of([claim.choice for claim in claims], _share_memory):
        together = [claims[place] for place in places]
        options.update(
            zip(places, _divided(together) if len(places) > 1 else [together[0].options], strict=True)
        )
    return [
        replace(options[place], device=f"{claim.choice.library.target}:{claim.choice.index}")
        for place, claim in enumerate(claims)
    ]


def groups_of(choices: Sequence[Choice], together: Callable[[Choice, Choice], bool]) -> list[list[int]]:
    """The places of the choices that belong together."""
    groups: dict[int, list[int]] = {}
    for place, choice in enumerate(choices):
        first = next(index for index, other in enumerate(choices) if together(other, choice))
        groups.setdefault(first, []).append(place)
    return list(groups.values())


def _share_memory(one: Choice, other: Choice) -> bool:
    on_host = (not (card := each.card) or card.integrated for each in (one, other))
    return one.shares_device_with(other) or all(on_host)


def _divided(claims: Sequence[Claim]) -> list[LoadOptions]:
    free, limit = min(claim.choice.free_memory() for claim in claims), claims[0].options.memory
    budget = int(free * SHARE_OF_FREE) if limit is None else min(parse_bytes(limit), free)
    tensors = sum(not claim.manifest.generates for claim in claims)
    needs = [
        _language_needs(claim, budget)
        if claim.manifest.generates
        else _tensor_needs(claim, int(budget * _SHARE_OF_TENSORS) // tensors)
        for claim in claims
    ]
    if sum(each[0] for each in needs) <= budget:
        grows = [claim.manifest.generates or tensors == len(claims) for claim in claims]
        shares = share_out(needs, grows, budget)
    else:
        shares = _with_offload(claims, needs, budget)
    return [_held_to(claim, share) for claim, share in zip(claims, shares, strict=True)]


def share_out(needs: Sequence[Sequence[int]], grows: Sequence[bool], budget: int) -> list[int]:
    """`needs` has each model's rising levels, of which the first fit. Some grow past their last."""
    levels = list(zip(*needs, strict=True))
    wants = [each[-1] - each[0] + 1 if grown else 0 for each, grown in zip(needs, grows, strict=True)]
    beyond = tuple(need + want * budget for need, want in zip(levels[-1], wants, strict=True))
    low, high = next(pair for pair in pairwise([*levels, beyond]) if sum(pair[1]) > budget)
    spare, gap = budget - sum(low), sum(high) - sum(low)
    return [least + (most - least) * spare // gap for least, most in zip(low, high, strict=True)]


def _with_offload(claims: Sequence[Claim], needs: Sequence[Sequence[int]], budget: int) -> list[int]:
    """The largest language model gets what the others leave, and keeps its other weights on the host."""
    movable = [
        place
        for place, (claim, card) in enumerate((claim, claim.choice.card) for claim in claims)
        if claim.manifest.generates and claim.options.cpu_offload_gb is None and card and not card.integrated
    ]
    if movable:
        shares, largest = [each[1] for each in needs], max(movable, key=lambda place: needs[place][0])
        shares[largest] += budget - sum(shares)
        if shares[largest] > 0:
            return shares
    listed = " + ".join(
        f"{claim.manifest.name} {format_bytes(each[0])}" for claim, each in zip(claims, needs, strict=True)
    )
    choice = claims[0].choice
    raise DeviceError(
        f"The models need at least {format_bytes(sum(each[0] for each in needs))}: {listed}. The budget of "
        f"{f'{choice.kind}:{choice.index}' if choice.card else 'the host'} is {format_bytes(budget)}. "
        "Raise --memory, serve fewer models, or build them with a smaller --quant."
    )


def _held_to(claim: Claim, share: int) -> LoadOptions:
    """A language model fills a budget that it was given, and of one that it was not takes what it can use."""
    if claim.options.memory is None and claim.manifest.generates:
        return replace(claim.options, most_free=int(share / SHARE_OF_FREE))
    return replace(claim.options, memory=share)


def _language_needs(claim: Claim, budget: int) -> list[int]:
    """The plan itself is asked, so that all that it counts is counted here."""

    def problem(context: int, share: int) -> DeviceError | None:
        try:
            plan_for(claim.loads, replace(_held_to(claim, share), max_context=context))
        except DeviceError as error:
            return error
        return None

    def least(context: int) -> int:
        shares = range(0, budget, max(budget >> 16, 1))
        place = bisect.bisect_left(shares, True, key=lambda share: not problem(context, share))
        return shares[place] if place < len(shares) else budget

    given, longest = claim.options.max_context, claim.manifest.model.max_context
    if error := problem(given or 1, budget):
        raise DeviceError(f"{claim.manifest.name} would not load even by itself. {error}")
    return sorted(least(given or min(context, longest)) for context in _CONTEXTS)


def _tensor_needs(claim: Claim, most_room: int) -> list[int]:
    """The weights, with the smallest step, with one row of the largest sizes, and with many such rows."""
    info, library = claim.manifest.tensors, claim.choice.library
    memory = StepMemory(info, library.buffers)
    batch = None if info.most_rows == 1 else info.inputs[0].shape[0]  # requests are split along it
    axes = {axis for spec in info.inputs for axis in spec.shape if isinstance(axis, str) and axis != batch}
    largest = {axis: info.dimension(axis).most for axis in axes}
    if info.encoder and (tokens := info.inputs[0].shape[1]) in largest:
        largest[str(tokens)] = largest[str(tokens)] or info.encoder.max_tokens

    def step(rows: int, sizes: Mapping[str, int | None]) -> int:
        def size(dimension: Dimension) -> int:
            wanted = (
                min(rows, dimension.most or rows) if dimension.name == batch else sizes.get(dimension.name)
            )
            return max(wanted or 0, dimension.least)

        shapes = (
            tuple(size(info.dimension(axis)) if isinstance(axis, str) else axis for axis in spec.shape)
            for spec in info.inputs
        )
        return memory.step_bytes(tuple(shapes))

    smallest, row, ample = step(1, {}), step(1, largest), step(_AMPLE_ROWS, largest)
    if None in largest.values():  # a request may be of any size
        ample = most_room
    return [
        parameter_bytes(library) + max(min(size, most_room), smallest) for size in (0, row, max(row, ample))
    ]
