"""`tune --propose`, with a scripted endpoint on loopback and a real sandbox. Only the timings are made up."""

import contextlib
import email.utils
import json
import os
import pickle
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.command_line import in_process
from tests.engine.fakes import FakeRunner
from tests.server.serving import serving
from tests.tuning.helpers import GATED, PROFILE, documented, files_of, spoiled
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.errors import BuildError
from tvm_stack.measure.verdict import Rejected
from tvm_stack.measure.worker import OutOfTime, Worker
from tvm_stack.profiling.report import Ceilings, Kernel, Phase, Profile
from tvm_stack.tuning import search, setting
from tvm_stack.tuning.proposing import endpoint, focus, sandbox, session
from tvm_stack.tuning.proposing.prompt import code_in, write_proposal

HELLO = [{"role": "user", "content": "Hello"}]


def answer(text, usage=True):
    counts = {"usage": {"prompt_tokens": 100, "completion_tokens": 7}} if usage else {}
    return 200, {}, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}], **counts}


def code(source):
    return answer(f"Try this.\n\n```python\n{source}\n```\n")


def refusal(status, message="no", **headers):
    return status, headers, {"error": {"message": message}}


@contextlib.contextmanager
def scripted(*replies):
    """Yields its address, and the list of the requests that it has had, as (path, headers, body)."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(
                (self.path, self.headers, json.loads(self.rfile.read(int(self.headers["content-length"]))))
            )
            status, headers, body = replies[min(len(seen), len(replies)) - 1]
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def chat(url, seconds=600):
    return endpoint.Endpoint(url, "m").chat(HELLO, time.monotonic() + seconds, lambda _: None)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(endpoint.time, "sleep", (taken := []).append)
    return taken


@pytest.fixture
def one_kernel(monkeypatch):
    """The gated matmul alone. Its built-in kernel always takes 1 s, and proposals take 2 s or 0.5 s."""
    ask, find = Worker.ask, setting.read_catalog

    def with_made_up_times(worker, method, *arguments, patience=None):
        if method == "time":
            _, _, record, rounds = arguments
            return {"1 row": [(1, 2 if record.kernel.startswith("round-2") else 0.5)] * rounds}
        return (
            {"step": [(1, 0.5)]} if method == "time_models" else ask(worker, method, *arguments, patience=600)
        )

    monkeypatch.setattr(Worker, "ask", with_made_up_times)
    for module in (setting, session):
        monkeypatch.setattr(module, "read_catalog", lambda *x: {GATED: find(*x)[GATED]})
    monkeypatch.setattr(search.Search, "_proposals", lambda *_: iter(()))


def propose(artifact, url):
    options = "--propose", url, "--propose-model", "scripted", "--budget", "1h", "--threads", 1, "--json"
    return in_process("tune", artifact, *options)


def test_rounds_resume_and_reach_a_winner_that_counts_once_accepted(
    copy, tmp_path, records, one_kernel, monkeypatch
):
    before, good = files_of(copy), documented("python")[0]
    replies = [
        code(spoiled("out[0, 0] = out[0, 0] + 1.0")),
        code(spoiled("out[0, 0] = out[0, 0] * 1.0")),
        code(spoiled('b.call(tirx.call_extern("int32", "abort"))')),
        answer("I would tile it.", usage=False),
        code("def linear(op, templates):\n    return templates.no_such_thing"),
        code(f"# One panel at a time.\n{good}"),
        refusal(429, retry_after="7200"),  # which is past the budget
    ]
    with scripted(*replies) as (url, seen), monkeypatch.context() as patch:
        patch.setattr(session, "code_in", lambda text: code_in(text) if "tile it" not in text else ctrl_c())
        assert propose(copy, url).returncode == 130 and len(seen) == 4
        patch.undo()
        done = propose(copy, url)
    report = json.loads(done.stdout)
    statuses = [each["status"] for each in report["files"]]
    assert statuses == ["wrong", "slower", "crashed", "failed", "failed", "faster"] and len(seen) == 7
    assert (report["resumed"], report["tried"], report["changed"]) == (3, 3, False)
    winner = Path(report["proposals"].pop("winner"))
    assert report["proposals"] == {
        "replies": 6,
        "prompt_tokens": 500,
        "completion_tokens": 35,
        "uncounted": 1,
    }

    first, *later = (body["messages"] for _, _, body in seen)
    for part in ("Linear(", PROFILE.name, "ceiling", " us at 1 row", "class Matmul:", "class Builder:"):
        assert part in first[1]["content"]
    said = ["given ", "100.0% more time", "signal 6", "no fenced block", "at line 4: return", "50.0% less"]
    assert all(words in messages[-1]["content"] for words, messages in zip(said, later, strict=True))
    assert "The best so far, which is faster" in later[-1][1]["content"] and good in later[-1][1]["content"]
    assert str(tmp_path) not in str(first) and "Model-written" in winner.read_text()

    assert files_of(copy) == before
    assert not list(records.glob("*/*.toml"))  # which are all that builds read
    accepted = in_process("tune", copy, "--candidates", winner, "--budget", "1h", "--threads", 1)
    assert "1 faster kernel" in accepted.stdout and any(x.records for x in open_artifact(copy).libraries)


def ctrl_c():
    raise KeyboardInterrupt


def test_proposed_code_reaches_no_network_file_or_secret_and_little_memory(
    copy, tmp_path, one_kernel, monkeypatch
):
    (secret := tmp_path / "secret").write_text("a secret")
    monkeypatch.setenv(endpoint.KEY_VARIABLE, "a-key")
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 2**30)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tries = {
            "network": f"socket.create_connection({listener.getsockname()})",
            "secret": f"open({str(secret)!r})",
            "weights": f"open({str(next(copy.glob('weights-*')))!r})",
            "write": "open(__file__, 'w')",
            "key": f"os.environ[{endpoint.KEY_VARIABLE!r}]",
            "memory": "bytearray(2**31)",
            "scratch": "open('/tmp/own', 'w')",
        }
        probe = f"""
