"""Asking the machine's own PyTorch, in a process that sees none of the kit's packages."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.gpu_kit.outcomes import Figures, Skipped
from tvm_stack.bundling.layout import running_bundle
from tvm_stack.measure.verdict import Rejected

_PATH_VARIABLE = "GPU_KIT_PYTHONPATH"  # run.py keeps the user's PYTHONPATH in it


def ask_torch(python: str, work: str, **request: Any) -> Figures:
    """Calls a function of `torch_side.py`. It waits however long, as a cold disk makes the import slow."""
    environment = dict(os.environ)
    if running_bundle():  # whose launcher has set these
        environment["PYTHONPATH"] = environment.get(_PATH_VARIABLE, "")
        del environment["PYTHONNOUSERSITE"]
    command = [python, "-P", str(Path(__file__).with_name("torch_side.py")), work]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, env=environment)
    if done.returncode:
        # The fault is PyTorch's or the kit's, and says nothing of our kernels.
        raise Rejected(
            "killed", f"PyTorch's process ended with status {done.returncode}.\n{done.stderr[-3000:]}"
        )
    if "absent" in (answer := json.loads(done.stdout.splitlines()[-1])):
        raise Skipped(answer["absent"])
    return answer
