"""Compiles the files of LLVM IR in this folder."""

import functools
from pathlib import Path
from string import Template

import tvm

from tvm_stack.support.scratch import scratch_folder


@functools.cache
def assembled(name: str, machine: str, **values: object) -> tvm.runtime.Module:
    """NAME.ll for any processor of that architecture, with the `values` in place of their $names."""
    source = Template(Path(__file__).with_name(f"{name}.ll").read_text()).substitute(values)
    with scratch_folder() as folder:
        path = folder / f"{name}.ll"
        # The name keeps the folder's out of the library.
        path.write_text(
            f'source_filename = "{name}"\ntarget triple = "{machine}-unknown-linux-gnu"\n{source}'
        )
        return tvm.runtime.load_module(str(path))
