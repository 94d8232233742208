"""The self-test's references for ops that we do not own: the same ops with no schedule, on the host."""

import tvm
from tvm import tirx

from tvm_stack.artifact.manifest import REFERENCE_PREFIX


class References:
    def __init__(self) -> None:
        self.functions: dict[str, tirx.PrimFunc] = {}

    def as_pass(self) -> tvm.transform.Pass:
        """The pass only notes the kernels, and runs before the default schedules."""

        def note(mod: tvm.IRModule, _: object) -> tvm.IRModule:
            for variable, function in mod.functions_items():
                if isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled", False):
                    self.functions[str(variable.name_hint)] = function
            return mod

        return tvm.transform.module_pass(note, opt_level=0, name="NoteReferences")

    def add_to(self, library: tvm.runtime.Module, target: tvm.target.Target) -> None:
        if not self.functions:
            return
        host = tvm.target.Target({**(target.host or target).export(), "opt-level": 1})
        named = {REFERENCE_PREFIX + name: function for name, function in self.functions.items()}
        mod = tvm.IRModule(
            {name: function.with_attr("global_symbol", name) for name, function in named.items()}
        )
        library.import_module(tirx.build(mod, host, pipeline="s_tir"))
