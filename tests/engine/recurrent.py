"""Fake runners with recurrent state. A slot holds all its text, so none can pass for another."""

import itertools
from dataclasses import replace

import numpy as np

from tests.engine.fakes import FakeGpu
from tests.engine.windowed import WindowedRunner
from tvm_stack.ops import NO_SLOT
from tvm_stack.runtime.batch import PageGroup


class RecurrentRunner(WindowedRunner):
    def __init__(self, slots, pages=None, *args, idle=None, **options):
        super().__init__(pages or {0: 1024}, *args, **options)
        self.slots, self.states = PageGroup(0, slots, slots if idle is None else idle), {}

    def submit(self, batch, draws=None):
        super().submit(batch)
        if not len(batch.slots):  # the engine's probe after a failure
            batch = replace(batch, sources=np.int32([NO_SLOT]), slots=batch.sequences)
        touched = []
        for sequence, source in enumerate(batch.sources.tolist()):
            tokens = (batch.sequences == sequence).nonzero()[0].tolist()
            assert (() if source == NO_SLOT else self.states[source]) == self._texts[tokens[0]][:-1]
            written = [slot for slot, _ in itertools.groupby(batch.slots[tokens].tolist())]
            assert len(written) == len(set(written)) and 0 <= min(written) <= max(written) < self.slots.pages
            touched.append((source, set(written)))
        for (_, written), (source, others) in itertools.permutations(touched, 2):
            assert not written & {source, *others}
        self.states.update(zip(batch.slots.tolist(), self._texts, strict=True))


class RecurrentGpu(FakeGpu, RecurrentRunner):
    pass
