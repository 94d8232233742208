"""The kernels to time: those of the models' own libraries, at the sizes of a step."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from benchmarks.gpu_kit.contents import Case, Effort, Kernel
from benchmarks.gpu_kit.libraries import signature
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.compiler.library import make_backend
from tvm_stack.kernels.ops import AnyOp, Attention, Linear
from tvm_stack.profiles import Profile


def layer_kernels(folder: Path, model: str, profile: Profile) -> dict[str, Kernel]:
    """The matmuls and the attention of a layer, with whatever the compiler has fused into them."""
    manifest, templates = read_manifest(folder / model), make_backend(profile).templates
    (library,) = (library for library in manifest.libraries if library.target == profile.name)
    found: dict[str, Kernel] = {}
    for symbol, spec in library.kernel_specs:
        op = msgspec.json.decode(spec, type=AnyOp) if spec else None
        if isinstance(op, Linear) and op.matrix.rows != manifest.model.vocab_size:
            name = f"linear/{op.matrix.format.name}/{op.matrix.rows}x{op.matrix.columns}"
        elif isinstance(op, Attention) and symbol.startswith("attention"):
            name = "attention/f16"
        else:
            continue
        if name not in found:
            function = templates.linear(op) if isinstance(op, Linear) else templates.attention(op)
            found[name] = Kernel(f"{model}/{library.file}", symbol, signature(function), op)
    return found


def timed_cases(kernels: Iterable[str], effort: Effort) -> list[Case]:
    """The most telling come first."""
    cases = []
    for kernel in kernels:
        template, _, rest = kernel.partition("/")
        if template == "linear":
            form, shape = rest.split("/")
            counts = effort.prompt, *effort.batches
            cases += [Case(f"linear/{form}/{tokens}/{shape}", kernel, tokens) for tokens in counts]
        elif template == "attention":
            prompt, context = effort.prompt, effort.long_context
            cases.append(Case(f"{kernel}/prefill/{prompt}", kernel, prompt, 1, prompt))
            cases += [Case(f"{kernel}/decode-{n}/{context}", kernel, 1, n, context) for n in effort.batches]
    return sorted(cases, key=lambda case: ("/f16" not in case.kernel, case.tokens != effort.prompt))
