"""/v1/rerank, and the tokenizer's routes of encoders, on stand-ins in NumPy."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.server.serving import metrics
from tests.server.tensor_fakes import serving
from tests.server.test_embeddings import LONGEST, WORDS, attend, checkpoint, encoder, ids_of, info_of
from tvm_stack.artifact.tensors import TensorSpec
from tvm_stack.errors import RequestError

QUERY, DOCUMENTS = "a b", ["c d e", "j", "", "h i " * 30]
BODY = {"query": QUERY, "documents": DOCUMENTS}


def classify(*inputs):
    return [attend(*inputs)[0][:, 0, :1] * 3]


def logit(document, most=LONGEST):
    first = ids_of(QUERY)
    second = [*ids_of(document)[1:-1][: most - len(first) - 1], 3]
    types = np.array([[0] * len(first) + [1] * len(second)])
    return float(classify(np.array([first + second]), None, types)[0][0, 0])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {
        "modules.json": None,
        "config.json": {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
        "tokenizer_config.json": {"model_max_length": LONGEST, "tokenizer_class": "BertTokenizer"},
    }
    info = replace(info_of(), outputs=(TensorSpec("logits", "float32", ("batch", 1)),))
    with serving(
        *encoder(checkpoint(tmp_path_factory.mktemp("ranks"), files=files), info, classify)
    ) as found:
        yield found


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"])
def test_the_best_come_first(server, path):
    before, answer = metrics(server.http)["prompt_tokens_total"], server.http.post(path, json=BODY).json()
    logits = list(map(logit, DOCUMENTS))
    assert answer["results"] == [
        {
            "index": index,
            "document": {"text": DOCUMENTS[index]},
            "relevance_score": pytest.approx(1 / (1 + np.exp(-logits[index])), abs=1e-5),
            **({"truncated": True} if index == 3 else {}),
        }
        for index in np.argsort(logits)[::-1]
    ]
    tokens = 8 + 6 + 5 + LONGEST
    assert answer["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens} and answer["model"] == "tiny"
    assert metrics(server.http)["prompt_tokens_total"] == before + tokens


def test_the_fields_of_other_servers(server):
    def post(**fields):
        return server.http.post("/v1/rerank", json=fields).json()

    best = sorted(((logit(each, 7), index) for index, each in enumerate(DOCUMENTS)), reverse=True)[:2]
    common = {"query": QUERY, "top_n": 2, "truncate_prompt_tokens": 7}
    objects = [{"text": each} for each in DOCUMENTS]
    jina = post(**common, documents=objects, use_activation=False, return_documents=False)["results"]
    tei = post(**common, texts=DOCUMENTS, raw_scores=True, return_text=True)
    for (score, index), one, other in zip(best, jina, tei, strict=True):
        assert one["relevance_score"] == other["score"] == pytest.approx(score, abs=1e-5)
        assert one["index"] == other["index"] == index and "document" not in one
        assert other["text"] == DOCUMENTS[index]
    assert len(post(**BODY, top_n=0)["results"]) == len(post(**BODY, top_n=99)["results"]) == 4


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": None}, "query"),
        ({"query": [1]}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"texts": ["a"]}, "documents"),
        ({"documents": ["a", {"text": "a", "image": "b"}]}, "documents[1]"),
        ({"top_n": -1}, "top_n"),
        ({"top_k": 1}, "top_k"),
        ({"instruction": "a"}, "instruction"),
        ({"truncate": False}, "documents[3]"),
        ({"truncate_prompt_tokens": 4}, "documents[0]"),
        ({"documents": [" " * 2**17 + "a"]}, "documents[0]"),  # its end would go unread
    ],
)
def test_bad_requests_are_refused_by_field(server, fields, param):
    response = server.http.post("/v1/rerank", json=BODY | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_in_python(server):
    ranked = server.model.rerank(QUERY, DOCUMENTS, raw_scores=True)
    assert [each.score for each in sorted(ranked)] == pytest.approx(list(map(logit, DOCUMENTS)), abs=1e-5)
    assert server.model.rerank(QUERY, DOCUMENTS, top_n=1, raw_scores=True) == ranked[:1]
    assert server.model.rerank(QUERY, []) == []
    for query, documents in ((QUERY, "a"), (None, ["a"]), (QUERY, ["\ud800"])):
        with pytest.raises(RequestError):
            server.model.rerank(query, documents)
    with pytest.raises(RequestError, match="is a reranker"):
        server.model.embed("a")


def test_an_encoder_and_a_reranker_tokenize_but_do_not_do_each_others_work(server, tmp_path):
    with serving(*encoder(checkpoint(tmp_path))) as other:
        assert "needs a reranker" in other.http.post("/v1/rerank", json=BODY).json()["error"]["message"]
        assert "is a reranker" in server.http.post("/v1/embeddings", json={"input": "a"}).text
        for post in (other.http.post, server.http.post):
            long = post("/tokenize", json={"prompt": DOCUMENTS[3]}).json()
            assert long == {"tokens": ids_of(DOCUMENTS[3]), "count": 62, "max_model_len": LONGEST}
            pieces = post("/tokenize", json={"content": "j", "with_pieces": True}).json()["tokens"]
            assert pieces == [{"id": WORDS.index("j"), "piece": "j"}]
            assert post("/detokenize", json={"tokens": [5, 6]}).json() == {"prompt": "a b", "content": "a b"}
            assert post("/detokenize", json={"tokens": [-1]}).status_code == 400
            assert post("/tokenize", json={"messages": []}).status_code == 400
