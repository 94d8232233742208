"""`tvmstack serve` as a real process: keys, limits, its log and signals."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
from click.testing import CliRunner

from tests.engine.fakes import PATIENCE, wait_until
from tests.server.serving import clients, connect, metrics, raw_request
from tvm_stack.cli.serve import serve
from tvm_stack.server.parsing import MAX_BODY_BYTES

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

COMMAND = [sys.executable, "-m", "tvm_stack", "serve", "--port", "0", "--threads", "1"]


def environment(key):
    others = {name: value for name, value in os.environ.items() if name != "TVMSTACK_API_KEY"}
    return others if key is None else others | {"TVMSTACK_API_KEY": key}


@contextmanager
def running(artifact, *options, key=None):
    command = [*COMMAND, artifact, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(key)) as process:
        try:
            found = next(found for line in process.stderr if (found := re.search(r"http://(.*):(\d+)", line)))
            with clients(found[0], key or "-") as (client, http):
                yield SimpleNamespace(
                    process=process, client=client, http=http, address=(found[1], int(found[2]))
                )
        finally:
            process.kill()


def test_the_key_the_limits_and_a_log_without_prompts(artifact, capfd):
    with running(artifact, "--max-batch", "2", "--max-queue", "2", key="sesame") as server:
        assert server.address[0] == "127.0.0.1"
        assert server.http.get("/health").status_code == 200
        for path in ("/v1/models", "/metrics", "/tokenize", "/nothing"):
            assert server.http.get(path).json()["error"]["code"] == "invalid_api_key"
        for wrong in ("sesam", "sesame2"):
            with pytest.raises(openai.AuthenticationError):
                server.client.with_options(api_key=wrong).models.list()

        settings = {"model": "any", "max_tokens": 4, "extra_body": {"ignore_eos": True}}
        reply = server.client.completions.create(prompt=[[1, 2, 3], [4, 5]], n=2, **settings)
        assert (len(reply.choices), reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 5, 16)
        with pytest.raises(openai.BadRequestError, match="--max-queue"):
            server.client.completions.create(prompt=[1], n=5, **settings)
        with pytest.raises(openai.BadRequestError, match="tokenizer"):
            server.client.completions.create(prompt="private words", **settings)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n"
        with connect(server.address, f"{head}Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode()) as huge:
            assert huge.recv(12) == b"HTTP/1.1 400"  # though no byte of the body was sent

        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(PATIENCE), server.process.stderr.read()) == (0, "")
    log = capfd.readouterr().out
    assert log.count(" POST /v1/completions 400 ") == 3 and not re.search("private|sesam|/health", log)


def test_an_empty_key_is_an_error(artifact):
    done = subprocess.run(
        [*COMMAND, artifact], capture_output=True, text=True, env=environment(""), timeout=PATIENCE
    )
    assert done.returncode == 1
    assert "The API key is empty" in done.stderr


@pytest.mark.parametrize(("host", "key"), [("0.0.0.0", None), ("0.0.0.0", "sesame"), ("127.0.0.1", None)])
def test_only_an_open_address_without_a_key_is_warned_of(artifact, host, key):
    """The bad batch size ends the command before it listens."""
    arguments = [str(artifact), "--port", "0", "--host", host, "--max-batch", "0"]
    done = CliRunner().invoke(serve, arguments, env={"TVMSTACK_API_KEY": key})
    assert "max_batch" in str(done.exception)
    assert ("no API key" in done.stderr) == (host == "0.0.0.0" and key is None)


@contextmanager
def uploading(server, request):
    """A request that the server has begun, and whose last byte is still to come."""
    with connect(server.address, request[:-1].replace(b"Host:", b"Expect: 100-continue\r\nHost:")) as client:
        assert client.recv(1024).startswith(b"HTTP/1.1 100")
        yield client


def test_sigterm_finishes_open_requests_and_refuses_new_ones(artifact):
    request = raw_request(prompt=[1, 2], max_tokens=8, ignore_eos=True, stream=True)
    with running(artifact) as server, uploading(server, request) as client:
        server.process.terminate()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.client.completions.create(model="any", prompt=[1])
        assert metrics(server.http)["requests_total /v1/completions 503"] == 1
        client.sendall(request[-1:])
        answer = b"".join(iter(lambda: client.recv(65536), b""))
        assert b'"finish_reason":"length"' in answer and b"data: [DONE]" in answer
        assert (server.process.wait(PATIENCE), server.process.stderr.read()) == (0, "")


@pytest.mark.parametrize(("seconds", "signals"), [("0.2", 1), ("3600", 2)])
def test_a_stuck_client_cannot_hold_the_drain(artifact, seconds, signals):
    with running(artifact, "--drain-timeout", seconds) as server, uploading(server, raw_request(prompt=[1])):
        server.process.terminate()
        if signals == 2:
            wait_until(lambda: server.http.get("/health").status_code == 503)
            server.process.terminate()
        assert (server.process.wait(PATIENCE), server.process.stderr.read()) == (0, "")
