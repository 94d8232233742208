from tests.engine.fakes import FakeRunner, greedy, make_model, wait_until
from tests.engine.test_scheduling import run_together, submit
from tvm_stack.engine.settings import EngineSettings


def computed_tokens(model):
    return sum(len(batch.tokens) for batch in model.runner.batches)


def cached(model, prompt):
    done = model.complete(prompt, max_tokens=1)
    assert done.token_ids == greedy(prompt, 1)
    return done.cached_tokens


def test_the_next_turn_computes_only_what_is_new(tmp_path):
    with make_model(tmp_path) as model:
        first = model.complete(range(30), max_tokens=11)
        before, turn = computed_tokens(model), [*range(30), *first.token_ids, 7, 7]
        assert (first.cached_tokens, cached(model, turn)) == (0, 40)
        assert computed_tokens(model) - before == 3


def test_a_page_is_shared_only_after_the_same_prefix(tmp_path):
    with make_model(tmp_path) as model:
        assert cached(model, [1] * 4 + [2] * 4 + [9]) == 0
        assert cached(model, [3] * 4 + [2] * 4 + [9]) == 0
        assert cached(model, [1] * 4 + [3] * 4 + [9]) == 4
        assert cached(model, [1] * 4 + [2] * 4) == 4  # its last token's logits are needed


def test_choices_of_one_prompt_share_its_pages(tmp_path):
    with make_model(tmp_path, FakeRunner(num_pages=10 + 8)) as model:  # unshared, one choice would fit
        done = run_together(model, [(list(range(41)), {"max_tokens": 3})] * 8)
        assert [completion.token_ids for completion in done] == [greedy(range(41), 3)] * 8
        assert computed_tokens(model) == 40 + 8 * 3 and model._engine.stats().preemptions == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end(tmp_path):
    a, b, c = ([token] * 13 for token in (1, 2, 3))
    with make_model(tmp_path, FakeRunner(num_pages=9)) as model:
        assert [cached(model, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 12, 0, 12, 8]


def test_idle_prefixes_touch_no_more_pages_than_allowed(tmp_path):
    runner = FakeRunner()
    runner.groups = [runner.groups[0]._replace(cache_pages=6)]
    with make_model(tmp_path, runner) as model:
        for token in range(40):
            cached(model, [token] * 13)
    assert len(runner._pages) <= 6 + 4


def test_max_batch_bounds_a_step(tmp_path):
    with make_model(tmp_path, settings=EngineSettings(max_batch=3)) as model:
        run_together(model, [([token], {"max_tokens": 4}) for token in range(8)])
    assert max(batch.tables.shape[1] for batch in model.runner.batches) == 3


def test_batch_wait_holds_the_first_step_until_the_batch_is_full(tmp_path):
    with make_model(tmp_path, settings=EngineSettings(max_batch=3, batch_wait=10_000)) as model:
        for count in (1, 2):
            submit(model, [count], max_tokens=1)
            wait_until(lambda count=count: model._engine.stats().waiting == count)
        model.complete([3], max_tokens=1)
    assert [batch.tokens.tolist() for batch in model.runner.batches] == [[1, 2, 3]]
