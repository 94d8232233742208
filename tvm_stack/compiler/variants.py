"""The variants that a library carries of its matmul and attention kernels, and their catalog."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import tvm
import tvm_ffi
from msgspec.structs import replace
from tvm import relax, tirx

from tvm_stack.artifact.files import file_record
from tvm_stack.artifact.manifest import SLOT_PREFIX, VariantLevel, Variants
from tvm_stack.artifact.profiles import CudaProfile, Profile, VulkanProfile
from tvm_stack.autotune.schedule_records import Record, record_name, schedule_variants
from tvm_stack.backends.base import Backend
from tvm_stack.compiler.functions import compile_functions, signature
from tvm_stack.compiler.passes.kernel_set import KernelSet
from tvm_stack.compiler.tuned import space
from tvm_stack.compiler.tuned.templates import TunedTemplates, with_changes
from tvm_stack.errors import BuildError
from tvm_stack.kernels.builder import USEFUL_WITH
from tvm_stack.kernels.gpu.matmul import switches
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.kernels.templates import Templates
from tvm_stack.measure.catalog import CONSERVATIVE, FAST, TUNED, Entry, Function, Use, Variant
from tvm_stack.measure.subjects import Matmul, TunedOp
from tvm_stack.ops import Attention, Embed, Matrix, Op, WriteSource
from tvm_stack.support.host import usable_cores
from tvm_stack.support.scratch import working_folder

_PER_FILE = 16  # functions. Files compile side by side, and a device loads only those that it uses.

Source = Op | Matrix  # what a kernel is made from; a matrix stands for its pack


class VariantSet:
    """Making one runs Python. `compile` is all native code."""

    def __init__(
        self,
        profile: Profile,
        backend: Backend,
        kernels: KernelSet,
        tuned: TunedTemplates,
        level: VariantLevel,
        bound: Collection[str] = (),
    ) -> None:
        """The kernels in `bound` get slots even if they have no variants."""
        self._profile, self._backend, self._kernels, self._tuned = profile, backend, kernels, tuned
        self._level, self._schedule = level, backend.templates.schedule
        self._named = schedule_variants(Path(profile.schedule), self._schedule)
        same_kind: Any = type(backend)
        # The backends of the variants that use more shared memory than the profile has.
        self._roomy: dict[str, Backend] = {
            label: same_kind(replace(profile, shared_memory_bytes=size))
            for label, record in self._named.items()
            if isinstance(profile, VulkanProfile)
            and level != "none"
            and (size := record.applied(self._schedule).shared_bytes) > profile.shared_memory_bytes
        }
        self._compiler = max([backend, *self._roomy.values()], key=lambda x: x.requirements.shared_bytes)
        if isinstance(profile, CudaProfile) and profile.variants_skip:
            cubins = tuple(chip for chip in profile.cubins if chip not in profile.variants_skip)
            self._compiler = same_kind(replace(profile, cubins=cubins))
        self._quantizers: dict[str, tirx.PrimFunc] = {}  # kernels that only the checks call
        self._symbols: dict[tuple[str, tvm_ffi.StructuralKey], str] = {}  # by the kernel that each stands for
        self._functions: dict[str, tirx.PrimFunc] = {}  # kernels outside the main file, by symbol
        self._needed: set[str] = set()  # the symbols that a first load may try
        calls = defaultdict(list)
        for op, in_head in kernels.calls:
            # A source's page write is checked with the attention that reads it.
            if (name := record_name(op)) and not isinstance(op, WriteSource):
                calls[name].append((op, in_head))
        self._entries = [
            self._entry(name, found)
            for name, found in calls.items()
            if any(isinstance(op, TunedOp) for op, _ in found)
        ]
        replaced = {k for entry in self._entries for each in entry.variants[1:] for k in each.functions}
        self._slots = sorted({*replaced, *bound} & kernels.specs.keys())

    @property
    def quantizers(self) -> dict[str, Function]:
        """The function that makes each matmul's int8 input, by the matmul's name."""
        return {
            use.main: entry.variants[0].functions[use.quantize]
            for entry in self._entries
            for use in entry.uses
            if use.quantize
        }

    @property
    def alternatives(self) -> dict[str, list[tirx.PrimFunc]]:
        """For each kernel, those that a first load may take in its place."""
        found = defaultdict[str, list[tirx.PrimFunc]](list)
        for (kernel, _), symbol in self._symbols.items():
            found[kernel] += [self._functions[symbol]] if symbol in self._needed else []
        return found

    def with_slots(self, mod: tvm.IRModule) -> tvm.IRModule:
        """The last pass: a kernel that has variants is called by a name that the runtime binds."""

        def slot(variable: tvm.ir.GlobalVar) -> Any:
            name = str(variable.name_hint)
            return relax.ExternFunc(SLOT_PREFIX + name) if name in self._slots else variable

        mod = mod.clone()
        for variable, function in list(mod.functions_items()) if self._slots else ():
            if isinstance(function, relax.Function):
                mod[variable] = tvm_ffi.structural_map(function, (tvm.ir.GlobalVar, slot))
        for name, function in self._quantizers.items():
            mod[name] = function.with_attr("global_symbol", name)
        return mod

    def compile(self, folder: Path) -> Variants:
        usual = [symbol for symbol in self._functions if symbol in self._needed]
        extra = [symbol for symbol in self._functions if symbol not in self._needed]
        batches = [*_batches(usual), *_batches(extra)]
        with working_folder(folder, ".variants-") as work, ThreadPoolExecutor(usable_cores()) as pool:
            paths = [work / f"{index}.so" for index in range(len(batches))]
            held = list(pool.map(self._compile_batch, batches, paths))
            kept = [(path, symbols) for path, symbols in zip(paths, held, strict=True) if symbols]
            files = {symbol: index for index, (_, symbols) in enumerate(kept) for symbol in symbols}
            entries = [replace(entry, variants=tuple(self._placed(entry, files))) for entry in self._entries]
            (work / "catalog.json").write_bytes(msgspec.json.encode(entries))
            catalog, *code = (self._store(x, folder) for x in (work / "catalog.json", *(x for x, _ in kept)))
        return Variants(self._level, catalog, tuple(code), tuple(self._slots))

    def _entry(self, name: str, calls: list[tuple[Any, bool]]) -> Entry:
        distinct, sources = dict.fromkeys(op for op, _ in calls), dict[str, Source]()

        def kernel(op: Op) -> str:
            sources[found := self._kernels.name_of(op)] = op
            return found

        uses = []
        for op in (op for op in distinct if isinstance(op, TunedOp)):
            layout = kernel(op.for_writing) if isinstance(op, Attention) and not op.writes else None
            if isinstance(op, Matmul) and (layout := self._kernels.packs[op.matrix]):
                sources[layout] = op.matrix
            uses.append(Use(op, kernel(op), layout, self._quantizer(op)))
        embeds = tuple((op, kernel(op)) for op in distinct if isinstance(op, Embed))
        in_head = Counter(head for op, head in calls if isinstance(op, TunedOp))
        variants = tuple(self._variants(name, uses, sources))
        return Entry(name, tuple(uses), embeds, in_head[False], in_head[True], variants)

    def _quantizer(self, op: TunedOp) -> str | None:
        """Names a kernel that only quantizes the op's input. In the model, that may be fused with a norm."""
        if not isinstance(op, Matmul) or not (step := op.quantizing):
            return None
        if step in self._kernels.specs.values():
            return self._kernels.name_of(step)
        if (name := f"quantize_{step.parts}x{step.width}") not in self._quantizers:
            self._quantizers[name] = self._backend.templates.kernel(step)
        return name

    def _variants(self, name: str, uses: list[Use], sources: dict[str, Source]) -> Iterator[Variant]:
        """Yields each variant that fits the profile, and makes other code than those before it."""
        given, ops = self._tuned.record(name), [use.op for use in uses]
        own = replace(given, fast={})
        kernels = [*sources, *filter(None, (use.quantize for use in uses))]
        made = self._kernels.functions | self._quantizers
        first = {kernel: Function(kernel, signature(made[kernel])) for kernel in kernels}
        self._symbols |= {(kernel, tvm_ffi.StructuralKey(made[kernel])): kernel for kernel in sources}
        base = with_changes(self._backend.templates, own)
        yield Variant(CONSERVATIVE if own == Record() else TUNED, own.key, first, _switches(base, ops))
        seen: list[dict[str, Function]] = [{}]
        for label, record, extra in self._candidates(ops[0], own, Record(given.fast)):
            backend = self._roomy.get(label, self._backend)
            if not (functions := self._generate(backend, name, record, sources, first)):
                continue
            symbols = {kernel: self._symbol(kernel, function) for kernel, function in functions.items()}
            others = {k: Function(s, signature(functions[k])) for k, s in symbols.items() if s != k}
            if others not in seen:
                seen.append(others)
                self._functions |= {each.symbol: functions[kernel] for kernel, each in others.items()}
                self._needed |= set() if extra else {each.symbol for each in others.values()}
                changed = with_changes(backend.templates, record)
                flags = tuple(str(f.attrs[USEFUL_WITH]) for f in functions.values() if USEFUL_WITH in f.attrs)
                room = backend.requirements.shared_bytes if label in self._roomy else 0
                yield Variant(label, record.key, others, _switches(changed, ops), extra, flags[:1], room)

    def _candidates(self, op: TunedOp, own: Record, fast: Record) -> Iterator[tuple[str, Record, bool]]:
        """Yields each candidate's name and record, and whether a first load leaves it out."""
        if self._level == "none":
            return
        if own != Record():
            yield CONSERVATIVE, Record(), False
        if fast != Record():
            yield FAST, fast, False
        for label, record in self._named.items():
            if changes := space.within_tables(record.changes, op, self._schedule):
                yield label, Record(changes), False
        if self._level == "many":
            start = Record(own.changes)
            for move in sorted(space.moves(op, start, self._schedule), key=lambda move: move.distance):
                yield str(move).replace(" ", ""), space.moved(start, self._schedule, move), True

    def _generate(
        self,
        backend: Backend,
        name: str,
        record: Record,
        sources: dict[str, Source],
        first: dict[str, Function],
    ) -> dict[str, tirx.PrimFunc]:
        """Nothing, if its tiles do not fit the profile, or it takes other scratch memory than is planned."""
        templates = TunedTemplates(self._profile, backend.templates, {name: record})
        try:
            made = {
                kernel: templates.pack(source) if isinstance(source, Matrix) else templates.kernel(source)
                for kernel, source in sources.items()
            }
        except BuildError:
            return {}

        def planned(params: tuple[Any, ...]) -> list[Any]:
            return [param for param in params if param.name != "matrix"]

        fits = all(planned(signature(made[kernel])) == planned(first[kernel].params) for kernel in made)
        return made if fits else {}

    def _symbol(self, kernel: str, function: tirx.PrimFunc) -> str:
        key = kernel, tvm_ffi.StructuralKey(function)
        return self._symbols.setdefault(key, f"{kernel}_v{len(self._symbols)}")

    def _compile_batch(self, symbols: list[str], path: Path) -> list[str]:
        """Returns those to keep. An extra one that spills registers is not worth a try."""
        usage = compile_functions(
            self._compiler, {symbol: self._functions[symbol] for symbol in symbols}, path
        )
        spilling = {each.name.rpartition("_kernel")[0] for each in usage if each.spill_bytes}
        return [symbol for symbol in symbols if symbol in self._needed or symbol not in spilling]

    def _placed(self, entry: Entry, files: dict[str, int]) -> Iterator[Variant]:
        yield entry.variants[0]
        for variant in entry.variants[1:]:
            if all(each.symbol in files for each in variant.functions.values()):
                functions = {
                    k: replace(each, file=files[each.symbol]) for k, each in variant.functions.items()
                }
                yield replace(variant, functions=functions)

    def _store(self, path: Path, folder: Path) -> str:
        """A process that has loaded a path once keeps that code, so other code must have another name."""
        name = f"lib/{self._profile.name}.variants-{file_record(path).sha256[:12]}{path.suffix}"
        (folder / name).parent.mkdir(exist_ok=True)
        path.replace(folder / name)
        return name


def _batches(symbols: list[str]) -> list[list[str]]:
    """Splits the symbols into batches of nearly equal size."""
    count = -(-len(symbols) // _PER_FILE)
    return [symbols[len(symbols) * i // count : len(symbols) * (i + 1) // count] for i in range(count)]


def _switches(templates: Templates, ops: list[TunedOp]) -> tuple[int, ...]:
    if not isinstance(templates, GpuTemplates):
        return ()
    found = (switches(templates.gpu, op) for op in ops if isinstance(op, Matmul))
    return tuple(sorted(set(itertools.chain.from_iterable(found))))
