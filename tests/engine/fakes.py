"""A runner in NumPy whose logits depend on everything that it reads back from its pages."""

import threading
import time
import zlib
from collections import deque
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.conformance.sampling import probabilities
from tvm_stack.artifact.text import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, TextInfo
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.sampling.sampler import score
from tvm_stack.engine.speculation.costs import StepCosts
from tvm_stack.engine.speculation.speculator import Speculator
from tvm_stack.runtime.batch import NOT_FINITE, PageGroup, Sampling
from tvm_stack.runtime.orders import check_rows

# Ids 0 to 255 are single bytes. The model has more ids than the tokenizer.
PIECES = ["DEF", "HI", "<plain-end>"]
DEF, HI, PLAIN_END, END, START = range(256, 261)
KNOWN, VOCAB = 261, 300
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:{% endif %}"
)
PATIENCE = 30  # seconds; reached only when a test is about to fail


def hashed_logits(context, vocab_size=VOCAB):
    random = np.random.default_rng(zlib.crc32(np.asarray(context, np.int32).tobytes()))
    logits = 2 * random.standard_normal(vocab_size, np.float32)
    logits[[END, PLAIN_END]] = -30  # answers run to their limit unless a test scripts an end
    return logits


def scripted(prompt_length, answer):
    """Logits under which greedy decoding gives `answer`, then the end token."""

    def logits_of(context):
        logits = hashed_logits(context)
        index = len(context) - prompt_length
        logits[answer[index] if 0 <= index < len(answer) else END] = 40
        return logits

    return logits_of


