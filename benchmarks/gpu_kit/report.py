"""What a run found: its verdict, its headline figures and a summary for people."""

from collections import Counter
from typing import Any

import msgspec

from benchmarks.gpu_kit.contents import Contents
from benchmarks.gpu_kit.supervisor import Result
from benchmarks.gpu_kit.torch_client import TORCH_KINDS

_TROUBLES = ("failed", "crashed", "hung", "unfinished")
_MOST_LISTED = 8  # troubles in the summary
EXIT_STATUS = {"passed": 0, "failed": 1, "incomplete": 2}


class Report(msgspec.Struct):
    conformance: str  # a key of EXIT_STATUS
    emulated: bool  # or on a software device; if so, no time in the report says anything of a GPU
    card: dict[str, Any]
    headline: dict[str, Any]
    seconds: float
    build: dict[str, str]
    machine: dict[str, str]
    tests: list[Result]
    measurements: list[Result]


def verdict(tests: list[Result]) -> str:
    found = {test.status for test in tests}
    if found & {"failed", "crashed", "hung"}:
        return "failed"
    return "passed" if "passed" in found and "unfinished" not in found else "incomplete"


def headline(measurements: list[Result], contents: Contents) -> dict[str, Any]:
    """A figure is None where any measurement behind it is missing."""
    figures = {result.name: result.figures for result in measurements if result.status == "passed"}
    effort, bandwidth = contents.effort, figures.get("bandwidth", {}).get("bytes_per_second")

    def measured(prefix: str, figure: str) -> list[dict[str, Any]]:
        """Of all the cases of that prefix, or of none."""
        found = [figures.get(case.name, {}) for case in contents.cases if case.name.startswith(prefix)]
        return found if all(figure in each for each in found) else []

    def over_torch(prefix: str) -> float | None:
        """Our speed over PyTorch's, for all the cases of that prefix together."""
        if not (found := measured(prefix, "torch_seconds")):
            return None
        return sum(each["torch_seconds"] for each in found) / sum(each["seconds"] for each in found)

    def flops(prefix: str) -> float | None:
        if not (found := measured(prefix, "flops")):
            return None
        return sum(each["flops"] * each["seconds"] for each in found) / sum(each["seconds"] for each in found)

    def model(form: str) -> dict[str, Any]:
        speeds = {
            step: figures.get(f"model/{form}/{step}", {}).get("tokens_per_second")
            for step in ("prefill", *(f"decode-{batch}" for batch in effort.batches))
        }
        rate = figures.get(f"model/{form}/decode-1", {}).get("bytes_per_second")
        return {
            "tokens_per_second": speeds,
            "bandwidth_share": rate / bandwidth if rate and bandwidth else None,
        }

    return {
        "bandwidth_bytes_per_second": bandwidth,
        "models": {form: model(form) for form in contents.models},
        "gemm_flops": flops(f"linear/f16/{effort.prompt}/"),
        "gemm_over_torch": over_torch(f"linear/f16/{effort.prompt}/"),
        "linear_over_torch": {str(batch): over_torch(f"linear/f16/{batch}/") for batch in effort.batches},
        "attention_over_torch": {
            step: over_torch(f"attention/f16/{step}/")
            for step in ("prefill", *(f"decode-{batch}" for batch in effort.batches))
        },
    }


def summary(report: Report) -> str:
    card, counts = report.card, Counter(test.status for test in report.tests)
    lines = [
        *(_card(card) if card else ["Card: none that works"]),
        f"Conformance: {report.conformance.upper()} ({', '.join(f'{n} {s}' for s, n in counts.items())})",
    ]
    if report.emulated:
        place = "a software device" if card["software"] else "the emulator"
        lines.append(f"This ran on {place}, and not on a GPU. It shows no speed.")
    elif card and len(report.measurements) > 1:  # with --conformance-only, the card is the only one
        if report.conformance != "passed":
            lines.append("The speeds below are of kernels that were not shown to be right.")
        lines += _speeds(report)
    troubles = [result for result in report.measurements + report.tests if result.status in _TROUBLES]
    if not card:  # the rest only repeat that
        troubles = troubles[:1]
    troubles.sort(key=lambda result: result.status == "unfinished")
    for each in troubles[:_MOST_LISTED]:  # the card's has a reason for each kind of GPU
        lines.append(
            f"{each.status}: {each.name}: {each.detail if each.name == 'card' else _gist(each.detail)}"
        )
    if len(troubles) > _MOST_LISTED:
        lines.append(f"The report has {len(troubles) - _MOST_LISTED} more that did not pass.")
    return "\n".join(lines)


def _card(card: dict[str, Any]) -> list[str]:
    chip = f" ({card['chip']})" if card.get("chip", "") not in card["name"] else ""
    tested = [library for library, reason in card["libraries"].items() if not reason]
    return [
        f"Card: {card['device']}, {card['name']}{chip}, driver {card['driver']}, library {card['library']}",
        *(f"Passed over {reason}." for reason in card["passed_over"]),
        f"Libraries under test: {', '.join(tested)}",
    ]


def _speeds(report: Report) -> list[str]:
    def target(name: str) -> str:
        """Only CUDA has any."""
        if name not in report.card:
            return ""
        return f" (target {report.card[name]:.0%})" if report.card[name] else " (no target for this chip)"

    figures = report.headline
    bandwidth, models = figures["bandwidth_bytes_per_second"], figures["models"]
    gemm = figures["gemm_flops"]
    lines = [
        f"Memory bandwidth: {_shown(bandwidth and bandwidth / 1e9, '{:.0f} GB/s')}",
        f"f16 GEMM: {_shown(gemm and gemm / 1e12, '{:.2f} TFLOPS')}",
    ]
    if "f16" in models:
        share = _shown(models["f16"]["bandwidth_share"])
        lines.append(f"f16 decode at batch 1, over that bandwidth: {share}{target('decode_target')}")
    if report.card["device"].partition(":")[0] in TORCH_KINDS:
        lines += [
            f"f16 GEMM, over PyTorch's: {_shown(figures['gemm_over_torch'])}{target('gemm_target')}",
            f"f16 matmul by batch, over PyTorch's: {_listed(figures['linear_over_torch'])}",
            f"Attention, over PyTorch's: {_listed(figures['attention_over_torch'])}",
        ]
    results = {result.name: result for result in report.measurements}
    for form, model in models.items():
        if (first := results[f"model/{form}/decode-1"]).status == "skipped":
            lines.append(f"Whole model, {form}: skipped. {first.detail}")
        else:
            lines.append(
                f"Whole model, {form}, tokens/s: {_listed(model['tokens_per_second'], '{:.0f}')}; "
                f"share of bandwidth at batch 1: {_shown(model['bandwidth_share'])}"
            )
    notes = (result.figures.get(key) for result in results.values() for key in ("note", "torch_error"))
    return lines + [f"Note: {_gist(note)}" for note in dict.fromkeys(notes) if note]


def _shown(value: float | None, style: str = "{:.0%}") -> str:
    return "not measured" if value is None else style.format(value)


def _listed(values: dict[str, float | None], style: str = "{:.0%}") -> str:
    return ", ".join(f"{name}: {_shown(value, style)}" for name, value in values.items())


def _gist(detail: str) -> str:
    return " ".join(detail.split())[:300]
