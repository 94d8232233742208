"""The whole command, with real kernels in their own process. Only the timings are made up."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tvm_stack
from tests.command_line import in_process
from tests.models import run_interleaved
from tests.tuning.helpers import GATED, HEAD, PROFILE, documented, spoiled
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.measure.verdict import Rejected
from tvm_stack.measure.worker import Worker
from tvm_stack.tuning import models, search, setting


def library(artifact):
    return next(each for each in open_artifact(artifact).libraries if each.target == PROFILE.name)


def logits(artifact):
    with tvm_stack.load(artifact, threads=1, max_context=64) as model:
        return run_interleaved(model.runner, [list(range(3, 40))], [[35], [1], [1]])[0]


def test_candidates_from_files(artifact, copy, tmp_path, monkeypatch):
    (folder := tmp_path / "candidates").mkdir()
    (folder / "abort.py").write_text(
        spoiled('b.call(tirx.call_extern("int32", "abort"))', when="op.matrix.paired")
    )
    (folder / "by_panel.py").write_text(documented("python")[0])
    (folder / "layout.toml").write_text(documented("toml")[1])
    (folder / "sleep.py").write_text("import time\ntime.sleep(1e6)")
    ask, find = Worker.ask, setting.read_catalog

    def with_made_up_times(worker, method, *arguments, patience=None):
        if method == "time":
            name, _, record, rounds = arguments
            return {"1 row": [(1, 0.5 if bool(record.kernel) == (name == GATED) else 2)] * rounds}
        if method == "time_models":
            steps[:] = steps or ask(worker, method, patience=600)
            return {step: [(1, 0.5)] for step in steps}
        return ask(worker, method, *arguments, patience=0.5 if "sleep.py" in str(arguments) else 600)

    steps = []
    monkeypatch.setattr(Worker, "ask", with_made_up_times)
    monkeypatch.setattr(setting, "read_catalog", lambda *x: {name: find(*x)[name] for name in (HEAD, GATED)})
    monkeypatch.setattr(search.Search, "_proposals", lambda *_: iter(()))
    done = in_process("tune", copy, "--candidates", folder, "--budget", "1h", "--threads", 1, "--json")
    report = json.loads(done.stdout)
    assert report["changed"] and list(report["model"]) == ["prefill", "decode", "batch"]
    outcomes = {(each["file"], each["kernel"]): each["status"] for each in report["files"]}
    assert [status for (file, _), status in outcomes.items() if file == "sleep.py"] == ["hung"]
    assert outcomes["abort.py", GATED] == "crashed"
    assert outcomes["by_panel.py", GATED] == outcomes["layout.toml", HEAD] == "faster"

    old, tuned = library(artifact), library(copy)
    assert [name for name, _ in tuned.records] == [HEAD, GATED] and tuned.parameters != old.parameters
    assert np.array_equal(logits(copy), logits(artifact))

    shutil.rmtree(folder)
    later = in_process("build", artifact, "--target", PROFILE.name, "-o", tmp_path / "later")
    assert "uses 2 tuning records" in later.stderr and library(tmp_path / "later") == tuned

    monkeypatch.setenv("TVMSTACK_RECORDS", str(tmp_path / "another machine"))
    assert "is tuned, and is kept" in in_process("build", copy, "--target", PROFILE.name).stderr
    assert library(copy) == tuned


def test_a_model_with_other_bits_is_turned_down(artifact, copy):
    (path,) = copy.glob("weights-*")
    arrays = load_file(path)
    name = next(name for name, array in arrays.items() if array.dtype == np.float32)
    save_file({**arrays, name: arrays[name] * np.float32(1.001)}, path)
    with pytest.raises(Rejected, match="other bits"):
        models.ModelPair((artifact, copy), ({}, {}), f"{PROFILE.name}:0", 1, 32)
