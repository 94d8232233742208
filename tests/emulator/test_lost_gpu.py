"""Whole processes whose GPU faults. Each must end with its own status, and never by an abort."""

import re
import signal
import subprocess
import sys

import httpx
import pytest

from tests.emulator import builds
from tests.emulator.process import environment
from tests.shared import unmet_devices
from tools.emulator.inherited import FAULT_VARIABLE

pytestmark = pytest.mark.parametrize("kind", builds.PROFILES)

_IN_SERVICE = """
import gc, sys, tvm_stack
from tools.emulator.inherited import plant_fault

artifact, kind, ending = sys.argv[1:]
model = tvm_stack.load(artifact, kind, max_context=32, max_batch=1)
options = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
before = model.complete([5, 6], **options).token_ids
plant_fault(1)
try:
    model.complete([7, 8], **options)
except tvm_stack.TvmStackError as error:
    print(error)
if ending == "close":
    model.close()
if ending != "exit":
    del model
    gc.collect()
    with tvm_stack.load(artifact, max_context=32, max_batch=1) as model:
        assert model.complete([5, 6], **options).token_ids == before
        print(model.runner.summary)
sys.exit(7)
"""
# The step is only queued, so the free is the first call to meet its fault.
_FOUND_BY_A_FREE = """
import sys, numpy as np, tvm_stack
from tools.emulator.inherited import plant_fault
from tvm_stack.runtime.batch import Batch, Draw

model = tvm_stack.load(*sys.argv[1:], max_context=32, max_batch=1)
import tvm
tensor, zero = tvm.runtime.empty((1,), "int32", tvm.device(sys.argv[2])), np.zeros(1, np.int32)
plant_fault(1)
model.runner.submit(Batch(np.int32([5]), zero, zero, zero[None], zero), [Draw()])
del tensor
try:
    list(model.runner.results())
except tvm_stack.TvmStackError as error:
    print(error)
"""


def python(kind, *arguments, **variables):
    variables = environment(builds.PROFILES[kind]) | variables
    return subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True, check=False, timeout=300
    )


def test_a_fault_while_loading_gives_way_under_auto_and_is_an_error_otherwise(kind, tmp_path):
    command = [
        "-m",
        "tvm_stack",
        "bench",
        builds.tiny(),
        "--repeat=1",
        "--prompt-tokens=4",
        "--decode-tokens=2",
    ]
    faulting = unmet_devices(tmp_path) | {FAULT_VARIABLE: "1"}
    done = python(kind, *command, **faulting)
    assert done.returncode == 0 and "Running cpu-portable" in done.stderr, done.stderr
    assert re.search("Passed over .*a planted fault", done.stderr)
    done = python(kind, *command, "--device", f"{kind}:0", **faulting)
    assert done.returncode == 1 and re.search("^Error: .*a planted fault", done.stderr, re.M), done.stderr
    assert "Traceback" not in done.stderr and done.stderr.count("tvmstack: hip") <= 1


@pytest.mark.parametrize("ending", ["close", "collect", "exit"])
def test_after_a_fault_in_service_the_process_goes_on(kind, ending):
    done = python(kind, "-c", _IN_SERVICE, builds.tiny(), kind, ending)
    assert done.returncode == 7 and "a planted fault" in done.stdout, done.stderr
    assert ("Running cpu-portable" in done.stdout) == (ending != "exit")


def test_a_fault_that_a_free_meets_first_is_reported_by_the_next_call(kind):
    done = python(kind, "-c", _FOUND_BY_A_FREE, builds.tiny(), kind)
    assert done.returncode == 0 and "a planted fault" in done.stdout, done.stderr


def test_a_server_reports_the_fault_and_stops_when_told(kind):
    start = "import signal; from tools.emulator.inherited import plant_fault"
    start += "; signal.signal(signal.SIGUSR1, lambda *_: plant_fault(1))"
    start += "; from tvm_stack.cli.main import main; main()"
    command = [sys.executable, "-c", start, "serve", builds.tiny(), "--port", "0", "--max-batch", "1"]
    request = {"model": "any", "prompt": [5, 6], "max_tokens": 2, "ignore_eos": True}
    variables = environment(builds.PROFILES[kind])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.post("/v1/completions", json=request).status_code == 200
                server.send_signal(signal.SIGUSR1)
                assert http.get("/health").status_code == 200
                for _ in range(2):
                    failed = http.post("/v1/completions", json=request)
                    assert failed.status_code >= 500 and "a planted fault" in failed.text
                assert http.get("/health").status_code == 503
        finally:
            server.terminate()
        _, said = server.communicate(timeout=60)
    assert server.returncode == 0, said
