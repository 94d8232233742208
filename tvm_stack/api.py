"""`build`, `load`, `tune` and `bundle`. Each imports its side when called: loading imports no compiler."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tvm_stack.artifact.keys import Keys, Trust, trusted_keys
from tvm_stack.artifact.watch import watching
from tvm_stack.bundling.layout import refuse_in_bundle, running_bundle
from tvm_stack.engine.media.limits import LimitKeywords, MediaLimits
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import BuildError, RequestError, TrustError, TvmStackError

if TYPE_CHECKING:
    import torch

    from tvm_stack.autotune.tune_options import TuneOptions
    from tvm_stack.autotune.tune_report import TuneReport
    from tvm_stack.frontend.tasks import Task
    from tvm_stack.runtime.options import LoadOptions
    from tvm_stack.support.progress import Progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PathLike = str | os.PathLike[str]


def build(
    model: "PathLike | torch.nn.Module | torch.export.ExportedProgram" = DEFAULT_MODEL,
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
    example_inputs: object = None,
    dynamic_shapes: object = None,
    keep: str | Sequence[str] | Mapping[str, str] | None = None,
    size: int | str | None = None,
    calibrate: PathLike | bool | None = None,
    calibration_tokens: int | None = None,
    tensor_parallel: int | None = None,
    variants: str | None = None,
    draft_head: PathLike | None = None,
    language_model_only: bool = False,
    task: "Task | None" = None,
    trust: Trust | None = None,
) -> Path:
    """Compile a model, or add targets to an artifact. Returns the artifact's folder.

    `model` is a Hugging Face id or folder; a GGUF, ONNX, .pt2 or TorchScript file; or a PyTorch module, which
    needs `example_inputs`: a tensor, a tuple of arguments, a dict of keyword arguments, or an .npz file.
    `dynamic_shapes` is as for `torch.export`; False fixes every size.
    `task` is "generate", "embed", "rerank", or "tensor" for one forward pass; by default its files say.

    For a language model, `keep` gives some matrices other formats, as in ["o_proj=q8"] or {"o_proj": "q8"}.
    `size`, such as "250MB", is the most that the artifact may take: what loses most at q4 is raised to q8.
    `calibrate` is a text file to fit the rounding to, True for a text that the model writes, or False for
    none; by default q4 takes a short text of the model's. `trust` is as for `load`, for an artifact.
    `tensor_parallel` splits it among that many devices. `variants` is "none", "few" or "many": how many
    forms of each matmul and attention kernel a library carries, for its device to choose from.
    `draft_head` is the folder or id of an EAGLE head, to guess tokens in the place of the checkpoint's own
    multi-token prediction head. "none" leaves that out.
    `language_model_only` leaves out the towers that read pictures and sound.

    The defaults are this machine's devices, q8 weights for a language model and f32 for any other, and a
    folder under ./artifacts. Without `targets`, an artifact that `output` replaces keeps its own too.
    """
    refuse_in_bundle("Building")
    from tvm_stack.artifact.reader import looks_like_artifact
    from tvm_stack.artifact.writer import check_output
    from tvm_stack.building.options import build_options, rank_option
    from tvm_stack.checkpoints.hub import Location, SourceOptions
    from tvm_stack.frontend.kinds import identify, refuse_options
    from tvm_stack.quant.recipe import read_recipe
    from tvm_stack.support.progress import Progress
    from tvm_stack.support.staging import recover

    if os.environ.get("TVM_USE_RUNTIME_LIB") == "1":
        raise BuildError("TVM_USE_RUNTIME_LIB=1 turns off TVM's compiler, which building needs. Unset it.")
    _check_switches(
        BuildError,
        progress=progress,
        trust_remote_code=trust_remote_code,
        language_model_only=language_model_only,
    )
    names = {"quant": quant, "variants": variants, "output": output, "dump": dump, "revision": revision}
    names |= {"draft-head": draft_head}
    for name, value in (names | {"lora": lora, "rope-scaling": rope_scaling, "calibrate": calibrate}).items():
        if isinstance(value, str) and not value:  # as from a shell variable that was never set
            raise BuildError(f"--{name} is empty. Give it a value, or leave it out.")
    shown, folder = Progress(progress), None if output is None else Path(output).expanduser()
    if folder:
        check_output(folder)
        if dump is not None and Path(dump).expanduser().resolve().is_relative_to(folder.resolve()):
            raise BuildError(f"The dump folder {dump} is inside the output. Put it elsewhere.")
    tensor_options = {"example_inputs": example_inputs, "dynamic_shapes": dynamic_shapes}
    language_options = {"lora": lora, "rope_scaling": rope_scaling, "keep": keep or None, "size": size}
    language_options |= {"calibrate": calibrate or None, "calibration_tokens": calibration_tokens}
    language_options |= {"draft_head": draft_head, "language_model_only": language_model_only or None}
    ranks = rank_option(tensor_parallel, size)
    language_options |= {"tensor_parallel": ranks if ranks > 1 else None}
    if isinstance(model, str | os.PathLike):
        recover(Path(model).expanduser())
    if isinstance(model, str | os.PathLike) and looks_like_artifact(path := Path(model).expanduser()):
        refuse_options(
            f"{path} is an artifact", revision=revision, task=task, **tensor_options, **language_options
        )
        targets = targets or _default_targets(
            None if folder and folder.resolve() == path.resolve() else folder, shown
        )
        _add_targets(path, targets, quant, kv, dump, variants, folder or path, shown, trusted_keys(trust))
        return folder or path
    if trust is not None:
        raise TrustError(
            "--trust checks an artifact's signature, and this is a source model, which has none. "
            "Leave it out, and sign the result with `tvmstack sign`."
        )
    recipe = read_recipe(keep, size, calibrate, calibration_tokens)
    if size is not None:
        if quant not in (None, "q4"):
            raise BuildError(
                f"--size chooses between q4 and q8, so --quant {quant} does not apply. Leave it out."
            )
        quant = "q4"
    options = replace(
        build_options(targets or _default_targets(folder, shown), quant or "q8", kv, dump, variants),
        quant_given=bool(quant),
        recipe=recipe,
        ranks=ranks,
        language_model_only=bool(language_model_only),
        draft_head=None if draft_head is None else os.fspath(draft_head),
    )
    scaling = json.dumps(dict(rope_scaling)) if isinstance(rope_scaling, Mapping) else rope_scaling
    reading = SourceOptions(trust_remote_code, None if lora is None else os.fspath(lora), scaling)
    found = identify(model, revision, reading, example_inputs, dynamic_shapes, task)
    if isinstance(found, Location):
        refuse_options(f"{found.name} is a language model", **tensor_options)
    else:
        refuse_options(f"{found.name} is a tensor model", kv=kv, **language_options)
        options = replace(options, quant=quant or "f32", task=task)
    words = [
        found.name,
        *([task] if task else []),
        *(["text"] if language_model_only else []),
        *([] if not quant and isinstance(found, Location) and found.may_be_quantized else [options.quant]),
        *recipe.words,
        *([f"tp{ranks}"] if ranks > 1 else []),
        *([f"kv{kv}"] if kv else []),
        *(Path(t).stem for t in options.targets),
    ]
    folder = folder or Path("artifacts", re.sub(r"[^\w.+-]+", "_", "-".join(words)))
    if isinstance(found, Location):
        with shown.stage("Loading the compiler"):
            from tvm_stack.building.language import build_artifact
        build_artifact(found, options, folder, shown)
    else:
        with shown.stage("Loading the compiler"):
            from tvm_stack.building.tensor.driver import build_tensor_artifact
        build_tensor_artifact(found.name, found.read, options, folder, shown)
    return folder


def _check_switches(kind: type[TvmStackError], **switches: object) -> None:
    """A text such as "false" would count as true."""
    for name, value in switches.items():
        if value not in (True, False, None):
            raise kind(f"`{name}` is {value!r:.40}, and must be True or False.")


def _default_targets(output: Path | None, progress: "Progress") -> list[str]:
    """Lists this machine's targets and those of the artifact that the build replaces, so none is lost."""
    from tvm_stack.artifact.profiles import resolve_target
    from tvm_stack.artifact.rebuilding import target_names
    from tvm_stack.artifact.writer import earlier_targets
    from tvm_stack.machine import default_targets

    targets = default_targets()
    here = {profile.name for target in targets for profile in resolve_target(target)}
    others = target_names([name for name in earlier_targets(output) if name not in here]) if output else []
    if own := [name.removesuffix(".toml") for name in others if name.endswith(".toml")]:
        raise BuildError(
            f"{output} has a library for {own[0]}, which is not a shipped profile, and this build would drop "
            "it. Name each target to keep with --target, and that one by its file."
        )
    if others:
        progress.note(f"{output} has libraries for {', '.join(others)}, which are built again too.")
    return [*targets, *others]


