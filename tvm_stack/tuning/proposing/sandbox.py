"""The process that runs proposed code, under bubblewrap: no network, no home, no weights, bounded memory.

Its errors go to the endpoint, so it must be able to read nothing that may not go there.
"""

import contextlib
import io
import os
import pickle
import resource
import shutil
import site
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from tvm_stack.artifact.profiles import data_folder
from tvm_stack.compiler.tuned.store import VARIABLE
from tvm_stack.errors import BuildError
from tvm_stack.measure.subjects import Bucket
from tvm_stack.measure.verdict import Failure, Rejected
from tvm_stack.measure.worker import Doing, OutOfTime, Worker
from tvm_stack.support.children import Child

if TYPE_CHECKING:
    from tvm_stack.tuning.bench import Setting

MEMORY_BYTES = 8 * 2**30
_FILE_BYTES, _REPLY_BYTES = 2**29, 2**27  # the first is also the size of its /tmp
_WATCH_SECONDS = 0.25
_SYSTEM = "/usr /bin /sbin /lib /lib64 /etc/alternatives /etc/ld.so.cache /sys/devices/system /sys/fs/cgroup"
_GPU_FOLDERS = "/sys /etc/vulkan /opt/rocm"
_GPU_DEVICES = "nvidia*", "kfd", "dri"
_TOOL_FOLDERS = "VULKAN_SDK", "ROCM_PATH"  # the variables that name them
_KEPT = ("PATH", "CXX", "LD_LIBRARY_PATH", "VK_", "HSA_", *_TOOL_FOLDERS)  # how their names start
_Seconds = Annotated[float, msgspec.Meta(gt=0, lt=1e6)]
_ANSWERS: dict[str, Any] = {
    "survey": dict[Bucket, _Seconds],
    "write": dict[str, str],
    "check": None,
    "time": dict[str, Annotated[list[tuple[_Seconds, _Seconds]], msgspec.Meta(min_length=1)]],
}


def find_bubblewrap() -> str:
    """Raises unless it is there, and may make its namespaces."""
    remedy = "Proposed code is untrusted, and runs only there."
    if not (path := shutil.which("bwrap")):
        raise BuildError(f"--propose needs bubblewrap. {remedy} Run `apt-get install bubblewrap`.")
    command = [*_walls(path, [], []), "/bin/true"]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise BuildError(
            f"bubblewrap cannot make a sandbox here ({done.stderr.strip()[:200]}). {remedy} "
            "Install version 0.7 or later, and allow user namespaces."
        )
    return path


