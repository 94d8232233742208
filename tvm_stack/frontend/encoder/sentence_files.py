"""What the files of sentence-transformers say about an embedding.

Each file has a table of its keys. A key is followed, has no effect on what `encode` gives for one text, or is
refused by name, as is any key that the table lacks.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tvm_stack.checkpoints.hub import read_json
from tvm_stack.errors import SourceError, UnsupportedModelError

Json = dict[str, Any]
Keys = Mapping[str, tuple[object, ...] | None]  # the values of each key that we accept beside null, or ANY

ANY = None
FINISHED = "sentence_embedding"  # the library's name for the vector, and for that output of its exports
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

# Each mode by our name for it, with its older flag. Several flags are concatenated in this order.
POOLING_MODES = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_RENAMED = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}


def _any(*keys: str) -> Keys:
    return dict.fromkeys(keys, ANY)


MODEL_KEYS: Keys = {
    **_any("prompts", "default_prompt_name", "truncate_dim"),
    **_any("__version__", "requirements", "similarity_fn_name"),  # no effect
    "model_type": ("SentenceTransformer",),
}
_ON_THE_VECTOR: Keys = {"module_input_name": (FINISHED,), "module_output_name": (FINISHED,)}
MODULE_KEYS: dict[str, Keys] = {
    "Transformer": {
        **_any("max_seq_length", "do_lower_case", "modality_config", "processing_kwargs"),
        **_any(*_RENAMED, *_RENAMED.values()),
        **_any("backend", "unpad_inputs", "cache_dir"),  # no effect
        **_any("query_length", "document_length", "query_expansion"),  # only for a call that names a task
        **_any("transformer_task", "module_output_name"),  # as in _OUTPUTS
        "tokenizer_name_or_path": (),
    },
    "Pooling": {
        **_any("pooling_mode", "include_prompt", *(flag for _, flag in POOLING_MODES.values())),
        **_any("embedding_dimension", "word_embedding_dimension"),  # no effect
    },
    "Dense": {
        **_any("in_features", "out_features", "bias", "activation_function"),
        **_ON_THE_VECTOR,
        **dict.fromkeys(("init_weight", "init_bias"), ()),
        "use_residual": (False,),
    },
    "Normalize": _ON_THE_VECTOR,
    "Dropout": _any("dropout"),  # it acts only in training
}
# For each task of a Transformer module, the output of the model that it takes, and its own name for that.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
MODALITY_KEYS: Keys = {
    "method": ("forward",),
    "method_output_name": ANY,  # as in _OUTPUTS
    "format": ("flat", "structured"),
}
PROCESSING_KEYS = _any("common", "text", "chat_template", "audio", "image", "video")
# Padding is masked, and a text is cut only on request.
_SIZE_KEYS: Keys = {
    **_any("max_length", "truncation", "return_tensors"),
    "padding": (True, False, "longest", "do_not_pad"),
}
_CALL_KEYS: Keys = {**_SIZE_KEYS, **_any("add_special_tokens", "padding_side")}
# The parameters of `apply_chat_template`. Any other key is a variable of the template.
TEMPLATE_KEYS: Keys = {
    **_SIZE_KEYS,
    "add_generation_prompt": ANY,
    "restore_suffix": (True,),
    **dict.fromkeys(("continue_final_message", "return_assistant_tokens_mask"), (False,)),
    "sanitize_control_tokens": (False,),
    **dict.fromkeys(("conversation", "tools", "documents", "chat_template"), ()),
    **dict.fromkeys(("tokenize", "return_dict", "tokenizer_kwargs"), ()),
}
# The library puts its own values in the place of these.
_HUB_KEYS = _any("subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code")
# --quant and --device choose the precision and the place, and the pooler's output is not used.
_LOADING_KEYS = _any(
    "attn_implementation", "dtype", "torch_dtype", "device_map", "low_cpu_mem_usage", "add_pooling_layer"
)


@dataclass(frozen=True)
class Backbone:
    """The Transformer module's settings. The kwargs are arguments of Transformers' `from_pretrained`."""

    max_length: int | None = None
    lower_case: bool = False
    add_special_tokens: bool = True
    message_format: str | None = None  # flat or structured, if a text goes through the chat template
    template_variables: Json = field(default_factory=dict)
    tokenizer_kwargs: Json = field(default_factory=dict)
    config_kwargs: Json = field(default_factory=dict)
    attn_implementation: str | None = None
    truncation: object = True


@dataclass(frozen=True)
class Module:
    kind: str
    folder: Path


def is_sentence_model(folder: Path) -> bool:
    """Rerankers and sparse encoders have a modules.json too, and keep their model's own head."""
    if not (folder / "modules.json").is_file():
        return False
    task = _transformer_file(folder)[1].get("transformer_task", "feature-extraction")
    kind = optional_json(folder / MODEL_FILE).get("model_type", "SentenceTransformer")
    return bool(task == "feature-extraction" and kind == "SentenceTransformer")