def _add_targets(
    path: Path,
    targets: str | Sequence[str] | None,
    quant: str | None,
    kv: str | None,
    dump: PathLike | None,
    variants: str | None,
    output: Path,
    progress: "Progress",
    keys: Keys | None,
) -> None:
    from tvm_stack.artifact.reader import open_artifact, read_manifest
    from tvm_stack.artifact.rebuilding import variant_level
    from tvm_stack.building.options import build_options

    manifest = open_artifact(path, keys) if keys else read_manifest(path)
    # The stored graph has the weights' formats, which may be a checkpoint's own and no choice of --quant.
    options = replace(build_options(targets, "q8", kv, dump, variants), quant=quant or manifest.quant)
    kv_dtype = manifest.model.kv_dtype if manifest.generates else None
    if options.quant != manifest.quant or (kv and options.kv_dtype != kv_dtype):
        raise BuildError(
            f"{path} has {manifest.quant} weights and {f'a {kv_dtype}' if kv_dtype else 'no'} KV cache. "
            "For other formats, build from the source model."
        )
    if variants is None:  # as the libraries that are replaced have, or else the others
        names = {profile.name for profile in options.profiles}
        level = variant_level([library for library in manifest.libraries if library.target in names])
        options = replace(options, variants=level or variant_level(manifest.libraries) or options.variants)
    from tvm_stack.building.targets import add_targets

    add_targets(path, options, output, progress, manifest if keys else None)


