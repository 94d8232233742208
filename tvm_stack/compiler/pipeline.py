"""The passes, in order."""

from pathlib import Path

import tvm
from tvm.relax import transform

from tvm_stack.backends.base import Backend
from tvm_stack.compiler.fixed_order import sort_shape_functions
from tvm_stack.compiler.passes.activations import (
    allow_rounding,
    fuse_norm_quantize,
    narrow_activations,
    quantize_activations,
)
from tvm_stack.compiler.passes.chains import chain_kernels
from tvm_stack.compiler.passes.folding import (
    attach_norms,
    attach_page_writes,
    fuse_norm_offset,
    fuse_sandwich,
    share_angles,
)
from tvm_stack.compiler.passes.head_norm import fuse_head_norm
from tvm_stack.compiler.passes.layout import fold_views, rewrite_reshape, split_head
from tvm_stack.compiler.passes.linear import fuse_activation, fuse_qkv, fuse_residual
from tvm_stack.compiler.passes.lower import Lowering
from tvm_stack.compiler.passes.mixing import fuse_mixing
from tvm_stack.compiler.passes.norm import fuse_norm
from tvm_stack.compiler.passes.recurrent import locate_recurrent_heads
from tvm_stack.compiler.passes.result import fold_result
from tvm_stack.compiler.passes.reuse import reuse_views
from tvm_stack.compiler.passes.rope import fuse_rope
from tvm_stack.compiler.references import References
from tvm_stack.kernels.generic.legalize import legalize
from tvm_stack.kernels.gpu.templates import GpuTemplates


def graph_passes() -> list[tvm.transform.Pass]:
    """Lists the passes that serve every target. The artifact stores their result."""
    return [
        transform.CanonicalizeBindings(),
        fuse_norm,
        fuse_qkv,
        fuse_rope,
        locate_recurrent_heads,
        fuse_activation,
        fuse_residual,
        fold_views,
        transform.CanonicalizeBindings(),
        split_head,
    ]


def target_passes(
    backend: Backend, lowering: Lowering, references: References | None = None
) -> list[tvm.transform.Pass]:
    """Lists the passes from the stored graph to one target's kernels and planned memory."""
    templates, on_gpu = backend.templates, backend.requirements.device != "cpu"
    return [
        *([quantize_activations, fuse_norm_quantize] if backend.templates.quantizes_activations else []),
        *([fuse_head_norm] if backend.templates.fuses_head_norms else []),
        *([fold_result, fuse_norm_offset] if on_gpu else []),
        narrow_activations(backend.templates.input_dtype),
        allow_rounding(backend.templates.rounds_to),
        *([share_angles, fuse_sandwich, attach_norms, attach_page_writes] if on_gpu else []),
        lowering.as_pass(),
        *([fuse_mixing] if on_gpu else []),
        # The ops that we do not own.
        legalize(),
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
        transform.FuseTIR(),
        rewrite_reshape,
        transform.DeadCodeElimination(),
        *([references.as_pass()] if references else []),
        *([chain_kernels(templates.gpu, lowering.kernels)] if isinstance(templates, GpuTemplates) else []),
        backend.schedule_defaults(),
        *memory_passes(),
        # A GPU's views stay distinct, since runtime/offload/crossing.py knows a tensor's values by its view.
        *([] if on_gpu else [reuse_views]),
    ]


def memory_passes() -> list[tvm.transform.Pass]:
    return [
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        transform.StaticPlanBlockMemory(),
    ]


def vm_passes() -> list[tvm.transform.Pass]:
    return [
        transform.LowerAllocTensor(),
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        sort_shape_functions,
        transform.AttachGlobalSymbol(),
    ]


class PassRunner:
    """Runs passes, and writes the IR after each into `dump`, numbered in order."""

    def __init__(self, dump: Path | None) -> None:
        self.dump, self._count = dump, 0

    def run(self, mod: tvm.IRModule, passes: list[tvm.transform.Pass]) -> tvm.IRModule:
        for step in passes:
            mod = step(mod)
            self.record(mod, step.info.name)
        return mod

    def record(self, mod: tvm.IRModule, name: str) -> None:
        if self.dump:
            self.dump.mkdir(parents=True, exist_ok=True)
            (self.dump / f"{self._count:02}-{name}.py").write_text(mod.script(), encoding="utf-8")
        self._count += 1
