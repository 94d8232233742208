"""Finding LLD, which links for any processor."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

from tvm_stack.errors import BuildError

REPORT_FULL_DISK = "--no-mmap-output-file"  # a mapped file would end LLD with SIGBUS

_OLDEST = 15  # LLD 15 is the first that links AMD's code object v5


def find_lld(purpose: str) -> tuple[tuple[str, ...], str]:
    """Returns LLD's command and version. It prefers ziglang's, which gives the same bytes everywhere."""
    commands: list[tuple[str, ...]] = []
    if (package := importlib.util.find_spec("ziglang")) and package.origin:
        commands.append((str(Path(package.origin).with_name("zig")), "ld.lld"))
    for name in ("ld.lld", *(f"ld.lld-{major}" for major in range(_OLDEST + 15, _OLDEST - 1, -1))):
        if path := shutil.which(name):
            commands.append((str(Path(path).absolute()),))
    rejected = ""
    for command in commands:
        try:
            done = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
        except OSError as error:
            rejected += f" {command[0]} does not start ({error.strerror})."
            continue
        version = re.search(r"LLD (\d+)[\d.]*", done.stdout)
        if version and int(version[1]) >= _OLDEST:
            return command, version[0]
        rejected += f" {command[0]} is {version[0] if version else 'not LLD'}."
    raise BuildError(
        f"{purpose} needs the linker LLD {_OLDEST} or later, and none was found.{rejected} "
        "Install it with `pip install ziglang`, or on Debian and Ubuntu `apt-get install lld-19`."
    )
