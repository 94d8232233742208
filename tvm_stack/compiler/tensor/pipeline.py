"""A tensor model's passes, in order."""

from functools import partial

import tvm
from tvm.relax import transform

from tvm_stack.artifact.profiles import CpuProfile
from tvm_stack.backends.base import Backend
from tvm_stack.compiler.passes.activations import fuse_norm_quantize, narrow_activations, quantize_activations
from tvm_stack.compiler.passes.reuse import reuse_views
from tvm_stack.compiler.pipeline import memory_passes
from tvm_stack.compiler.tensor import attention, conv, cpu, epilogue, masks, matmul, norm, packing, simplify
from tvm_stack.compiler.tensor.lower import TensorLowering
from tvm_stack.compiler.tensor.rounding import round_attention
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.ir.tensor_graph import rewrite_pass, tensor_pass
from tvm_stack.kernels.generic.legalize import legalize


def graph_passes(constants: Constants) -> list[tvm.transform.Pass]:
    """Lists the passes that serve every target. Their result is at f32, and `constants` has its weights."""
    return [
        transform.CanonicalizeBindings(),
        rewrite_pass("Simplify", simplify.fold, simplify.batch_norm, simplify.widen),
        rewrite_pass("FoldMasks", masks.fold_integers, masks.fold_choices),
        transform.EliminateCommonSubexpr(),
        rewrite_pass("Fold", simplify.fold),
        rewrite_pass("FuseAttention", attention.fuse_attention, attention.relax_attention),
        rewrite_pass("NarrowBias", masks.narrow_bias),
        rewrite_pass("FuseNorm", norm.relax_norm, norm.spelled_norm),
        rewrite_pass(
            "OwnMatmuls", *(partial(f, constants) for f in (matmul.matmul, matmul.lookup, conv.convolution))
        ),
        tensor_pass("KeepChannelsLast", conv.keep_channels_last),
        rewrite_pass("FoldMoves", simplify.free_transposes, simplify.fold),
        rewrite_pass("FoldAffine", partial(epilogue.fold_affine, constants)),
        rewrite_pass("FuseQKV", partial(attention.fuse_qkv, constants)),
        tensor_pass("FuseActivation", partial(epilogue.fuse_activations, constants)),
        rewrite_pass("FuseResidual", epilogue.fuse_residual),
        rewrite_pass("FoldMoves", simplify.fold),
        transform.EliminateCommonSubexpr(),
        rewrite_pass("StoreConstants", constants.store_rest),
    ]


def cpu_passes(profile: CpuProfile) -> list[tvm.transform.Pass]:
    """Lists the passes that come before `target_passes` on a CPU."""
    return [
        tensor_pass("FuseAfterResidual", cpu.fuse_after_residuals),
        rewrite_pass("Winograd", partial(cpu.winograd, profile)),
        packing.add_packed,
    ]


def target_passes(backend: Backend, lowering: TensorLowering) -> list[tvm.transform.Pass]:
    """Lists the passes from the stored graph to one target's kernels and planned memory."""
    return [
        *([quantize_activations, fuse_norm_quantize] if backend.templates.quantizes_activations else []),
        round_attention(backend.templates.attention_dtype),
        narrow_activations(backend.templates.input_dtype),
        lowering.as_pass(),
        # The ops that we do not own. A reshape stays a view.
        legalize(skip_ops=["relax.reshape"]),
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.DeadCodeElimination(),
        backend.schedule_defaults(),
        *memory_passes(),
        *([reuse_views] if backend.requirements.device == "cpu" else []),
    ]
