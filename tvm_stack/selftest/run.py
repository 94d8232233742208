"""The self-test: each kernel against its reference, and then the whole model against its source's answers."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from tvm_stack.artifact.manifest import ANSWERS_FILE, Manifest, ModelInfo
from tvm_stack.artifact.modalities import tower_folder
from tvm_stack.engine.chat.output_parser import AnswerParser
from tvm_stack.engine.media.item import Media, digest_of
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.options import Options
from tvm_stack.errors import ArtifactError, GenerationError
from tvm_stack.measure.worker import doing
from tvm_stack.runtime.batch import Batch
from tvm_stack.runtime.offload.runner import SplitRunner
from tvm_stack.runtime.runner import VmRunner
from tvm_stack.selftest.answers import Answers, allowed_divergence, log_softmax
from tvm_stack.selftest.kernels import KernelChecker
from tvm_stack.selftest.result import MARGIN, SelfTest
from tvm_stack.selftest.split import SplitChecker
from tvm_stack.selftest.tensor_answers import read_answers

# New tokens of two sequences in each step. Kernels choose their variants by the total.
_STEPS = [(1, 0), (1, 1), (5, 1), (13, 0), (1, 19), (70, 1)]
SPARE_CONTEXT = 128  # tokens; with its longest step, all that the test needs
_SOURCE_ROWS = 150, 5  # of an encoder-decoder's two sequences
_DECODED = 4  # tokens
_TIE = 0.25  # nats by which a greedy token may trail the best, since decode and prefill round differently


def self_test(model: LanguageModel, folder: Path, manifest: Manifest) -> SelfTest:
    """Tests a model that is on one device, and has had no request yet."""
    assert isinstance(model.runner, VmRunner)
    kernels = check_kernels(model.runner, folder, manifest)
    return check_answers(model, folder, manifest, kernels) if kernels.passed else kernels


def check_kernels(runner: VmRunner, folder: Path, manifest: Manifest) -> SelfTest:
    """Checks each kernel, which overwrites pages. For a rank, `manifest` is that of its own part."""
    batches = list(_batches(runner, manifest))
    kind: Any = SplitChecker if isinstance(runner, SplitRunner) else KernelChecker
    checker: KernelChecker = kind(folder, manifest, runner, int(batches[-1].tables.max()) + 1)
    with checker:
        if runner.cross:
            batches = _with_sources(runner, batches, checker)
        elif manifest.model.media_width:
            batches = [_with_rows(batch, manifest.model) for batch in batches]
        for batch in batches:
            checker.start_step(every_weight=batch is batches[0])
            runner.trace(batch, checker)
            if checker.first:
                break
    doing("")
    return checker.result


def check_answers(model: LanguageModel, folder: Path, manifest: Manifest, kernels: SelfTest) -> SelfTest:
    """Adds the comparison with the stored answers, if there are any, to the result for its kernels."""
    if ANSWERS_FILE not in manifest.files:
        return kernels
    try:
        divergence, gap = _whole_model(model, Answers.read(folder), stored_source(folder, manifest))
    except GenerationError as error:
        return replace(kernels, problem=f"each kernel agrees, but the whole model fails: {error}")
    most, problem = allowed_divergence(manifest), None
    if not divergence <= most:
        problem = (
            f"each kernel agrees, but the whole model is {divergence:.3g} nats from its source's stored "
            f"answers, where {most:g} is allowed"
        )
    elif not gap <= _TIE:
        problem = f"each kernel agrees, but greedy decoding chose a token {gap:.2g} nats below the likeliest"
    tolerable = bool(problem and divergence <= MARGIN * most and gap <= MARGIN * _TIE)
    return replace(kernels, divergence=divergence, problem=problem, tolerable=tolerable)


def _batches(runner: VmRunner, manifest: Manifest) -> Iterator[Batch]:
    """A real GPU also gets its longest step, which has its own tiles, and then decodes after it."""
    card, rng, size = runner.choice.card, np.random.default_rng(0), runner.page_size
    steps = (
        [*_STEPS, (runner.max_step_tokens, 0), (1, 1)] if card and not card.software else [*_STEPS, (1, 1)]
    )
    pages = [-(-min(total, runner.max_context) // size) for total in map(sum, zip(*steps, strict=True))]
    pages[0] = min(pages[0], runner.num_pages)
    pages[1] = min(pages[1], runner.num_pages - pages[0])
    table = np.zeros((2, max(pages)), np.int32)
    table[0, : pages[0]], table[1, : pages[1]] = np.split(rng.permutation(sum(pages)), pages[:1])
    ends, done = np.minimum(np.array(pages) * size, runner.max_context), np.zeros(2, int)
    for step in steps:
        counts = np.minimum(step, ends - done - (step is not steps[-1])).clip(0)
        counts[0] = min(counts[0], runner.max_step_tokens)
        counts[1] = min(counts[1], runner.max_step_tokens - counts[0])
        if total := int(counts.sum()):
            positions = np.concatenate([start + np.arange(n) for start, n in zip(done, counts, strict=True)])
            tokens = rng.integers(manifest.model.input_vocab_size, size=total, dtype=np.int32)
            plan = positions.astype(np.int32), np.repeat(np.arange(2, dtype=np.int32), counts), table
            lengths = np.repeat(np.array([runner.max_context, 1], np.int32), counts)  # both ways of rotating
            yield Batch(tokens, *plan, np.arange(total, dtype=np.int32)[-runner.head_rows :], lengths=lengths)
            done += counts


def _with_rows(batch: Batch, model: ModelInfo) -> Batch:
    """Every other token reads a random row, and each sees as far as its sequence goes in this step."""
    rng, tokens = np.random.default_rng(1), batch.tokens.copy()
    tokens[1::2] = model.input_vocab_size + rng.permutation(len(tokens) // 2)
    last = np.array([batch.positions[batch.sequences == each].max(initial=0) for each in (0, 1)], np.int32)
    return dataclasses.replace(
        batch,
        tokens=tokens,
        media=rng.standard_normal((len(tokens) // 2, model.media_width), np.float32),
        rotary=(batch.positions[:, None] // np.arange(1, model.rotary_axes + 1)).astype(np.int32),
        ends=last[batch.sequences],
    )


def _with_sources(runner: VmRunner, batches: list[Batch], checker: KernelChecker) -> list[Batch]:
    """Writes random rows for each of the two sequences, and gives steps that read them."""
    assert runner.cross
    rng, size = np.random.default_rng(1), runner.page_size
    longer = min(_SOURCE_ROWS[0], runner.max_source)
    pages = rng.permutation(min(runner.cross.pages, -(-longer // size) + 1)).astype(np.int32)
    tables = np.zeros((2, 2, max(len(pages), batches[0].tables.shape[1])), np.int32)
    tables[1, 0, : len(pages)], tables[1, 1, 0] = pages, pages[-1]
    counts = np.array([longer, min(_SOURCE_ROWS[1], longer)], np.int32)
    for table, count in zip(tables[1], counts, strict=True):
        rows = rng.standard_normal((count, runner.media_width), np.float32)
        runner.write_cross(rows, table, checker)
    tables[0, :, : batches[0].tables.shape[1]] = batches[0].tables
    every = np.stack([*[tables[0]] * len(runner.groups), tables[1]])
    return [
        dataclasses.replace(each, tables=every, cross_ends=counts[each.sequences] - 1) for each in batches
    ]


def stored_source(folder: Path, manifest: Manifest) -> Media | None:
    """What an encoder-decoder's answers are for: the input of its tower's own self-test."""
    if not manifest.model.max_source:
        return None
    (modality,) = manifest.towers
    if not (stored := read_answers(folder / tower_folder(modality), "input")):
        raise ArtifactError(f"{folder} lacks the self-test of its {modality} tower. Build it again.")
    inputs = list(stored.values())
    rows = inputs[0].shape[1] if modality == "text" else manifest.model.max_source
    return Media(modality, digest_of(inputs), lambda: inputs, rows)


def _whole_model(model: LanguageModel, answers: Answers, source: Media | None) -> tuple[float, float]:
    """The divergence from the answers, and the most nats by which a greedy token trails the likeliest.

    It runs through the engine, at full speed. That shows what tracing hides: barriers, graphs and sampling.
    """
    context = model.runner.max_context
    if rule := model.runner.length_rule:  # a longer text would be rotated otherwise than the answers'
        context = min(context, rule.threshold)
    tokens = answers.tokens[: max(context - _DECODED, 1)]
    room = min(context - len(tokens), _DECODED)
    greedy: Options = {"temperature": 0, "max_tokens": room, "ignore_eos": True, "checkpoint_settings": False}
    drawn = model._wait(model._processor.continuation(tokens, source, greedy), AnswerParser())
    logits = model.logprobs([*tokens, *drawn.token_ids[:-1]], source)
    pairs = zip(log_softmax(logits[len(tokens) - 1 :]), drawn.token_ids, strict=False)
    gaps = [row[model.drawable_ids].max() - row[token] for row, token in pairs]
    return answers.divergence(logits[: len(tokens)]), float(np.max(gaps, initial=0))
