"""`tvmstack serve --device cpu --device cpu` as real processes: deaths, restarts, the drain, and refusals."""

import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner

import tvm_stack
from tests.artifact.copies import TENSOR
from tests.engine.fakes import PATIENCE, wait_until
from tests.server.serving import metrics
from tvm_stack.cli.serve import serve
from tvm_stack.errors import DeviceError
from tvm_stack.replicas import replica, router
from tvm_stack.replicas.shares import Share, share_out
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.drivers import Card
from tvm_stack.server.listen import bind
from tvm_stack.support import host

KEY = "sesame"
TWO = ["--port", "0", "--device", "cpu", "--device", "cpu"]
TEXT = "/v1/completions"
LONG = {"prompt": [5], "n": 8, "max_tokens": 690, "ignore_eos": True, "stream": True}


@contextmanager
def running(artifact, *options, stdout=subprocess.DEVNULL):
    command = [sys.executable, "-m", "tvm_stack", "serve", artifact, *TWO, *options]
    environment = {name: value for name, value in os.environ.items() if name != "TVMSTACK_API_KEY"}
    with (
        subprocess.Popen(
            command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment
        ) as process,
        httpx.Client(trust_env=False, timeout=PATIENCE, headers={"authorization": f"Bearer {KEY}"}) as http,
    ):
        fleet = SimpleNamespace(process=process, http=http, log="")

        def read_until(pattern):
            for line in process.stderr:
                fleet.log += line
                if found := re.search(pattern, line):
                    return found
            raise AssertionError(fleet.log)

        try:
            fleet.read_until, http.base_url = read_until, read_until(r"^Serving .* at (http://[^/]+)/v")[1]
            found = re.findall(r"is ready on (\S+), as process (\d+)", fleet.log)
            fleet.replicas = {f"http://{address}": int(pid) for address, pid in found}
            yield fleet
        finally:
            process.kill()


@pytest.fixture(scope="module")
def fleet(artifact):
    """The last test that takes it stops it."""
    options = ["--api-key", KEY, "--served-model-name", "tiny", "--max-context", "699", "--threads", "1"]
    with running(artifact, *options, "--draft", "ngram", "--max-queue", "7", "--share-prefixes") as fleet:
        yield fleet


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def metrics_of(fleet, url):
    return metrics(SimpleNamespace(get=lambda path: fleet.http.get(url + path)))


