"""What a run found: its verdict, its headline figures and a summary for people."""

from collections import Counter
from typing import Any

import msgspec

from benchmarks.gpu_kit.contents import Contents
from benchmarks.gpu_kit.supervisor import Result

_DECODE_TARGET = 0.8  # of the measured bandwidth
_TROUBLES = ("failed", "crashed", "hung", "unfinished")
_MOST_LISTED = 8  # troubles in the summary
EXIT_STATUS = {"passed": 0, "failed": 1, "incomplete": 2}


class Report(msgspec.Struct):
    conformance: str  # a key of EXIT_STATUS
    emulated: bool  # if so, no time in the report says anything of a GPU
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

    def over_torch(prefix: str) -> float | None:
        """Our speed over PyTorch's, for all the cases of that prefix together."""
        found = [figures.get(case.name, {}) for case in contents.cases if case.name.startswith(prefix)]
        if not found or not all("torch_seconds" in each for each in found):
            return None
        return sum(each["torch_seconds"] for each in found) / sum(each["seconds"] for each in found)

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
        f"Card: {card['name']} ({card['chip']}), driver {card['driver']}, library {card['library']}"
        if card
        else "Card: none that works",
        f"Conformance: {report.conformance.upper()} ({', '.join(f'{n} {s}' for s, n in counts.items())})",
    ]
    if report.emulated:
        lines.append("This ran on the emulator, and not on a GPU. It shows no speed.")
    elif card:
        if report.conformance != "passed":
            lines.append("The speeds below are of kernels that were not shown to be right.")
        lines += _speeds(report)
    troubles = [result for result in report.measurements + report.tests if result.status in _TROUBLES]
    troubles.sort(key=lambda result: result.status == "unfinished")
    lines += [f"{each.status}: {each.name}: {_gist(each.detail)}" for each in troubles[:_MOST_LISTED]]
    if len(troubles) > _MOST_LISTED:
        lines.append(f"The report has {len(troubles) - _MOST_LISTED} more that did not pass.")
    return "\n".join(lines)


def _speeds(report: Report) -> list[str]:
    figures, target = report.headline, report.card["gemm_target"]
    bandwidth, models = figures["bandwidth_bytes_per_second"], figures["models"]
    lines = [f"Memory bandwidth: {_shown(bandwidth and bandwidth / 1e9, '{:.0f} GB/s')}"]
    if "f16" in models:
        share = _shown(models["f16"]["bandwidth_share"])
        lines.append(f"f16 decode at batch 1, over that bandwidth: {share} (target {_DECODE_TARGET:.0%})")
    lines += [
        f"f16 GEMM, over PyTorch's: {_shown(figures['gemm_over_torch'])} "
        + (f"(target {target:.0%})" if target else "(no target for this chip)"),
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
