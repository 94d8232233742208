"""Sampling on a GPU, against NumPy in float64 and against the host's sampler."""

import numpy as np
import pytest

from tests.conformance.rotation import in_turns
from tests.conformance.sampling import probabilities
from tests.conformance.targets import FLOAT_PROFILES, Gpu, on_each_gpu_kind, site
from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.sampling.sampler import Sampler
from tvm_stack.runtime.batch import NOT_FINITE, Cutoffs, Draw, Sampling
from tvm_stack.runtime.edits import LARGEST, Change, Edits, Operation
from tvm_stack.runtime.orders import Writer, drawn_result
from tvm_stack.runtime.packet import id_mask, needs_search, settings_of

VOCAB = 4321  # three chunks, or five in small blocks
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 100, "top_k": 5},
    {"temperature": 2.0, "top_k": 3000},
    {"temperature": 1.0, "top_k": 10**30},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.5},
    {"temperature": 3.0, "min_p": 0.2},
    {"temperature": 5.0, "top_k": 300, "top_p": 0.9, "min_p": 0.4},
    {"temperature": 1e-5},
    {"temperature": 1.0, "min_p": 1.0},
]
on_profiles = pytest.mark.parametrize("profile", FLOAT_PROFILES)


def sample(logits, draws, allowed=slice(None), profile="ordinary", both_orders=False):
    inputs = np.float32(logits), settings_of(draws), id_mask(allowed, VOCAB)
    rest = {"first": 1, "search": needs_search(draws), "drawn": np.full(len(draws) + 1, 7, np.int32)}
    drawn = Gpu(profile).call("sample", (VOCAB,), *inputs, twice=both_orders, **rest)
    assert drawn[0] == 7
    return drawn[1:].tolist()


@on_profiles
def test_tokens_are_those_of_the_host_with_the_same_seeds(profile):
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((len(SETTINGS), VOCAB), np.float32) - 6
    allowed = np.flatnonzero(rng.random(VOCAB - 100) < 0.9)
    logits[:, np.setdiff1d(np.arange(VOCAB), allowed)] = 50
    samplers = [Sampler(SamplingParams(seed=i, **entry), allowed) for i, entry in enumerate(SETTINGS)]
    tokens = sample(logits, [sampler.draw(0) for sampler in samplers], allowed, profile, profile == "small")
    assert tokens == [sampler.sample(row) for sampler, row in zip(samplers, logits, strict=True)]


@pytest.mark.parametrize("shift", [-1000, -9, 0])
def test_the_filters_cut_exactly_and_keep_ties(shift):
    """Draws at the very ends show whether the lowest and the highest id were kept."""
    logits = np.random.default_rng(1).standard_normal(VOCAB, np.float32).clip(-2, 2)
    logits[[700, 2500, 3000, 4000]] = 12, 11, 10, 9
    logits += shift
    logits[0], logits[-1] = np.nextafter(logits[4000], np.float32(-np.inf)), logits[4000]
    if shift == -9:
        logits[0], logits[-1] = -1e-30, -0.0
    filters = [Draw(1, top_k=4), Draw(1, top_k=6), Draw(1, top_k=3, top_p=0.9)]
    draws = [draw._replace(uniform=uniform) for draw in filters for uniform in (0, 1 - 2**-53)]
    kept = [np.flatnonzero(probabilities(logits, draw)) for draw in filters]
    assert [len(ids) for ids in kept] == [5, 6, 2]
    assert sample([logits] * len(draws), draws) == [ids[end] for ids in kept for end in (0, -1)]


def test_a_flat_distribution_is_inverted_in_order_of_ids():
    logits = np.random.default_rng(2).standard_normal(VOCAB, np.float32)
    draws = [Draw(0.5, top_p=p, uniform=u) for p in (0.95, 1) for u in (0.01, 0.47, 0.48, 0.99)]
    expected = [probabilities(logits, draw).cumsum().searchsorted(draw.uniform) for draw in draws]
    assert sample([logits] * len(draws), draws) == expected


@on_profiles
def test_greedy_takes_the_first_of_equals_and_rows_that_are_not_finite_are_marked(profile):
    logits = np.full((6, VOCAB), -3e38, np.float32)
    logits[:, [2100, 2101, 2228, 4200]] = 3e38
    logits[[1, 2, 3, 4], [0, VOCAB - 1, 2500, 77]] = np.nan, np.inf, -np.inf, -np.nan
    draws = [Draw(), Draw(), Draw(), Draw(1, uniform=0.5), Draw(1), Draw(1, uniform=0.6)]
    assert sample(logits, draws, slice(VOCAB - 1), profile) == [2100, *[NOT_FINITE] * 4, 2228]


def written(rows):
    """The orders for these rows, their one chunk, and where their scores go."""
    writer, orders = Writer(np.zeros(len(rows), np.int32), rows, VOCAB), np.zeros(8 * VOCAB, np.int32)
    (chunk,), length = writer.write(orders, 0, len(rows), len(rows))
    return orders[:length], chunk, writer.places


