"""A folder's tokenizer as Transformers loads it, and the same in one self-contained tokenizer.json."""

import fnmatch
import importlib.util
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from tvm_stack.artifact.text import TOKENIZER_FILE
from tvm_stack.checkpoints.hub import as_plain_utf8, read_json
from tvm_stack.errors import SourceError, UnsupportedModelError

_VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.*.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece*.model", "spm*.model", "tiktoken.model"),
)
_PROBES = ("Hello, world!", " two  spaces\n\n\tdef f(x): return 12345", "naïve 你好 🙂")
_MISTRAL_TYPES = ("mistral", "mistral3", "voxtral", "ministral", "pixtral")
_TEKKEN_SIZE = 100_000  # Mistral's earlier vocabularies are smaller
_UNSPACED = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")  # by `clean_up_tokenization_spaces`


def vocabularies(checkpoint: Path) -> list[str]:
    return [path.name for name in _VOCABULARY_FILES for path in checkpoint.glob(name) if path.exists()]


def load_tokenizer(
    checkpoint: Path, trust_remote_code: bool, name: str = "", base: Path | None = None, /, **overrides: Any
) -> Any:
    """Gives None without a tokenizer. `name` is the folder's Hub id; `base` has an adapter's config.json."""
    found, settings = vocabularies(checkpoint), _read_json(checkpoint / "tokenizer_config.json") | overrides
    classes = settings.get("auto_map")
    own_code = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    if own_code and not trust_remote_code and not (found and _is_stock(settings.get("tokenizer_class"))):
        raise UnsupportedModelError(
            f"The tokenizer in {checkpoint} is code of its own ({settings.get('tokenizer_class')}), "
            "which runs only with --trust-remote-code."
        )
    if not found and not own_code:
        if (checkpoint / "tokenizer_config.json").exists():  # Transformers would invent an empty vocabulary
            raise SourceError(
                f"{checkpoint} has tokenizer_config.json but no vocabulary. "
                f"Add the model's {TOKENIZER_FILE}, or download the checkpoint again."
            )
        return None

    if settings.get("split_special_tokens"):
        raise UnsupportedModelError(
            f"The tokenizer in {checkpoint} sets split_special_tokens, by which no prompt could hold a "
            "control token. Remove that key from tokenizer_config.json."
        )
    if found and all(file.endswith(".model") for file in found) and not _can_read_sentencepiece():
        raise SourceError(
            f"The tokenizer in {checkpoint} is only a SentencePiece model, which needs the sentencepiece "
            "and protobuf packages: `pip install sentencepiece protobuf`."
        )

    from transformers import AutoTokenizer, TokenizersBackend  # slow to import
    from transformers.models.auto.tokenization_auto import MODEL_IDS_TO_TOKENIZERS_BACKEND

    # Transformers knows by their ids some models whose files name the wrong class, but it sees only a folder.
    misnamed = any(fnmatch.fnmatch(name.lower(), pattern) for pattern in MODEL_IDS_TO_TOKENIZERS_BACKEND)
    options = overrides | {"trust_remote_code": trust_remote_code, "local_files_only": True}
    try:
        with as_plain_utf8(checkpoint) as folder:
            if misnamed and not own_code:
                tokenizer = TokenizersBackend.from_pretrained(folder, **options)
            else:
                tokenizer = AutoTokenizer.from_pretrained(folder, mistral_format=False, **options)
        if hasattr(tokenizer, "backend_tokenizer") and settings.get("fix_mistral_regex") is not False:
            model_type = _read_json((base or checkpoint) / "config.json").get("model_type")
            _mend_mistral_split(tokenizer.backend_tokenizer, checkpoint, model_type)
        return tokenizer
    except Exception as error:  # damaged files surface as almost any type
        raise SourceError(
            f"Cannot load the tokenizer in {checkpoint} ({', '.join(found)}): {error}. "
            f"Download the checkpoint again, or give it a valid {TOKENIZER_FILE}."
        ) from error


def _is_stock(name: object) -> bool:
    """For a class that it lacks, Transformers would quietly put a general one."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    found = tokenizer_class_from_name(name) if isinstance(name, str) else None
    return found is not None and found.__module__.startswith("transformers.")


def _can_read_sentencepiece() -> bool:
    return all(map(importlib.util.find_spec, ("sentencepiece", "google", "google.protobuf")))


def plain_tokenizer(tokenizer: Any) -> Any:
    """What encodes as `tokenizer` does, without Transformers."""
    name = type(tokenizer).__name__
    remedy = (
        f"Convert it to a self-contained {TOKENIZER_FILE}, or remove its files and prompt with token ids."
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedModelError(f"The tokenizer {name} does not run on the tokenizers library. {remedy}")
    # The checkpoint's own file will not do: Transformers amends it from tokenizer_config.json.
    plain = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    plain.no_truncation()
    plain.no_padding()
    for text in (*_PROBES, f"a{tokenizer.eos_token or ''} b"):
        try:
            expected, found = tokenizer.encode(text), plain.encode(text).ids
        except Exception as error:
            raise SourceError(f"The tokenizer {name} cannot encode {text!r}: {error}. {remedy}") from error
        if found != expected:
            raise UnsupportedModelError(
                f"The tokenizer {name} encodes {text!r} as {expected} in Transformers, "
                f"but as {found} without it. {remedy}"
            )
    _clean_up_spaces(plain, tokenizer)
    return plain


def _mend_mistral_split(backend: Any, folder: Path, model_type: object) -> None:
    """Mistral published tokenizer.json files with Llama 3's splitting rule, and fine-tunes copied them."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    original, parts = folder / "tekken.json", backend.pre_tokenizer
    inherited = model_type in _MISTRAL_TYPES and backend.token_to_id("[INST]") is not None
    if (
        (original.is_file() or inherited)
        and backend.get_vocab_size() > _TEKKEN_SIZE
        and isinstance(parts, pre_tokenizers.Sequence)
        and isinstance(parts[0], pre_tokenizers.Split)
    ):
        stated = (_read_json(original).get("config") or {}).get("pattern")
        pattern = tokenizers.Regex(stated or GGUF_PRE_TOKENIZER_SPLITS["tekken"])
        parts[0] = pre_tokenizers.Split(pattern, "isolated")


def _clean_up_spaces(plain: Any, tokenizer: Any) -> None:
    """Transformers does this after the decoder, and for a BPE vocabulary only when it is told twice."""
    forced = tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    spared = isinstance(plain.model, tokenizers.models.BPE) and not forced
    if tokenizer.clean_up_tokenization_spaces and plain.decoder and not spared:
        parts = [decoders.Replace(f" {ending}", ending) for ending in _UNSPACED]
        plain.decoder = decoders.Sequence([plain.decoder, decoders.Fuse(), *parts])


def _read_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