import os, socket
def linear(op, templates):
    worked = []
    for name, text in {tries}.items():
        try:
            eval(text), worked.append(name)
        except (OSError, KeyError, MemoryError):
            pass
    raise ValueError(worked)
"""
        shared = "import mmap, time\ndef linear(*_):\n    x = mmap.mmap(-1, 2**30)\n"
        shared += "    x[::4096] = bytes(2**18)\n    time.sleep(500)"
        with scripted(code(probe), code(shared), refusal(429, retry_after="7200")) as (url, _):
            first, second = json.loads(propose(copy, url).stdout)["files"]
    assert first["detail"].startswith("ValueError: ['scratch']")
    assert (second["status"], second["detail"]) == ("killed", "it took over 1 GiB of memory")


def test_a_reply_of_the_sandbox_calls_nothing(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    worker = object.__new__(sandbox.SandboxedWorker)
    for forged in (Call(), Rejected("faster", "")):
        worker._pipe = type("Pipe", (), {"recv_bytes": lambda *_, x=forged: pickle.dumps(x)})()
        assert worker._take().status == "crashed"
    assert not (tmp_path / "made").exists()


def test_without_a_sandbox_nothing_is_sent(copy, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with scripted(answer("")) as (url, seen):
        assert "needs bubblewrap" in propose(copy, url).stderr
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permissions >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
        assert "cannot make a sandbox here (No permissions)" in propose(copy, url).stderr
    assert not seen


def test_it_waits_as_long_as_it_is_told_and_backs_off(waits, monkeypatch):
    monkeypatch.setenv(endpoint.KEY_VARIABLE, "a-key\n")
    date = email.utils.formatdate(time.time() + 300, usegmt=True)
    faults = refusal(429, retry_after="30"), refusal(503), refusal(429, retry_after=date), refusal(500)
    with scripted(*faults, answer("Hi")) as (url, seen):
        assert chat(url).text == "Hi"
    assert waits[:2] == [30, 2] and 200 < waits[2] <= 300 and waits[3] == 8
    path, headers, body = seen[0]
    assert (path, headers["authorization"]) == ("/v1/chat/completions", "Bearer a-key")
    assert body == {"model": "m", "messages": HELLO}


@pytest.mark.parametrize(
    ("reply", "asked", "message"),
    [
        (refusal(401, "Wrong key a-key"), 1, r"401 \(Wrong key \[the key\]\)\. Check TVMSTACK_PROPOSE_KEY"),
        (refusal(429, "insufficient_quota"), 1, "insufficient_quota"),
        (refusal(404, "No such model"), 1, "No such model.*--propose-model"),
        (refusal(302, location="/elsewhere"), 1, "answered 302"),
        (refusal(500), 5, "answered 500"),
        ((200, {}, {"choices": []}), 1, "no chat completion"),
    ],
)
def test_an_error_that_waiting_does_not_mend_ends_the_run(reply, asked, message, waits, monkeypatch):
    monkeypatch.setenv(endpoint.KEY_VARIABLE, "a-key")
    with scripted(reply) as (url, seen), pytest.raises(BuildError, match=message):
        chat(f"{url}/v1/")
    assert len(seen) == asked


def test_a_silent_endpoint_ends_with_the_budget():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(OutOfTime):
        chat(f"http://127.0.0.1:{listener.getsockname()[1]}", seconds=0.1)


@pytest.mark.parametrize("url", ["localhost:8000", "file:///etc", "http://a:b@127.0.0.1", "http://[", ""])
def test_only_a_plain_web_address_is_taken(url):
    with pytest.raises(BuildError, match="must be an address"):
        endpoint.Endpoint(url, "m")


def test_our_own_server_is_an_endpoint(tmp_path):
    with serving(tmp_path, FakeRunner(max_context=64)) as server:
        client = endpoint.Endpoint(str(server.client.base_url), "any")
        reply = client.chat(HELLO, time.monotonic() + 600, print)
        assert reply.cut_short and reply.usage.prompt_tokens + reply.usage.completion_tokens == 64
        with pytest.raises(endpoint.TooLongError):
            client.chat(HELLO * 20, time.monotonic() + 600, print)


def test_code_reads_as_it_runs(tmp_path):
    with pytest.raises(Rejected, match=r"U\+202E"):
        code_in("```\ndef f(): pass # \u202e\n```")
    source = code_in("```\ndef draft(): pass\n```\n~~~py\n# coding: utf-7\ndef f(): pass #+AAo-x=1\n~~~")
    write_proposal(path := tmp_path / "a.py", source, "coding: utf-7\nx=1")
    exec(compile(path.read_bytes(), "a.py", "exec"), names := {})
    assert "f" in names and not {"x", "draft"} & names.keys()


def test_the_kernel_that_loses_most_time_against_its_ceiling_is_chosen():
    def row(name, share, reached):
        return Kernel(name, 1, 1, share, 0, 0, "f32", 0, 0, "memory", reached, None)

    rows = [row("near", 0.5, 0.95), row("far", 0.2, 0.4), row("tiny", 0.01, 0.1), row("norm", 0.29, 0.1)]
    profile = Profile(
        "", "", "", Ceilings(1e9), [Phase("decode", "Decode", {}, 1, [], 1, {}, 1, rows, [])], []
    )
    catalog = {
        x: type("Entry", (), {"uses": [type("Use", (), {"main": x})]}) for x in ("near", "far", "tiny")
    }
    name, standing = focus.furthest(profile, catalog)
    assert name == "far" and "20% of the time, at 40% of the memory ceiling" in standing