def load(
    path: PathLike | Sequence[PathLike],
    device: str = "auto",
    *,
    threads: int | None = None,
    max_context: int | None = None,
    memory: int | str | None = None,
    cpu_offload_gb: float | None = None,
    max_batch: int | None = None,
    batch_wait: float = 0,
    step_tokens: int | None = None,
    max_pause: float | None = None,
    draft: PathLike | None = None,
    pooling: str | None = None,
    chat_template: PathLike | None = None,
    deterministic: bool = False,
    autotune: bool = True,
    progress: bool = False,
    trust: Trust | None = None,
    **limits: Unpack[LimitKeywords],
) -> Any:
    """Check an artifact and put it on a device: auto, cpu, cuda, rocm, vulkan, a target's name, or KIND:N.

    The result is a `LanguageModel` or a `TensorModel`, whichever the artifact holds. A list of artifacts
    gives a list of models, which share each device's memory and threads, and take the options of their kind.

    `memory` bounds weights, scratch and KV cache together: bytes, or a size such as "2GB". `batch_wait` and
    `max_pause` are in milliseconds. `max_batch`, `step_tokens` and `max_pause` default to the device's own.
    `cpu_offload_gb` is the GiB of weights that a GPU leaves on the host: by default, what it cannot hold.
    `draft` is "none", "grammar", "ngram" (a CPU's default), or a smaller model with the same tokenizer.
    `pooling` is mean, cls, last or max, for a text encoder whose checkpoint does not state its own.
    `chat_template` is a file of Jinja, to use in place of the model's own template.
    `deterministic` makes a GPU give a request the same bits in any batch, as a CPU always does.
    `limits` bound pictures and sounds, such as `max_images=4` or `max_image_pixels=10**7`.

    The first load on a device checks the kernels there, and times their variants. `autotune=False` skips the
    timing, and `progress` shows that work on stderr.

    For a tensor-parallel artifact this starts the other ranks, and `threads` and `memory` are for each. Under
    torchrun it returns only on rank 0; the others do their part until it closes, and then exit.

    `trust` is a public key's file, or a list of them, one of which must have signed the artifact and any
    draft. The default is $TVMSTACK_TRUST; where that is not set either, no signature is needed.
    """
    from tvm_stack.engine.chat.template_files import read_template
    from tvm_stack.loading import load_model, load_models
    from tvm_stack.runtime.options import LoadOptions

    _check_switches(RequestError, deterministic=deterministic, autotune=autotune, progress=progress)
    template = None if chat_template is None else read_template(Path(chat_template))
    settings = EngineSettings(
        max_batch, batch_wait, step_tokens, max_pause, pooling, template, MediaLimits(**limits)
    )
    options = LoadOptions(
        device,
        threads,
        max_context,
        memory,
        max_batch,
        bool(deterministic),
        step_tokens,
        bool(autotune),
        bool(progress),
        cpu_offload_gb,
    )
    small = draft if draft is None or isinstance(draft, str) else Path(draft)
    if isinstance(path, str | os.PathLike):
        return load_model(Path(path).expanduser(), options, settings, small, trusted_keys(trust))
    if not path:
        raise RequestError("The list of artifacts is empty. Name one or more.", "path")
    return load_models(_folders(path), options, settings, small, trusted_keys(trust))


