"""The search and its decisions, with a stand-in for the process that runs kernels."""

from types import SimpleNamespace

import pytest

import tvm_stack
from tests.command_line import in_process
from tests.tuning.helpers import GATED, HEAD, PROFILE, files_of
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.autotune.tune_options import parse_duration
from tvm_stack.kernels.cpu import schedule
from tvm_stack.measure.verdict import Rejected, judge, summarize
from tvm_stack.measure.worker import Worker
from tvm_stack.tuning import search, session

CHOICES = {schedule.MatmulSchedule: {"block_bytes": (111, 222), "prefetch_bytes": (333, 444)}}


class Machine:
    """For the head, 111 is faster throughout, and 333 is faster on the whole but slower at one row."""

    def __init__(self):
        self.now, self.checked, self.stop_after, self.model, self.lucky = 0.0, [], None, 0.9, False

    def ask(self, worker, method, *arguments, patience=None):
        self.now += 1
        return getattr(self, method)(worker.setting.subjects, *arguments)

    def survey(self, subjects, name):
        return dict.fromkeys(subjects[name].buckets, {HEAD: 1e-2}.get(name, 1e-4))

    def check(self, subjects, name, record, best, thorough):
        if len(self.checked) == self.stop_after:
            self.stop_after = None
            raise KeyboardInterrupt
        self.checked += [(name, record.key)] * (not thorough)
        if "222" in record.key:
            raise Rejected("crashed", "it fell over")

    def time(self, subjects, name, best, record, rounds):
        def seconds(each, rows):
            if name != HEAD or (self.lucky and rounds == search.FINAL_ROUNDS):
                return 1
            return (0.8 if "111" in each.key else 1) * (
                (1.1 if rows == 1 else 0.5) if "333" in each.key else 1
            )

        buckets = subjects[name].buckets
        return {str(b): [(seconds(best, b.rows), seconds(record, b.rows))] * rounds for b in buckets}

    def compare_models(self, subjects, folder, winners, prefill):
        if isinstance(self.model, Exception):
            raise self.model

    def time_models(self, subjects):
        return {"prefill": [(1, 0.9)], "decode": [(1, self.model)]}


@pytest.fixture
def machine(monkeypatch):
    machine, replace = Machine(), session.replace_libraries
    monkeypatch.setattr(Worker, "ask", lambda *given, **named: machine.ask(*given, **named))
    monkeypatch.setattr(schedule, "CHOICES", CHOICES)
    clock = SimpleNamespace(monotonic=lambda: machine.now)
    for module in (tvm_stack.api, session, search):
        monkeypatch.setattr(module, "time", clock)

    def without_compiling(artifact, manifest, backends, folder, *rest):
        replace(artifact, manifest, {}, folder, *rest)

    monkeypatch.setattr(session, "replace_libraries", without_compiling)
    return machine


def winners(report):
    return {kernel.name: kernel.winner for kernel in report.kernels if kernel.winner}


def test_it_resumes_after_ctrl_c_and_takes_nothing_that_loses_in_a_bucket(machine, copy, records):
    before, machine.stop_after = files_of(copy), 7
    stopped = in_process("tune", copy, "--budget", "1h")
    assert stopped.returncode == 130 and "goes on from here" in stopped.stderr and files_of(copy) == before
    (journal,) = records.glob("*/*.journal")
    journal.write_bytes(journal.read_bytes() + b'\n{"subject": "torn \xff')

    report = tvm_stack.tune(copy, "1h")
    assert len(set(machine.checked)) == len(machine.checked) == report.tried + 7
    assert report.changed and report.exhausted and report.resumed == 7
    assert winners(report) == {HEAD: "q8.block_bytes = 111"}
    assert report.kernels[0].name == HEAD and report.kernels[0].outcomes["crashed"]
    assert f"[tuned.{HEAD}]\nq8.block_bytes = 111\n" in journal.with_suffix(".toml").read_text()

    assert tvm_stack.tune(copy, "1h").tried == 0
    assert tvm_stack.tune(copy, "1h", threads=77).resumed == 0
    assert tvm_stack.tune(copy, "1h", restart=True).resumed == 0


