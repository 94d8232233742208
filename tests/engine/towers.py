"""Fake runners with a tower. Each token counts as a hash of all that a kernel would read for it."""

import zlib
from dataclasses import replace

import numpy as np

from tests.engine.fakes import KNOWN, VOCAB, FakeGpu, hashed_logits
from tests.engine.recurrent import RecurrentRunner
from tests.engine.windowed import WindowedRunner
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.engine.media.item import Media
from tvm_stack.runtime.batch import PageGroup

PLACEHOLDER, WIDTH = 7, 2


def rows_of(number, count):
    return np.float32([[number, row] for row in range(count)])


def item(number, count, places=None, offsets=None):
    def inputs():
        return [rows_of(number, count)]

    places, offsets = (None if each is None else np.int32(each) for each in (places, offsets))
    return Media("image", bytes([number]), inputs, count, places, offsets)


def _hash(*numbers):
    return zlib.crc32(np.concatenate([np.ravel(each) for each in numbers], dtype=np.float64).tobytes()) >> 1


def expected(prompt, media, count, runner):
    """The greedy answer, worked out one token at a time with no pages."""
    tokens, rows, source = list(prompt), {}, []
    for each in media:
        if each.places is None:
            (source,) = each.inputs()
        else:
            offsets = [None] * each.rows if each.offsets is None else each.offsets
            rows |= dict(zip(each.places.tolist(), zip(each.inputs()[0], offsets, strict=True), strict=True))
    context, start, following = [], 0, 0
    for position in range(len(prompt) + count):
        if position >= len(prompt):
            tokens.append(int(hashed_logits(context)[:KNOWN].argmax()))
        (value, offset), end = rows.get(position, (tokens[position], None)), position
        while runner.two_way and position in rows and end + 1 in rows:
            end += 1
        if offset is None or position - 1 not in rows:
            start = following
        rotary = np.zeros(runner.rotary_axes) + start + (0 if offset is None else offset)
        following = max(following, rotary.max(initial=0) + 1)
        context.append(_hash(value, rotary, end, source))
    return tokens[len(prompt) :]


class FakeTower:
    info = TensorInfo("fake", 0, (TensorSpec("x", "float32", ("rows", WIDTH)),), ())

    def __init__(self):
        self.runs, self.kernel = [], lambda pause: pause()

    def encode(self, inputs, pause=None):
        self.runs.append(int(inputs[0][0, 0]))
        self.kernel(pause)
        return inputs[0].copy()


class WithTower:
    input_vocab_size, media_width, id_limit = VOCAB, WIDTH, 2**31

    def __init__(self, *args, store=64, rotary_axes=0, two_way=False, max_source=0, **options):
        super().__init__(*args, **options)
        self.tower, group = FakeTower(), PageGroup(0, store, store)
        self.towers, self.two_way = {"image": self.tower}, ("image",) * two_way
        self.rotary_axes, self.max_source = rotary_axes, max_source
        self.cross, self.row_pages = (group, None) if max_source else (None, group)
        self.source_rows = np.full((store, self.page_size, WIDTH), np.nan, np.float32)

    def write_cross(self, rows, pages):
        for index, row in enumerate(rows):
            self.source_rows[pages[index // self.page_size], index % self.page_size] = row

    def submit(self, batch, draws=None):
        hashes = []
        for index, (token, position) in enumerate(zip(batch.tokens, batch.positions, strict=True)):
            sequence, source = batch.sequences[index], []
            end = batch.ends[index] if self.two_way and len(batch.ends) else position
            assert position <= end <= batch.positions[batch.sequences == sequence].max()
            rotary = batch.rotary[index] if len(batch.rotary) else [position] * self.rotary_axes
            if len(batch.cross_ends):
                source = self.source_rows[batch.tables[-1, sequence]].reshape(-1, WIDTH)
                source = source[: batch.cross_ends[index] + 1]
            hashes.append(_hash(token if token < VOCAB else batch.media[token - VOCAB], rotary, end, source))
        super().submit(replace(batch, tokens=np.int32(hashes), tables=batch.tables[: len(self.groups)]))


class TowerRunner(WithTower, WindowedRunner):
    pass


class RecurrentTowerRunner(WithTower, RecurrentRunner):
    pass


class TowerGpu(FakeGpu, TowerRunner):
    def _resolved(self, batch):
        mended = super()._resolved(batch)
        moved = mended.positions - batch.positions
        if not len(batch.ends):
            return mended
        return replace(mended, ends=batch.ends + moved, rotary=batch.rotary + moved[:, None])
