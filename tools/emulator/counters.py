"""What each launch asks of memory. For use inside the emulator's process; the results can be pickled."""

import ctypes
from dataclasses import astuple, dataclass

from tools.emulator.toolchain import DRIVER


@dataclass(frozen=True)
class Traffic:
    """Global memory, in bytes of whole 32-byte sectors."""

    read: int = 0  # a sector counts once for each block that touches it
    written: int = 0
    distinct_read: int = 0  # a sector counts once for the launch
    distinct_written: int = 0

    def __add__(self, other):
        return Traffic(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Allocation:
    address: int
    size: int
    traffic: Traffic


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    wavefronts: int  # of shared memory
    bank_conflicts: int  # the wavefronts above one for each phase
    allocations: tuple[Allocation, ...]  # those that it touched, oldest first

    @property
    def traffic(self):
        return sum((allocation.traffic for allocation in self.allocations), Traffic())

    def traffic_at(self, address):
        """Of the whole allocation that holds this address, such as a tensor's `data_ptr()`."""
        return sum((a.traffic for a in self.allocations if 0 <= address - a.address < a.size), Traffic())


def count(function, *arguments):
    """Calls the function, and returns a Launch for each kernel that ran meanwhile, in order."""
    driver = ctypes.CDLL(DRIVER)
    driver.emulator_stop_counting.restype = ctypes.c_char_p
    driver.emulator_start_counting()
    try:
        function(*arguments)
    finally:
        report = driver.emulator_stop_counting().decode()
    return [_parse(line) for line in report.splitlines()]


def _parse(line):
    kernel, _, rest = line.partition(" ")
    head, *rows = (tuple(map(int, part.split())) for part in rest.split(";"))
    allocations = tuple(Allocation(address, size, Traffic(*counts)) for address, size, *counts in rows)
    return Launch(kernel, head[:3], head[3:6], *head[6:], allocations)
