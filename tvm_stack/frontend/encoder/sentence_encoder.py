"""Recognizes a text encoder or a reranker, and writes into its artifact how it embeds or scores text."""

import contextlib
import dataclasses
import shutil
import warnings
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from tvm_stack.artifact.tensors import (
    DENSE_FILE,
    ChatFraming,
    EncoderInfo,
    PairScoring,
    TensorInfo,
    TensorSpec,
)
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE
from tvm_stack.checkpoints.folder_tokenizer import load_tokenizer, plain_tokenizer
from tvm_stack.engine.tensor.encoder_text import EncoderText
from tvm_stack.engine.tensor.pair_text import PairText
from tvm_stack.errors import RequestError, SourceError, UnsupportedModelError, first_line
from tvm_stack.frontend.encoder.reranker_files import (
    RERANKER_KEYS,
    architecture,
    is_saved_reranker,
    read_activation,
    read_reranker_backbone,
    scores_by_token,
)
from tvm_stack.frontend.encoder.sentence_files import (
    FINISHED,
    TRANSFORMER_FILES,
    Backbone,
    Json,
    Module,
    module_config,
    optional_json,
    read_backbone,
    read_defaults,
    read_modules,
    read_pooling,
    read_prompts,
)
from tvm_stack.frontend.tasks import Task
from tvm_stack.support.scratch import scratch_folder

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_VOCABULARIES = (TOKENIZER_FILE, "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model")
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
_ACTIVATIONS = {"Tanh": "tanh", "Identity": "identity"}
_EXPORTS = ("onnx", "pytorch")  # the model types of files
_NEEDS = {"embed": "hidden states", "rerank": "one score for each text"}
_NO_LIMIT = 10**9  # tokenizers without a limit give a number above this


def export_encoder(
    source_folder: Path | None,
    artifact_folder: Path,
    info: TensorInfo,
    trust_remote_code: bool = False,
    task: Task | None = None,
) -> EncoderInfo | None:
    """Writes the result's `files` into the artifact. A model that reads no text gives None.

    With a `task`, it must be able to do that.
    """
    homes, encoder = [], None
    if source_folder and task != "tensor" and "input_ids" in (spec.name for spec in info.inputs):
        places = [source_folder.resolve(), source_folder.resolve().parent]  # as for onnx/model.onnx
        homes = [place for place in places if any((place / name).is_file() for name in _VOCABULARIES)]
    if homes:
        # Optimum copies the tokenizer next to its export, and leaves the modules above it.
        root = next((place for place in places if (place / "modules.json").is_file()), homes[0])
        home = root if root in homes else homes[0]
        ranks = task == "rerank" or (task is None and _has_score(info, root, home))
        export = _export_reranker if ranks else _export
        try:
            with scratch_folder() as scratch:  # so that a refusal leaves no file in the artifact
                if encoder := export(root, home, places[0], scratch, info, trust_remote_code):
                    artifact_folder.mkdir(parents=True, exist_ok=True)
                    for name in encoder.files:
                        shutil.copyfile(scratch / name, artifact_folder / name)
        except (SourceError, UnsupportedModelError, RequestError) as error:
            if task:
                raise UnsupportedModelError(
                    f"The model cannot be built with --task {task}. {error}"
                ) from error
            lacks = "rank no documents" if ranks else "give no text embeddings"
            warnings.warn(f"The model will take tensors only, and {lacks}. {error}", stacklevel=2)
            return None
    if encoder is None and task not in (None, "tensor"):
        raise UnsupportedModelError(
            f"--task {task} needs a model that takes input_ids, gives {_NEEDS[task]}, and has a tokenizer in "
            "its folder or the one above. Leave it out to build a model that takes tensors."
        )
    if encoder and not encoder.pooling:
        warnings.warn(
            "The model has no modules.json to say how its tokens are pooled into a text embedding. To embed "
            "text, serve it with the --pooling that it was trained for.",
            stacklevel=2,
        )
    return encoder


