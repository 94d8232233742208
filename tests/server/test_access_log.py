"""The access log and request ids, and what /version and /status say of the build."""

import hashlib
import json
import os
import re
import shutil
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest

import tvm_stack
from tests.artifact.copies import TENSOR, edit_manifest
from tests.command_line import in_process
from tests.engine.fakes import wait_until
from tests.server import tensor_fakes
from tests.server.serving import connect, raw_request, serving
from tvm_stack.server import access_log
from tvm_stack.server.access_log import AccessLog, Entry, client_of
from tvm_stack.server.settings import ServerSettings

KEY = "s3cret?key"
ENTRY = ("127.0.0.1", "GET", "/v1/models", 200, 1.5, "id", "127.0.0.1:1")


@contextmanager
def logging_to(path, **settings):
    with path.open("wb") as file, closing(AccessLog(ServerSettings(**settings), file.fileno())) as log:
        yield log


def test_a_request_has_one_line_with_its_id_and_no_secret(tmp_path):
    path, began = tmp_path / "log", datetime.now(UTC).replace(microsecond=0)
    with logging_to(path, api_key=KEY, log_format="json") as log, serving(tmp_path, log=log) as server:
        body = {"prompt": "private words", "max_tokens": 2, "stream": True}
        headers = {"x-request-id": "trace-1", "authorization": f"Bearer {KEY}"}
        own = server.http.post("/v1/completions?token=hidden", json=body, headers=headers)
        made = server.http.post("/v1/completions", json=body | {"top_p": "private"})
        for quiet in ("/health", "/metrics", "/status", "/page/chat.js"):
            assert server.http.get(quiet).status_code == 200
        server.http.get("/s3cret%3Fkey/v1/models%3Ftoken=hidden", headers={"x-request-id": "a b"})
        server.http.post("/health", headers={"x-forwarded-for": "192.0.2.9, 192.0.2.7"})
        server.runner.hold()
        with connect(server.address, raw_request(prompt=[1])):
            wait_until(lambda: server.app.gate.open_requests)
        wait_until(lambda: not server.app.gate.open_requests)
    assert not re.search("private|hidden|s3cret", path.read_text())
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert [(line["client"], line["method"], line["path"], line["status"]) for line in lines] == [
        ("127.0.0.1", "POST", "/v1/completions", 200),
        ("127.0.0.1", "POST", "/v1/completions", 400),
        ("127.0.0.1", "GET", "/[key]/v1/models", 404),
        ("192.0.2.7", "POST", "/health", 405),
        ("127.0.0.1", "POST", "/v1/completions", 499),
    ]
    ids = [line["request_id"] for line in lines]
    assert ids[:2] == ["trace-1", made.headers["x-request-id"]] and own.headers["x-request-id"] == "trace-1"
    assert len(set(ids)) == 5 and all(re.fullmatch("[0-9a-f]{32}", each) for each in ids[1:])
    assert began <= datetime.fromisoformat(lines[0]["time"]) <= datetime.now(UTC)
    assert lines[0]["server"] == "{}:{}".format(*server.address)


def test_a_clients_text_stays_within_its_field(tmp_path):
    with logging_to(path := tmp_path / "log") as log, serving(tmp_path, log=log) as server:
        server.http.get("/a%0Ab%20200%1B[2J%C2%9B%E2%80%A8", headers={"x-request-id": b"\xc2\x9b1m"})
        server.http.get("/" + "%0A" * 5000, headers={"x-request-id": "x" * 129})
        request = b"GET http://user:password@localhost/x HTTP/1.1\r\nHost: localhost\r\n\r\n"
        with connect(server.address, request) as client:
            client.recv(100)
    shape = r"\S+Z 127\.0\.0\.1 GET ([!-~]{1,200}) 404 [\d.]+ms id=[0-9a-f]{32} server=[\d.:]+"
    paths = [re.fullmatch(shape, line)[1] for line in path.read_text().splitlines()]
    assert paths == ["/a%0Ab%20200%1B[2J%C2%9B%E2%80%A8", ("/" + "%0A" * 70)[:200], "/x"]


def test_only_a_local_proxy_is_believed():
    def client(peer, named):
        return client_of({"client": (peer, 1), "headers": [(b"x-forwarded-for", named)]})

    assert client("192.0.2.1", b"192.0.2.2") == "192.0.2.1" and client("::1", b"words") == "::1"


@pytest.mark.parametrize("closed", [False, True])
def test_a_log_that_is_not_read_holds_nothing_up_and_warns_once(capfd, monkeypatch, closed):
    monkeypatch.setattr(access_log, "_MOST_WAITING", 1000)
    reader, writer = os.pipe()
    if closed:
        os.close(reader)
    with closing(AccessLog(ServerSettings(), writer)) as log:
        for _ in range(3000):  # more than the queue and a pipe hold
            log.record(Entry(*ENTRY))
        said = []
        wait_until(lambda: said.append(capfd.readouterr().err) or any(said))
        if not closed:
            os.close(reader)
    os.close(writer)
    assert "".join([*said, capfd.readouterr().err]).count("the access log is losing lines") == 1


def test_version_and_status_are_of_the_build_that_was_loaded(tmp_path):
    folder = shutil.copytree(TENSOR, tmp_path / "model")
    edit_manifest(folder, lambda manifest: manifest["source"].update(model="/home/me/it", revision="abc123"))
    digest = hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest()
    signer = in_process("keygen", tmp_path / "key").stdout.split()[-1]

    def signed(**options):
        with tvm_stack.load(folder, "cpu", threads=1, **options) as model:
            return model.provenance.signature, model.provenance.signer

    assert signed() == ("none", None)
    in_process("sign", folder, "--key", tmp_path / "key").check_returncode()
    assert signed() == ("valid", signer)
    model = tvm_stack.load(folder, "cpu", threads=1, trust=tmp_path / "key.pub")
    edit_manifest(folder, lambda manifest: manifest.update(name="altered"))
    assert signed() == ("invalid", None)
    with tensor_fakes.serving(model, api_key="k") as server:
        assert server.http.get("/version").status_code == 401
        server.http.headers["authorization"] = "Bearer k"
        version, status = (server.http.get(path).json() for path in ("/version", "/status"))
    assert version.items() < status.items() and version["version"] == tvm_stack.__version__
    assert version["artifact"] == {
        "name": model.name,
        "source": {"model": ".../it", "revision": "abc123"},
        "built_by": "0.1.0",
        "manifest_sha256": digest,
        "signature": "trusted",
        "signer": signer,
    }
