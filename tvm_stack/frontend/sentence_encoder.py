"""Recognizes a text encoder, and reads from sentence-transformers' files how it makes an embedding."""

import json
import warnings
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tvm_stack.artifact.scratch import scratch_folder
from tvm_stack.artifact.tensors import DENSE_FILE, EncoderInfo, TensorInfo, TensorSpec
from tvm_stack.artifact.text import TOKENIZER_FILE
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.hub import read_json
from tvm_stack.frontend.tokenizer import export_text

# What a download must fetch from a repository's subfolders, beside the small files at its top.
MODULE_FILES = ["*Pooling*/config.json", "*Dense*/config.json", "*Dense*/model.safetensors"]

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_VOCABULARIES = (TOKENIZER_FILE, "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model")
_SETTINGS_FILE = "sentence_bert_config.json"
_FINISHED = "sentence_embedding"  # sentence-transformers' own exports hold all of their modules
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
_POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}
_ACTIVATIONS = {"Tanh": "tanh", "Identity": "identity"}
_NO_LIMIT = 10**9  # tokenizers without a limit give a number above this

_Json = dict[str, Any]


def export_encoder(
    source_folder: Path | None, artifact_folder: Path, info: TensorInfo, trust_remote_code: bool = False
) -> EncoderInfo | None:
    """Writes the result's `files` into the artifact. A model that is not an encoder gives None."""
    if source_folder is None or "input_ids" not in (spec.name for spec in info.inputs):
        return None
    places = [source_folder.resolve(), source_folder.resolve().parent]  # as for onnx/model.onnx
    homes = [place for place in places if any((place / name).is_file() for name in _VOCABULARIES)]
    if not homes:
        return None
    # Optimum copies the tokenizer next to its export, and leaves the modules above it.
    root = next((place for place in places if (place / "modules.json").is_file()), homes[0])
    try:
        return _export(root, root if root in homes else homes[0], artifact_folder, info)
    except (SourceError, UnsupportedModelError) as error:
        warnings.warn(f"The model will take tensors only, and give no text embeddings. {error}", stacklevel=2)
        return None


def _export(root: Path, home: Path, out: Path, info: TensorInfo) -> EncoderInfo | None:
    config, text_config = _optional(home / "config.json"), _optional(home / "tokenizer_config.json")
    output = _output(info, config)
    if output is None:  # a classifier, for example
        return None
    _check_inputs(info, config)
    tokenizer = _tokenizer(home, text_config)
    settings = _optional(root / _SETTINGS_FILE) or _optional(home / _SETTINGS_FILE)
    listed = (root / "modules.json").is_file()
    modules = _modules(root) if listed else []
    pooling, layers = "none" if output.name == _FINISHED else "mean", []
    prefix = _default_prompt(root)
    if listed:
        pooling_config = read_json(modules[1][1] / "config.json")
        if prefix and pooling_config.get("include_prompt") is False:
            raise UnsupportedModelError("Its pooling leaves out the tokens of its default prompt.")
        if output.name != _FINISHED:
            pooling = _pooling(pooling_config)
            layers = _dense_layers([folder for kind, folder in modules if kind == "Dense"], output.shape[-1])
    pad = text_config.get("pad_token")
    pad_id = tokenizer.token_to_id(str(pad.get("content") if isinstance(pad, dict) else pad))
    encoder = EncoderInfo(
        output.name,
        pooling,
        normalize=not listed or modules[-1][0] == "Normalize",
        max_tokens=_max_tokens(info, settings, text_config, config),
        pad_id=_pad_id(info, config.get("pad_token_id"), pad_id),
        lower_case=bool(settings.get("do_lower_case")),
        prefix=prefix,
        dense=tuple(activation for activation, _, _ in layers),
    )
    out.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(out / TOKENIZER_FILE), pretty=False)
    if layers:
        arrays = {f"{index}.weight": weight for index, (_, weight, _) in enumerate(layers)}
        arrays |= {f"{index}.bias": bias for index, (_, _, bias) in enumerate(layers)}
        (out / DENSE_FILE).write_bytes(save(arrays))
    if not listed:
        way = f"its output {_FINISHED}" if pooling == "none" else f"the mean of {output.name} over the tokens"
        warnings.warn(
            f"The model has no modules.json, so its text embedding is {way}, normalized. If it was "
            "trained for another pooling, build from a folder with its modules.json and 1_Pooling.",
            stacklevel=3,
        )
    return encoder