def _has_score(info: TensorInfo, root: Path, home: Path) -> bool:
    with contextlib.suppress(SourceError):  # the export reports a file that cannot be read
        classifies = architecture(optional_json(home / "config.json")).endswith("ForSequenceClassification")
        return is_saved_reranker(root) or (classifies and info.outputs[0].shape[1:] == (1,))
    return False


def _export_reranker(
    root: Path, home: Path, source: Path, out: Path, info: TensorInfo, trusted: bool
) -> EncoderInfo:
    """A classifier gives the score. A language model gives the logits of yes and any no at each token."""
    backbone, output = read_reranker_backbone(root), info.outputs[0]
    by_token = scores_by_token(root) and info.model_type not in _EXPORTS
    if "float" not in output.dtype or not (by_token or output.shape[1:] == (1,)):
        raise UnsupportedModelError(
            f"Its output {output.name} is {output.dtype} {list(output.shape)}, not one score for each text."
        )
    config = _config(root, home, source, backbone, info)
    tokenizer = _write_tokenizer(home, backbone, trusted, out)
    if not is_saved_reranker(root) and tokenizer.chat_template:  # the library then sends pairs through it
        backbone = dataclasses.replace(backbone, message_format="flat", add_special_tokens=False)
        _write_tokenizer(home, backbone, trusted, out)
    typed = "token_type_ids" in tokenizer.model_input_names and not backbone.message_format
    takes_types = any(spec.name == "token_type_ids" for spec in info.inputs)
    if typed and not takes_types and config.get("type_vocab_size", 2) > 1:
        if any(tokenizer("a", "a")["token_type_ids"]):
            raise UnsupportedModelError(
                "Its tokenizer gives token_type_ids, which the model was built without."
            )
    if differs := by_token and output.shape[-1] == 2:
        arrays = {"0.weight": np.array([[1, -1]], np.float32), "0.bias": np.zeros(1, np.float32)}
        (out / DENSE_FILE).write_bytes(save(arrays))
    reranker = replace(
        _reading(output, info, backbone, tokenizer, config, out),
        pooling="last" if by_token else "none",
        prefix=read_defaults(root, RERANKER_KEYS)[0] if is_saved_reranker(root) else "",
        dense=("identity",) * differs,
        pairs=PairScoring(read_activation(root, config), typed and takes_types),
    )
    framings = [reranker.chat]
    if reranker.chat and not is_saved_reranker(root):  # nothing says which form of content it takes
        framings.append(replace(reranker.chat, structured=True))
    for framing in framings:
        with contextlib.suppress(RequestError):
            if PairText(found := replace(reranker, chat=framing), out).reads_both:
                return found
    raise UnsupportedModelError(
        "Its chat template does not write messages of the roles query and document. Put one that does in "
        "chat_template.jinja."
        if reranker.chat
        else "Its tokenizer does not join two texts."
    )


