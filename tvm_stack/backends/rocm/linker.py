"""LLD, which makes a code object of an AMDGPU object file."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from tvm_stack.backends.lld import REPORT_FULL_DISK, find_lld
from tvm_stack.errors import BuildError
from tvm_stack.support.scratch import scratch_folder


@dataclass(frozen=True)
class Linker:
    command: tuple[str, ...]
    version: str

    def link(self, code: bytes) -> bytes:
        with scratch_folder() as folder:
            Path(folder, "kernels.o").write_bytes(code)
            command = [
                *self.command,
                "-shared",
                "--no-undefined",
                REPORT_FULL_DISK,
                "kernels.o",
                "-o",
                "kernels.hsaco",
            ]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise BuildError(f"{self.version} could not link the ROCm kernels: {done.stderr.strip()}")
            return Path(folder, "kernels.hsaco").read_bytes()


def find_linker() -> Linker:
    return Linker(*find_lld("A ROCm build"))
