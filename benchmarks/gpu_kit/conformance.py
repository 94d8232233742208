"""Running tests/conformance under pytest, on the kernels that the kit carries."""

import os
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_kit.contents import SITE_VARIABLE
from benchmarks.gpu_kit.supervisor import Result

ROOT = Path(__file__).parents[2]  # holds tests/, in a checkout and in a kit


def pytest_arguments() -> list[str]:
    """Nothing of the machine's own pytest set-up applies, and nothing is written."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    tests = ROOT / "tests" / "conformance"
    arguments = [str(tests), "-c", os.devnull, f"--rootdir={ROOT}", f"--confcutdir={tests}"]
    return [*arguments, "--import-mode=importlib", "-p", "no:cacheprovider", "-q", "--tb=short"]


def run_tests(tests: list[str], ready: Callable[[], None], send: Callable[[Result], None]) -> None:
    os.environ[SITE_VARIABLE] = "tests.conformance.prebuilt"
    status = pytest.main([*pytest_arguments(), "--capture=no"], [_Reporter(tests, ready, send)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise SystemExit(f"pytest ended with {status!r}.")


class _Reporter:
    def __init__(self, tests: list[str], ready: Callable[[], None], send: Callable[[Result], None]) -> None:
        self._tests, self._ready, self._send = tests, ready, send
        self._phases: list[pytest.TestReport] = []
        self._unreadable: dict[str, str] = {}  # files
        self._spoiled = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._unreadable[report.nodeid] = report.longreprtext[-2500:]

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        self._ready()
        for test in self._tests:
            if not (item := items.get(test)):
                reason = self._unreadable.get(test.partition("::")[0], "")
                self._send(Result(test, "failed", detail=f"pytest did not collect it. {reason}"))
                continue
            self._phases = []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            self._send(self._result(item.nodeid))
            if self._spoiled:
                os._exit(0)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        self._phases.append(report := (yield))
        # Wrong numbers leave the device usable. After a fault, it refuses all further work of the process.
        if report.failed and call.excinfo and not call.excinfo.errisinstance(AssertionError):
            self._spoiled = True
        return report

    def _result(self, test: str) -> Result:
        seconds = round(sum(phase.duration for phase in self._phases), 2)
        for phase in self._phases:
            if phase.failed:
                message = getattr(getattr(phase.longrepr, "reprcrash", None), "message", "")
                return Result(test, "failed", seconds, f"{message[:1500]}\n{phase.longreprtext[:2500]}")
            if phase.skipped:
                reason = phase.longrepr[2] if isinstance(phase.longrepr, tuple) else phase.longreprtext
                return Result(test, "skipped", seconds, reason)
        return Result(test, "passed", seconds)