def test_the_budget_holds_and_goes_by_share(machine, copy):
    report = tvm_stack.tune(copy, 70)
    assert report.changed and not report.exhausted and report.seconds <= 70
    tried = {kernel.name: sum(kernel.outcomes.values()) for kernel in report.kernels}
    assert tried[HEAD] > tried[GATED]
    short = tvm_stack.tune(copy, 1, restart=True)
    assert "No candidate was tried, for lack of time" in short.outcome and "of a budget of 1 s" in str(short)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"lucky": True}, "No candidate was faster"),
        ({"model": 1.05}, "5.0% more time in decode"),
        ({"model": Rejected("reordered", "other bits")}, "other bits"),
    ],
)
def test_the_artifact_stays_unless_the_last_checks_pass(machine, copy, records, fault, words):
    vars(machine).update(fault)
    before, report = files_of(copy), tvm_stack.tune(copy, "1h")
    assert words in report.outcome and not report.changed and files_of(copy) == before
    assert not list(records.glob("*/*.toml")) and not list(copy.parent.glob(".*"))


def test_with_no_winner_the_output_is_a_copy(machine, copy, tmp_path):
    machine.lucky = True
    tvm_stack.tune(copy, "1h", output=tmp_path / "out")
    assert open_artifact(tmp_path / "out") == open_artifact(copy)


def test_a_winner_from_a_file_goes_when_the_file_changes(machine, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "CHOICES", {})
    (folder := tmp_path / "candidates").mkdir()
    (folder / "bad.toml").write_text("[q8]\nvectors = 3")
    (folder / "gpu.toml").write_text("[q4]\nvectors = 4")
    (folder / "mine.toml").write_text("[q8]\r\nblock_bytes = 111\r\n", encoding="utf-16")
    report = tvm_stack.tune(copy, "1h", candidates=folder, output=tmp_path / "out")
    found = {(each.file, each.status) for each in report.files}
    assert {("bad.toml", "failed"), ("gpu.toml", "unused"), ("mine.toml", "faster")} <= found
    next((tmp_path / "records").glob("*/*.toml")).unlink()
    (folder / "mine.toml").write_text("[q8]\nblock_bytes = 555")
    assert not tvm_stack.tune(copy, "1h", candidates=folder).changed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--budget", "soon"], "not a length of time"),
        (["--budget", "0"], "not a length of time"),
        (["--candidates", "nowhere"], "no folder nowhere"),
        (["--candidates", "artifact/lib"], "no .py or .toml file"),
        (["--device", "cuda"], "no library for cuda"),
        (["--profile", "cuda"], "which cuda is not"),
        (["-o", "artifact/lib"], "is not an artifact"),
    ],
)
def test_bad_options(copy, arguments, words):
    done = in_process("tune", copy, *arguments, cwd=copy.parent)
    assert done.returncode == 1 and words in done.stderr


def test_a_library_of_other_kernels_is_refused(copy):
    manifest = copy / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"fingerprint"', '"unknown"'))
    with pytest.raises(tvm_stack.TvmStackError, match=f"tvmstack build .* --target {PROFILE.name}"):
        tvm_stack.tune(copy)


def test_durations():
    assert [parse_duration(x, "budget") for x in ("90", "1.5m", "5 min", "1h30m", 2)] == [
        90,
        90,
        300,
        5400,
        2,
    ]


def test_disturbed_rounds_decide_nothing():
    steady, disturbed = [(1.0, 0.9)] * 8, [(1.0, 3.0)] * 7
    assert judge(summarize({"1 row": steady + disturbed}))[0] == "faster"
    noisy = [(1.0, 1.0 + step / 50) for step in (-3, 2, -2, 3, 0, -1, 1, 0)]
    assert judge(summarize({"1 row": [(a / b**0.5, b**0.5) for a, b in noisy]}))[0] == "no gain"
