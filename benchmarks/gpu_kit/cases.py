"""The kernels to time: those of the models' own libraries, at the sizes of a step."""

from collections.abc import Iterable
from pathlib import Path

import tvm

from benchmarks.gpu_kit.contents import Case, Effort, Kernel
from benchmarks.gpu_kit.libraries import signature
from tvm_stack.artifact.manifest import GRAPH_FILE
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.compiler.library import make_backend
from tvm_stack.compiler.passes.lower import Lowering
from tvm_stack.compiler.pipeline import target_passes
from tvm_stack.kernels.ops import Linear
from tvm_stack.profiles import Profile


def layer_kernels(folder: Path, model: str, profile: Profile) -> dict[str, Kernel]:
    """The matmuls and the attention of a layer, with whatever the compiler has fused into them."""
    manifest, backend = read_manifest(folder / model), make_backend(profile)
    (library,) = (library for library in manifest.libraries if library.target == profile.name)
    graph = tvm.ir.load_json((folder / model / GRAPH_FILE).read_text(encoding="utf-8"))
    lowering = Lowering(profile, backend.templates)
    with backend.target:
        for step in target_passes(backend, lowering):
            graph = step(graph)
            if lowering._kernels:
                break
    found: dict[str, Kernel] = {}
    for (template, op), (variable, function) in lowering._kernels.items():
        if isinstance(op, Linear) and op.matrix.rows != manifest.model.vocab_size:
            name = f"linear/{op.matrix.format.name}/{op.matrix.rows}x{op.matrix.columns}"
        elif template == "attention":
            name = "attention/f16"
        else:
            continue
        found.setdefault(
            name, Kernel(f"{model}/{library.file}", str(variable.name_hint), signature(function), op)
        )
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
