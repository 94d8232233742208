"""Compiles the device runtimes that TVM's wheel lacks, from `runtime/native`, to travel in artifacts."""

import atexit
import contextlib
import functools
import hashlib
import os
import platform
import re
import subprocess
import threading
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tvm_stack.backends.kernel_cache import cached
from tvm_stack.backends.link import find_compiler, is_foreign
from tvm_stack.errors import BuildError
from tvm_stack.support.scratch import scratch_folder, temporary_files_in
from tvm_stack.support.staging import staged_file

SOURCES = Path(__file__).parents[1] / "runtime" / "native"
_PORTABLE = SOURCES / "portable.h"
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")
_LINK_FLAGS = ("-shared", "-s", "-Wl,--gc-sections", "-ldl", "-pthread")
_TVM_LIBRARIES = {"tvm": "libtvm_runtime.so", "tvm_ffi": "libtvm_ffi.so"}  # keyed by package
_EXPORTS = "{ global: tvmstack_*; local: *; };"
_LIBSTDCXX = {"GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11)}  # GCC 8's, which TVM's wheel may count on too
_FINDS_MOVED_SYMBOLS = (2, 30)  # an older glibc may not look in libdl for what was linked from libc
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_lock = threading.Lock()


def compile_runtime(folder: Path, includes: Sequence[Path] = (), machine: str = "") -> Path:
    """`libtvmstack_FOLDER.so`, which lasts as long as this process. Load it after `import tvm`.

    The folder's `.cc` files are compiled as one unit, since TVM's headers take seconds each time.
    Only C functions named `tvmstack_*` and given default visibility are exported, so several runtimes
    can share a process.
    """
    compiler, own = find_compiler(machine), sorted(path for path in folder.rglob("*") if path.is_file())
    machine = machine or platform.machine()
    inputs = [_run([compiler, "--version"]), machine, *platform.libc_ver(), _EXPORTS]
    inputs += [version("apache-tvm"), version("apache-tvm-ffi"), *_FLAGS, *_LINK_FLAGS, *map(str, includes)]
    inputs += [text for path in (_PORTABLE, *own) for text in (path.name, path.read_text())]
    with _lock:
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()
        path = Path(_scratch(), key, f"libtvmstack_{folder.name}.so")
        if not path.exists():
            parts = cached(inputs, lambda: {"library": _compile(compiler, folder, includes, machine)})
            with staged_file(path) as partial:
                partial.write_bytes(parts["library"])
    return path


def oldest_glibc(library: Path) -> str:
    """The oldest glibc that loads the library, such as "2.30". It is empty for another C library."""
    needed = newest_version(library.read_bytes(), "GLIBC")
    return ".".join(map(str, max(needed, _FINDS_MOVED_SYMBOLS)[:2])) if needed else ""


def newest_version(library: bytes, family: str) -> tuple[int, ...]:
    """The newest symbol version of the family that the library names, such as GLIBC_2.14."""
    found = re.findall(rb"(?<=\0)%b_(\d+(?:\.\d+)+)\0" % family.encode(), library)
    return max((tuple(map(int, text.split(b"."))) for text in found), default=())


@functools.cache
def _scratch() -> Path:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch_folder())


def _package(name: str) -> Path:
    spec = find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent


def _compile(compiler: str, folder: Path, includes: Sequence[Path], machine: str) -> bytes:
    with scratch_folder() as scratch:
        unit, code, exports, library = (Path(scratch, name) for name in ("all.cc", "all.o", "map", "all.so"))
        unit.write_text("".join(f'#include "{path}"\n' for path in (_PORTABLE, *sorted(folder.glob("*.cc")))))
        exports.write_text(_EXPORTS)
        headers = [*includes, *(_package(name) / "include" for name in _TVM_LIBRARIES)]
        # Messages name their source files, and the build machine's folders do not belong in an artifact.
        prefixes = [f"-ffile-prefix-map={path}=." for path in (folder, *headers)]
        _run([compiler, *_FLAGS, *prefixes, *(f"-I{path}" for path in headers), "-c", unit, "-o", code])
        _check_machine(compiler, code.read_bytes(), machine)
        link: list[str | Path] = [compiler, code, "-o", library, f"-Wl,--version-script={exports}"]
        link += [*_against_tvm(compiler, machine, scratch), *_LINK_FLAGS]
        _run(link)
        if any(newest_version(library.read_bytes(), name) > most for name, most in _LIBSTDCXX.items()):
            _run([*link, "-static-libstdc++"])  # so glibc is all that loading has to check
        return library.read_bytes()


def _check_machine(compiler: str, code: bytes, machine: str) -> None:
    if is_foreign(machine) and int.from_bytes(code[18:20], "little") != _ELF_MACHINES[machine]:
        raise BuildError(
            f"{compiler} does not compile for {machine}. Set CXX_{machine.upper()} to a g++ that does."
        )


def _against_tvm(compiler: str, machine: str, scratch: Path) -> list[str | Path]:
    """The wheels here are for this machine. For another, empty libraries put their names in the result."""
    if not is_foreign(machine):
        return ["-Wl,-z,defs", *(_package(name) / "lib" / file for name, file in _TVM_LIBRARIES.items())]
    stubs = [scratch / file for file in _TVM_LIBRARIES.values()]
    for stub in stubs:
        _run([compiler, "-shared", "-nostdlib", f"-Wl,-soname,{stub.name}", "-xc++", os.devnull, "-o", stub])
    return ["-Wl,--push-state,--no-as-needed", *stubs, "-Wl,--pop-state"]


def _run(command: Sequence[str | Path]) -> str:
    with scratch_folder() as folder:
        env = temporary_files_in(folder)
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, env=env)
    if done.returncode:
        raise BuildError(
            f"{command[0]} cannot compile the device runtime, which needs C++17 (g++ 9 or later; set CXX "
            f"to choose one):\n{done.stderr.strip()[-4000:]}"
        )
    return done.stdout
