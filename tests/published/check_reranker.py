"""ms-marco-MiniLM-L6-v2 at f32 beside Transformers, and a tiny build in the layout of Qwen3-Reranker."""

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder

import tvm_stack
from benchmarks.rerank import QUERY, passages
from tests.frontend.torch.test_rerankers import assert_agrees
from tests.frontend.torch.test_sentence_transformers import DECODER, FLAT, edited, save_backbone
from tests.models import BEST_VARIANT

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_ms_marco_gives_the_scores_of_transformers(tmp_path):
    documents = [*passages(12, 5, 120), *passages(2, 450, 600), "", "naïve café — 你好 🙂 [SEP]"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MARCO)
    source = transformers.AutoModelForSequenceClassification.from_pretrained(MARCO)
    artifact = tvm_stack.build(MARCO, BEST_VARIANT, "f32", output=tmp_path / "built", variants="none")
    with tvm_stack.load(artifact) as model, torch.no_grad():
        for query, texts in ((QUERY, documents), (passages(1, 300, 300)[0], documents[-4:])):
            pairs = (tokenizer([(query, text)], truncation=True, return_tensors="pt") for text in texts)
            wanted = [source(**pair).logits.item() for pair in pairs]
            found = [each.score for each in sorted(model.rerank(query, texts))]
            print(f"Scores within {np.abs(np.subtract(found, wanted)).max():.1e}")
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-3)
        assert model._reranker._packs


def test_a_language_model_builds_as_a_reranker(tmp_path):
    save_backbone(
        base := tmp_path / "base", transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DECODER))
    )
    (base / "chat_template.jinja").write_text(FLAT + " assistant g")
    prompts = {"prompts": {"query": "j i"}, "default_prompt_name": "query"}
    CrossEncoder(str(base), device="cpu", **prompts).save(str(tmp_path / "saved"), create_model_card=False)
    tokens = {"1_LogitScore/config.json": {"true_token_id": 8, "false_token_id": 9}}
    folder = edited(tmp_path / "saved", tmp_path, tokens)
    with tvm_stack.load(tvm_stack.build(folder, BEST_VARIANT, "f32", output=tmp_path / "built")) as model:
        assert_agrees(model, folder)
        assert model._reranker._packs
