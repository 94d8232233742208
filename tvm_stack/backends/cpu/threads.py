"""Compiles `threads.ll`, the thread pool that goes into each CPU library."""

import functools
from pathlib import Path
from string import Template

import tvm

from tvm_stack.support.scratch import scratch_folder

_SHARE = 16  # chunks of a loop for each thread
_MACHINES = {
    "x86_64": {"futex": 202, "pause": "@llvm.x86.sse2.pause()"},
    "aarch64": {"futex": 98, "pause": "@llvm.aarch64.isb(i32 15)"},
}


@functools.cache
def thread_pool(machine: str) -> tvm.runtime.Module:
    source = Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        _MACHINES[machine], share=_SHARE
    )
    with scratch_folder() as folder:
        path = folder / "threads.ll"
        # The name keeps the folder's out of the library.
        path.write_text(
            f'source_filename = "threads"\ntarget triple = "{machine}-unknown-linux-gnu"\n{source}'
        )
        return tvm.runtime.load_module(str(path))
