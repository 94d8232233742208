"""Requests with media and sources, on fake runners that check all that a step reads."""

import gc
import random
import weakref
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

from tests.engine.fakes import KNOWN, PATIENCE, VOCAB, FakeRunner, always_guess, make_model, wait_until
from tests.engine.towers import (
    PLACEHOLDER,
    RecurrentTowerRunner,
    TowerGpu,
    TowerRunner,
    expected,
    item,
    rows_of,
)
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.engine.speculation.draft_model import ModelDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter
from tvm_stack.errors import GenerationError, RequestError

PAGES = {0: 256}


class Asked:
    def __init__(self, model, prompt, media, streaming=False, **options):
        self.request = model._processor.completion(prompt, {"temperature": 0, "max_tokens": 4} | options)
        self.request.media, self.events = media, SimpleQueue()
        self.right = expected(prompt, media, self.request.room, model.runner)
        model._engine.submit(self.request, self.events.put, streaming)

    def result(self):
        while not isinstance(event := self.events.get(timeout=PATIENCE), Exception) and not event.completion:
            pass
        if isinstance(event, Exception):
            raise event
        assert event.completion.token_ids == self.right
        return event.completion


def picture(number, count=10, question=(20, 21, 22)):
    return [1, 2, 3, *[PLACEHOLDER] * count, *question], [item(number, count, range(3, 3 + count))]


def holds_nothing(model):
    engine = model._engine
    wait_until(lambda: not engine._has_steps() and not engine._encoding.waiting)
    wait_until(lambda: not engine._encoding.store.pages.used)
    return not engine.stats().pages_used


@pytest.mark.parametrize("two_way", [False, True])
def test_a_picture_is_part_of_the_prefix_and_is_encoded_once(tmp_path, two_way):
    with make_model(tmp_path, runner := TowerRunner(PAGES, two_way=two_way)) as model:
        asked = [picture(1), picture(2), picture(1, question=(30, 31)), picture(1)]
        assert [Asked(model, *each).result().cached_tokens for each in asked] == [0, 0, 12, 12]
        assert Asked(model, picture(1)[0], []).result().cached_tokens == 0
        Asked(model, [5, *picture(1)[0]], [picture(1)[1][0].moved(1)]).result()
        assert runner.tower.runs == [1, 2]
        assert Asked(model, *picture(1), cache_salt="other").result().cached_tokens == 0
        stats = model._engine.stats()
        assert runner.tower.runs == [1, 2, 1] and (stats.encoded_items, stats.cached_items) == (3, 3)
        assert stats.encoding_seconds > 0 and holds_nothing(model)


def test_a_picture_whose_tokens_are_cached_is_not_even_prepared(tmp_path):
    with make_model(tmp_path, runner := TowerRunner(PAGES, store=3)) as model:
        for number in (1, 2):  # the second takes the first one's rows
            Asked(model, *picture(number, 9)).result()
        prompt, (again,) = picture(1, 9, (30, 31))
        request = model._processor.completion(prompt, {"temperature": 0, "max_tokens": 2})
        request.media, events = [replace(again, inputs=None)], SimpleQueue()
        model._engine.submit(request, events.put)
        assert events.get(timeout=PATIENCE).completion.token_ids == expected(prompt, [again], 2, runner)
        assert runner.tower.runs == [1, 2]


def test_a_source_is_shared_and_keeps_prefixes_apart(tmp_path):
    with make_model(tmp_path, runner := TowerRunner(PAGES, max_source=40)) as model:
        asked = [Asked(model, list(range(9)), [item(number, 37)]) for number in (1, 1, 2)]
        assert [each.result().cached_tokens for each in asked] == [0, 8, 0]
        Asked(model, [5], [item(1, 37)]).result()
        assert runner.tower.runs == [1, 2] and model._engine._encoding.store.pages.cached == 20


