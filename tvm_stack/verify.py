"""An artifact beside its source, as Transformers runs it."""

import statistics
from pathlib import Path
from pydoc_data.topics import topics

import msgspec
import numpy as np
import torch

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.engine.model import LanguageModel
from tvm_stack.errors import RequestError, SourceError
from tvm_stack.frontend.hub import locate_again
from tvm_stack.frontend.reference import source_logits
from tvm_stack.selftest.answers import allowed_divergence

_MAX_F32_GAP = 0.02
_CHARACTERS_PER_TOKEN = 64  # more than enough, so that a huge file is not tokenized whole


class Report(msgspec.Struct, frozen=True):
    tokens: int
    max_logprob_gap: float  # over the text's own tokens
    mean_kl: float  # of the artifact from the source, in nats
    top1_agreement: float
    perplexity: float
    source_perplexity: float
    agrees: bool
    criterion: str


def default_text() -> str:
    """Real prose that every Python has: parts of its language reference."""
    return " ".join(" ".join(topics[name] for name in ("objects", "naming", "exceptions", "types")).split())


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RequestError(f"Cannot read {path} as UTF-8 text: {error}.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def compare(
    model: LanguageModel,
    manifest: Manifest,
    source: str | None,
    text: str | None,
    tokens: int,
    trust_remote_code: bool = False,
) -> Report:
    tokens = min(tokens, model.runner.max_context)
    if manifest.text.has_tokenizer or text is not None:
        ids = model.tokenize((default_text() if text is None else text)[: tokens * _CHARACTERS_PER_TOKEN])[
            :tokens
        ]
    else:
        ids = np.random.default_rng(0).integers(manifest.model.input_vocab_size, size=tokens).tolist()
    if len(ids) < 2:
        raise RequestError(f"The text has {len(ids)} tokens, and a comparison needs at least 2.")
    ours = torch.from_numpy(model.logprobs(ids[:-1]))
    theirs = _source_logprobs(manifest, source, ids[:-1], trust_remote_code)
    targets = torch.tensor(ids[1:])[:, None]
    chosen, expected = ours.gather(1, targets), theirs.gather(1, targets)
    gap = float((chosen - expected).abs().max())
    kl = statistics.fmean(_divergence(*rows) for rows in zip(theirs, ours, strict=True))
    kv_dtype = manifest.model.kv_dtype
    exact, most = kv_dtype == "float32", allowed_divergence(manifest)
    return Report(
        tokens=len(ids),
        max_logprob_gap=gap,
        mean_kl=kl,
        top1_agreement=float((ours.argmax(dim=1) == theirs.argmax(dim=1)).float().mean()),
        perplexity=float((-chosen.mean()).exp()),
        source_perplexity=float((-expected.mean()).exp()),
        agrees=kl <= most and (gap <= _MAX_F32_GAP or not exact),
        criterion=f"these formats allow a KL of {most:g}"
        + (f" and a gap of {_MAX_F32_GAP}" if exact else ""),
    )


def _divergence(source: torch.Tensor, ours: torch.Tensor) -> float:
    """Normalized again in f64: over a large vocabulary, f32's rounding would be most of a small result."""
    source, ours = source.double().log_softmax(dim=0), ours.double().log_softmax(dim=0)
    return float((source.exp() * (source - ours)).sum())


def _source_logprobs(
    manifest: Manifest, source: str | None, ids: list[int], trust_remote_code: bool
) -> torch.Tensor:
    try:
        location = locate_again(manifest.source, source, trust_remote_code)
    except SourceError as error:
        raise SourceError(f"{error} If the artifact's source has moved, name it with --source.") from error
    logits = source_logits(location, ids)
    if logits.shape[1] != manifest.model.vocab_size:
        raise SourceError(
            f"{location.source.model} has {logits.shape[1]} tokens and the artifact "
            f"{manifest.model.vocab_size}, so it is not the artifact's source."
        )
    return logits.log_softmax(dim=1)
