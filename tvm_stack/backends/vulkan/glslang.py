"""GLSL to SPIR-V, with Khronos's glslang from PATH."""

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from tvm_stack.backends import kernel_cache
from tvm_stack.backends.object_files import file_in_memory
from tvm_stack.errors import BuildError
from tvm_stack.support.host import usable_cores
from tvm_stack.support.scratch import scratch_folder

INSTALL = "`conda install -c conda-forge glslang`"
_OPTIONS = ("--target-env", "vulkan1.2", "--quiet")


class Rejected(BuildError):
    """glslang ran, and found fault with the source."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class Glslang:
    def __init__(self) -> None:
        path = shutil.which("glslang") or shutil.which("glslangValidator")
        if path is None:
            raise BuildError(
                "Building for Vulkan needs glslang, and neither glslang nor glslangValidator is on PATH. "
                "Run `apt-get install glslang-tools libvulkan-dev` (Debian and Ubuntu), "
                f"or for the newest {INSTALL}."
            )
        self.path = path
        done = self._run("--version")
        if done.returncode:
            raise BuildError(
                f"{path} does not run: {done.stderr.strip() or f'status {done.returncode}'}. Run {INSTALL}."
            )
        self._identity = done.stdout
        self.version = done.stdout.partition("\n")[0].rpartition(":")[2].strip()

    def compile(self, sources: Mapping[str, str]) -> dict[str, bytes]:
        """Compiles compute shaders, keyed by name."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            return dict(zip(sources, pool.map(self._cached, sources, sources.values()), strict=True))

    def _cached(self, name: str, source: str) -> bytes:
        inputs = [self._identity, *_OPTIONS, source]
        return kernel_cache.cached(inputs, lambda: {"spirv": self._compile(name, source)})["spirv"]

    def _compile(self, name: str, source: str) -> bytes:
        with scratch_folder() as folder, file_in_memory() as spirv:
            glsl = folder / "shader.comp"
            glsl.write_text(source, encoding="utf-8")
            done = self._run(*_OPTIONS, "-o", str(spirv), str(glsl), descriptors=[int(spirv.name)])
            if done.returncode == 0:
                return spirv.read_bytes()
        log = done.stdout + done.stderr
        if not (found := re.search(r"^ERROR: .*?shader\.comp:(\d+): (.*)", log, re.MULTILINE)):
            raise BuildError(
                f"{self.path} ended with status {done.returncode} on {name}: {log.strip()[:200]!r}. "
                f"Run {INSTALL}."
            )
        line, reason = found[1], found[2].strip()
        raise Rejected(
            f"glslang {self.version} could not compile line {line} of {name}: {reason}. "
            f"`--dump DIR` keeps the source, and {INSTALL} gives the newest glslang.",
            reason,
        )

    def _run(self, *arguments: str, descriptors: Sequence[int] = ()) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.path, *arguments],
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
                pass_fds=descriptors,
            )
        except OSError as error:
            raise BuildError(f"{self.path} does not run: {error.strerror}. Run {INSTALL}.") from error
