import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from msgspec.structs import replace

from tests.conformance.rotation import also, every_case, in_turns, in_turns_but
from tests.conformance.specs import attention_op
from tests.conformance.targets import (
    CPUS,
    on_all_targets,
    on_cpus,
    on_distinct_float_profiles,
    on_each_gpu_kind,
    on_float_gpus,
    on_matrix_units,
    on_wide_targets,
)
from tvm_stack.measure.device import unwritten
from tvm_stack.ops import PAGE_SIZE

LENGTH, PAGES = 150, 10  # of each of three sequences
MIXED = [(37, 0, 1), (1, 70, 1), (1, 1, 69), (1, 1, 1), (2, 18, 3)]

# In two-way attention, the tokens of each of these see each other. No step ends inside one.
IMAGES = [(range(3, 37), range(42, 135)), (range(1, 70), range(72, 90)), (range(5, 68), range(140, 150))]


def latent_op(heads, dim, latent_dim, kv_dtype="float16", **options):
    return replace(attention_op(heads, 1, dim, kv_dtype, **options), v=None, latent_dim=latent_dim)


CASES = {
    "gqa": attention_op(9, 3, 64, rotary_dim=64, sinks=True),
    "seven to one": attention_op(14, 2, 8, rotary_dim=8, window=5),
    "odd head": attention_op(2, 2, 17, "float32", rotary_dim=6, softcap=50.0),
    "int8": attention_op(9, 3, 64, "int8", softcap=3.0),
    "int8, odd head": attention_op(2, 1, 17, "int8", rotary_dim=6, window=70),
    "window": attention_op(4, 2, 80, "float32", window=70, sinks=True),
    "int8, short window": attention_op(2, 1, 17, "int8", rotary_dim=6, window=40),
    "short window": attention_op(4, 2, 80, "float32", window=40, softcap=2.0, sinks=True),
    "more heads than a tile": attention_op(37, 1, 10, rotary_dim=10, sinks=True),
    "wide": attention_op(3, 1, 256, rotary_dim=128, window=64),
    "int8, head of 80": attention_op(4, 2, 80, "int8", window=40, softcap=2.0, sinks=True),
    "head of 96, many heads": attention_op(19, 1, 96),
    "wide mqa": attention_op(8, 1, 256, rotary_dim=128, window=64),
    "slopes, chunks": attention_op(
        6, 2, 64, window=24, chunked=True, slopes=(0.5, 0.0, 0.07, 0.2, -0.01, 1.5)
    ),
    "int8, slopes": attention_op(3, 3, 17, "int8", softcap=3.0, sinks=True, slopes=(0.25, 0.06, 0.004)),
    "two-way": attention_op(4, 2, 64, window=20, two_way=True),
    "biases": attention_op(4, 2, 64, distances=40),
    "fp8": attention_op(4, 2, 64, "e4m3"),
    **dict(also(("fp8, odd head", attention_op(2, 1, 17, "e4m3", window=40)))),
    "latent": latent_op(4, 192, 128),
    "latent, as published": latent_op(20, 576, 512),
    "latent, int8": latent_op(5, 288, 256, "int8", window=40, sinks=True),
    "latent, odd": latent_op(6, 35, 27, "float32", rotary_dim=6),
}
# Each has a twin that is cheaper to emulate.
LONG_ONLY = {"int8, odd head", "window", "wide mqa", "int8, slopes"}
RARE = {"latent, as published", "latent, int8", "latent, odd"}  # on GPUs, only with every case
INT8 = ["int8", "int8, short window", "int8, head of 80"]  # in turns, each profile gets one


def sinks(op):
    """As a list of arguments. They range from no weight to all of it, with most among the scores."""
    if op.distances:  # the biases take their place
        return [np.random.default_rng(2).normal(0, 2, (op.q.count, op.distances)).astype(np.float32)]
    values = np.random.default_rng(2).uniform(0, 6, op.q.count).astype(np.float32)
    values[-2:] = -np.inf, 200
    return [values] if op.sinks else []


