"""Building a kit's models: their libraries, a made-up tokenizer, and Transformers' answers."""

import copy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from msgspec.structs import replace

from benchmarks.gpu_kit.contents import LOGITS_FILE, Sizes, shallow
from benchmarks.gpu_kit.logits import compared_positions, transformers_logits
from benchmarks.shaped_model import build_shaped
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TextInfo
from tvm_stack.artifact.writer import write_manifest
from tvm_stack.autotune.schedule_records import Record
from tvm_stack.errors import BuildError
from tvm_stack.measure.verdict import Rejected
from tvm_stack.selftest.answers import Answers
from tvm_stack.support.progress import Progress

_COLUMNS = 8192  # of the vocabulary, whose logits are kept
_ANSWERED = 24  # the first tokens, for the artifact's own self-test


def build_models(
    cases: Path,
    config: Any,
    targets: Sequence[str],
    form: str,
    kv: str | None,
    variants: str,
    records: Mapping[str, Record],
    sizes: Sizes,
    progress: Progress,
) -> None:
    """The whole model carries the variants that a user's would. Any more go in the shallow one."""
    short = copy.deepcopy(config)
    short.num_hidden_layers, short.layer_types = sizes.layers, config.layer_types[: sizes.layers]
    usual = "few" if variants == "many" else variants
    for name, settings, level in ((form, config, usual), (shallow(form), short, variants)):
        with progress.stage(f"Compiling {name}, with {level} variants"):
            manifest = build_shaped(
                settings, cases / name, targets, form, kv, variants=level, records=records
            )
        if settings is short:
            with progress.stage("Asking Transformers for its logits"):
                _write_answers(cases / name, config.to_dict(), manifest, sizes)
        write_manifest(cases / name, replace(manifest, text=_write_text(cases / name, config.vocab_size)))


def _write_answers(folder: Path, config: dict[str, Any], manifest: Manifest, sizes: Sizes) -> None:
    random, vocabulary = np.random.default_rng(0), manifest.model.vocab_size
    tokens, positions = (
        random.integers(vocabulary, size=sizes.compared, dtype=np.int32),
        compared_positions(sizes),
    )
    first = np.arange(min(_ANSWERED, sizes.compared))
    try:
        found, _ = transformers_logits(
            sys.executable, config, manifest, tokens, np.concatenate([first, positions])
        )
    except Rejected as error:
        raise BuildError(f"Transformers gave no logits. {error.detail}") from error
    Answers.of(tokens[first], found[first]).write(folder)
    columns = np.sort(random.permutation(vocabulary)[:_COLUMNS])
    kept = found[len(first) :, columns]
    np.savez(folder / LOGITS_FILE, tokens=tokens, positions=positions, columns=columns, logits=kept)


def _write_text(folder: Path, vocabulary: int) -> TextInfo:
    """Its words are w0, w1 and so on, so that it can be served."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(vocabulary)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    (folder / CHAT_TEMPLATE_FILE).write_text(
        "{% for message in messages %}{{ message.content }} {% endfor %}"
    )
    return TextInfo(has_tokenizer=True, has_chat_template=True)