def _walls(bubblewrap: str, readable: list[Path], devices: list[Path]) -> list[str]:
    words = [bubblewrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += ["--proc", "/proc", "--dev", "/dev", "--size", str(_FILE_BYTES), "--tmpfs", "/tmp"]
    for path in dict.fromkeys([*_SYSTEM.split(), *map(str, readable)]):
        words += ["--ro-bind-try", path, path]
    for path in map(str, devices):
        words += ["--dev-bind", path, path]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


class SandboxedWorker(Worker):
    """Calls the methods of `CompilingBench`. `records` is the folder of the proposals and their kernels."""

    def __init__(self, bubblewrap: str, setting: "Setting", patience: float, records: Path) -> None:
        super().__init__(f"{__name__}:limited_bench", setting, MEMORY_BYTES, patience=patience)
        self._bubblewrap, self._setting, self._records = bubblewrap, setting, records
        self._ended_for: Exception | None = None

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        """A proposal's Python gets a process of its own, or it could change the gate and the clock."""
        with contextlib.ExitStack() as stack:
            worker = self
            if method == "write":
                worker = SandboxedWorker(self._bubblewrap, self._setting, self.patience, self._records)
                worker.deadline = self.deadline
                stack.callback(worker.close)
            answer = Worker.ask(worker, method, *arguments, patience=patience)
        try:
            return msgspec.convert(answer, _ANSWERS[method])
        except msgspec.ValidationError:
            self.close()
            raise _forged() from None

    def _spawn(self, descriptor: int) -> Child:
        on_gpu = self._setting.choice.kind != "cpu"
        devices = [path for pattern in _GPU_DEVICES * on_gpu for path in Path("/dev").glob(pattern)]
        walls = _walls(
            self._bubblewrap, [*self._readable(), *map(Path, _GPU_FOLDERS.split() * on_gpu)], devices
        )
        kept = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_KEPT) or name.endswith("_VISIBLE_DEVICES")
        }
        own = {"HOME": "/tmp", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1", VARIABLE: str(self._records)}
        process = self._child(descriptor, walls, parent=1, environment=kept | own)
        self._ended_for, closed = None, threading.Event()
        self._cleanup.callback(closed.set)
        threading.Thread(target=self._watch, args=(process, closed), daemon=True).start()
        return process

    def _readable(self) -> list[Path]:
        """Not all of sys.path, which may hold the working folder. Of the artifact, only one library."""
        setting = self._setting
        paths = [sys.prefix, sys.base_prefix, site.getusersitepackages(), str(Path(__file__).parents[2])]
        paths += filter(None, map(os.environ.get, _TOOL_FOLDERS))
        found = [*map(Path, paths), data_folder("targets"), data_folder("schedules")]
        for private in (Path.home().resolve(), setting.artifact.resolve()):
            if holder := next((path for path in found if private.is_relative_to(path.resolve())), None):
                raise BuildError(
                    f"Proposed code must read {holder}, and must not read {private}, which is within it. "
                    "Move one of them."
                )
        library = (setting.artifact / name for name in setting.choice.library.files)
        return [*found, Path(setting.profile.schedule).absolute(), self._records, *library]

    def _watch(self, process: Child, closed: threading.Event) -> None:
        """A process's limit covers neither its children nor shared memory, and half a reply would block."""
        while not closed.wait(_WATCH_SECONDS):
            if sum(_resident_bytes(process.pid)) > MEMORY_BYTES:
                self._ended_for = Rejected("killed", f"it took over {MEMORY_BYTES / 2**30:g} GiB of memory")
            elif time.monotonic() > self.deadline + 1:
                self._ended_for = OutOfTime()
            if self._ended_for and not closed.is_set():
                process.kill()
                return

    def _take(self) -> Any:
        try:
            reply = _Guarded(io.BytesIO(self._pipe.recv_bytes(_REPLY_BYTES))).load()
            if isinstance(reply, Rejected):
                status = msgspec.convert(reply.status, Literal["same", Failure])
                return Rejected(status, msgspec.convert(reply.detail, str)[:2000])
            return reply
        except (EOFError, OSError):
            raise
        except Exception:  # made-up bytes can raise anything
            return _forged()

    def _cause_of_death(self) -> Exception:
        assert self._process
        self._process.end(patience=5)
        if (status := self._process.returncode or 0) > 128:  # as bubblewrap reports a signal
            self._process.returncode = 128 - status
        return self._ended_for or super()._cause_of_death()


class _Guarded(pickle.Unpickler):
    """A pickle can call any function that it may name."""

    def find_class(self, module: str, name: str) -> Any:
        return {(each.__module__, each.__name__): each for each in (Bucket, Doing, Rejected)}[module, name]


def _forged() -> Rejected:
    return Rejected("crashed", "its process gave an answer that the gate never gives")


def _resident_bytes(root: int) -> Iterator[int]:
    """Those of a process and of each of its descendants."""
    waiting = [str(root)]
    while waiting:
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            folder = Path("/proc", waiting.pop())
            yield int((folder / "statm").read_text().split()[1]) * resource.getpagesize()
            for listed in folder.glob("task/*/children"):
                waiting += listed.read_text().split()


def limited_bench(setting: "Setting", memory: int) -> object:
    """Runs within the sandbox, which has no right to raise these limits again."""
    from tvm_stack.tuning.bench import CompilingBench

    for limit, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_FSIZE, _FILE_BYTES)):
        resource.setrlimit(limit, (most, most))
    return CompilingBench(setting, Path("/tmp"))
