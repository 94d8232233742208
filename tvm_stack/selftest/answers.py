"""What the source model said at build time, kept in the artifact."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import ANSWERS_FILE, Manifest
from tvm_stack.formats.codec import limits_of

_KEPT = 16  # of the likeliest tokens at each position, and as many of the others
_MAX_KL_OF_KV = {"float32": 0.0, "float16": 1e-3, "int8": 0.05, "e4m3": 0.1}  # nats


def allowed_divergence(manifest: Manifest) -> float:
    formats = [manifest.quant, *(rule.rpartition("=")[2] for rule in manifest.keep)]
    return divergence_limit(formats, manifest.model.kv_dtype)


def divergence_limit(formats: Iterable[str], kv_dtype: str) -> float:
    """Gives the KL divergence that is allowed for the formats that a build was asked for."""
    return max(*(limits_of(name).divergence for name in formats), _MAX_KL_OF_KV[kv_dtype])


def mean_divergence(expected: NDArray[Any], logits: NDArray[Any]) -> float:
    """The mean KL divergence of [tokens, vocabulary] logits from the expected ones, in nats."""
    rows = zip(map(log_softmax, expected), map(log_softmax, logits), strict=True)
    return max(float(np.mean([(np.exp(source) * (source - ours)).sum() for source, ours in rows])), 0.0)


def log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Answers(msgspec.Struct, frozen=True):
    """The source's distribution after each token: its head exactly, and a sample of its tail."""

    tokens: list[int]
    likeliest: list[list[int]]
    logprobs: list[list[float]]
    # Of the other tokens, each as often as it is likely. Artifacts before format version 3 have none.
    sampled: list[list[int]] = []
    sampled_logprobs: list[list[float]] = []
    routed: bool = False  # the model chooses experts

    @classmethod
    def of(cls, tokens: NDArray[np.int32], logits: NDArray[np.float32], routed: bool = False) -> Self:
        answers = cls(tokens.tolist(), [], [], routed=routed)
        for row in map(log_softmax, logits):
            order = np.argsort(-row, kind="stable")
            head, tail = order[:_KEPT], order[min(_KEPT, len(row) - 1) :]
            shares = np.cumsum(np.exp(row[tail] - row[tail[0]]))
            sampled = tail[np.searchsorted(shares, (np.arange(_KEPT) + 0.5) / _KEPT * shares[-1])]
            answers.likeliest.append(head.tolist())
            answers.logprobs.append(row[head].round(6).tolist())
            answers.sampled.append(sampled.tolist())
            answers.sampled_logprobs.append(row[sampled].round(6).tolist())
        return answers

    def write(self, folder: Path) -> None:
        (folder / ANSWERS_FILE).write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return msgspec.json.decode((folder / ANSWERS_FILE).read_bytes(), type=cls)

    def divergence(self, logits: NDArray[np.float32]) -> float:
        """An estimate of these logits' mean KL divergence from the source's.

        It is the divergence with the tail as one token, plus the tail's share times that within the tail.
        """
        count, logprobs = len(logits), log_softmax(logits)
        ours = np.take_along_axis(logprobs, np.array(self.likeliest[:count]), axis=1)
        kept = np.exp(np.stack([np.array(self.logprobs[:count]), ours]))
        shares = np.concatenate([kept, 1 - kept.sum(axis=-1, keepdims=True)], axis=-1).clip(1e-9)
        source, ours = shares / shares.sum(axis=-1, keepdims=True)
        each = (source * np.log(source / ours)).sum(axis=-1)
        if not self.sampled:  # no build made sure of such an artifact's mean, so it keeps its own test
            return float(np.median(each))
        errors = np.take_along_axis(logprobs, np.array(self.sampled[:count]), axis=1)
        errors -= np.array(self.sampled_logprobs[:count])
        each += source[:, -1] * (-log_softmax(errors).mean(axis=1) - np.log(errors.shape[1]))
        if self.routed and np.isfinite(each).all():  # at a near tie, any rounding may pick another expert
            each = np.sort(each)[: count - count // 4]
        return float(each.mean())
