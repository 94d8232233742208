"""The memory plan adds up, adapts without a rebuild, and is what the process then uses."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

import tvm_stack
from tests.models import BEST_VARIANT, save, tiny_model
from tvm_stack.artifact.entry_points import state_groups
from tvm_stack.artifact.manifest import MANIFEST_FILE
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.batch import visible_pages
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.memory import byte_size, plan_memory
from tvm_stack.support import host


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A small model that declares a 128k context and a 150k vocabulary."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {
        "vocab_size": 150_001,
        "max_position_embeddings": 131_072,
        "head_dim": 64,
        "num_attention_heads": 2,
    }
    model = tiny_model("mistral", sliding_window=64, tie_word_embeddings=True, **sizes)
    return tvm_stack.build(save(model, folder / "model"), BEST_VARIANT, output=folder / "out")


@pytest.fixture(scope="module")
def wide(windowed, tmp_path_factory):
    """That model as it was built before libraries named their windows, which keeps every page."""
    folder = shutil.copytree(windowed, tmp_path_factory.mktemp("wide") / "out")
    manifest = json.loads((folder / MANIFEST_FILE).read_text())
    del manifest["libraries"][0]["entry_points"], manifest["libraries"][0]["state"]
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest))
    return folder


def plan_of(artifact, **options):
    with tvm_stack.load(artifact, **options) as model:
        return model.runner.plan


@pytest.mark.parametrize(
    ("budget", "whole_context"), [(2_000_000_000, True), (180_000_000, True), (30_000_000, False)]
)
def test_the_plan_fills_its_budget(wide, budget, whole_context):
    plan = plan_of(wide, memory=budget)
    assert (
        0
        <= budget - plan.weight_bytes - plan.scratch_bytes - plan.kv_bytes
        < plan.kv_bytes / plan.groups[0].pages
    )
    assert (plan.max_context == 131_072) == whole_context
    assert (plan.step.tokens < 512) == (budget < 10**9)


def test_budgets_just_under_and_just_over_the_need(wide):
    shortest = plan_of(wide, memory="25MB")
    need = (
        shortest.weight_bytes + shortest.scratch_bytes + 8192 * shortest.kv_bytes // shortest.groups[0].pages
    )
    assert plan_of(wide, memory=need, max_context=131_072).groups[0].pages == 8192
    with pytest.raises(DeviceError, match=f"needs {need / 1e6:.1f} MB: weights .* for 131072 tokens"):
        plan_of(wide, memory=need - 1, max_context=131_072)


def test_a_window_gives_the_whole_context_where_every_page_would_not_fit(windowed, wide):
    before, after = (plan_of(artifact, memory="30MB") for artifact in (wide, windowed))
    assert before.max_context < 20_000 and after.max_context == 131_072


def load_with(artifact, windows, named=True):
    """For the plan alone: that artifact with other layers."""
    manifest = read_manifest(artifact)
    pools = manifest.libraries[0].pools[:1] * len(windows)
    return manifest.model, replace(
        manifest.libraries[0], pools=pools, state=state_groups(windows if named else (0,) * len(windows))
    )


def test_five_windowed_layers_to_one_full_give_a_longer_context_or_more_sequences(windowed):
    old, new = ([load_with(windowed, (512,) * 5 + (0,), named)] for named in (False, True))
    before, after = (plan_memory(loads, 10**10, "150MB", None, 64) for loads in (old, new))
    assert after.max_context > 2.5 * before.max_context
    assert after.group(512).pages >= 16 * visible_pages(512, 1, 16)  # and it still serves a crowd
    assert plan_memory(new, 10**10, "102MB", 131_072, 64).groups[0].pages == 8192  # if it is asked for
    before, after = (plan_memory(loads, 10**10, "300MB", 4096, 64) for loads in (old, new))
    assert (
        after.groups[0].pages > 2.3 * before.groups[0].pages
        and after.group(512).pages >= after.groups[0].pages // 4
    )


@pytest.mark.parametrize("windows", [[(0, 64, 64)], [(4096, 100)], [(64,), (0,)], [(0, 700), (33, 700)]])
def test_any_groups_fit_their_budget_and_hold_one_whole_sequence(windowed, windows):
    loads = [load_with(windowed, each) for each in windows]  # a second is a draft model
    page, planned = byte_size(loads[0][1].pools[0]), 0
    for budget, context, card in itertools.product(
        (35e6, 47e6, 9e7, 3e8, 5e9), (None, 17, 5000), (None, Card("small", largest_buffer=16 * 10**6))
    ):
        try:
            plan = plan_memory(loads, 10**10, int(budget), context, 8, card)
        except DeviceError as error:
            assert budget < 9e7 and "Raise --memory" in str(error)
            continue
        planned, step = planned + 1, plan.step.tokens
        assert plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes <= budget
        groups = [plan.group(window) for each in windows for window in each]
        assert sum(group.pages for group in groups) * page <= plan.kv_bytes
        for window, pages, _ in groups:
            assert pages >= min(visible_pages(window or 10**6, step, 16), -(-plan.max_context // 16))
            assert not card or pages * page < card.largest_buffer
    assert planned >= 18


def test_a_128k_prompt_runs_in_the_planned_memory(wide):
    program = f"""
import json, numpy as np, tvm_stack
from pathlib import Path
def status(name):
    return int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0]) * 1024
prompt = np.random.default_rng(0).integers(150_001, size=131_000).tolist()
with tvm_stack.load({str(wide)!r}, memory="200MB") as model:
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    loaded, plan = status("VmRSS"), model.runner.plan
    model.generate([1], max_tokens=2)
    short = status("VmRSS") - loaded
    model.complete(prompt[-200:], max_tokens=1, prompt_logprobs=0)
    done = model.complete(prompt, max_tokens=8, ignore_eos=True)
    peak = status("VmHWM") - loaded
    print(json.dumps([short, peak, plan.scratch_bytes + plan.kv_bytes, len(done.token_ids)]))
"""
    usual = os.environ | {"GLIBC_TUNABLES": ""}  # malloc as users have it
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True, env=usual
    )
    short, peak, planned, generated = json.loads(done.stdout)
    assert generated == 8 and short < 0.1 * planned  # untouched pages cost nothing
    assert 0.7 * planned < peak <= planned


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/memory.max": "3000",
                "a/memory.stat": "anon 1000",
                "a/b/memory.max": "max",
                "a/cpu.max": "50 100",
            },
        ),
        (
            "4:memory:/a\n3:cpu,cpuacct:/a",
            {
                "memory/a/memory.limit_in_bytes": "3000",
                "memory/a/memory.stat": "total_rss 1000",
                "cpu,cpuacct/a/cpu.cfs_quota_us": "50\n",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100\n",
            },
        ),
    ],
)
def test_cgroup_limits_count(monkeypatch, membership, files):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()} | {
        "/proc/self/cgroup": membership
    }
    monkeypatch.setattr(host, "system_file", lambda path: files.get(str(path), ""))
    assert (host.free_memory(), host.usable_cores()) == (2000, 1)