@on_each_gpu_kind
@in_turns  # each load of a model checks that kernel too
def test_cutoffs_follow_the_other_filters_and_leave_other_rows_alone(target):
    """Draws at the very ends find the first and the last id that is kept."""
    rng = np.random.default_rng(5)
    logits, allowed = 2 * rng.standard_normal(VOCAB, np.float32), np.flatnonzero(rng.random(VOCAB) < 0.9)
    logits[allowed[0]] = 10  # so likely that it is not typical
    kinds = [
        (Draw(1), Cutoffs(0.3)),
        (Draw(1), Cutoffs(0.0, 0.9, 0.9)),
        (Draw(0.7, top_k=900, top_p=0.9), Cutoffs(0.8, 0.002, 0.5)),
        (Draw(1.3, min_p=1e-4), Cutoffs(epsilon=0.001)),
        (Draw(0.5), Cutoffs(eta=0.9)),
        (Draw(1e5), Cutoffs(0.5, 0.1, 0.1)),
        (Draw(1), None),
    ]
    rows = [Sampling(d._replace(uniform=u), cutoffs=own) for d, own in kinds for u in (0, 0.6, 1 - 2**-53)]
    chances = [probabilities(logits[allowed], row.draw, row.cutoffs) for row in rows]
    expected = [
        allowed[np.flatnonzero(own)[(own.cumsum() - own)[own > 0] <= row.draw.uniform][-1]]
        for own, row in zip(chances, rows, strict=True)
    ]
    orders, chunk, _ = written(rows)
    inputs = np.tile(logits, (len(rows), 1)), settings_of([row.draw for row in rows]), id_mask(allowed, VOCAB)
    shared = {
        param.name: target.keep(np.zeros((len(rows), *param.shape[1:]), param.dtype))
        for param in site.params(target.profile, "sample", (VOCAB,))
        if param.name in ("peak", "found")
    }
    rest = {"search": 1, "twice": False, **shared}
    drawn = target.call("sample", (VOCAB,), *inputs, drawn=np.zeros(len(rows), np.int32), **rest)
    table = {"orders": orders, "table": chunk.cut.start, "count": chunk.cut.entries, "typical": chunk.typical}
    assert target.call("cut", (VOCAB,), *inputs, drawn=drawn, **table, **rest).tolist() == expected
    assert expected[0] != allowed[0]


@on_each_gpu_kind
def test_edits_follow_their_definitions_and_hide_nothing_that_is_not_finite(target):
    rng = np.random.default_rng(3)
    logits = 4 * rng.standard_normal((4, VOCAB), np.float32)
    ids, values = rng.permutation(VOCAB)[:300], rng.uniform(0.5, 2, 300)
    logits[1, ids[:2]], values[:2] = (3e38, -3e38), (0.01, 100)
    logits[3, ids[:3]] = np.nan, np.inf, -np.inf
    allowed = rng.random(VOCAB) < 0.5
    allowed[ids[:3]], allowed[-1], logits[2, -1] = False, True, np.finfo(np.float32).min
    expected = logits.astype(np.float64)
    expected[1, ids] = (expected[1, ids] * values ** -np.sign(logits[1, ids])).clip(-LARGEST, LARGEST)
    expected[2, ids] += values
    expected[3, ids[3:]] = values[3:]
    operations = {Operation.PENALIZE: None, Operation.ADD: allowed, Operation.SET: allowed}
    rows = [Sampling(edits=Edits([Change(each, ids, values)], mask)) for each, mask in operations.items()]
    orders, chunk, _ = written([Sampling(), *rows])

    ((table, distance),) = chunk.turns
    kept = target.keep(orders)  # it takes the old logits
    edited = target.call("edit", (VOCAB,), kept, *table, distance, 0, logits, twice=False)
    np.testing.assert_allclose(edited, expected, rtol=1e-6, atol=1e-6)
    undone = target.call("edit", (VOCAB,), kept, *table, distance, 1, edited, twice=False)
    np.testing.assert_array_equal(undone, logits)
    masked = target.call("mask", (VOCAB,), orders, *chunk.masks, edited)
    np.testing.assert_array_equal(masked[:2], edited[:2])
    np.testing.assert_array_equal(masked[2:, allowed][:, :-1], edited[2:, allowed][:, :-1])
    np.testing.assert_array_equal(masked[3, ids[:3]], logits[3, ids[:3]])
    assert masked[2, ~allowed].max() < masked[2, allowed].min() - 1e30


@on_profiles
def test_logprobs_are_numpys_and_equal_alternatives_come_in_order_of_ids(profile):
    logits = 3 * np.random.default_rng(4).standard_normal((4, VOCAB), np.float32) - 20
    logits[1, [VOCAB - 1, 5, 133, 6, 2100]] = 1  # in one thread, in one chunk, and in others
    logits[3, 2048:4096] = -3e38
    rows = [Sampling(), *(Sampling(logprobs=count) for count in (7, 0, 2))]
    orders, chunk, places = written(rows)
    blank = np.zeros(places[-1], np.int32)
    scores = Gpu(profile).call(
        "score", (VOCAB,), orders, *chunk.scored, logits, scores=blank, twice=profile == "small"
    )
    for index in (1, 2, 3):
        row, own = rows[index], np.float64(logits[index])
        entry = drawn_result(row, 0, scores[places[index] : places[index + 1]])
        total, ids = np.log(np.exp(own).sum()), np.argsort(-own, kind="stable")[: row.logprobs]
        assert list(entry.top) == ids.tolist()
        # The token's own logit is left to another kernel, and is 0 here.
        np.testing.assert_allclose([entry.logprob, *entry.top.values()], [0, *own[ids]] - total, atol=1e-5)
