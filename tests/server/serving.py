"""The server on a loopback port, in a thread."""

import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.fakes import PATIENCE, TEMPLATE, make_model
from tvm_stack.server.app import App
from tvm_stack.server.listen import Server, bind, url_of
from tvm_stack.server.settings import ServerSettings


@contextmanager
def serving(folder, runner=None, template=TEMPLATE, engine=None, log=None, **settings):
    with (
        make_model(folder, runner, template, engine) as model,
        serving_model(model, log, **settings) as server,
    ):
        yield server


@contextmanager
def serving_model(model, log=None, **settings):
    with bind("127.0.0.1", 0) as listener:
        app = App(model, ServerSettings(**settings), log)
        server = Server(app, listener)
        url, address = url_of(listener), listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with clients(url) as (client, http):
                yield SimpleNamespace(
                    model=model,
                    runner=model.runner,
                    client=client,
                    http=http,
                    address=address,
                    app=app,
                    server=server,
                    thread=thread,
                )
        finally:
            model.runner.resume()
            server.drain()
            thread.join(PATIENCE)
        assert not thread.is_alive()


@contextmanager
def clients(url, api_key="-"):
    """The official client, and a plain one that sends no key."""
    transport = openai.DefaultHttpxClient(trust_env=False, timeout=PATIENCE)
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=transport) as client,
        httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as http,
    ):
        yield client, http


def anthropic_client(url, api_key="-"):
    import anthropic  # it is slow to load, and most tests do without it

    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=str(url), api_key=api_key, max_retries=0, timeout=PATIENCE, http_client=transport
    )


def events_of(response):
    """The data of each named server-sent event."""
    assert response.status_code == 200, response.text
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def raw_request(path="/v1/completions", **fields):
    body = json.dumps(fields).encode()
    return b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        path.encode(),
        len(body),
        body,
    )


def connect(address, data):
    """A client that has sent `data`, and that reads or hangs up only when the test says so."""
    connection = socket.create_connection(address, PATIENCE)
    connection.sendall(data)
    return connection


def metrics(http):
    """Samples by name without the prefix, followed by their label values in the order of the labels."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        " ".join(
            [s.name.removeprefix("tvmstack_"), *(value for _, value in sorted(s.labels.items()))]
        ): s.value
        for family in families
        for s in family.samples
    }


def held(http):
    found = metrics(http)
    return found["sequences_running"] + found["sequences_waiting"]