def greedy(prompt, count):
    """The answer that the engine should give, worked out with no pages and no batches."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(hashed_logits(tokens)[:KNOWN].argmax()))
    return tokens[len(prompt) :]


def reference_logprobs(context):
    logits = hashed_logits(context).astype(np.float64)
    return logits - np.log(np.exp(logits).sum())


class FakeRunner:
    max_batch, on_gpu, max_step_pairs, length_rule = 64, False, None, None
    samples = has_ranks = False
    slots, towers, id_limit = None, {}, None

    def __init__(self, logits_of=hashed_logits, max_context=128, max_step_tokens=32, num_pages=1024):
        self.vocab_size = VOCAB
        self.max_context = max_context
        self.max_step_tokens = max_step_tokens
        self.page_size = 4
        self.num_pages, self.groups = num_pages, [PageGroup(0, num_pages, num_pages)]
        self.logits_of = logits_of
        self.batches = []
        self.threads = set()
        self.gate = None  # a semaphore; while set, each step needs one release
        self._pages = {}  # page -> the tokens in it; stale after it is freed, like real keys and values
        self._rows = None

    def hold(self):
        self.gate = threading.Semaphore(0)

    def resume(self):
        gate, self.gate = self.gate, None
        if gate is not None:
            gate.release()

    def submit(self, batch, draws=None):
        assert self._rows is None, "the last step was not read"
        assert 0 < len(batch.tokens) <= self.max_step_tokens
        assert 0 <= batch.tokens.min() <= batch.tokens.max() < (self.id_limit or self.vocab_size)
        for table, group in zip(batch.tables, self.groups, strict=True):
            assert table.ndim == 2 and 0 <= table.min() <= table.max() < group.pages
        assert batch.positions.max() < self.max_context
        assert all(array.dtype == np.int32 for name, array in vars(batch).items() if name != "media")
        gate = self.gate
        self.threads.add(threading.get_ident())
        self.batches.append(batch)
        if gate is not None:
            assert gate.acquire(timeout=PATIENCE)
        for token, position, row in zip(batch.tokens, batch.positions, batch.sequences, strict=True):
            self._page(batch, row, position // self.page_size)[position % self.page_size] = token
        self._rows = [self.logits_of(self._context(batch, index)) for index in batch.wanted]

    def results(self):
        yield from map(np.array, self._rows)
        self._rows = None

    def reset(self):
        self._rows = None

    def allow(self, ids):
        self._allowed = np.arange(self.vocab_size)[ids]

    def watch(self, on_failure):
        pass

    def close(self):
        pass

    def _page(self, batch, row, index):
        return self._pages.setdefault(int(batch.tables[0, row, index]), [-1] * self.page_size)

    def _context(self, batch, index):
        length, row = batch.positions[index] + 1, batch.sequences[index]
        pages = range(-(-length // self.page_size))
        return [int(token) for page in pages for token in self._page(batch, row, page)][:length]


class FakeGpu(FakeRunner):
    """Samples for itself, and runs a step only when its results are read."""

    summary = "A fake GPU."
    max_batch, on_gpu, samples, overlaps = 256, True, True, True

    def __init__(self, *args, edits=True, cuts=True, **options):
        """Without `edits` or `cuts`, it is as a library from before those kernels."""
        super().__init__(*args, **options)
        self.edits, self.queue, self.drawn = edits, deque(), []
        self.cuts, self.judges = edits and cuts, edits
        self.overlapped = self.host_rows = 0  # steps submitted behind an unread one; rows of logits given
        self.judged = []  # for each sequence that went on from unread guesses, how many were right and wrong
        self._last_tokens = self._last_slots = None

    def submit(self, batch, draws=None):
        assert len(self.queue) < 2 and all(rows is not None and all(rows) for _, rows in self.queue)
        assert self.queue or batch.tokens.min() >= 0
        assert not len(batch.guesses) or (self.judges and draws is None)
        self.overlapped += len(self.queue)
        self.queue.append([batch, None if draws is None else list(map(Sampling, draws))])

    def sample(self, rows):
        ((batch, settled),) = self.queue  # all earlier steps have been read
        assert settled is None and len(rows) == len(batch.wanted)
        check_rows(rows, self.vocab_size, self.edits, self.cuts)
        self.queue[0][1] = rows

    def results(self):
        batch, rows = self.queue.popleft()
        super().submit(batch := self._resolved(batch))
        logits, self._rows, self._last_tokens = self._rows, None, batch.tokens[batch.wanted]
        self._last_slots = batch.slots[batch.wanted] if len(batch.slots) else None
        rows = [None] * len(logits) if rows is None else rows
        self.host_rows += sum(row is None for row in rows)
        self.drawn = [row and self._draw(own, row) for own, row in zip(logits, rows, strict=True)]
        return map(self._result, logits, rows, self.drawn)

    def _resolved(self, batch):
        tokens, positions, sources = batch.tokens.copy(), batch.positions.copy(), batch.sources.copy()
        for index in np.flatnonzero(tokens < 0):
            row, sequence, right = ~tokens[index], batch.sequences[index], 0
            if guesses := len(batch.guesses) and batch.guesses[sequence]:
                while right < guesses and self.drawn[row + right] == self._last_tokens[row + right + 1]:
                    right += 1
                positions[batch.sequences == sequence] -= guesses - right
                if self.slots:
                    sources[sequence] = self._last_slots[row + right]
                self.judged.append((right, guesses - right))
            tokens[index] = max(self.drawn[row + right], 0)
        lengths = batch.lengths - (batch.positions - positions)[: len(batch.lengths)]
        return replace(batch, tokens=tokens, positions=positions, lengths=lengths, sources=sources)

    def _result(self, logits, row, token):
        if row is None:
            return logits
        if row.logprobs is None or token == NOT_FINITE:
            return token
        return score(logits, token if row.token is None else row.token, row.logprobs)

    def reset(self):
        self.queue.clear()
        self._rows = None

    def _draw(self, logits, row):
        if not np.isfinite(logits).all():
            return NOT_FINITE
        draw, logits = row.draw, (row.edits.applied(logits) if row.edits else logits)[self._allowed]
        if not draw.inverse_temperature:
            return int(self._allowed[logits.argmax()])
        chances = probabilities(logits, draw, row.cutoffs)
        return int(self._allowed[chances.cumsum().searchsorted(draw.uniform)])


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    moved = iter(character for character in alphabet if ord(character) > 255)
    names = [chr(byte) if chr(byte) in alphabet else next(moved) for byte in range(256)] + PIECES
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<start>"])
    return tokenizer


def make_model(folder: Path, runner=None, template=TEMPLATE, settings=None, drafter=None, **defaults):
    byte_tokenizer().save(str(folder / TOKENIZER_FILE))
    if template:
        (folder / CHAT_TEMPLATE_FILE).write_text(template)
    text = TextInfo(True, bool(template), (END, PLAIN_END), {}, defaults)
    drafters = drafter if isinstance(drafter, list) else [drafter] if drafter else []
    return LanguageModel(runner or FakeRunner(), text, folder, "fake", settings, drafters)


def always_guess(monkeypatch, count=3):
    """Has the last drafter that can guess for a request do so, whatever that costs."""

    def plan(self, requests, room):
        plans = {}
        for index, request in enumerate(requests):
            most = min(count, request.room - 1, room // len(requests))
            offers = [(each, len(list(islice(each.chances(request), most)))) for each in self.drafters]
            for drafter, length in [offer for offer in offers if offer[1]][-1:]:
                plans.setdefault(drafter, {})[index] = length
        return plans

    monkeypatch.setattr(Speculator, "_plan", plan)
    monkeypatch.setattr(StepCosts, "needs_plain_step", False)


def pages_in_use(model):
    return model._engine.stats().pages_used


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
