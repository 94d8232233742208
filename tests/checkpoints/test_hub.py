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
from tests.checkpoints.reading import assert_same_logits, read
from tests.models import save, tiny_model
from tvm_stack.errors import SourceError
from tvm_stack.frontend.hub import locate, locate_again, weight_files
from tvm_stack.frontend.source import SourceModel

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folders`, by branch, as org/model and as the gated org/gated."""

    def do_GET(self):
        pattern = r"(?:/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/(\w+))?(?:/(.+))?"
        match = re.fullmatch(pattern, unquote(self.path.partition("?")[0]))
        repo, action, revision, name = match.groups() if match else [None] * 4
        branch = next((key for key, commit in COMMITS.items() if (revision or "main") in (key, commit)), None)
        if self.server.down:
            return self.reply(404, b"")
        if repo not in ("org/model", "org/gated"):
            return self.fail(404, "RepoNotFound")
        if not branch:
            return self.fail(404, "RevisionNotFound")
        files = {path.name: path.read_bytes() for path in self.server.folders[branch].glob("*.*")}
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
    for name in ("pytorch_model.bin", "code.py"):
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
    (location.folder / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match="cache holds only part of org/model"):
        assert locate("org/model") == location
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