def listed_modules(root: Path) -> list[Module]:
    class Entry(msgspec.Struct, forbid_unknown_fields=True):
        type: str
        path: str = ""
        idx: Any = None
        name: Any = None
        kwargs: Any = None  # the names of a call's arguments that the module takes

    try:
        entries = msgspec.convert(json.loads((root / "modules.json").read_bytes()), list[Entry])
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"Cannot read {root / 'modules.json'}: {error}.") from error
    modules = []
    for entry in entries:
        if Path(entry.path).is_absolute() or ".." in Path(entry.path).parts:
            raise SourceError(f"modules.json names {entry.path!r:.80}, which is outside the model's folder.")
        stock = entry.type.startswith("sentence_transformers.")
        modules.append(Module(entry.type.rpartition(".")[2] if stock else entry.type, root / entry.path))
    return [module for module in modules if module.kind != "Dropout"]


def read_modules(root: Path, exported: bool) -> list[Module]:
    """A Transformer, a Pooling, any Dense, and perhaps a Normalize. An export holds any that follow it."""
    modules = listed_modules(root)
    kinds = [module.kind for module in modules]
    middle = kinds[2:-1] if kinds[-1:] == ["Normalize"] else kinds[2:]
    applies = kinds[1:2] == ["Pooling"] and set(middle) <= {"Dense"}
    if kinds[:1] != ["Transformer"] or not (applies or exported):
        raise UnsupportedModelError(
            f"Its modules are {', '.join(kinds) or 'none'}, but only Transformer, Pooling, Dense and "
            "Normalize, in that order, can be applied. Export them all as one ONNX file."
        )
    return modules


def module_config(module: Module, keys: Keys | None = None) -> Json:
    path = module.folder / "config.json"
    config = optional_json(path) if module.kind == "Normalize" else read_json(path)
    return _checked(
        config, MODULE_KEYS[module.kind] if keys is None else keys, f"{module.folder.name}/config.json"
    )


def read_pooling(module: Module) -> tuple[str, bool]:
    """Gives the pooling modes joined by +, and whether they take in the prompt's tokens."""
    config = module_config(module)
    flagged = [mode for mode, (_, flag) in POOLING_MODES.items() if config.get(flag)]
    modes = config.get("pooling_mode", flagged or "mean")
    names = list(map(str, modes if isinstance(modes, list) else [modes]))
    if not names or set(names) - POOLING_MODES.keys():
        raise UnsupportedModelError(
            f"Its pooling is {' and '.join(names) or 'empty'}, but must be among {', '.join(POOLING_MODES)}."
        )
    return "+".join(POOLING_MODES[name][0] for name in names), bool(config.get("include_prompt", True))


def read_defaults(root: Path, keys: Keys = MODEL_KEYS) -> tuple[str, int | None]:
    """The default prompt, and how many of a vector's numbers are kept."""
    config = _checked(optional_json(root / MODEL_FILE), keys, MODEL_FILE)
    prompts = {"query": "", "document": ""} | _section(config, "prompts", MODEL_FILE)
    name = config.get("default_prompt_name")
    prompt = "" if name is None else prompts.get(str(name), 0)
    if not isinstance(prompt, str | None):
        raise SourceError(f"Its default prompt {name!r:.40} is not a text in {MODEL_FILE}.")
    return prompt or "", _count(config.get("truncate_dim"), "truncate_dim")


