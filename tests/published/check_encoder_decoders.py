"""flan-t5-small, and a tiny BART with bart-large-cnn's kind of settings, at f32 beside Transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import tvm_stack
from tests.encoder_decoders import save_with_tokenizer, tiny_encoder_decoder
from tests.models import BEST_VARIANT
from tvm_stack.support.texts import reference_text

FLAN = "google/flan-t5-small"
PROMPTS = [
    "translate English to German: The house is wonderful, and the garden behind it is even larger.",
    "translate English to French: Where is the nearest railway station?",
    "Translate to English: Die Kinder spielen im Garten, während es regnet.",
    "Answer the following question by reasoning step by step. Ann has 3 apples and buys 4. How many has she?",
    "Is this review positive or negative? The soup was cold and the waiter was rude.",
    "Write a story about a lighthouse keeper.",
    "Q: What is the capital of Japan?\n\nA:",
    "The <extra_id_0> walks in <extra_id_1> park",
    "  naïve café — 你好 🙂 \t tabs",
    "a",
    "summarize: " + reference_text("objects")[:1900],
    "Repeat this text: " + reference_text("naming")[:900],
]


def assert_same_answers(model, reference, tokenizer, prompts, **options):
    """Ours are asked for all at once, and so share their steps."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: model.complete(prompt, **options), prompts))
    limit = {"max_new_tokens": options["max_tokens"]} if options else {}
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = tokenizer(prompt).input_ids
        expected = reference.generate(torch.tensor([ids]), num_beams=1, **limit)[0].tolist()
        assert (answer.prompt_token_ids, answer.token_ids) == (ids, expected[1:])
        assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)
    return answers


def test_flan_t5_writes_what_transformers_does(tmp_path):
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(FLAN, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)
    artifact = tvm_stack.build(FLAN, BEST_VARIANT, "f32", output=tmp_path / "flan", variants="none")
    with tvm_stack.load(artifact) as model:
        answers = assert_same_answers(model, reference, tokenizer, PROMPTS, max_tokens=160)
    assert max(len(answer.token_ids) for answer in answers) > 128  # past the last bucket of distances


def test_bart_follows_its_generation_settings(tmp_path):
    reference = tiny_encoder_decoder("bart")
    settings = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "no_repeat_ngram_size": 3}
    vars(reference.generation_config).update(settings, num_beams=4, min_length=20, max_length=50)
    folder = save_with_tokenizer(reference, tmp_path / "bart")
    with pytest.warns(UserWarning, match="4 beams"):
        artifact = tvm_stack.build(folder, BEST_VARIANT, "f32", output=tmp_path / "out", variants="none")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tvm_stack.load(artifact) as model:
        answers = assert_same_answers(model, reference, tokenizer, [prompt[:80] for prompt in PROMPTS])
    assert len({answer.text for answer in answers}) > len(answers) // 2
