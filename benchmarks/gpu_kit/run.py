"""Tests and times tvmstack's GPU kernels on this machine: `python3 run.py --help`.

This file stands at the top of a kit. It unpacks and starts the bundle, whose launcher checks the machine.
"""

import hashlib
import lzma
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ARCHIVE_FILE = "bundle.tar.xz"
WORK_VARIABLE = "GPU_KIT_WORK"  # a folder in which the bundle and its weights outlast the command


def unpacked(archive: Path, work: Path) -> Path:
    folder = work / ("bundle-" + hashlib.sha256(archive.read_bytes()).hexdigest()[:12])
    if not folder.is_dir():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as partial, tarfile.open(archive, "r|xz") as stream:
            stream.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none
            stream.extractall(partial)
            Path(partial, "bundle").rename(folder)
    return folder


def main() -> int:
    archive = Path(__file__).resolve().with_name(ARCHIVE_FILE)
    variables = {
        "GPU_KIT_STARTED": str(time.monotonic()),
        "GPU_KIT_PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as temporary:
        work = Path(os.environ.get(WORK_VARIABLE) or temporary).resolve()
        try:
            bundle = unpacked(archive, work)
        except (OSError, EOFError, lzma.LZMAError, tarfile.TarError) as error:
            print(f"Cannot unpack {archive} into {work}: {error}", file=sys.stderr)
            print("Copy the kit again, or set TMPDIR to a folder that has room.", file=sys.stderr)
            return 2
        command = [sys.executable, "-I", "-S", str(bundle / "gpu-kit"), *sys.argv[1:]]
        child = subprocess.Popen(command, env={**os.environ, **variables, "TMPDIR": temporary})
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: child.send_signal(received))
        status = child.wait()
        return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