@pytest.mark.parametrize("kind", [TowerRunner, TowerGpu])
def test_a_draft_model_penalties_and_prompt_logprobs_meet_only_the_placeholder(tmp_path, monkeypatch, kind):
    always_guess(monkeypatch)
    small, (prompt, media) = FakeRunner(), picture(1)
    with make_model(tmp_path, kind(PAGES), drafter=ModelDrafter(small, VOCAB)) as model:
        done = Asked(
            model, prompt, media, max_tokens=9, prompt_logprobs=1, repetition_penalty=1 + 1e-6
        ).result()
    assert [score.token_id for score in list(done.prompt_logprobs)[1:]] == prompt[1:]
    assert done.prompt_token_ids == prompt and small.batches[0].tokens.tolist() == prompt[:8]


def random_request(rng, runner):
    prompt = [rng.randrange(3) for _ in range(rng.randrange(1, 7))]
    if runner.max_source:
        return prompt, [item(number := rng.randrange(6), 3 + 4 * number)]
    media = []
    for number in rng.choices(range(6), k=rng.randrange(3)):
        places = []
        for _ in range(runs := 1 + number % 2):
            places += range(len(prompt), len(prompt) + 2 + number)
            prompt += [PLACEHOLDER] * (2 + number) + [rng.randrange(2)]
        grid = [(0, row // 2, row % 2) for row in range(2 + number)] * runs
        media.append(item(number, len(places), places, grid if runner.rotary_axes and number else None))
    return prompt[: len(prompt) - bool(media) * rng.randrange(2)], media


@pytest.mark.parametrize("options", [{}, {"rotary_axes": 3}, {"two_way": True}, {"max_source": 24}])
@pytest.mark.parametrize("kind", ["full", "windowed", "recurrent", "gpu"])
def test_a_crowd_with_few_pages_guesses_and_cancellations(tmp_path, monkeypatch, kind, options):
    options = options | {"store": 8, "max_context": 64, "max_step_tokens": 9}
    runner = {
        "full": lambda: TowerRunner({0: 17}, **options),
        "windowed": lambda: TowerRunner({0: 20, 6: 9}, **options),
        "recurrent": lambda: RecurrentTowerRunner(7, {0: 17}, **options),
        "gpu": lambda: TowerGpu({0: 17}, **options),
    }[kind]()
    always_guess(monkeypatch)
    rng, settings = random.Random(f"{kind}{options}"), EngineSettings(max_batch=5, max_pause=1)
    with make_model(tmp_path, runner, settings=settings, drafter=NgramDrafter()) as model:
        runner.hold()
        asked = [
            Asked(model, *random_request(rng, runner), max_tokens=rng.randrange(1, 24)) for _ in range(24)
        ]
        runner.resume()
        for index, each in enumerate(asked):
            if index % 4 == 0:
                model._engine.cancel(asked[index + 3].request)
            if index % 4 != 3:
                assert max(each.result().token_ids) < KNOWN
        assert holds_nothing(model) and model._engine.stats().encoded_items


def test_streams_go_on_between_a_towers_kernels(tmp_path):
    runner = TowerRunner(PAGES)
    with make_model(tmp_path, runner, settings=EngineSettings(max_pause=1)) as model:
        asked = []

        def kernel(pause):
            asked.extend(Asked(model, list(range(size)), [], max_tokens=12) for size in (3, 90))
            wait_until(lambda: pause() and all(each.request.finished for each in asked))

        runner.tower.kernel = kernel
        Asked(model, *picture(1)).result()
        assert all(each.result() for each in asked)
        # A stream that has waited for the tower does not also wait for a prompt.
        assert [len(batch.tokens) > 2 for batch in runner.batches[:4]] == [True, False, True, False]


def test_a_request_that_starts_meanwhile_takes_no_page_of_the_item_being_encoded(tmp_path):
    runner = TowerRunner(PAGES, store=3, max_source=8)
    with make_model(tmp_path, runner, settings=EngineSettings(max_pause=1)) as model:
        Asked(model, [1], [item(1, 8)]).result()
        asked = []

        def kernel(pause):
            runner.tower.kernel = lambda pause: None
            asked.append(Asked(model, [1], [item(1, 8)], max_tokens=40))
            wait_until(lambda: pause() and not model._engine.scheduler.waiting)

        runner.tower.kernel = kernel
        assert Asked(model, [1], [item(2, 8)]).result() and asked[0].result()


def test_a_tower_stops_once_nobody_waits_for_it(tmp_path):
    with make_model(tmp_path, runner := TowerRunner(PAGES)) as model:
        requests, survived = SimpleQueue(), []

        def kernel(pause):
            for _ in range(2):
                model._engine.cancel(requests.get(timeout=PATIENCE))
                wait_until(lambda: pause() or len(model._engine._encoding.waiting) < 2)
                survived.append(True)

        runner.tower.kernel = kernel
        runner.hold()
        first = Asked(model, [1], [])  # while its step is held, both others arrive
        wait_until(lambda: runner.batches)
        for _ in range(2):
            requests.put(Asked(model, *picture(1)).request)
        runner.resume()
        assert first.result() and holds_nothing(model)
        runner.tower.kernel = lambda pause: None
        Asked(model, *picture(2)).result()
        assert survived == [True] and model._engine.stats().encoded_items == 1


def lost(_):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (lambda: lost(None), "out of memory"),
        (lambda: [rows_of(1, 9)], "gave 9 rows of 2, where the decoder has room for 10"),
        (lambda: [rows_of(1, 10) * np.float32([1, np.nan])], "NaN"),
        (lambda: [np.zeros((10, 3), np.float32)], "axis 1 is fixed at 2"),
    ],
)
def test_a_failed_item_fails_only_its_own_requests(tmp_path, inputs, message):
    with make_model(tmp_path, TowerRunner(PAGES)) as model:
        prompt, (good,) = picture(1)
        request, events = model._processor.completion(prompt, {}), SimpleQueue()
        request.media = [replace(good, inputs=inputs)]
        model._engine.submit(request, events.put)
        other = Asked(model, *picture(2))
        assert message in str(error := events.get(timeout=PATIENCE)) and isinstance(error, GenerationError)
        assert other.result() and Asked(model, prompt, [good]).result() and holds_nothing(model)