def listening_ports(pid):
    sockets = {str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (path.read_text().splitlines()[1:] for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table]
    return {int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def has_unread_request(url):
    """Whether more bytes wait at a replica's port than a health check has."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return any(int(row[1][-4:], 16) == httpx.URL(url).port and int(row[4][-8:], 16) > 150 for row in rows)


def test_options_reach_the_replicas_and_the_key_is_on_no_child_s_command_line(fleet):
    (front,) = set(children(fleet.process)) - set(fleet.replicas.values())
    assert listening_ports(front) == {fleet.http.base_url.port} and len(fleet.replicas) == 2
    for url, pid in fleet.replicas.items():
        assert url.startswith("http://127.0.0.1:")
        card = fleet.http.get(f"{url}/v1/models").json()["data"][0]
        assert (card["id"], card["max_model_len"]) == ("tiny", 699)
        assert metrics_of(fleet, url)["sequences_limit"] == 64 + 7
        assert fleet.http.get(f"{url}/v1/models", headers={"authorization": ""}).status_code == 401
        assert {"--draft=ngram", "--share-prefixes"} <= set(
            Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        )
        assert "\0TVMSTACK_FREE_MEMORY=" in Path(f"/proc/{pid}/environ").read_text()
    assert not any(KEY in Path(f"/proc/{pid}/cmdline").read_text() for pid in children(fleet.process))


def test_a_death_fails_only_the_streams_begun_there_and_the_replica_comes_back(fleet):
    stop, numbers, outcomes = threading.Event(), itertools.count(), []

    def client(stream):
        while not stop.wait(0.1):
            body = {"prompt": [next(numbers) % 250, 7], "max_tokens": 8, "ignore_eos": True, "stream": stream}
            with fleet.http.stream("POST", TEXT, json=body) as response:
                try:
                    response.read()
                except httpx.RemoteProtocolError:
                    outcomes.append("cut" if stream else "cut, though unstreamed")
                else:
                    outcomes.append(response.status_code)

    with fleet.http.stream("POST", TEXT, json=LONG) as begun, ThreadPoolExecutor(4) as pool:
        next(lines := begun.iter_lines())
        url = next(url for url in fleet.replicas if metrics_of(fleet, url)["sequences_running"])
        os.kill(fleet.replicas[url], signal.SIGSTOP)  # so that requests gather on it
        clients = [pool.submit(client, stream) for stream in (False, True) * 2]
        try:
            wait_until(lambda: has_unread_request(url) and len(outcomes) >= 4)
            os.kill(fleet.replicas[url], signal.SIGKILL)
            with pytest.raises(httpx.RemoteProtocolError):
                list(lines)
            fleet.read_until("has stopped, and restarts in 0.5 s. It was ended by signal 9")
            assert fleet.http.get("/health").status_code == 200
            count = len(outcomes)
            wait_until(lambda: len(outcomes) >= count + 4)
        finally:
            stop.set()
        for each in clients:
            each.result()
    assert set(outcomes) == {200}  # none of these had begun on it

    fleet.replicas[url] = int(fleet.read_until(r"is ready on \S+, as process (\d+)")[1])

    def served_there():
        assert (
            fleet.http.post(TEXT, json={"prompt": [next(numbers) % 250], "max_tokens": 1}).status_code == 200
        )
        return any(name.startswith("sequences_total") for name in metrics_of(fleet, url))

    wait_until(served_there)


def test_sigterm_finishes_open_streams_and_leaves_no_process(fleet):
    family = children(fleet.process)
    with fleet.http.stream("POST", TEXT, json=LONG | {"n": 1}) as response:
        fleet.process.terminate()
        text = response.read().decode()
    assert '"finish_reason":"length"' in text and text.endswith("data: [DONE]\n\n")
    assert (fleet.process.wait(PATIENCE), fleet.process.stderr.read()) == (0, "")
    assert all(map(is_gone, family))


def test_without_a_key_foreign_pages_are_refused_and_the_router_s_death_ends_the_command(artifact):
    with running(artifact, "--allowed-host", "llm.test", "--cors-origin", "http://app.test") as fleet:
        assert fleet.log.count(f"on {max(host.usable_cores() // 2, 1)} thread") >= 1
        assert "<!doctype html>" in fleet.http.get("/").text
        for name, value, status in [
            ("host", "other.test", 403),
            ("host", "llm.test", 200),
            ("origin", "http://other.test", 403),
            ("origin", "http://app.test", 200),
            ("origin", str(fleet.http.base_url).rstrip("/"), 200),
        ]:
            response = fleet.http.post(TEXT, json={"prompt": [5], "max_tokens": 1}, headers={name: value})
            assert response.status_code == status, value

        family = children(fleet.process)
        os.kill(*set(family) - set(fleet.replicas.values()), signal.SIGKILL)
        assert fleet.process.wait(PATIENCE) == 1
        assert (
            "Error: The router has stopped. It was ended by signal 9 (Killed)." in fleet.process.stderr.read()
        )
        assert all(map(is_gone, family))


def test_a_tensor_model_has_replicas_and_no_process_outlives_a_killed_parent(tmp_path):
    (config := tmp_path / "serve.yaml").write_text(f"log-format: json\napi-key: {KEY}")
    with (log := tmp_path / "log").open("w") as out, running(TENSOR, "--config", config, stdout=out) as fleet:
        path = re.search(r"^Serving .* at http://[^/]+(\S+)", fleet.log, re.MULTILINE)[1]
        inputs = [
            each | {"shape": (shape := [abs(n) for n in each["shape"]]), "data": [1] * math.prod(shape)}
            for each in fleet.http.get(path).json()["inputs"]
        ]
        places = ["", *fleet.replicas]
        answers = [fleet.http.post(f"{url}{path}/infer", json={"inputs": inputs}).json() for url in places]
        assert answers[0]["outputs"] == answers[1]["outputs"] == answers[2]["outputs"]
        assert fleet.http.get("/version", headers={"authorization": ""}).status_code == 401
        for number in (1, 2):
            assert fleet.http.get(f"/version?replica={number}").json()["artifact"]["signature"] == "none"
        wait_until(lambda: log.read_text().count("/version") == 3)
        lines = [line for line in map(json.loads, log.read_text().splitlines()) if line["method"] == "POST"]
        assert len(lines) == 3 and {f"http://{line['server']}" for line in lines} == set(fleet.replicas)

        family = children(fleet.process)
        fleet.process.kill()
        try:
            wait_until(lambda: all(map(is_gone, family)))
        except AssertionError:
            for pid in family:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise


def refusal(artifact, *options):
    done = CliRunner().invoke(serve, [str(artifact), *TWO, *options], env={"TVMSTACK_API_KEY": None})
    return str(done.exception)


def test_a_replica_that_cannot_start_stops_the_command_with_its_error(artifact):
    before = children(SimpleNamespace(pid=os.getpid()))
    assert re.match(r"Replica \d \(cpu\) cannot start. The model needs", refusal(artifact, "--memory", "1kB"))
    assert set(children(SimpleNamespace(pid=os.getpid()))) <= set(before)


def test_what_cannot_work_is_refused_before_anything_starts(artifact, monkeypatch):
    assert "no library for cuda" in refusal(artifact, "--device", "cuda")
    assert "Name them" in refusal(artifact, "--device", "auto")
    assert "--max-body" in refusal(artifact, "--max-body", "1")
    monkeypatch.setattr(router.shutil, "which", lambda *arguments, **options: None)
    assert "apt-get install haproxy" in refusal(artifact)


@pytest.mark.parametrize(("loopback", "flags"), [(True, []), (False, ["--allowed-host=*"])])
def test_behind_a_public_address_replicas_take_any_host(artifact, monkeypatch, loopback, flags):
    def started(launches, *others):
        raise DeviceError(json.dumps([flag for flag in launches[0].arguments if "host=" in flag]))

    monkeypatch.setattr("tvm_stack.cli.replicas.is_loopback", lambda public: loopback)
    monkeypatch.setattr("tvm_stack.cli.replicas.started", started)
    assert json.loads(refusal(artifact)) == flags


def test_a_stopped_engine_is_restarted_with_pauses_that_grow_until_it_has_settled(monkeypatch, capsys):
    class Service(SimpleNamespace):
        def __init__(self, *arguments):
            super().__init__(alive=True, announcement="Serving", pid=0, last_words=lambda: "")

        def end(self):
            self.alive = False

    answers = {
        "/v1/models": (200, {"data": [{}]}),
        "/health": (503, {"error": {"code": None, "message": "The engine has stopped."}}),
    }
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(replica, "Service", Service)
    monkeypatch.setattr(replica, "ask", lambda place, path, key: answers[path])
    monkeypatch.setattr(replica, "time", clock)
    with bind("127.0.0.1", 0) as place:
        one = replica.Replica("It", place, [], {})
        for served in [1] * 8 + [61]:
            for seconds in (0, served, 0, 30):  # ready, found sick, found dead, started again
                clock.now += seconds
                one.tend()
    pauses = re.findall(r"restarts in (\S+) s", capsys.readouterr().err)
    assert list(map(float, pauses)) == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5]


def test_replicas_share_the_cores_and_the_memory_that_they_have_in_common(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 5)
    monkeypatch.setattr(host, "free_memory", lambda: 900)

    monkeypatch.setattr(Choice, "card", property(lambda choice: choice.library.card))

    def place(kind, index, card):
        return Choice(SimpleNamespace(requires=SimpleNamespace(device=kind), card=card), index)

    def gpu(index, kind="vulkan", **facts):
        return place(kind, index, Card("GPU", **facts))

    cpu = place("cpu", 0, None)
    shares = [Share(3, 300), Share(None, None), Share(2, 300), Share(None, 300)]
    assert share_out([cpu, gpu(0), cpu, gpu(1, integrated=True)], False) == shares
    assert share_out([cpu] * 6, True) == [Share(1, None)] * 6
    assert share_out([gpu(0), gpu(0)], True) == [Share(None, None)] * 2
    with pytest.raises(DeviceError, match="2 replicas would be on vulkan:0"):
        share_out([gpu(0), gpu(0)], False)
    with pytest.raises(DeviceError, match="one card, which is both cuda:0 and vulkan:1"):
        share_out([gpu(0, "cuda", address="a"), gpu(1, address="a")], False)
    assert share_out([gpu(0, "cuda", address="a"), gpu(0, address="b")], False) == [Share(None, None)] * 2
    # Partitions of one card have its address, and memory of their own.
    assert share_out([gpu(i, "rocm", address="a") for i in (0, 1)], False) == [Share(None, None)] * 2
    apu = [gpu(0, kind, integrated=True, address="a", carve_out=8000) for kind in ("rocm", "vulkan")]
    assert [share.free_memory for share in share_out([cpu, *apu], False)] == [300, 4300, 4300]


def test_a_replica_plans_with_its_share_of_the_memory(artifact, monkeypatch):
    monkeypatch.setenv("TVMSTACK_FREE_MEMORY", "200001000")  # all but a kilobyte is for the process itself
    with pytest.raises(DeviceError, match="The model needs"):
        tvm_stack.load(artifact, "cpu")