def _folders(paths: PathLike | Sequence[PathLike] | None) -> list[Path]:
    return [
        Path(each).expanduser() for each in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())
    ]


def tune(
    artifact: PathLike,
    budget: float | str = "5m",
    device: str = "auto",
    *,
    threads: int | None = None,
    candidates: PathLike | None = None,
    propose: str | None = None,
    propose_model: str | None = None,
    output: PathLike | None = None,
    profile: PathLike | None = None,
    timeout: float | str = 60,
    restart: bool = False,
    carried: bool = False,
    progress: bool = False,
    trust: Trust | None = None,
) -> "TuneReport":
    """Search for faster kernels on this machine, and put those that win in the artifact and in later builds.

    `budget` and `timeout`, which is for one candidate, are seconds, or times such as "5m". `candidates` is a
    folder of kernels written elsewhere, whose code is run. `profile` is the file that a library of your own
    was built from. `restart` forgets what earlier runs tried. `trust` is as for `load`.

    With `propose`, the address of an OpenAI-compatible endpoint, it asks `propose_model` for kernels instead,
    and tries them in a sandbox. That changes nothing: a winner is a file to read and give as `candidates`.

    With `carried`, as always in a bundle, nothing is compiled: it chooses among the variants that the library
    carries, for later loads on this device, and the artifact stays as it is.
    """
    from tvm_stack.artifact.reader import open_artifact, refuse_ranks
    from tvm_stack.autotune.carried import tune_carried
    from tvm_stack.autotune.tune_options import TuneOptions, parse_duration
    from tvm_stack.runtime.options import LoadOptions
    from tvm_stack.support.host import thread_count

    _check_switches(BuildError, restart=restart, carried=carried, progress=progress)
    start, folder, keys = time.monotonic(), Path(artifact).expanduser(), trusted_keys(trust)
    options = TuneOptions(
        budget=parse_duration(budget, "budget"),
        threads=thread_count(threads),
        output=folder if output is None else Path(output).expanduser(),
        candidates=None if candidates is None else Path(candidates).expanduser(),
        profile=None if profile is None else os.fspath(profile),
        timeout=parse_duration(timeout, "timeout"),
        restart=restart,
        proposer=None if propose is None else (propose, propose_model or ""),
    )
    loading = LoadOptions(device, options.threads, progress=progress)
    if (propose is None) != (propose_model is None):
        raise BuildError("--propose and --propose-model go together. Give both, or neither.")
    given = {"--candidates": candidates, "--output": output}
    if not carried and not running_bundle():
        for flag in (flag for flag, value in given.items() if value is not None and propose is not None):
            raise BuildError(f"--propose only looks for a kernel, so {flag} does not apply. Leave it out.")
        return _search(folder, options, loading, keys, start)
    for flag, value in {**given, "--profile": profile, "--propose": propose}.items():
        if value is not None:
            refuse_in_bundle(f"Tuning with {flag}")
            raise BuildError(f"{flag} is for tuning that compiles kernels. Leave it out, or --carried.")
    with watching() as watch:
        manifest = open_artifact(folder, keys, watch)
        refuse_ranks(folder, manifest, "tuned")
        return tune_carried(folder, manifest, options, loading, start)


