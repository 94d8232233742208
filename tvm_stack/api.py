"""`build` and `load`. Each imports its own side when called, so loading never imports the compiler."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_stack.engine.settings import MAX_BATCH, EngineSettings
from tvm_stack.errors import BuildError

if TYPE_CHECKING:
    from tvm_stack.engine.model import LanguageModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PathLike = str | os.PathLike[str]


def build(
    model: PathLike = DEFAULT_MODEL,
    targets: str | Sequence[str] | None = None,
    quant: str | None = None,
    *,
    kv: str | None = None,
    output: PathLike | None = None,
    dump: PathLike | None = None,
    progress: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    lora: PathLike | None = None,
    rope_scaling: str | Mapping[str, object] | None = None,
) -> Path:
    """Compile a Hugging Face id or folder, or add targets to an artifact. Returns the artifact's folder.

    The defaults are this machine's devices, q8 weights, and a folder under ./artifacts.
    """
    from tvm_stack.artifact.reader import looks_like_artifact, read_manifest
    from tvm_stack.artifact.writer import check_output
    from tvm_stack.compiler.options import build_options
    from tvm_stack.compiler.progress import Progress
    from tvm_stack.frontend.hub import SourceOptions, locate

    if os.environ.get("TVM_USE_RUNTIME_LIB") == "1":
        raise BuildError("TVM_USE_RUNTIME_LIB=1 turns off TVM's compiler, which building needs. Unset it.")
    path, shown = Path(model).expanduser(), Progress(progress)
    folder = None if output is None else Path(output).expanduser()
    if folder:
        check_output(folder)
        if dump is not None and Path(dump).expanduser().resolve().is_relative_to(folder.resolve()):
            raise BuildError(f"The dump folder {dump} is inside the output. Put it elsewhere.")
    if looks_like_artifact(path):
        manifest = read_manifest(path)
        options = build_options(targets, quant or manifest.quant, kv, dump)
        if options.quant != manifest.quant or (kv and options.kv_dtype != manifest.model.kv_dtype):
            raise BuildError(
                f"{path} has {manifest.quant} weights and a {manifest.model.kv_dtype} KV cache. "
                "For other formats, build from the source model."
            )
        from tvm_stack.compiler.build import add_targets

        add_targets(path, options, folder or path, shown)
        return folder or path
    options = replace(build_options(targets, quant or "q8", kv, dump), quant_given=bool(quant))
    scaling = json.dumps(dict(rope_scaling)) if isinstance(rope_scaling, Mapping) else rope_scaling
    reading = SourceOptions(trust_remote_code, None if lora is None else os.fspath(lora), scaling)
    location = locate(os.fspath(model), revision, reading)
    name = "-".join(
        [
            location.name,
            options.quant,
            *([f"kv{kv}"] if kv else []),
            *(Path(target).stem for target in options.targets),
        ]
    )
    folder = folder or Path("artifacts", re.sub(r"[^\w.+-]+", "_", name))
    with shown.stage("Loading the compiler"):
        from tvm_stack.compiler.build import build_artifact

    build_artifact(location, options, folder, shown)
    return folder


def load(
    path: PathLike,
    device: str = "auto",
    *,
    threads: int | None = None,
    max_context: int | None = None,
    memory: int | str | None = None,
    max_batch: int = MAX_BATCH,
    batch_wait: float = 0,
    step_tokens: int | None = None,
    draft: PathLike | None = None,
    deterministic: bool = False,
) -> "LanguageModel":
    """Check an artifact and put it on a device: auto, cpu, cuda, rocm, vulkan, a target's name, or KIND:N.

    `memory` bounds weights, scratch and KV cache together: bytes, or a size such as "2GB". `batch_wait` is
    in milliseconds. `draft` is "ngram", or the artifact of a smaller model with the same tokenizer.
    `deterministic` makes a GPU give a request the same bits in any batch, as a CPU always does.
    """
    from tvm_stack.artifact.reader import open_artifact
    from tvm_stack.engine.draft_model import ModelDrafter, check_tokenizers
    from tvm_stack.engine.model import LanguageModel
    from tvm_stack.engine.ngram import NgramDrafter
    from tvm_stack.runtime.loader import load_runners

    settings = EngineSettings(max_batch, batch_wait, step_tokens)
    folders = [
        Path(name).expanduser() for name in ([path] if draft is None or draft == "ngram" else [path, draft])
    ]
    artifacts = [(folder, open_artifact(folder)) for folder in folders]
    check_tokenizers(artifacts)
    runner, *small = load_runners(
        artifacts, device, threads, max_context, memory, max_batch, bool(deterministic)
    )
    drafter = ModelDrafter(small[0], runner.vocab_size) if small else NgramDrafter() if draft else None
    folder, manifest = artifacts[0]
    return LanguageModel(runner, manifest.text, folder, manifest.name, settings, drafter)
