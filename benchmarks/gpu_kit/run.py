"""Tests and times tvmstack's GPU kernels on this machine: `python3 run.py --help`.

This file stands at the top of a kit. It checks the interpreter before anything else is imported.
"""

import sys
from pathlib import Path


def _obstacle(kit: Path) -> str:
    needed, found = (kit / "python-version").read_text().strip(), "{}.{}".format(*sys.version_info)
    if found != needed:
        return (
            f"This kit is for Python {needed}, and this is {found}. "
            f"Run it with python{needed}, or build it with `make gpu-kit KIT_OPTIONS='--python {found}'`."
        )
    try:
        import numpy
    except ImportError:
        return f"This kit needs NumPy 2, and {sys.executable} has no NumPy."
    if int(numpy.__version__.split(".")[0]) < 2:
        return f"This kit needs NumPy 2, and {sys.executable} has {numpy.__version__}."
    return ""


if __name__ == "__main__":
    kit = Path(__file__).resolve().parent
    if reason := _obstacle(kit):
        print(reason, file=sys.stderr)
        sys.exit(2)
    sys.path.insert(0, str(kit / "python"))
    from benchmarks.gpu_kit.main import main

    sys.exit(main(kit))
