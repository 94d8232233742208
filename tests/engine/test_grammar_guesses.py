"""A grammar's guesses save steps, and change nothing else."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.chat.templates import PARAMETERS, QUESTION, STYLES, TOOLS, schema_format
from tests.engine.fakes import END, FakeRunner, always_guess, hashed_logits, make_model, scripted
from tvm_stack.engine import loop
from tvm_stack.engine.speculation import grammar
from tvm_stack.engine.speculation.grammar import GrammarDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter

FORMS = [
    {"response_format": schema_format(PARAMETERS)},
    {"response_format": {"type": "json_object"}},
    {"structured_outputs": {"choice": ["DEFinitely", "DEFerred", "HIgh é"]}},
    {"structured_outputs": {"regex": "HI [0-9]{1,3} DEF(ab)+ é!"}},
    {"tools": TOOLS, "tool_choice": "required"},
]
PEOPLE = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"surname": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["surname", "age"],
        "additionalProperties": False,
    },
}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    always_guess(monkeypatch, 15)
    monkeypatch.setattr(grammar, "_GUESS_SECONDS", math.inf)
    monkeypatch.setattr(grammar, "_SLOW_SECONDS", math.inf)


def steps_for(model, **options):
    before = len(model.runner.batches)
    return model.complete([1], **options), len(model.runner.batches) - before


def eager_to_end(context):
    logits = hashed_logits(context[-6:])
    logits[[END, *b'"}]']] = 5
    return logits


@pytest.mark.parametrize("form", FORMS, ids=range(len(FORMS)))
def test_answers_are_those_without_guesses_in_any_batch(tmp_path, form):
    jobs = [
        {"seed": seed, "temperature": seed % 3, "max_tokens": 3 + 11 * seed, "logprobs": 2, **form}
        for seed in range(8)
    ]
    jobs[-1]["stop"] = ["ni", "rr", "b", "am"]
    found = []
    for drafters, clients in (([], 1), ([GrammarDrafter()], 1), ([NgramDrafter(), GrammarDrafter()], 8)):
        runner = FakeRunner(eager_to_end, max_context=2000, max_step_tokens=512)
        with make_model(tmp_path, runner, STYLES["hermes"], drafter=drafters) as model:
            with ThreadPoolExecutor(clients) as pool:
                answers = list(pool.map(lambda job, model=model: model.complete(QUESTION, **job), jobs))
            found.append([(done.text, done.token_ids, done.logprobs, done.finish_reason) for done in answers])
            assert bool(model._engine.stats().accepted_tokens) == bool(drafters)
    assert found[0] == found[1] == found[2]
    assert not drafters[-1]._answers


def test_forced_text_takes_one_step_in_its_longest_tokens(tmp_path):
    ids = [*b"a: ", 256, *b" or ", 257, *b"!"]  # DEF and HI are single tokens
    with make_model(tmp_path, FakeRunner(scripted(1, ids)), drafter=GrammarDrafter()) as model:
        done, steps = steps_for(model, structured_outputs={"choice": ["a: DEF or HI!"]})
    assert (done.token_ids, steps) == ([*ids, END], 2)


def test_the_model_may_spell_forced_text_otherwise_and_that_is_remembered_for_its_salt(tmp_path):
    text = b"a DEF, HI, DEF"
    with make_model(tmp_path, FakeRunner(scripted(1, list(text))), drafter=GrammarDrafter()) as model:
        options = {"structured_outputs": {"choice": [text.decode()]}}
        runs = [steps_for(model, cache_salt=salt, **options) for salt in "aaab"]
    assert all(done.token_ids == [*text, END] for done, _ in runs)
    assert runs[2][1] == 2 < runs[3][1]


def test_indentation_is_guessed_from_the_answer_so_far(tmp_path):
    def steps(count):
        people = ",".join(f'\n {{\n  "surname": "{"wxyz"[i]}",\n  "age": {i}\n }}' for i in range(count))
        runner = FakeRunner(scripted(1, list(text := f"[{people}\n]".encode())), max_context=400)
        with make_model(tmp_path, runner, drafter=GrammarDrafter()) as model:
            done, steps = steps_for(model, response_format=schema_format(PEOPLE))
        assert done.text == text.decode()
        return steps

    assert steps(4) - steps(3) <= 9  # for 38 tokens


def test_a_slow_grammar_gets_one_mask_in_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "MASK_SECONDS", 0)
    with make_model(tmp_path, drafter=GrammarDrafter()) as model:
        done, steps = steps_for(model, structured_outputs={"choice": ["abcdefgh"]})
    assert (done.text, steps) == ("abcdefgh", 9)
