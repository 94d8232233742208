"""A library's catalog: its matmul and attention kernels, and the variants that it carries of each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from tvm_stack.artifact.files import COPY_AGAIN, read_small
from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.errors import ArtifactError, first_line
from tvm_stack.formats import ArrayType
from tvm_stack.measure.subjects import LONGEST_CONTEXT, LONGEST_STEP, Limits, Subject, TunedOp
from tvm_stack.ops import Embed
from tvm_stack.runtime.devices import Choice, obstacle
from tvm_stack.runtime.selection import Symbol
from tvm_stack.support.host import cpu_flags

CONSERVATIVE = "conservative"  # the variant that the schedule's own values make
TUNED = "tuned"  # the variant that a tuning record makes
FAST = "tuned.fast"  # the one that its `fast` changes make
# On a GPU, steps of up to so many tokens take their own variants. A first load times one size of each.
SHORT_STEPS = (4, 64, 256, 1024)


class Param(msgspec.Struct, frozen=True, array_like=True):
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None  # a size of None is known only at the call; a scalar has no shape

    def array_type(self, rows: int = 0) -> ArrayType:
        return ArrayType(tuple(rows if size is None else size for size in self.shape or ()), self.dtype)


class Function(msgspec.Struct, frozen=True, array_like=True):
    symbol: str
    params: tuple[Param, ...]
    file: int | None = None  # its place among the files of the variants' code; None for the main file


class Variant(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    record: str  # how it changes the schedule, as the JSON of a tuning record
    functions: dict[str, Function]  # keyed by the kernel that each replaces; the first variant has all
    switches: tuple[int, ...] = ()  # the row counts at which a GPU's matmul goes over to another kernel
    extra: bool = False  # only `tvmstack tune` tries it
    useful_with: tuple[str, ...] = ()  # the flags of the processors that try it
    shared_bytes: int = 0  # what a GPU needs to run it, if that is more than its library does


class Use(msgspec.Struct, frozen=True, omit_defaults=True):
    """An op, and the names of its kernels."""

    op: TunedOp
    main: str
    layout: str | None = None  # the kernel that writes what `main` streams: pack, or write_pages
    quantize: str | None = None  # the kernel that makes the input of `main`, if that is int8


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """The ops that share a matrix's layout or a shape of attention, and so must share a variant."""

    name: str  # also the name of their tuning record
    uses: tuple[Use, ...]
    embeds: tuple[tuple[Embed, str], ...]  # the lookups that read the same layout, with their kernels' names
    layer_calls: int  # calls in a step
    head_calls: int
    variants: tuple[Variant, ...]  # the first is in the library's main file

    def variant(self, name: str) -> Variant:
        return {variant.name: variant for variant in self.variants}[name]

    def function(self, variant: str, kernel: str) -> Function:
        return self.variant(variant).functions.get(kernel) or self.variants[0].functions[kernel]

    def subject(self, limits: Limits) -> Subject:
        ops, embeds = tuple(use.op for use in self.uses), tuple(op for op, _ in self.embeds)
        return Subject(self.name, ops, embeds, self.layer_calls, self.head_calls, limits)


Catalog = dict[str, Entry]  # keyed by name


def read_catalog(folder: Path, manifest: Manifest, library: Library) -> Catalog:
    """It has the variants for this processor, and is empty for a library of format version 1 or 2."""
    if not library.variants:
        return {}
    path = folder / library.variants.catalog
    try:
        data = read_small(path, manifest.files[library.variants.catalog].size)
        entries = msgspec.json.decode(data, type=list[Entry])
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise ArtifactError(f"{path} cannot be read ({first_line(error)}). {COPY_AGAIN}") from error
    flags = cpu_flags()
    return {
        entry.name: msgspec.structs.replace(
            entry, variants=tuple(v for v in entry.variants if flags.issuperset(v.useful_with))
        )
        for entry in entries
    }


def device_catalog(folder: Path, manifest: Manifest, choice: Choice) -> Catalog:
    """It has only the variants that the device has the shared memory for."""
    library, changed = choice.library, msgspec.structs.replace

    def runs(variant: Variant) -> bool:
        needs = changed(library.requires, shared_bytes=variant.shared_bytes)
        return not variant.shared_bytes or not obstacle(changed(library, requires=needs), choice.index)

    return {
        name: changed(entry, variants=tuple(filter(runs, entry.variants)))
        for name, entry in read_catalog(folder, manifest, library).items()
    }


def limits_of(manifest: Manifest, library: Library, longest: int = LONGEST_CONTEXT) -> Limits:
    """The sizes up to which its kernels are checked and timed. `longest` bounds the context."""
    context = manifest.model.max_context if manifest.generates else longest
    tokens = min(library.max_step_tokens, LONGEST_STEP)
    return Limits(tokens, library.max_head_rows, min(context, longest))


def symbol_of(library: Library, function: Function) -> Symbol:
    assert library.variants
    file = library.file if function.file is None else library.variants.code[function.file]
    return Symbol(file, function.symbol)


def sized(name: str, tokens: int | None) -> str:
    """Among picks, the key of an entry's variant for one of the short steps, or for all others."""
    return f"{name}<={tokens}" if tokens else name


def entry_of(key: str) -> str:
    return key.partition("<=")[0]


def with_variants(choice: Choice, catalog: Catalog, picks: Mapping[str, str]) -> Choice:
    """The choice with a variant for each entry: the one that `picks` names, or else its first.

    Short steps may take others, since all of a GPU's variants read one layout.
    """
    names = {name: picks.get(name, entry.variants[0].name) for name, entry in catalog.items()}

    def functions_for(tokens: int | None) -> dict[str, Function]:
        return {
            kernel: entry.function(picks.get(sized(name, tokens), names[name]), kernel)
            for name, entry in catalog.items()
            for kernel in entry.variants[0].functions
        }

    def symbols_for(tokens: int | None) -> dict[str, Symbol]:
        return {kernel: symbol_of(choice.library, each) for kernel, each in functions_for(tokens).items()}

    functions, symbols, short = functions_for(None), symbols_for(None), dict[int, dict[str, Symbol]]()
    for tokens in reversed(SHORT_STEPS):  # each needs a VM, unless the next longer one's serves
        if (own := symbols_for(tokens)) != next(iter(short.values()), symbols):
            short = {tokens: own, **short}
    keys = {sized(name, tokens): name for name in catalog for tokens in SHORT_STEPS}
    names |= {key: picks[key] for key, name in keys.items() if picks.get(key, names[name]) != names[name]}
    # A variant's layout may pad a matrix otherwise.
    parameters = tuple(
        msgspec.structs.replace(each, arrays=(functions[each.pack].params[-1].array_type(),))
        if each.pack in functions
        else each
        for each in choice.library.parameters
    )
    return replace(
        choice,
        library=msgspec.structs.replace(choice.library, parameters=parameters),
        selection=replace(choice.selection, symbols=symbols, short=short, variants=names),
    )


class FixedVariants:
    """A `Preparer` that checks and times nothing, for measuring given variants in a process of its own."""

    def __init__(self, picks: Mapping[str, str] | None = None) -> None:
        self._picks = picks or {}

    def prepared(
        self, folder: Path, manifest: Manifest, choice: Choice, threads: int, part: bool = False
    ) -> Choice:
        return with_variants(choice, read_catalog(folder, manifest, choice.library), self._picks)

    def agreed(self, choice: Choice, rankings: Sequence[Mapping[str, Sequence[str]]]) -> Choice:
        return choice

    def seconds(self, folder: Path, manifest: Manifest, choice: Choice, threads: int) -> None:
        return None