def _export(
    root: Path, home: Path, source: Path, out: Path, info: TensorInfo, trusted: bool
) -> EncoderInfo | None:
    """`root` holds modules.json, `home` the tokenizer, and `source` the model that was compiled."""
    if (output := _output(info, optional_json(home / "config.json"))) is None:  # a classifier, for example
        return None
    modules = read_modules(root, output.name == FINISHED) if (root / "modules.json").is_file() else []
    folder = modules[0].folder if modules else root
    if folder not in (root, home):
        raise UnsupportedModelError(f"Its modules.json names the model in {folder.name}. Build that folder.")
    backbone = read_backbone(folder if any((folder / name).is_file() for name in TRANSFORMER_FILES) else home)
    config = _config(root, home, source, backbone, info)
    tokenizer = _write_tokenizer(home, backbone, trusted, out)
    typed = "token_type_ids" in {spec.name for spec in info.inputs} & {*tokenizer.model_input_names}
    if typed and any(tokenizer("a", add_special_tokens=backbone.add_special_tokens)["token_type_ids"]):
        raise UnsupportedModelError("Its tokenizer gives a single text token_type_ids other than 0.")

    prompt, dimensions = read_defaults(root)
    pooler = next((module for module in modules if module.kind == "Pooling"), None)
    pooling, pools_prompt = read_pooling(pooler) if pooler else ("", True)
    leaves_prompt = bool(prompt) and not pools_prompt and not backbone.message_format
    layers = []
    if output.name == FINISHED:  # an export that holds all of the modules
        if leaves_prompt:
            raise UnsupportedModelError("Its export's pooling cannot follow include_prompt = false.")
        pooling = "none"
    else:
        width = int(output.shape[-1]) * len(pooling.split("+"))
        layers = _write_dense([module for module in modules if module.kind == "Dense"], width, out)
    normalize = modules[-1].kind == "Normalize" if modules else not pooling
    if modules and normalize:
        module_config(modules[-1])
    encoder = replace(
        _reading(output, info, backbone, tokenizer, config, out),
        pooling=pooling,
        normalize=normalize,
        prefix=prompt,
        dense=tuple(layers),
        dimensions=dimensions,
        # Pooling leaves out only the tokens of the default prompt.
        prompts=read_prompts(root) if pools_prompt or backbone.message_format else {},
    )
    text = EncoderText(encoder, out)  # which tries the template
    if not leaves_prompt:
        return encoder
    ids = text.ids_of("")  # the library does not count a special token at the prompt's end
    return replace(encoder, unpooled=len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids))


def _config(root: Path, home: Path, source: Path, backbone: Backbone, info: TensorInfo) -> Json:
    """The model's settings as it was compiled, once its inputs are known to be those of a text."""
    if backbone.config_kwargs and (source != root or info.model_type in _EXPORTS):
        raise UnsupportedModelError(
            f"Its config_args set {', '.join(backbone.config_kwargs)}, which can be applied only to the "
            "checkpoint in the folder of modules.json."
        )
    config = optional_json(home / "config.json") | backbone.config_kwargs
    _check_inputs(info, config)
    return config


def _reading(
    output: TensorSpec, info: TensorInfo, backbone: Backbone, tokenizer: Any, config: Json, out: Path
) -> EncoderInfo:
    """How the model reads text. The caller adds what becomes of its output."""
    return EncoderInfo(
        output.name,
        "none",
        False,
        _max_tokens(info, backbone.max_length, tokenizer.model_max_length, config),
        pad_id=_pad_id(info, config.get("pad_token_id"), tokenizer.pad_token_id),
        lower_case=backbone.lower_case,
        keeps_end=tokenizer.truncation_side == "left",
        chat=_write_chat(tokenizer, backbone, out) if backbone.message_format else None,
    )


def _output(info: TensorInfo, config: Json) -> TensorSpec | None:
    floats = [spec for spec in info.outputs if "float" in spec.dtype and len(spec.shape) in (2, 3)]
    states = [spec for spec in floats if len(spec.shape) == 3]
    candidates = [
        *(spec for spec in floats if spec.name == FINISHED and len(spec.shape) == 2),
        *(spec for spec in states if spec.name in _HIDDEN_STATES),
        *(
            spec
            for spec in states[:1]
            if spec.shape[2] == config.get("hidden_size") and spec.name != "logits"
        ),
    ]
    if candidates and not isinstance(candidates[0].shape[-1], int):
        raise UnsupportedModelError(f"The width of its output {candidates[0].name} is not fixed.")
    return candidates[0] if candidates else None


def _check_inputs(info: TensorInfo, config: Json) -> None:
    shape = next(spec.shape for spec in info.inputs if spec.name == "input_ids")
    for spec in info.inputs:
        # Tables of positions start at different rows in different models; rotations need only differences.
        if spec.name not in _INPUTS or (spec.name == "position_ids" and not _is_rotary(config)):
            raise UnsupportedModelError(f"A text does not say what its input {spec.name} should hold.")
        fixed = [size if isinstance(size, int) else None for size in (*spec.shape, *shape)]
        if len(spec.shape) != 2 or fixed[:2] != fixed[2:]:
            raise UnsupportedModelError(f"Its input {spec.name} does not have the shape [batch, tokens].")
    if isinstance(shape[1], int) and all(spec.name != "attention_mask" for spec in info.inputs):
        raise UnsupportedModelError(f"It takes exactly {shape[1]} tokens, and no attention_mask for padding.")


