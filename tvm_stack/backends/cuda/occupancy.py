"""How many warps of a kernel a multiprocessor can hold, by the rules of NVIDIA's occupancy calculator."""

import functools

import msgspec

from tvm_stack.artifact.profiles import data_folder

# These are the same on every chip that CUDA 13 supports.
_WARP = 32
_PARTITIONS = 4  # each has its share of the registers, and holds whole warps
_REGISTER_UNIT = 256  # a warp gets a multiple of this


class Multiprocessor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    shared_reserved: int
    shared_unit: int

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> float:
        """The share of warps that are resident, from 0 to 1. `registers` is one thread's count."""
        warps, most = _round_up(threads, _WARP) // _WARP, self.threads // _WARP
        bounds = [self.blocks, most // warps]
        if warp_registers := _round_up(registers * _WARP, _REGISTER_UNIT):
            bounds.append(self.registers // _PARTITIONS // warp_registers * _PARTITIONS // warps)
        if block_bytes := _round_up(shared_bytes + self.shared_reserved, self.shared_unit):
            bounds.append(self.shared_bytes // block_bytes)
        return min(bounds) * warps / most


@functools.cache
def multiprocessors() -> dict[str, Multiprocessor]:
    """Each chip's limits, keyed by names such as sm_86."""
    path = data_folder("targets") / "cuda" / "multiprocessors.toml"
    return msgspec.toml.decode(path.read_bytes(), type=dict[str, Multiprocessor])


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
