"""Compiles `threads.ll`, the thread pool that goes into each CPU library."""

import tvm

from tvm_stack.backends.cpu.assembly import assembled

_SHARE = 16  # chunks of a loop for each thread
_MACHINES = {
    "x86_64": {"futex": 202, "pause": "@llvm.x86.sse2.pause()"},
    "aarch64": {"futex": 98, "pause": "@llvm.aarch64.isb(i32 15)"},
}


def thread_pool(machine: str) -> tvm.runtime.Module:
    return assembled("threads", machine, share=_SHARE, **_MACHINES[machine])
