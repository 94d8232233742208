"""Hugging Face ids, against a hub on the loopback interface."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import constants

from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.reading import assert_same_logits, edit_config, read
from tests.checkpoints.test_lora import adapt
from tests.engine.test_text import sentencepiece_checkpoint
from tests.models import save, tiny_model
from tvm_stack.checkpoints.hub import SourceOptions, locate, locate_again, weight_files
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.decoder.importer import open_decoder
from tvm_stack.frontend.decoder.source import SourceModel

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folders`, by branch, as org/model and the gated org/gated; `adapter` is org/tuned."""

    def do_GET(self):
        pattern = r"(?:/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/(\w+))?(?:/(.+))?"
        match = re.fullmatch(pattern, unquote(self.path.partition("?")[0]))
        repo, action, revision, name = match.groups() if match else [None] * 4
        branch = next((key for key, commit in COMMITS.items() if (revision or "main") in (key, commit)), None)
        if self.server.down:
            return self.reply(404, b"")
        if repo not in ("org/model", "org/gated", "org/tuned"):
            return self.fail(404, "RepoNotFound")
        if not branch:
            return self.fail(404, "RevisionNotFound")
        folder = self.server.folders["adapter" if repo == "org/tuned" else branch]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
        digests = {key: hashlib.sha1(value).hexdigest() for key, value in files.items()}
        if action == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(files[key]), "oid": digests[key]} for key in files
            ]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            return self.reply(200, json.dumps({"id": repo, "sha": COMMITS[branch]}).encode())
        if repo == "org/gated":
            return self.fail(403, "GatedRepo")
        if name not in files:
            return self.fail(404, "EntryNotFound")
        self.server.served.add(name)
        return self.reply(200, files[name], {"X-Repo-Commit": COMMITS[branch], "ETag": f'"{digests[name]}"'})

    do_HEAD = do_GET

    def fail(self, status, code):
        self.reply(status, b"", {"X-Error-Code": code})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folders = {"main": shutil.copytree(llama[1], tmp_path / "main"), "v1": tmp_path / "v1"}
        server.served, server.down = set(), False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache à moi"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_shards_come_only_when_needed_and_then_serve_offline(hub, llama, monkeypatch):
    for name in ("pytorch_model.bin", "code.py", "scores.json"):
        (hub.folders["main"] / name).write_text("unwanted")
    location = locate("org/model")
    assert location.source.revision == COMMITS["main"] and all(name.endswith(".json") for name in hub.served)
    with (
        monkeypatch.context() as offline,
        pytest.raises(SourceError, match=r"safetensors of org/model.*OFFLINE"),
    ):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        weight_files(location)
    assert all(path.is_symlink() for path in weight_files(location))
    assert not hub.served & {"pytorch_model.bin", "code.py"}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_logits(read("org/model"), llama[0])
    assert locate_again(location.source) == location
    for path in (location.folder, location.folder.parent.parent):
        assert locate(str(path)).name == "model"
        assert weight_files(locate(str(path))) == weight_files(location)
    (location.folder / "scores.json").unlink()
    with pytest.warns(UserWarning, match="cache holds only part of org/model"):
        assert locate("org/model") == location
    (location.folder / "generation_config.json").unlink()
    with pytest.raises(SourceError, match=r"cached org/model lacks generation_config.json"):
        locate("org/model")
    shutil.rmtree(location.folder.parent.parent / "blobs")
    with pytest.raises(SourceError, match="broken link"):
        locate(str(location.folder))


def test_a_revision_with_pickled_weights(hub):
    model = tiny_model(num_hidden_layers=1)
    model.config.save_pretrained(hub.folders["v1"])
    torch.save(model.state_dict(), hub.folders["v1"] / "pytorch_model.bin")
    location = locate("org/model", "v1")
    assert location.source.revision == COMMITS["v1"]
    assert_same_logits(SourceModel(location), model)
    assert locate(str(location.folder.parent.parent), "v1").folder == location.folder


def test_a_gguf_file_of_a_repository(hub):
    model = tiny_model()
    write_gguf(model, hub.folders["main"] / "tiny.gguf")
    source = read("org/model/tiny.gguf")
    assert_same_logits(source, model)
    assert hub.served == {"tiny.gguf"} and locate_again(source.location.source) == source.location
    with pytest.raises(SourceError, match=r"org/model has no file other.gguf"):
        locate("org/model/other.gguf")


