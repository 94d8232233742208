"""What this machine has: processor features, usable cores and free memory, within its cgroup's limits."""

import ctypes
import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from tvm_stack.errors import DeviceError

_MOST_THREADS = 1024
_PROCESSOR_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
# Linux's names for the bits of AT_HWCAP and AT_HWCAP2 on aarch64, from the lowest.
_ARM_CAPABILITIES = {
    16: "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt fcma lrcpc "
    "dcpop sha3 sm3 sm4 asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs sb paca pacg",
    26: "dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm svef32mm svef64mm "
    "svebf16 i8mm bf16 dgh rng bti mte ecv afp rpres mte3 sme",
}


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Flags have /proc/cpuinfo's names. Under an emulator that file may be the host's, so on Arm the
    process's auxiliary vector overrules it."""
    if platform.machine() != "aarch64":
        return _listed_flags("flags", "Features")
    flags = set(_listed_flags("Features"))
    for entry, names in _ARM_CAPABILITIES.items():
        bits = _auxiliary_value(entry)
        flags -= set(names.split())
        flags |= {name for bit, name in enumerate(names.split()) if bits >> bit & 1}
    return frozenset(flags)


def _listed_flags(*titles: str) -> frozenset[str]:
    for line in system_file(Path("/proc/cpuinfo")).splitlines():
        name, _, flags = line.partition(":")
        if name.strip() in titles:
            return frozenset(flags.split())
    return frozenset()


def _auxiliary_value(entry: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(entry))


@functools.cache
def processor_name() -> str:
    """A virtual machine's model name may stand for several generations, so the numbers count too."""
    fields = [line.partition(":") for line in system_file(Path("/proc/cpuinfo")).splitlines()]
    values = {(name.strip(), value.strip()) for name, _, value in fields}
    found = [value for field in _PROCESSOR_FIELDS for name, value in sorted(values) if name == field]
    return " ".join(found) or platform.machine()


def last_level_cache() -> int:
    """The bytes of all its instances together, or 0 where the system does not say."""
    sizes: dict[str, dict[str, int]] = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*"):
        try:
            level, cores, size = ((cache / name).read_text() for name in ("level", "shared_cpu_list", "size"))
            sizes.setdefault(level, {})[cores] = int(size.strip().removesuffix("K")) * 1024
        except (OSError, ValueError):
            continue
    return sum(sizes[max(sizes)].values()) if sizes else 0


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        words = (
            system_file(group / "cpu.max")
            or system_file(group / "cpu.cfs_quota_us") + system_file(group / "cpu.cfs_period_us")
        ).split()
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, max(math.ceil(int(words[0]) / int(words[1])), 1))
    return cores


def total_memory() -> int:
    """Bytes that Linux has, whatever the cgroup's limit."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def free_memory() -> int:
    """Bytes, counting file caches as free."""
    available = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    free = available or total_memory()
    for group in _cgroups("memory"):
        limit = (system_file(group / "memory.max") or system_file(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            used = _field(group / "memory.stat", "anon") or _field(group / "memory.stat", "total_rss")
            free = min(free, int(limit) - used)
    return max(free, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 2 or 1."""
    for line in system_file(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (Path("/sys/fs/cgroup", controllers, folder) for folder in (own, *own.parents))


def _field(path: Path, name: str) -> int:
    lines = (line.split() for line in system_file(path).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [name]), 0)


def system_file(path: Path) -> str:
    """The file's text, which is empty if this system lacks the file or keeps it from us."""
    try:
        return path.read_text()
    except OSError:
        return ""


def thread_count(asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= _MOST_THREADS:
        raise DeviceError(f"{asked} threads were asked for; choose 1 to {_MOST_THREADS}.")
    return asked or usable_cores()
