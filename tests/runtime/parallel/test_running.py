"""Ranks as real processes, over shared memory, or with a released artifact over Gloo on loopback."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import tvm_stack
from tests.artifact.copies import GREEDY, STORED, edit_manifest, expected
from tests.backends.vulkan import building, tools
from tests.command_line import in_process
from tests.engine.fakes import PATIENCE, wait_until
from tests.models import BEST_VARIANT, expected_logits, save, tiny_model, tvmstack
from tests.server.test_process import running
from tvm_stack.artifact.reader import open_artifact, read_manifest
from tvm_stack.errors import ArtifactError, DeviceError, GenerationError
from tvm_stack.runtime.parallel.place import Place

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TWO_RANKS = STORED / "v2-language"  # at q4; tests/artifact/test_stored.py checks its answers
TOKENS = np.random.default_rng(0).integers(259, size=300).tolist()  # more than one broadcast holds


def ranks_of(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return [child for child in children if b"tvmstack rank" in Path(f"/proc/{child}/cmdline").read_bytes()]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def listening_addresses(pid):
    """In the kernel's hexadecimal."""
    sockets = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_symlink()}
    tables = [table for name in ("tcp", "tcp6") if (table := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    source = tiny_model("qwen3", attention_bias=True, num_key_value_heads=3, intermediate_size=192)
    return source, save(source, folder / "source")


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_logprobs_of_transformers_in_any_batch_until_one_is_lost(qwen3, tmp_path, ranks):
    folder = tvm_stack.build(qwen3[1], BEST_VARIANT, "f32", output=tmp_path / "out", tensor_parallel=ranks)
    parts = read_manifest(folder).ranks
    assert len({rank.libraries[0].file for rank in parts}) == 2  # even parts share a library, except rank 0
    reference = torch.from_numpy(expected_logits(qwen3[0], TOKENS)).log_softmax(1).numpy()
    with tvm_stack.load(folder, threads=1) as model:
        others = ranks_of(os.getpid())
        assert len(others) == ranks - 1
        assert "shared memory" in model.runner.summary
        alone = model.logprobs(TOKENS)
        np.testing.assert_allclose(alone, reference, atol=1e-4)
        with ThreadPoolExecutor(3) as pool:
            for rows in pool.map(model.logprobs, [TOKENS[:7], TOKENS[:150], TOKENS[:1]]):
                np.testing.assert_array_equal(rows, alone[: len(rows)])
        if ranks == 3:
            os.kill(others[0], signal.SIGKILL)
            with pytest.raises(GenerationError, match="rank has ended"):
                model.logprobs(TOKENS)
    assert all(map(is_gone, others))


def test_a_rank_reads_only_its_own_files_and_its_error_reaches_the_user(tmp_path):
    folder = shutil.copytree(TWO_RANKS, tmp_path / "copy")
    (folder / "rank-1/weights-000.safetensors").unlink()
    assert open_artifact(folder, rank=0).ranks
    with pytest.raises(DeviceError, match=r"On rank 1: .*rank-1/weights-000.safetensors is missing"):
        tvm_stack.load(folder)
    assert not ranks_of(os.getpid())


def test_a_silent_rank_fails_the_request_and_is_ended(monkeypatch):
    from tvm_stack.runtime.parallel import group

    with tvm_stack.load(TWO_RANKS) as model:
        monkeypatch.setattr(group, "_SILENCE", group._SILENCE / 3)  # from the next heartbeat on
        (other,) = ranks_of(os.getpid())
        assert "Gloo, which is slow" in model.runner.summary
        assert model.generate([1, 2], max_tokens=5, ignore_eos=True)
        os.kill(other, signal.SIGSTOP)
        with pytest.raises(GenerationError, match="rank has ended, or has been silent"):
            model.generate([1, 2], max_tokens=5)
    assert is_gone(other)


def test_an_idle_rank_outwaits_the_time_allowed_for_meeting(tmp_path):
    from tvm_stack.runtime.parallel import group

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(group, "_MEETING", timedelta(seconds=1))
        places = [Place(rank, 2, rank, 2, str(tmp_path / "ranks")) for rank in range(2)]
        first, second = pool.map(lambda place: group.Group(place, lambda: None), places)
        waiting = pool.submit(second.broadcast, None)
        assert not futures.wait([waiting], timeout=1.5).done
        first.broadcast(np.int32([4, 5]))
        assert waiting.result().tolist() == [4, 5]
        list(pool.map(group.Group.close, (first, second)))
    assert first.failure is second.failure is None


def test_a_server_listens_on_loopback_and_stops_when_a_rank_dies():
    source = expected(TWO_RANKS)
    with running(TWO_RANKS) as server:
        (other,) = ranks_of(server.process.pid)
        assert listening_addresses(other) == listening_addresses(server.process.pid) == {"0100007F"}
        request = {"model": "any", "prompt": source["prompt"], "max_tokens": 200, "ignore_eos": True, "n": 64}
        with server.http.stream("POST", "/v1/completions", json=request | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            os.kill(other, signal.SIGKILL)
            assert "A rank has ended" in "".join(lines)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post("/v1/completions", json=request).status_code == 503
        server.process.terminate()  # which it would do by itself, a little later
        assert server.process.wait(PATIENCE) == 1 and "A rank has ended" in server.process.stderr.read()
    assert is_gone(other)


def test_no_rank_outlives_a_killed_server():
    with running(TWO_RANKS) as server:
        (other,) = ranks_of(server.process.pid)
    wait_until(lambda: is_gone(other))


def test_torchrun_starts_the_ranks():
    source = expected(TWO_RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    command += ["--master-addr=127.0.0.1", "-m", "tvm_stack", "serve", TWO_RANKS, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            url = next(found[0] for line in launcher.stderr if (found := re.search(r"http://\S+/v1", line)))
            request = {"model": "any", "prompt": source["prompt"], "logprobs": 0} | GREEDY
            reply = httpx.post(f"{url}/completions", json=request, trust_env=False, timeout=PATIENCE).json()
        finally:
            launcher.terminate()
    np.testing.assert_allclose(
        reply["choices"][0]["logprobs"]["token_logprobs"], source["logprobs"], atol=0.1
    )


def test_another_count_of_ranks_is_refused(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match="built for 2 ranks, and torchrun has started 3"):
        tvm_stack.load(TWO_RANKS)


def test_without_torch_ranks_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(DeviceError, match="2 ranks, which need torch"):
        tvm_stack.load(TWO_RANKS)


def test_commands_that_need_one_device_say_so(tmp_path):
    for command in (["tune"], ["profile"], ["bundle", "-o", tmp_path / "bundle"]):
        done = in_process(*command, TWO_RANKS)
        assert done.returncode == 1 and "is split among 2 ranks" in done.stderr
    assert (
        "is split among 2 ranks" in in_process("serve", TWO_RANKS, "--port=0", *["--device=cpu"] * 2).stderr
    )
    with pytest.raises(DeviceError, match=r"draft model .* is split"):
        tvm_stack.load(STORED / "v1-language", draft=TWO_RANKS)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields.update(format_version=1),
        lambda fields: fields.update(ranks=[]),
        lambda fields: fields["ranks"][1]["libraries"][0].update(max_head_rows=1),
        lambda fields: fields["ranks"][1]["libraries"][0].update(file="../other.so"),
        lambda fields: fields["ranks"][1]["layers"][0].update(kv_heads=7),
    ],
)
def test_ranks_that_disagree_with_the_manifest_are_refused(tmp_path, change):
    edit_manifest(folder := shutil.copytree(TWO_RANKS, tmp_path / "copy"), change)
    with pytest.raises(ArtifactError, match="is damaged"):
        read_manifest(folder)


def test_an_added_gpu_target_adds_up_through_the_host(tmp_path):
    folder = shutil.copytree(TWO_RANKS, tmp_path / "copy")
    with building.with_tools():
        tvm_stack.build(folder, "vulkan-baseline")
    done = tvmstack("verify", folder, "--self-test", "--device", "vulkan", env=tools.environment())
    assert done.returncode == 0 and not tools.complaints(done.stderr), done.stdout + done.stderr
    assert "passes" in done.stdout and "Gloo through host memory" in done.stderr