def read_prompts(root: Path) -> dict[str, str]:
    prompts = _section(
        _checked(optional_json(root / MODEL_FILE), MODEL_KEYS, MODEL_FILE), "prompts", MODEL_FILE
    )
    return {name: text or "" for name, text in prompts.items() if isinstance(text, str | None)}


def read_backbone(folder: Path, task: str = "feature-extraction") -> Backbone:
    (name, config), (output, own_name) = _transformer_file(folder), _OUTPUTS[task]
    wanted = {"transformer_task": (task,), "module_output_name": (own_name,)}
    config = _checked(config, {**MODULE_KEYS["Transformer"], **wanted}, name)
    config |= {new: config[old] for old, new in _RENAMED.items() if old in config}
    loading, tokenizer, overrides = (
        {key: value for key, value in _section(config, section, name).items() if key not in _HUB_KEYS}
        for section in _RENAMED.values()
    )
    _checked(loading, _LOADING_KEYS, f"The model's arguments in {name}")

    modalities = _section(config, "modality_config", name)
    _checked(modalities, _any("text", "message"), f"modality_config in {name}")
    for modality in modalities:
        keys = {**MODALITY_KEYS, "method_output_name": (output, [output])}
        _checked(_section(modalities, modality, name), keys, f"modality_config.{modality} in {name}")
    is_chat = "message" in modalities
    if is_chat and "format" not in modalities["message"]:
        raise SourceError(f"modality_config.message in {name} has no format. Save the model again.")

    processing = _section(config, "processing_kwargs", name)
    _checked(processing, PROCESSING_KEYS, f"processing_kwargs in {name}")
    common, text = (
        _checked(_section(processing, section, name), _CALL_KEYS, f"processing_kwargs.{section} in {name}")
        for section in ("common", "text")
    )
    chat = _section(processing, "chat_template", name) if is_chat else {}
    _checked(chat, {**_any(*chat), **TEMPLATE_KEYS}, f"processing_kwargs.chat_template in {name}")
    sizes = {key: value for key, value in chat.items() if key in _SIZE_KEYS}
    call = common | text | sizes if is_chat else text | common  # the library's order differs between the two

    limits = (call.get("max_length"), tokenizer.get("model_max_length"), config.get("max_seq_length"))
    variables = {key: value for key, value in chat.items() if key not in TEMPLATE_KEYS}
    return Backbone(
        _count(next((limit for limit in limits if limit is not None), None), f"The token limit in {name}"),
        bool(config.get("do_lower_case")),
        not is_chat and bool(call.get("add_special_tokens", True)),
        modalities["message"]["format"] if is_chat else None,
        variables | {"add_generation_prompt": bool(chat.get("add_generation_prompt"))},
        tokenizer,
        overrides,
        loading.get("attn_implementation"),
        call.get("truncation", True),
    )


def optional_json(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}


def _transformer_file(folder: Path) -> tuple[str, Json]:
    """The name and contents of the first that says anything."""
    files = ((name, optional_json(folder / name)) for name in TRANSFORMER_FILES)
    return next((file for file in files if file[1]), (TRANSFORMER_FILES[0], {}))


def _checked(config: Json, keys: Keys, place: str) -> Json:
    """The settings that are not null."""
    config = {key: value for key, value in config.items() if value is not None}
    for key, value in config.items():
        if (accepted := keys.get(key, ())) is not None and value not in accepted:
            raise UnsupportedModelError(
                f"{place} has the setting {key:.80} = {json.dumps(value):.80}, which cannot be applied."
            )
    return config


def _section(config: Json, key: str, file: str) -> Json:
    if not isinstance(section := config.get(key, {}), dict):
        raise SourceError(f"{key} in {file} must be a JSON object, but is {json.dumps(section):.40}.")
    return section


def _count(value: object, what: str) -> int | None:
    if value is None or (type(value) is int and value > 0):
        return value
    raise SourceError(f"{what} must be a positive integer, but is {json.dumps(value):.40}.")
