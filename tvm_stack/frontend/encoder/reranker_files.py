"""What a checkpoint's files say about scoring a pair, as sentence-transformers' CrossEncoder reads them."""

from pathlib import Path
from typing import Any, Literal

from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.encoder.sentence_files import (
    ANY,
    MODEL_FILE,
    MODEL_KEYS,
    Backbone,
    Json,
    Keys,
    listed_modules,
    module_config,
    optional_json,
    read_backbone,
)

Activation = Literal["identity", "sigmoid", "tanh"]

RERANKER_KEYS: Keys = {
    **MODEL_KEYS,
    **dict.fromkeys(("activation_fn", "keep_in_fp32_modules"), ANY),  # --quant chooses the precision
    "model_type": ("CrossEncoder",),
    "truncate_dim": (),
}
_SCORE_KEYS: Keys = {"true_token_id": ANY, "false_token_id": ANY, "module_input_name": ("causal_logits",)}
_ACTIVATIONS: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}


def is_saved_reranker(folder: Path) -> bool:
    saved = (folder / "modules.json").is_file()
    return saved and optional_json(folder / MODEL_FILE).get("model_type") == "CrossEncoder"


def architecture(config: Json) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def scores_by_token(folder: Path) -> bool:
    """Whether a reranker is a language model, whose score is how much likelier it finds yes than no."""
    if is_saved_reranker(folder):
        return any(module.kind == "LogitScore" for module in listed_modules(folder))
    return architecture(optional_json(folder / "config.json")).endswith("ForCausalLM")


def read_reranker_backbone(folder: Path) -> Backbone:
    if not is_saved_reranker(folder):
        return Backbone()
    modules = listed_modules(folder)
    kinds = [module.kind for module in modules]
    if kinds not in (["Transformer"], ["Transformer", "LogitScore"]) or modules[0].folder != folder:
        raise UnsupportedModelError(
            f"Its modules are {', '.join(kinds) or 'none'}, but a reranker must be a Transformer in the top "
            "folder, with at most a LogitScore after it."
        )
    backbone = read_backbone(folder, "text-generation" if kinds[1:] else "sequence-classification")
    if backbone.truncation not in (True, "longest_first"):
        raise UnsupportedModelError(f"Its truncation is {backbone.truncation!r:.40}, and not longest_first.")
    return backbone


def score_tokens(folder: Path, tokenizer: Any) -> list[int]:
    """The token that says yes, and any that says no."""
    if is_saved_reranker(folder):
        config = module_config(listed_modules(folder)[-1], _SCORE_KEYS)
        tokens = [
            config.get("true_token_id"),
            *([config["false_token_id"]] if "false_token_id" in config else []),
        ]
    else:
        tokens = list(map(tokenizer.get_vocab().get, ("yes", "no")))
    if not all(type(token) is int and 0 <= token < len(tokenizer) for token in tokens):
        raise SourceError(
            f"A language model ranks by its tokens for yes and no, and this one's are {tokens!r:.80}. "
            "Save it as a CrossEncoder whose LogitScore module names them."
        )
    return [int(token or 0) for token in tokens]


def read_activation(folder: Path, config: Json) -> Activation:
    """`config` is the model's own."""
    section = config.get("sentence_transformers")
    named = (
        optional_json(folder / MODEL_FILE).get("activation_fn") if is_saved_reranker(folder) else None,
        section["activation_fn"]
        if isinstance(section, dict) and "activation_fn" in section
        else config.get("sbert_ce_default_activation_function"),
    )
    function = str(next((name for name in named if name is not None), "torch.nn.Sigmoid"))
    if not function.startswith("torch.") or (kind := function.rpartition(".")[2]) not in _ACTIVATIONS:
        raise UnsupportedModelError(f"Its scores go through {function:.80}, not Identity, Sigmoid or Tanh.")
    return _ACTIVATIONS[kind]
