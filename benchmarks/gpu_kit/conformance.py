"""Running tests/conformance under pytest, one test at a time, on the kernels that the kit carries."""

import os
import queue
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_kit.contents import SITE_VARIABLE
from benchmarks.gpu_kit.outcomes import Skipped
from tvm_stack.measure.verdict import Rejected

ROOT = Path(__file__).parents[2]  # holds tests/, in a checkout and in a kit
CASES_VARIABLE, DEVICE_VARIABLE = "GPU_KIT_CASES", "GPU_KIT_DEVICE"  # for tests/conformance/prebuilt.py


def pytest_arguments() -> list[str]:
    """Nothing of the machine's own pytest set-up applies, and nothing is written."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    tests = ROOT / "tests" / "conformance"
    arguments = [str(tests), "-c", os.devnull, f"--rootdir={ROOT}", f"--confcutdir={tests}"]
    return [*arguments, "--import-mode=importlib", "-p", "no:cacheprovider", "-q", "--tb=short"]


class Conformance:
    """A plugin of its own pytest session, which a thread holds open for as long as the worker lives."""

    def __init__(self, cases: Path, device: str) -> None:
        os.environ[SITE_VARIABLE] = "tests.conformance.prebuilt"
        os.environ.update({CASES_VARIABLE: str(cases), DEVICE_VARIABLE: device})
        self._collected: queue.Queue[dict[str, pytest.Item]] = queue.Queue()
        self._unreadable: list[str] = []
        self._phases: list[tuple[pytest.TestReport, pytest.CallInfo[None]]] = []
        threading.Thread(target=self._hold_session, daemon=True).start()
        self._items = self._collected.get()

    def run(self, test: str) -> None:
        if self._unreadable or test not in self._items:
            raise Rejected("failed", "\n".join(["pytest could not collect the tests.", *self._unreadable]))
        item, self._phases = self._items[test], []
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        for phase, call in self._phases:
            if phase.failed and call.excinfo:
                # Wrong numbers leave the device usable. After a fault, it refuses all work of the process.
                harmless = call.excinfo.errisinstance(AssertionError)
                detail = f"{call.excinfo.exconly()[:1500]}\n{phase.longreprtext[:2500]}"
                raise Rejected("failed" if harmless else "crashed", detail)
            if phase.skipped:
                raise Skipped(phase.longrepr[2] if isinstance(phase.longrepr, tuple) else phase.longreprtext)

    def _hold_session(self) -> None:
        try:
            self._unreadable.append(repr(pytest.main([*pytest_arguments(), "--capture=no"], [self])))
        finally:
            self._collected.put({})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._unreadable.append(report.longreprtext[-2500:])

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._collected.put({item.nodeid: item for item in session.items})
        threading.Event().wait()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        self._phases.append((report := (yield), call))
        return report
