"""Making each view of planned memory once, and not again in every layer."""

import tvm
import tvm_ffi
from tvm import relax

from tvm_stack.ir.calls import operator_name

_VIEWS = ("memory.alloc_tensor", "reshape")


@tvm.transform.module_pass(opt_level=0, name="ReuseViews")
def reuse_views(mod: tvm.IRModule, _: object) -> tvm.IRModule:
    """Each costs the VM three calls, which in decode add up to more than the small kernels take."""
    canonicalize = relax.transform.CanonicalizeBindings()
    mod = canonicalize(mod).clone()
    mod.update({name: _reused(f) for name, f in mod.functions.items() if isinstance(f, relax.Function)})
    return canonicalize(mod)


def _reused(function: relax.Function) -> relax.Function:
    made: dict[int, relax.VarBinding] = {}

    def reuse(binding: relax.Binding) -> relax.Binding:
        call = binding.value
        if not isinstance(binding, relax.VarBinding) or operator_name(call) not in _VIEWS:
            return binding
        first = made.setdefault(hash((call.args[0], tvm_ffi.structural_hash(call))), binding)
        same = first is not binding and tvm_ffi.structural_equal(first.value, call)
        return relax.VarBinding(binding.var, first.var) if same else binding

    blocks = [relax.BindingBlock(list(map(reuse, block.bindings))) for block in function.body.blocks]
    body = relax.SeqExpr(blocks, function.body.body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