def _search(
    folder: Path, options: "TuneOptions", loading: "LoadOptions", keys: Keys | None, start: float
) -> "TuneReport":
    from tvm_stack.artifact.reader import open_artifact, refuse_ranks
    from tvm_stack.artifact.writer import check_output
    from tvm_stack.loading import prepared_choice
    from tvm_stack.support.progress import Progress
    from tvm_stack.support.staging import recover
    from tvm_stack.support.tvm_import import import_tvm

    if os.environ.get("TVM_USE_RUNTIME_LIB") == "1":
        raise BuildError("TVM_USE_RUNTIME_LIB=1 turns off TVM's compiler, which tuning needs. Unset it.")
    if options.proposer:
        from tvm_stack.tuning.proposing.endpoint import Endpoint
        from tvm_stack.tuning.proposing.sandbox import find_bubblewrap

        endpoint, bubblewrap = Endpoint(*options.proposer), find_bubblewrap()
    recover(folder)
    with watching() as watch:  # until the session has read the catalog
        manifest = open_artifact(folder, keys, watch)
        refuse_ranks(folder, manifest, "tuned")
        check_output(options.output)
        choice = prepared_choice(folder, manifest, loading)
        import_tvm()
        from tvm_stack.tuning.session import Session
        from tvm_stack.tuning.site import Site

        site = Site(folder, manifest, choice, options, Progress(loading.progress))
    if options.proposer:
        from tvm_stack.tuning.proposing.session import ProposingSession

        return ProposingSession(site, endpoint, bubblewrap, keys).run(start)
    return Session(site).run(start)


def bundle(
    artifact: PathLike | Sequence[PathLike] | None,
    output: PathLike,
    *,
    runtime_only: bool = False,
    platform: str | None = None,
    python: str | None = None,
    trust: Trust | None = None,
    progress: bool = False,
) -> Path:
    """Pack an artifact, or a list of them, with all that runs it, as a folder or NAME.tar.zst. Returns that.

    `platform`, such as "linux-aarch64", and `python`, such as "3.12", are the other machine's; the defaults
    are this one's. `runtime_only` leaves the artifact out, which may then be None.
    """
    refuse_in_bundle("Bundling")
    from tvm_stack.bundling.platforms import choose_platform
    from tvm_stack.bundling.writer import write_bundle
    from tvm_stack.support.progress import Progress

    _check_switches(BuildError, runtime_only=runtime_only, progress=progress)
    sources, made = _folders(artifact), Path(output).expanduser()
    write_bundle(sources, made, choose_platform(platform, python), runtime_only, trust, Progress(progress))
    return made