def _is_rotary(config: Json) -> bool:
    return any(key.startswith(("rope_", "rotary_")) for key in config)


def _write_tokenizer(home: Path, backbone: Backbone, trusted: bool, out: Path) -> Any:
    """Writes the tokenizer as Transformers loads it, which is not always as tokenizer.json has it."""
    tokenizer = load_tokenizer(home, trusted, **backbone.tokenizer_kwargs)
    plain = plain_tokenizer(tokenizer)
    if not backbone.add_special_tokens:
        plain.post_processor = None
    plain.save(str(out / TOKENIZER_FILE), pretty=False)
    return tokenizer


def _write_chat(tokenizer: Any, backbone: Backbone, out: Path) -> ChatFraming:
    template = tokenizer.chat_template
    if not (template := template.get("default") if isinstance(template, dict) else template):
        raise SourceError("Its modality_config sends texts through a chat template, and it has none.")
    (out / CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return ChatFraming(backbone.message_format == "structured", special | backbone.template_variables)


def _write_dense(modules: list[Module], width: int, out: Path) -> list[str]:
    """Writes each layer's weight [out, in] and bias [out], and returns their activations."""
    activations, stored = [], {}
    for index, module in enumerate(modules):
        config, name = module_config(module), module.folder.name
        function = str(config.get("activation_function", "torch.nn.Tanh"))
        activation = _ACTIVATIONS.get(function.rpartition(".")[2]) if function.startswith("torch.") else None
        if activation is None:
            raise UnsupportedModelError(f"{name} applies {function}, and not Tanh or Identity.")
        arrays, size = _weights(module.folder), config.get("out_features")
        wanted = {"linear.weight": (size, width)} | (
            {"linear.bias": (size,)} if config.get("bias", True) else {}
        )
        if (shapes := {key: array.shape for key, array in arrays.items()}) != wanted:
            raise SourceError(f"{name} holds {shapes}, but should hold {wanted}.")
        width = len(arrays["linear.weight"])
        stored[f"{index}.weight"] = arrays["linear.weight"].astype(np.float32, order="C")
        stored[f"{index}.bias"] = arrays.get("linear.bias", np.zeros(width)).astype(np.float32)
        activations.append(activation)
    if stored:
        (out / DENSE_FILE).write_bytes(save(stored))
    return activations


def _weights(folder: Path) -> dict[str, NDArray[Any]]:
    try:
        if (folder / "model.safetensors").is_file() or not (folder / "pytorch_model.bin").is_file():
            return load_file(folder / "model.safetensors")
        import torch

        tensors = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
        return {name: tensor.float().numpy(force=True) for name, tensor in tensors.items()}
    except Exception as error:  # a damaged pickle surfaces as almost any type
        raise SourceError(
            f"Cannot read model.safetensors or pytorch_model.bin in {folder} ({first_line(error)})."
        ) from error


def _max_tokens(info: TensorInfo, stated: int | None, tokenizers: object, config: Json) -> int:
    """Chooses the longest text as sentence-transformers does, within what the graph takes."""
    size = info.inputs[0].shape[1]
    found = [
        stated or tokenizers,
        None if stated and _is_rotary(config) else config.get("max_position_embeddings"),
        size if isinstance(size, int) else info.dimension(size).most,
    ]
    limits = [int(limit) for limit in found if isinstance(limit, int | float) and 1 <= limit < _NO_LIMIT]
    if not limits:
        raise SourceError(
            "Nothing says how many tokens it reads. Set model_max_length in tokenizer_config.json."
        )
    return min(limits)


def _pad_id(info: TensorInfo, *named: object) -> int:
    """The padding token is masked, but must be a row of the table all the same."""
    last = min((limits.most for limits in info.indices if limits.input == "input_ids"), default=_NO_LIMIT)
    return next((token for token in named if isinstance(token, int) and 0 <= token <= last), 0)
