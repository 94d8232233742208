"""LLD, which makes a code object of an AMDGPU object file."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tvm_stack.errors import BuildError

_OLDEST = 15  # the first that links code object v5


@dataclass(frozen=True)
class Linker:
    command: tuple[str, ...]
    version: str

    def link(self, code: bytes) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels.o").write_bytes(code)
            command = [*self.command, "-shared", "--no-undefined", "kernels.o", "-o", "kernels.hsaco"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise BuildError(f"{self.version} could not link the ROCm kernels: {done.stderr.strip()}")
            return Path(folder, "kernels.hsaco").read_bytes()


def find_linker() -> Linker:
    """The ziglang package's first, since that gives the same code object on every machine."""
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
            return Linker(command, version[0])
        rejected += f" {command[0]} is {version[0] if version else 'not LLD'}."
    raise BuildError(
        f"A ROCm build needs the linker LLD {_OLDEST} or later, and none was found.{rejected} "
        "Install it with `pip install 'tvmstack[all]'`, or on Debian and Ubuntu `apt-get install lld-19`."
    )
