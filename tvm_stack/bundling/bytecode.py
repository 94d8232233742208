"""Compiling a bundle's modules, since it may be read-only where it runs."""

import os
import subprocess
import sys
from pathlib import Path

from tvm_stack.bundling.launcher import find_python
from tvm_stack.errors import BuildError

# Our own modules keep their source, whose hash the bytecode is checked by, since a copy may lose its time.
# The dependencies' is replaced, which saves 9 MB. Relative paths and a fixed order make the bytes repeat.
_SCRIPT = """
import os, pathlib, py_compile, sys
mode = py_compile.PycInvalidationMode.CHECKED_HASH
os.chdir(sys.argv[1])
try:
    for path in sorted(map(str, pathlib.Path().rglob("*.py"))):
        ours = path.startswith("tvm_stack/")
        py_compile.compile(path, None if ours else path + "c", doraise=True, invalidation_mode=mode)
        if not ours:
            os.remove(path)
except OSError as error:
    sys.exit(error.errno + 1)
"""


def compile_modules(folder: Path, python: str) -> bool:
    """False if this machine has no Python of that version. Its processor does not matter."""
    here = sys.implementation.name == "cpython" and python == "{}.{}".format(*sys.version_info)
    if not (program := sys.executable if here else find_python(python)):
        return False
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(
        [program, "-BPSs", "-Wignore", "-c", _SCRIPT, folder],
        env=environment | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode > 1:
        raise OSError(done.returncode - 1, os.strerror(done.returncode - 1))
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise BuildError(f"{program} could not compile the bundle's modules ({reason}). Check that Python.")
    return True
