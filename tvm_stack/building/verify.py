"""An artifact beside its source, as Transformers runs it."""

import statistics
from pathlib import Path

import msgspec
import numpy as np
import torch

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.origins import ELIDED, with_paths
from tvm_stack.artifact.reader import refuse_ranks
from tvm_stack.building.verify_media import media_logprobs
from tvm_stack.checkpoints.hub import Location, locate_again
from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.source_text import text_source
from tvm_stack.engine.model import LanguageModel
from tvm_stack.errors import RequestError, SourceError
from tvm_stack.frontend.decoder.reference import source_logits
from tvm_stack.quant.layer_error import Loss, matrix_losses
from tvm_stack.quant.samples import as_answers
from tvm_stack.selftest.answers import allowed_divergence
from tvm_stack.selftest.run import stored_source
from tvm_stack.support.texts import reference_text

_MAX_F32_GAP = 0.02
_AFTER_ROWS = 64  # tokens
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
    layers: tuple[Loss, ...] = ()  # the matrices that lose most
    media: "dict[Modality, Report]" = {}  # for the text after a made-up picture or sound


def default_text() -> str:
    return reference_text("objects", "naming", "exceptions", "types")


def compare(
    model: LanguageModel,
    manifest: Manifest,
    source: str | None,
    text: str | None,
    tokens: int,
    trust_remote_code: bool = False,
    folder: Path | None = None,
    layers: int = 0,
) -> Report:
    """Given the artifact's `folder`, it also finds that many of the matrices that lose most."""
    if folder and layers:
        refuse_ranks(folder, manifest, "measured matrix by matrix, as --layers asks")
    tokens, encoded = min(tokens, model.runner.max_context), None
    if "text" in manifest.towers:
        tokens = min(tokens, manifest.model.max_source + 1)
    if manifest.text.has_tokenizer or text is not None:
        ids = model.tokenize((default_text() if text is None else text)[: tokens * _CHARACTERS_PER_TOKEN])[
            :tokens
        ]
    else:
        ids = np.random.default_rng(0).integers(manifest.model.input_vocab_size, size=tokens).tolist()
    if len(ids) < 2:
        raise RequestError(f"The text has {len(ids)} tokens, and a comparison needs at least 2.")
    plain, read = ids, ids[:-1]
    if manifest.model.max_source:  # as at its build, a text is its own source, and a sound is made up
        assert folder
        read = ids = as_answers(np.array(ids, np.int32), manifest.text).tolist()
        encoded = text_source(ids[1:]) if "text" in manifest.towers else stored_source(folder, manifest)
    ours = torch.from_numpy(model.logprobs(read, encoded))[: len(ids) - 1]
    location = _locate(manifest, source, trust_remote_code)
    theirs = _source_logprobs(manifest, location, read, encoded)[: len(ids) - 1]
    report, media = _report(manifest, ids[1:], ours, theirs), {}
    for modality in () if encoded else manifest.towers:
        found = media_logprobs(model, manifest, location, modality, ids[1 : 1 + _AFTER_ROWS])
        media[modality] = _report(manifest, *found)
    return msgspec.structs.replace(
        report,
        agrees=all(each.agrees for each in (report, *media.values())),
        layers=tuple(matrix_losses(folder, manifest, location, plain)[:layers]) if folder and layers else (),
        media=media,
    )


def _report(manifest: Manifest, predicted: list[int], ours: torch.Tensor, theirs: torch.Tensor) -> Report:
    targets = torch.tensor(predicted)[:, None]
    chosen, expected = ours.gather(1, targets), theirs.gather(1, targets)
    gap = float((chosen - expected).abs().max())
    kl = statistics.fmean(_divergence(*rows) for rows in zip(theirs, ours, strict=True))
    most = allowed_divergence(manifest)
    weights = [weight for part in (manifest, *manifest.towers.values()) for weight in part.weights]
    exact = manifest.model.kv_dtype == "float32" and all(w.format.bits == 32 for w in weights)
    return Report(
        tokens=len(predicted) + 1,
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


def _locate(manifest: Manifest, source: str | None, trust_remote_code: bool) -> Location:
    known = with_paths(manifest).source
    for flag, name in (("--source", source or known.model), ("--lora", known.lora or "")):
        if name.startswith(ELIDED):
            raise SourceError(f"This machine has no record of where {name} is. Name it with {flag}.")
    try:
        return locate_again(known, source, trust_remote_code)
    except SourceError as error:
        raise SourceError(f"{error} If the artifact's source has moved, name it with --source.") from error


def _source_logprobs(
    manifest: Manifest, location: Location, ids: list[int], encoded: Media | None
) -> torch.Tensor:
    logits = source_logits(location, ids, encoded and encoded.inputs()[0])
    if logits.shape[1] != manifest.model.vocab_size:
        raise SourceError(
            f"{location.source.model} has {logits.shape[1]} tokens and the artifact "
            f"{manifest.model.vocab_size}, so it is not the artifact's source."
        )
    return logits.log_softmax(dim=1)
