"""Choosing which of an artifact's libraries runs here, and on what."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime import host
from tvm_stack.runtime.drivers import GPU_KINDS, driver

_PROCESS_BYTES = 200_000_000  # TVM, the tokenizer and the server, which load after memory is planned


@dataclass(frozen=True)
class Choice:
    library: Library
    index: int
    passed_over: tuple[str, ...] = ()  # why each better library cannot run

    @property
    def kind(self) -> str:
        return self.library.requires.device

    def free_memory(self) -> int:
        if self.kind == "cpu":
            return max(host.free_memory() - _PROCESS_BYTES, 0)
        return driver(self.kind).free_memory(self.index)

    def load_runtime(self, folder: Path) -> None:
        if self.kind != "cpu":
            runtime = self.library.runtime
            driver(self.kind).load_runtime((folder / runtime).resolve() if runtime else None)


def choose_device(manifest: Manifest, device: str) -> Choice:
    """`device` is auto, a kind of device or a target's name, with an optional :index."""
    parsed = re.fullmatch(r"([\w.-]+)(?::(\d{1,4}))?", device)
    if not parsed:
        raise DeviceError(f"{device!r} is not a device. Use auto, cpu, cuda, cuda:N, or a target's name.")
    name, index = parsed[1], int(parsed[2] or 0)
    ranked = sorted(manifest.libraries, key=_rank)
    candidates = [library for library in ranked if name in ("auto", library.requires.device, library.target)]
    if not candidates:
        raise DeviceError(
            f"The artifact has no library for {name}; it has {', '.join(lib.target for lib in ranked)}. "
            "Choose one of those, or add a target with `tvmstack build ARTIFACT --target NAME`."
        )
    reasons: list[str] = []
    for library in candidates:
        if not (reason := obstacle(library, index)):
            return Choice(library, index, tuple(reasons))
        reasons.append(f"{library.target} ({library.file}): {reason.rstrip('.')}")
    raise DeviceError(
        f"The artifact has no library that runs here as {device}. {'. '.join(reasons)}. "
        "Add one with `tvmstack build ARTIFACT --target cpu`, or choose another --device."
    )


def _rank(library: Library) -> tuple[bool, int, int, bool]:
    """A GPU first, and then the variant that asks the most of its device."""
    needs = library.requires
    return needs.device == "cpu", -len(needs.cpu_flags), -needs.ptx, not library.switches_order


def obstacle(library: Library, index: int = 0) -> str | None:
    """Why the library cannot run on this machine, or None if it can."""
    needs = library.requires
    if (needs.system, needs.machine) != (platform.system(), platform.machine()):
        here = f"{platform.system()} on {platform.machine()}"
        return f"it is for {needs.system} on {needs.machine}, and this is {here}"
    if needs.device in GPU_KINDS:
        return driver(needs.device).obstacle(needs, index)
    if needs.device != "cpu":
        return f"this release has no runtime for {needs.device}"
    if missing := sorted(set(needs.cpu_flags) - host.cpu_flags()):
        return f"this processor lacks {', '.join(missing)}"
    return f"there is no cpu:{index}" if index else None