def test_closing_ends_a_tower(tmp_path):
    model = make_model(tmp_path, runner := TowerRunner(PAGES))
    runner.tower.kernel = lambda pause: wait_until(lambda: pause() and False)
    asked = [Asked(model, *picture(number)) for number in (1, 2)]
    wait_until(lambda: runner.tower.runs)
    model.close()
    for each in asked:
        with pytest.raises(GenerationError, match="has been closed"):
            each.result()


def test_a_closed_model_goes_with_its_last_reference(tmp_path):
    gc.disable()
    try:
        with make_model(tmp_path, runner := TowerRunner(PAGES)) as model:
            Asked(model, *picture(1)).result()
        alive = weakref.ref(runner)
        del model, runner
        wait_until(lambda: alive() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "media", "message"),
    [
        ({}, [replace(item(1, 2, [0, 1]), modality="audio")], "no tower that reads audio"),
        ({}, [item(1, 2)], "a place of its own"),
        ({}, [item(1, 2, [0, 1]), item(2, 2, [1, 2])], "a place of its own"),
        ({}, [item(1, 2, [39, 40])], "a place of its own"),
        ({"store": 2}, [item(1, 5, range(5)), item(2, 1, [7])], "take 12 rows, .* room for 8"),
        ({"two_way": True}, [item(1, 33, range(33))], "33 tokens that must be read in one step"),
        ({"rotary_axes": 1}, [item(1, 2, [0, 1], [[0], [2]])], "rotary offsets"),
        ({"max_source": 8}, [], "needs one image input"),
        ({"max_source": 8}, [item(1, 9)], "9 rows, and may have 8"),
    ],
)
def test_what_could_never_run_is_refused_at_once(tmp_path, options, media, message):
    with make_model(tmp_path, TowerRunner(PAGES, **options)) as model:
        request = model._processor.completion([1] * 40, {})
        request.media = media
        with pytest.raises(RequestError, match=message):
            model._engine.submit(request, print)