def _output(info: TensorInfo, config: _Json) -> TensorSpec | None:
    floats = [spec for spec in info.outputs if "float" in spec.dtype and len(spec.shape) in (2, 3)]
    states = [spec for spec in floats if len(spec.shape) == 3]
    candidates = [
        *(spec for spec in floats if spec.name == _FINISHED and len(spec.shape) == 2),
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


def _check_inputs(info: TensorInfo, config: _Json) -> None:
    shape = next(spec.shape for spec in info.inputs if spec.name == "input_ids")
    for spec in info.inputs:
        # Tables of positions start at different rows in different models; rotations need only differences.
        rotary = any(key.startswith(("rope_", "rotary_")) for key in config)
        if spec.name not in _INPUTS or (spec.name == "position_ids" and not rotary):
            raise UnsupportedModelError(f"A text does not say what its input {spec.name} should hold.")
        fixed = [size if isinstance(size, int) else None for size in (*spec.shape, *shape)]
        if len(spec.shape) != 2 or fixed[:2] != fixed[2:]:
            raise UnsupportedModelError(f"Its input {spec.name} does not have the shape [batch, tokens].")
    if isinstance(shape[1], int) and all(spec.name != "attention_mask" for spec in info.inputs):
        raise UnsupportedModelError(f"It takes exactly {shape[1]} tokens, and no attention_mask for padding.")


def _modules(root: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder: a Transformer, a Pooling, any Dense, and perhaps a Normalize."""

    class Module(msgspec.Struct):
        type: str
        path: str = ""

    try:
        found = msgspec.convert(json.loads((root / "modules.json").read_bytes()), list[Module])
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise SourceError(f"Cannot read {root / 'modules.json'}: {error}.") from error
    kinds = [
        m.type.rpartition(".")[2] if m.type.startswith("sentence_transformers.") else m.type for m in found
    ]
    middle = kinds[2:-1] if kinds[-1:] == ["Normalize"] else kinds[2:]
    if kinds[:2] != ["Transformer", "Pooling"] or set(middle) - {"Dense"}:
        raise UnsupportedModelError(
            f"Its modules are {', '.join(kinds) or 'none'}, but only Transformer, Pooling, Dense and "
            "Normalize, in that order, can be applied. Export them all as one ONNX file."
        )
    return [(kind, root / module.path) for kind, module in zip(kinds, found, strict=True)]


def _pooling(config: _Json) -> str:
    modes = config.get("pooling_mode")
    if modes is None:  # the older form, whose mean is on unless it is turned off
        flags = {"pooling_mode_mean_tokens": True} | config
        modes = [key[13:] for key, on in flags.items() if key.startswith("pooling_mode_") and on]
    names = list(map(str, modes)) if isinstance(modes, list) else [str(modes)]
    if len(names) != 1 or names[0] not in _POOLINGS:
        found = " and ".join(names) or "not set"
        raise UnsupportedModelError(
            f"Its pooling is {found}, but must be one of mean, cls, max and lasttoken."
        )
    return _POOLINGS[names[0]]


def _dense_layers(folders: list[Path], width: int | str) -> list[tuple[str, NDArray[Any], NDArray[Any]]]:
    """Each layer's activation, weight [out, in] and bias [out]."""
    layers = []
    for folder in folders:
        config = read_json(folder / "config.json")
        function = str(config.get("activation_function", "torch.nn.Tanh"))
        activation = _ACTIVATIONS.get(function.rpartition(".")[2]) if function.startswith("torch.") else None
        if activation is None:
            raise UnsupportedModelError(f"{folder.name} applies {function}, and not Tanh or Identity.")
        plain = ("in_features", "out_features", "bias", "activation_function")
        for key, value in config.items():
            if key not in plain and value not in (None, False, _FINISHED):
                raise UnsupportedModelError(f"{folder.name} has the setting {key}, which cannot be applied.")
        try:
            arrays = load_file(folder / "model.safetensors")
        except (OSError, SafetensorError) as error:
            raise SourceError(f"Cannot read model.safetensors in {folder}: {error}.") from error
        size = config.get("out_features")
        wanted = {"linear.weight": (size, width)} | (
            {"linear.bias": (size,)} if config.get("bias", True) else {}
        )
        if (shapes := {name: array.shape for name, array in arrays.items()}) != wanted:
            raise SourceError(f"{folder.name} holds {shapes}, but should hold {wanted}.")
        weight = arrays["linear.weight"].astype(np.float32)
        layers.append(
            (activation, weight, arrays.get("linear.bias", np.zeros(len(weight))).astype(np.float32))
        )
        width = len(weight)
    return layers


def _default_prompt(root: Path) -> str:
    config = _optional(root / "config_sentence_transformers.json")
    name, prompts = config.get("default_prompt_name"), config.get("prompts")
    prompt = prompts.get(str(name)) if isinstance(prompts, dict) else None
    if name is not None and not isinstance(prompt, str):
        raise SourceError(f"Its default prompt {name!r} is not in config_sentence_transformers.json.")
    return "" if name is None else str(prompt)


def _max_tokens(info: TensorInfo, settings: _Json, text_config: _Json, config: _Json) -> int:
    """As sentence-transformers chooses it, and within what the graph takes."""
    size = info.inputs[0].shape[1]
    stated = [
        settings.get("max_seq_length") or text_config.get("model_max_length"),
        config.get("max_position_embeddings"),
        size if isinstance(size, int) else info.dimension(size).most,
    ]
    limits = [limit for limit in stated if isinstance(limit, int) and 0 < limit < _NO_LIMIT]
    if not limits:
        raise SourceError(
            "Nothing says how many tokens it reads. Set model_max_length in tokenizer_config.json."
        )
    return min(limits)


def _pad_id(info: TensorInfo, *named: object) -> int:
    """It is masked, but must be a row of the table all the same."""
    last = min((limits.most for limits in info.indices if limits.input == "input_ids"), default=_NO_LIMIT)
    return next((token for token in named if isinstance(token, int) and 0 <= token <= last), 0)


def _tokenizer(home: Path, config: _Json) -> Any:
    """Without the truncation and padding that a tokenizer.json often carries."""
    if (home / TOKENIZER_FILE).is_file():
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(read_json(home / TOKENIZER_FILE)))
        except Exception as error:  # the library raises nothing narrower
            raise SourceError(f"Cannot load {home / TOKENIZER_FILE}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if _agrees(tokenizer, config):
            return tokenizer
    with scratch_folder() as scratch:  # Transformers converts a vocabulary, or settles a dispute
        export_text(home, scratch, _NO_LIMIT)
        return tokenizers.Tokenizer.from_file(str(Path(scratch, TOKENIZER_FILE)))


def _agrees(tokenizer: Any, config: _Json) -> bool:
    """Whether a tokenizer does what tokenizer_config.json says, by which Transformers would amend it."""
    mask = tokenizer.encode("a").special_tokens_mask or [0]
    found: _Json = {"add_bos_token": bool(mask[0]), "add_eos_token": bool(mask[-1])}
    if isinstance(normalizer := tokenizer.normalizer, tokenizers.normalizers.BertNormalizer):
        found["do_lower_case"] = normalizer.lowercase
        found["strip_accents"] = normalizer.strip_accents
        found["tokenize_chinese_chars"] = normalizer.handle_chinese_chars
    return all(config.get(key, value) == value for key, value in found.items())


def _optional(path: Path) -> _Json:
    return read_json(path) if path.is_file() else {}