def expect(op, inputs, plan, pool):
    return op.reference(inputs, plan, pool, *sinks(op))


def run_steps(op, steps, execute, first_page=0):
    """Each step gives the number of new tokens of each sequence. Returns [sequence, position, columns]."""
    rng = np.random.default_rng(0)
    source = rng.standard_normal((3, LENGTH, op.q.width), np.float32)
    angles = rng.uniform(0, 7, (LENGTH, op.rotary_dim)).astype(np.float32)
    table = rng.permutation(3 * PAGES).reshape(3, PAGES).astype(np.int32) + first_page
    freed = np.int32(first_page + 3 * PAGES)
    out, done = np.zeros((3, LENGTH, op.q.count * op.value_dim), np.float32), np.zeros(3, int)
    for counts in steps:
        sequences = np.repeat(np.arange(3), counts).astype(np.int32)
        positions = np.concatenate([np.arange(a, a + n) for a, n in zip(done, counts, strict=True)])
        rope = [np.cos(angles[positions]), np.sin(angles[positions])] if op.rotary_dim else []
        if op.window:  # pages that no token sees any more go to the last, which only ever holds NaN
            table = np.where(np.arange(PAGES) < op.first_seen(done)[:, None] // PAGE_SIZE, freed, table)
        plan = [positions.astype(np.int32), sequences, table]
        if op.two_way:
            places = zip(sequences, positions, strict=True)
            plan.append(np.int32([next((x[-1] for x in IMAGES[s] if p in x), p) for s, p in places]))
        out[sequences, positions] = execute([source[sequences, positions]] * len(op.layouts) + rope, plan)
        done += counts
    return out


def on_kernels(target, op, first_page=0, **options):
    # NaN wherever nothing was written; so is a scale of all ones.
    pages = np.full((3 * PAGES + 1, op.page_elements), -1 if op.quantized else np.nan, op.pool_dtype)
    pool = target.keep(pages, first_page)

    def execute(inputs, plan):
        queries = target.call("write_pages", op, *inputs, *plan[:3], pool)
        return target.call("attention", op, queries, *plan, pool, *sinks(op), **options)

    return execute


def tolerance(target, op):
    if op.kv_dtype == "float32":
        return 1e-5
    # A rotated key that lies between two f16 values may round either way. A matrix unit also takes
    # queries, weights and int8 pages rounded to f16, whose step is 2**-8 for the largest values here.
    return 2**-8 if target.rounds_attention(op) else 1e-3


def check(target, op, steps):
    pool = op.empty_pool(3 * PAGES)
    expected = run_steps(op, steps, lambda inputs, plan: expect(op, inputs, plan, pool))
    assert np.isfinite(expected).all()
    result = run_steps(op, steps, on_kernels(target, op))
    np.testing.assert_allclose(result, expected, atol=tolerance(target, op))
    return result


@on_distinct_float_profiles  # the tests below also take wider subgroups
@pytest.mark.parametrize(
    "case", [*(case for case in CASES if case not in LONG_ONLY | RARE), *also(*sorted(RARE))]
)
@in_turns
def test_attention_matches_numpy(target, case):
    check(target, CASES[case], MIXED)


@on_cpus
@pytest.mark.parametrize("case", CASES)
def test_longer_sequences_match_numpy_and_decode_has_the_bits_of_prefill(target, case):
    op = CASES[case]
    result = check(target, op, [(37, 0, 1), (1, 70, 1), (1, 1, 129), (111, 79, 19)])
    between_images = [(2, 1, 4), (35, 69, 64), (1, 1, 1), (1, 1, 1), (111, 78, 80)]
    for steps in ([(LENGTH,) * 3], between_images if op.two_way else [(1, 1, 1)] * LENGTH):
        np.testing.assert_array_equal(run_steps(op, steps, on_kernels(target, op)), result)


@on_cpus
@pytest.mark.parametrize(
    ("changes", "start"),
    [({"window": 0}, 4400), ({"window": 300}, 400), *also(({"window": 600, "chunked": True}, 900))],
)
@in_turns
def test_a_step_whose_keys_are_split_has_the_bits_of_one_that_is_not(target, changes, start):
    """The long step has too many rows to be split. Parts start at 512, 768, 1,024 and 4,608 keys."""
    op, rng, end = replace(CASES["seven to one"], **changes), np.random.default_rng(1), start + 400
    op = replace(op, rotary_dim=0, sinks=True)
    table = rng.permutation(-(-end // PAGE_SIZE))[None].astype(np.int32)
    pages = target.keep(np.full((table.size, op.page_elements), np.nan, op.kv_dtype))
    source = 2 * rng.standard_normal((end, op.q.width), np.float32)

    def plan(positions):
        return [np.int32(positions), np.zeros(len(positions), np.int32), table]

    def attend(positions):
        return target.call("attention", op, queries[positions], *plan(positions), pages, *sinks(op))

    queries = target.call("write_pages", op, *[source] * 3, *plan(np.arange(end)), pages)
    whole = attend(np.arange(start, end))
    for first in range(0, 400, 7):
        some = np.arange(first, min(first + 7, 400))
        np.testing.assert_array_equal(attend(start + some), whole[some])
    q, k, v = (heads.split(source, op.head_dim) for heads in (op.q, op.k, op.v))
    k, v = (np.repeat(each.astype(np.float16).astype(np.float64), 7, axis=1) for each in (k, v))
    for position in range(start, end, 57):
        seen = slice(int(op.first_seen(np.int64(position))), position + 1)
        weights = np.exp(np.einsum("hd,khd->kh", q[position], k[seen]) * op.scale)
        total = weights.sum(axis=0) + np.exp(sinks(op)[0].astype(np.float64))
        expected = np.einsum("kh,khd->hd", weights, v[seen]) / total[:, None]
        np.testing.assert_allclose(whole[position - start], expected.ravel(), atol=1e-4)


@on_distinct_float_profiles
@pytest.mark.parametrize("case", ["float16", *also("float32", "int8")])
@in_turns
def test_cross_attention_sees_each_whole_source(target, case):
    """The first and the last sequence share a source, which has several parts."""
    op, rng, lengths = attention_op(2, 2, 64, case, cross=True), np.random.default_rng(0), np.int32([300, 3])
    table = rng.permutation(38).reshape(2, -1).astype(np.int32)
    rows = rng.standard_normal((lengths.sum(), op.k.width), np.float32)
    places = [np.concatenate(list(map(np.arange, lengths))), np.arange(2).repeat(lengths)]
    pool = op.for_writing.reference([rows] * 2, [*places, table], op.empty_pool(table.size))
    given = {} if target in CPUS else {"pool": unwritten((table.size, op.page_elements), op.pool_dtype)}
    pages = target.call("write_pages", op, rows, rows, *map(np.int32, places), table, **given)
    pages, queries = target.keep(pages), rng.standard_normal((23, op.q.width), np.float32)
    sequences, positions = np.int32([0] * 17 + [1] * 5 + [2]), np.int32([*range(17), *range(5), 400])

    def attend(tokens):
        plan = [positions[tokens], sequences[tokens], table[[0, 1, 0]], lengths[sequences[tokens] % 2] - 1]
        result = target.call("attention", op, queries[tokens], *plan, pages)
        np.testing.assert_allclose(
            result, op.reference([queries[tokens]], plan, pool), atol=tolerance(target, op)
        )
        return result

    mixed, decoded = attend(np.arange(23)), attend([16, 21, 22])
    if target in CPUS:
        np.testing.assert_array_equal(decoded, mixed[[16, 21, 22]])


@on_wide_targets
def test_pages_beyond_two_to_the_31_elements(target):
    op, steps = CASES["gqa"], [(40, 3, PAGE_SIZE), (1, 1, 1)]
    first = 2**31 // op.page_elements + 1
    far = run_steps(op, steps, on_kernels(target, op, first), first)
    np.testing.assert_array_equal(far, check(target, op, steps))


def with_one_value(op, token, offset, value):
    """The inputs and the plan of two tokens that are otherwise ones."""
    source = np.ones((2, op.q.width), np.float32)
    source[token, offset] = value
    rope = [np.full((2, op.rotary_dim), x, np.float32) for x in (1, 0) if op.rotary_dim]
    return [source] * 3 + rope, [np.int32([0, 1]), np.int32([0, 0]), np.int32([[0]])]


@on_all_targets
@pytest.mark.parametrize("case", ["gqa", *INT8, "fp8", *also("seven to one", "seven to one, int8")])
@in_turns_but("gqa")
def test_a_key_too_large_for_the_pool_is_not_silent(target, case):
    op = CASES.get(case) or replace(CASES["seven to one"], kv_dtype="int8")
    for value in (-np.inf, np.nan) if op.quantized else (1e5, -1e5):
        result = on_kernels(target, op)(*with_one_value(op, 0, op.k.offset, value))
        assert np.isnan(result[1, : op.q.count // op.k.count * op.head_dim]).all(), value


@on_distinct_float_profiles
@pytest.mark.parametrize("case", ["fp8"])
@in_turns
def test_an_fp8_page_holds_the_nearest_value(target, case):
    """A lone token's result is its value. These are all the codes, the ties between them, and just beside."""
    op, levels = CASES[case], np.arange(127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = np.concatenate([levels, ties, ties * np.float32(1 + 2**-20), ties * np.float32(1 - 2**-20)])
    values = np.full((9, op.k.count, op.head_dim), 448, np.float32)
    values[..., 1:] = np.resize([sizes, -sizes], values[..., 1:].shape)
    source, tokens = np.zeros((9, op.q.width), np.float32), np.arange(9, dtype=np.int32)
    source[:, op.v.offset :] = values.reshape(9, -1)
    result = on_kernels(target, op)([source] * 3, [0 * tokens, tokens, tokens[:, None].copy()])
    expected = values.astype(float8_e4m3fn).astype(np.float32).repeat(op.q.count // op.k.count, axis=1)
    np.testing.assert_array_equal(result, expected.reshape(9, -1))


def check_right_or_not_silent(target, op, part, value):
    """The value is in the second token's first head of Q, K or V. Only a matrix unit may answer with NaN."""
    inputs, plan = with_one_value(op, 1, getattr(op, part).offset, value)
    result = on_kernels(target, op)(inputs, plan).reshape(2, op.q.count, op.head_dim)
    expected = expect(op, inputs, plan, op.empty_pool(1)).reshape(result.shape)
    assert np.isfinite(expected).all()
    excused, group = np.zeros(result.shape, bool), op.q.count // op.k.count
    # The first token gives the second's V a weight of 0, and 0 times infinity is NaN.
    reached = {"q": np.s_[1, 0], "k": np.s_[1, :group], "v": np.s_[:, :group]}[part]
    excused[reached] = target.rounds_attention(op) & np.isnan(result[reached])
    np.testing.assert_allclose(result[~excused], expected[~excused], rtol=1e-3)


@on_float_gpus
@pytest.mark.parametrize("value", [1e5, -1e5])
def test_a_query_too_large_for_a_matrix_unit_is_right_or_not_silent(target, value):
    check_right_or_not_silent(target, CASES["gqa"], "q", value)


@(on_float_gpus if every_case() else on_matrix_units)
@pytest.mark.parametrize("value", [1e5, -1e5])
@pytest.mark.parametrize("part", "kv")
def test_an_int8_page_too_large_for_a_matrix_unit_is_right_or_not_silent(target, part, value):
    check_right_or_not_silent(target, CASES["int8"], part, value)


@on_float_gpus
@pytest.mark.parametrize("case", ["gqa", *INT8, *also("latent", "slopes, chunks")])
@in_turns_but("gqa")
def test_deterministic_attention_has_the_same_bits_in_any_chunks(target, case):
    op = CASES[case]
    results = [
        run_steps(op, steps, on_kernels(target, op, deterministic=True))
        for steps in ([(70, 3, 0)], [(37, 1, 0), (1, 1, 0), (31, 0, 0), (1, 1, 0)])
    ]
    np.testing.assert_array_equal(*results)
    pool = op.empty_pool(3 * PAGES)
    expected = run_steps(op, [(70, 3, 0)], lambda inputs, plan: expect(op, inputs, plan, pool))
    np.testing.assert_allclose(results[0], expected, atol=tolerance(target, op))


@on_float_gpus
def test_a_long_context_is_split_and_merged(target):
    """More parts than merging lanes, beside a sequence of one part; then two tokens of a sequence."""
    op, rng, length = CASES["gqa"], np.random.default_rng(1), 640
    table = rng.permutation(2 * length // PAGE_SIZE).reshape(2, -1).astype(np.int32)
    pool = op.empty_pool(table.size)
    pages = target.keep(np.full((table.size, op.page_elements), np.nan, op.kv_dtype))

    def step(positions, sequences, attend=True):
        source = rng.standard_normal((len(positions), op.q.width), np.float32)
        inputs = [source] * 3 + [np.full((len(positions), 64), x, np.float32) for x in (1, 0)]
        plan = [np.int32(positions), np.int32(sequences), table]
        queries = target.call("write_pages", op, *inputs, *plan, pages)
        expected = expect(op, inputs, plan, pool)
        if attend:
            result = target.call("attention", op, queries, *plan, pages, *sinks(op))
            np.testing.assert_allclose(result, expected, atol=1e-3)

    step(range(length - 5), [1] * (length - 5), attend=False)
    step([length - 5, 0], [1, 0])
    step([length - 4, length - 3], [1, 1])
    step([1, 2, length - 2], [0, 0, 1])


@on_float_gpus
def test_many_sequences_each_get_their_own_work(target):
    """The tokens outnumber a block's threads, and the lone ones a subgroup's lanes."""
    op, rng, count = CASES["gqa"], np.random.default_rng(3), 45
    table = rng.permutation(count * 3).reshape(count, 3).astype(np.int32)
    pool = op.empty_pool(table.size)
    pages, done = (
        target.keep(np.full((table.size, op.page_elements), np.nan, op.kv_dtype)),
        np.zeros(count, int),
    )
    for counts in (np.resize([1, 1, 1, 2, 1, 1, 43, 1, 1, 1, 24], count), np.ones(count, int)):
        positions = np.concatenate(
            [np.arange(a, a + n, dtype=np.int32) for a, n in zip(done, counts, strict=True)]
        )
        source = rng.standard_normal((len(positions), op.q.width), np.float32)
        inputs = [source] * 3 + [np.full((len(positions), 64), x, np.float32) for x in (1, 0)]
        plan, done = [positions, np.repeat(np.arange(count, dtype=np.int32), counts), table], done + counts
        queries = target.call("write_pages", op, *inputs, *plan, pages)
        result = target.call("attention", op, queries, *plan, pages, *sinks(op))
        np.testing.assert_allclose(result, expect(op, inputs, plan, pool), atol=tolerance(target, op))


@on_each_gpu_kind
def test_fusing_the_narrowing_changes_no_bit(target):
    op, steps = CASES["gqa"], [(20, 1, 0), (1, 1, 1)]
    fused = run_steps(op, steps, on_kernels(target, replace(op, out_dtype="float16")))
    np.testing.assert_array_equal(fused, run_steps(op, steps, on_kernels(target, op)).astype(np.float16))
