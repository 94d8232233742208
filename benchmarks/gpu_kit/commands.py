"""The stages of prove, sweep and confirm. The most telling work comes first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit.contents import Contents, shallow
from benchmarks.gpu_kit.outcomes import Figures, Result
from benchmarks.gpu_kit.tasks import PATIENT, SLOW, Stage, Task
from benchmarks.gpu_kit.winners import merge
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.measure.catalog import CONSERVATIVE, FAST, TUNED, Catalog, Entry, read_catalog

CARD = f"{__package__}.card:Card"
_CONFORMANCE = f"{__package__}.conformance:Conformance"
_KERNELS = f"{__package__}.kernels:Kernels"
_LOGITS = f"{__package__}.logits:Logits"
_PROGRAMS = f"{__package__}.programs:Programs"
_SPEEDS = f"{__package__}.speeds:Speeds"
_SAME_BITS, _RIGHT = ["passed"], ["passed", "reordered"]  # a gate's statuses


def _stage(make: str, arguments: tuple[Any, ...], tasks: Sequence[Task], weight: float) -> Stage:
    return Stage(make, arguments, lambda: tasks, weight)


class Commands:
    """In prove and confirm, a weight is about the seconds that a stage may take out of 480."""

    def __init__(
        self, cases: Path, contents: Contents, card: Figures, python: str, results: Mapping[str, Result]
    ) -> None:
        """`python` is the one that has PyTorch. `results` fills as the stages run."""
        self._cases, self._contents, self._card, self._python = cases, contents, card, python
        self._results, self._sizes = results, contents.sizes
        self._catalog = cache(self._read_catalog)
        self._device = f"{card['library']}:{card['device'].partition(':')[2]}"

    def prove(self, asked: str) -> list[Stage]:
        """`asked` is --device, which says whose conformance tests run."""
        suites, runs = (
            self._contents.suites,
            [name for name, why in self._card["libraries"].items() if not why],
        )
        tests = dict.fromkeys(test for library in runs for test in suites[library].tests)
        conformance = [
            Task(f"conformance/{test.rpartition('/')[2]}", "check", "run", (test,)) for test in tests
        ]
        return [
            self._bandwidth(),
            *self._each(self._logits, 40),
            *self._each(self._gates, 90),
            _stage(_CONFORMANCE, (self._cases, asked), conformance, 150),
            *self._each(self._first_loads, 80),
            *self._each(partial(self._speeds, brief=True), 50),
            *self._each(self._live_logits, 40),
            *self._each(self._kernel_speeds, 25),
        ]

    def sweep(self) -> list[Stage]:
        """Each entry is raced and then gated. Racing takes far less time, so the losers' gates come last."""
        first, last = [], []
        for form in self._contents.formats:
            for entry in self._entries(form):
                arguments = self._cases / shallow(form), self._device, self._sizes
                races = [
                    Task(
                        f"race/{form}/{entry.name}/{each.name}", "aside", "challenge", (entry.name, each.name)
                    )
                    for each in entry.variants[1:]
                ]
                first += [
                    _stage(_KERNELS, arguments, races, 2),
                    Stage(_KERNELS, arguments, partial(self._finalists, form, entry), 1),
                ]
                last.append(
                    _stage(
                        _KERNELS,
                        arguments,
                        [self._gate(form, entry, each.name) for each in entry.variants[1:]],
                        0,
                    )
                )
        return [*first, *last]

    def confirm(self) -> list[Stage]:
        first = shallow(self._contents.formats[0])
        tools = [
            Task("compute-sanitizer/memcheck", "timing", "sanitize", (first, "memcheck"), PATIENT),
            Task("ncu", "aside", "counters", (first,), PATIENT),
            Task("compute-sanitizer/racecheck", "timing", "sanitize", (first, "racecheck"), PATIENT),
        ]
        torch = Task("torch", "aside", "torch_baseline", (self._python,), PATIENT)
        return [
            self._bandwidth(),
            *self._each(self._logits, 30),
            *self._each(self._gates, 70),
            *self._each(self._speeds, 170),
            *self._each(partial(self._first_loads, whole_only=True), 60),
            *self._each(self._kernel_speeds, 20),
            self._programs([torch], 50),
            self._programs(tools, 75),
        ]

    def records(self) -> dict[str, Record]:
        """Of the variants that were faster, and that passed the gate. Any that reorder a sum go in `fast`."""
        found = {}
        for form in self._contents.formats:
            for entry in self._entries(form):
                own, fast = (self._merged(entry, self._winners(form, entry, x)) for x in (_SAME_BITS, _RIGHT))
                if (record := own if fast == own else Record(own.changes, fast=fast.changes)) != Record():
                    found[entry.name] = record
        return found

    def _each(self, make: Callable[[str, float], Stage], weight: float) -> list[Stage]:
        return [make(form, weight / len(self._contents.formats)) for form in self._contents.formats]

    def _read_catalog(self, model: str) -> Catalog:
        manifest = read_manifest(self._cases / model)
        (library,) = (each for each in manifest.libraries if each.target == self._card["library"])
        return read_catalog(self._cases / model, manifest, library)

    def _entries(self, form: str) -> Iterator[Entry]:
        """Those that no earlier format has, such as attention. The layers' come before the head's."""
        formats = self._contents.formats
        earlier = {name for each in formats[: formats.index(form)] for name in self._catalog(shallow(each))}
        entries = sorted(self._catalog(shallow(form)).values(), key=lambda entry: not entry.layer_calls)
        return (entry for entry in entries if entry.name not in earlier)

    def _bandwidth(self) -> Stage:
        return _stage(CARD, (self._cases, self._device), [Task("bandwidth", "timing", "bandwidth")], 15)

    def _logits(self, form: str, weight: float) -> Stage:
        ways = ["prefill", "decode-1", "mixed", *(f"decode-{batch}" for batch in self._sizes.batches[1:])]
        tasks = [Task(f"logits/{form}/{way}", "check", "stored", (way,), SLOW) for way in ways]
        return _stage(_LOGITS, (self._cases / shallow(form), self._device, self._contents), tasks, weight)

    def _live_logits(self, form: str, weight: float) -> Stage:
        task = Task(f"logits/{form}/live", "timing", "live", (self._python,), PATIENT)
        return self._logits(form, weight)._replace(tasks=lambda: [task])

    def _gate(self, form: str, entry: Entry, variant: str) -> Task:
        own = variant == entry.variants[0].name
        return Task(
            f"gate/{form}/{entry.name}/{variant}",
            "check" if own else "aside",
            "check",
            (entry.name, variant),
            SLOW,
        )

    def _gates(self, form: str, weight: float) -> Stage:
        tasks = [self._gate(form, entry, entry.variants[0].name) for entry in self._entries(form)]
        return _stage(_KERNELS, (self._cases / shallow(form), self._device, self._sizes), tasks, weight)

    def _kernel_speeds(self, form: str, weight: float) -> Stage:
        tasks = [
            Task(f"kernel/{form}/{each.name}", "timing", "speed", (each.name,))
            for each in self._entries(form)
        ]
        return self._gates(form, weight)._replace(tasks=lambda: tasks)

    def _faster(self, form: str, entry: Entry) -> list[str]:
        """The fastest first."""
        races = {
            each.name: self._results.get(f"race/{form}/{entry.name}/{each.name}") for each in entry.variants
        }
        gains = {
            name: x.figures["gain"] for name, x in races.items() if x and x.figures.get("verdict") == "faster"
        }
        return sorted(gains, key=lambda name: -gains[name])

    def _merged(self, entry: Entry, variants: Sequence[str]) -> Record:
        own, *winners = (
            Record.of(entry.variant(name).record) for name in (entry.variants[0].name, *variants)
        )
        return merge(self._contents.suites[self._card["library"]].schedule, own, winners)

    def _winners(self, form: str, entry: Entry, statuses: Sequence[str]) -> list[str]:
        """Those that a record takes. One whose gate has another status leaves its place to the next."""
        taken: list[str] = []
        for name in self._faster(form, entry):
            adds = self._merged(entry, [*taken, name]) != self._merged(entry, taken)
            if adds and self._gated(form, entry, name) in statuses:
                taken.append(name)
        return taken

    def _finalists(self, form: str, entry: Entry) -> list[Task]:
        """The gates of those that the record would take."""
        names = (x for own in (_RIGHT, _SAME_BITS) for x in self._winners(form, entry, [*own, "unfinished"]))
        return [self._gate(form, entry, name) for name in dict.fromkeys(names)]

    def _gated(self, form: str, entry: Entry, variant: str) -> str:
        result = self._results.get(self._gate(form, entry, variant).name)
        return result.status if result else "unfinished"

    def _programs(self, tasks: Sequence[Task], weight: float) -> Stage:
        return _stage(_PROGRAMS, (self._cases, self._device, self._contents), tasks, weight)

    def _first_loads(self, form: str, weight: float, whole_only: bool = False) -> Stage:
        """The shallow model's has Transformers' answers, and the whole one's is as long as a user's."""
        models = [form] if whole_only else [shallow(form), form]
        tasks = [Task(f"first-load/{model}", "check", "first_load", (model,), SLOW) for model in models]
        return self._programs(tasks, weight)

    def _speeds(self, form: str, weight: float, brief: bool = False) -> Stage:
        sizes, catalog = self._sizes, self._catalog(form)
        middle = sizes.prompts[len(sizes.prompts) // 2]

        def task(name: str, method: str, *arguments: Any) -> Task:
            return Task(f"model/{form}/{name}", "timing", method, arguments, SLOW)

        batches = [1, sizes.crowd] if brief else dict.fromkeys([1, sizes.crowd, *sizes.batches])
        decode = [task(f"decode-{batch}", "decode", [sizes.context] * batch) for batch in batches]
        prefill = [task(f"prefill-{n}", "prefill", n) for n in ([middle] if brief else sizes.prompts)]
        others = [
            task("mixed", "mixed", sizes.crowd - 1, middle),
            task("top-p", "decode", [sizes.context] * sizes.crowd, True),
            task("ragged", "decode", sizes.ragged.contexts),
            task("engine", "engine"),
            *(task(f"profile/decode-{batch}", "profile", "decode", batch) for batch in (1, sizes.crowd)),
            task(f"profile/prefill-{middle}", "profile", "prefill", middle),
        ]
        tasks = [*decode[:2], *prefill, *([] if brief else others), *decode[2:]]
        # Without a record, an entry's first variant is the conservative one.
        picks, fast = (
            {name: own for name, x in catalog.items() if own in (v.name for v in x.variants[1:])}
            for own in (CONSERVATIVE, FAST)
        )
        tuned = fast or any(x.variants[0].name != CONSERVATIVE for x in catalog.values())
        sides = {TUNED if tuned else CONSERVATIVE: fast}
        if (picks or fast) and not brief:
            sides[CONSERVATIVE] = picks
        return _stage(_SPEEDS, (self._cases / form, self._device, sizes, sides), tasks, weight)
