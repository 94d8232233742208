"""A command's report, and its summary for people."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from benchmarks.gpu_kit.outcomes import Figures, Result

Verdict = Literal["passed", "failed", "incomplete"]
EXIT_STATUS: dict[Verdict, int] = {"passed": 0, "failed": 1, "incomplete": 2}
_SHOWN = 10  # failures


class Report(msgspec.Struct):
    command: str
    verdict: Verdict
    emulated: bool  # or a software device, so that no time in it is a GPU's
    seconds: float
    card: Figures
    build: dict[str, str]
    machine: dict[str, str]
    records: str  # that a sweep wrote, as TOML
    results: list[Result]


def verdict(results: Sequence[Result]) -> Verdict:
    if any(each.failed for each in results if each.role != "aside"):
        return "failed"
    open_checks = any(each.status in ("unfinished", "killed") for each in results if each.role == "check")
    ran = any(each.status == "passed" for each in results if each.name != "card")
    return "passed" if ran and not open_checks else "incomplete"


def summary(report: Report) -> str:
    if not report.card:
        return f"There is no GPU to test. {report.results[0].detail}"
    lines = [f"{report.card['name']}, with the library {report.card['library']}"]
    lines += [f"  Not tested: {name}. {why}" for name, why in report.card["libraries"].items() if why]
    groups: dict[str, Counter[str]] = {}
    for each in report.results[1:]:
        groups.setdefault(each.name.partition("/")[0], Counter())[each.status] += 1
    lines += [
        f"{name}: {', '.join(f'{n} {status}' for status, n in counts.items())}"
        for name, counts in groups.items()
    ]
    failures = [each for each in report.results if each.failed or each.status == "killed"]
    for each in sorted(failures, key=lambda each: each.role == "aside")[:_SHOWN]:
        lines.append(f"{each.status.upper()} {each.name}: {' '.join(each.detail.split())[:300]}")
    if errors := [each.figures["error"] for each in report.results if "error" in each.figures]:
        lines.append(f"The logits are within {max(errors):.2g} of their deviation from Transformers'.")
    if report.emulated:
        lines.append("This is an emulator or a software device, so no speed is shown.")
    else:
        lines += _speeds({each.name: each.figures for each in report.results if each.status == "passed"})
    lines += [report.records] if report.records else []
    return "\n".join([*lines, f"{report.command}: {report.verdict}, in {report.seconds:.0f} s."])


def _speeds(figures: dict[str, Figures]) -> Iterator[str]:
    ceiling, torch = figures.get("bandwidth", {}).get("bytes_per_second"), figures.get("torch", {})
    if ceiling:
        yield f"Bandwidth: {ceiling / 1e9:.0f} GB/s"
    for name, found in figures.items():
        if "first_seconds" in found:
            yield f"{name}: {found['first_seconds']:.1f} s, and later {found['later_seconds']:.1f} s"
        if sides := found.get("sides"):
            parts = [f"{side} {each['tokens_per_second']:.0f} tokens/s" for side, each in sides.items()]
            if ceiling and "bytes" in found:
                share = found["bytes"] / next(iter(sides.values()))["seconds"] / ceiling
                parts[0] += f" ({share:.0%} of the bandwidth)"
            if seconds := torch.get("steps", {}).get(name.rpartition("/")[2]):
                parts.append(f"PyTorch {found['tokens'] / seconds:.0f} tokens/s")
            yield f"{name}: {', '.join(parts)}"
        if name.startswith("kernel/") and (shape := re.search(r"_(\d+x\d+)(_gated)?$", name)):
            theirs = torch.get("matmuls", {}).get(shape[1], {})
            ours = {size.split()[0]: seconds for size, seconds in found["seconds"].items()}
            if ratios := [f"{theirs[rows] / ours[rows]:.0%} at {rows}" for rows in ours if rows in theirs]:
                yield f"{name}, speed over PyTorch's by rows: {', '.join(ratios)}"
    if torch:
        yield torch["label"]