def write(folder, name, text="{}"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


GGUF_FILES = """config.json mmproj-F16.gguf mtp-m-Q4_0.gguf imatrix_unsloth.gguf m-BF16.gguf m-bigger-F16.gguf
m-Q6_K_L.gguf m-Q4_K_M.gguf m.q8_0.gguf m-UD-Q4_K_XL.gguf Q5_K_M/m-00001-of-00002.gguf
Q5_K_M/m-00002-of-00002.gguf""".split()
IN_PARTS = "Q5_K_M/m-00001-of-00002.gguf"


@pytest.fixture
def quantized(hub, tmp_path):
    """The hub, with a repository of GGUF files."""
    hub.folders["main"] = tmp_path / "quantized"
    for name in GGUF_FILES:
        write(hub.folders["main"], name, json.dumps({"name": name}))
    write(hub.folders["v1"], "m-Q8_0.gguf")
    write(hub.folders["v1"], "m-Q2_K.gguf")
    return hub


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("org/model", "m-Q4_K_M.gguf"),
        ("org/model:latest", "m-Q4_K_M.gguf"),
        ("org/model:Q8_0", "m.q8_0.gguf"),
        ("org/model:f16", "m-bigger-F16.gguf"),
        ("org/model:Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("org/model:m-BF16.gguf", "m-BF16.gguf"),
        ("org/model:Q5_K_M", IN_PARTS),
        ("org/model/Q5_K_M/", IN_PARTS),
        ("org/model/Q5_K_M/m-00002-of-00002.gguf", IN_PARTS),
        ("hf.co/org/model:UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("huggingface.co/org/model", "m-Q4_K_M.gguf"),
        ("hf://org/model/m-BF16.gguf", "m-BF16.gguf"),
        ("https://huggingface.co/org/model/tree/main/Q5_K_M", IN_PARTS),
        ("https://huggingface.co/org/model/resolve/main/m-BF16.gguf?download=true", "m-BF16.gguf"),
        ("https://hf.co/org/model/blob/v1/m-Q2_K.gguf", "m-Q2_K.gguf"),
        ("hf://org/model@v1", "m-Q8_0.gguf"),
    ],
)
def test_the_usual_names_of_a_gguf_file(quantized, monkeypatch, caplog, name, file):
    location, commit = locate(name), COMMITS["v1" if "v1" in name else "main"]
    assert (location.source.model, location.source.revision) == (f"org/model/{file}", commit)
    parts = {file, file.replace("00001", "00002")}
    assert quantized.served - {"config.json"} == parts and "No files matched" not in caplog.text
    assert [path.is_file() for path in weight_files(location)] == [True] * len(parts)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(name) == locate_again(location.source) == location


def test_a_tag_finds_what_another_name_has_cached(quantized):
    location = locate("org/model/m-Q4_K_M.gguf")  # which leaves no list of files
    quantized.down = True
    assert locate("org/model:Q4_K_M") == locate("org/model") == location
    quantized.down = False
    locate("org/model:Q8_0")  # which leaves a list, but no config.json
    quantized.down = True
    assert locate("org/model") == location
    with pytest.raises(SourceError, match=r"m-BF16.gguf of org/model at a+ is not on this machine"):
        locate("org/model:BF16")


def test_names_that_fit_no_file_or_several(quantized):
    for name, revision, pattern in [
        (
            "org/model:Q6_K",
            None,
            r"no GGUF model named Q6_K. .* one of: Q5_K_M/m-00001-of-00002.gguf, m-BF16",
        ),
        ("org/model:Q4_0", None, "no GGUF model named Q4_0"),
        ("org/model/Q5", None, "no GGUF model under Q5"),
        ("org/absent:Q8_0", None, "no model of that name"),
        ("org/gated:Q8_0", None, "gated model"),
        ("hf.co/org/model/blob/v1/m-Q2_K.gguf", "main", "names the revision 'v1'"),
        ("hf.co/datasets/org/model", None, "is a dataset"),
        ("https://models.invalid/org/model/a.gguf", None, "not the address of a model"),
    ]:
        with pytest.raises(SourceError, match=pattern):
            locate(name, revision)
    assert not quantized.served
    write(quantized.folders["v1"], "other-Q2_K.gguf")
    with pytest.warns(UserWarning, match=r"m-Q2_K.gguf is used.* org/model/other-Q2_K.gguf"):
        assert locate("org/model:Q2_K", "v1").name == "m-Q2_K"


def test_a_repository_with_both_kinds_gives_its_checkpoint(hub):
    with pytest.raises(SourceError, match=r"no GGUF model named Q8_0\. For its Transformers checkpoint"):
        locate("org/model:Q8_0")
    shutil.copytree(hub.folders["main"], hub.folders["v1"])
    write(hub.folders["v1"], "m-Q4_K_M.gguf")
    location = locate("https://huggingface.co/org/model/tree/v1")
    assert location == locate("org/model", "v1") and not location.gguf


def test_the_subfolders_that_a_build_reads(hub, tmp_path, caplog):
    folder = hub.folders["main"]
    shutil.copytree(sentencepiece_checkpoint(tmp_path / "text"), folder, dirs_exist_ok=True)
    wanted = ["additional_chat_templates/tool_use.jinja", "pool/config.json", "a/model.safetensors"]
    wanted += ["b/config.json", "b/pytorch_model.bin"]
    for name in (*wanted, "a/pytorch_model.bin", "checkpoint-9/config.json", "custom_generate/generate.py"):
        write(folder, name)
    write(folder, "modules.json", json.dumps([{"path": path} for path in ("", "pool", "a", "b", "absent")]))
    assert export_source_text(locate("org/model"), tmp_path / "out", 259).has_tool_template
    assert {name for name in hub.served if "/" in name} == set(
        wanted
    ) and "No files matched" not in caplog.text
    with pytest.raises(UnsupportedModelError, match=r"custom_generate/generate.py would take the place"):
        read("org/model", trust_remote_code=True)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_and_the_base_that_it_names(hub, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    save(model, hub.folders["v1"])
    tuned = hub.folders["adapter"] = tmp_path / "tuned"
    adapted = adapt(model, tuned)
    edit_config(tuned, "adapter_config.json", base_model_name_or_path="org/model", revision="v1")
    assert_same_logits(read("org/model", lora=str(tuned)), adapted)
    assert locate("org/model", "main", SourceOptions(lora=str(tuned))).source.revision == COMMITS["main"]

    model.config.save_pretrained(tuned)  # Transformers still takes the weights from the base
    with pytest.warns(UserWarning, match="holds a PEFT adapter, which is merged into org/model"):
        source = read("org/tuned")
    assert_same_logits(source, adapted)
    assert locate_again(source.location.source) == source.location

    edit_config(tuned, "adapter_config.json", base_model_name_or_path="org/model-Instruct")
    with pytest.raises(SourceError, match=r"trained on org/model-Instruct, .* for org/model\."):
        read("org/model", lora=str(tuned))


@pytest.mark.parametrize("remote", [True, False])
@pytest.mark.parametrize(("causal", "pattern"), [(True, "bitsandbytes.*float"), (False, "neither causal")])
def test_other_weights_are_advised_only_where_they_would_build(hub, remote, causal, pattern):
    edit_config(hub.folders["main"], quantization_config={"quant_method": "bitsandbytes"}, is_causal=causal)
    with pytest.raises(UnsupportedModelError, match=pattern):
        open_decoder(locate("org/model" if remote else str(hub.folders["main"])))
    assert all(name.endswith(".json") for name in hub.served)


def test_each_failure_has_its_own_message(hub, tmp_path, monkeypatch):
    for model, revision, pattern in [
        ("org/gated", None, "gated model. Accept its terms .* `hf auth login`"),
        ("org/absent", None, "no model of that name"),
        ("org/model", "v2", "no revision 'v2'"),
        (str(save(tiny_model(), tmp_path / "local")), "v1", "is a folder, and --revision"),
    ]:
        with pytest.raises(SourceError, match=pattern):
            locate(model, revision)
    hub.down = True
    with pytest.raises(SourceError, match=r"org/model is not on this machine.*the network"):
        locate("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SourceError, match="org/model is not on this machine, and HF_HUB_OFFLINE is set"):
        locate("org/model")
