"""Keeping what a device found out."""

import dataclasses
import os

import pytest
from msgspec.structs import replace

from tvm_stack.artifact.manifest import FileRecord
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.autotune import record
from tvm_stack.autotune.record import DeviceRecord, Outcome, RecordStore
from tvm_stack.measure.subjects import Bucket
from tvm_stack.measure.verdict import Race, summarize, weighted_gain
from tvm_stack.runtime.devices import choose_device

RECORD = DeviceRecord("a processor", "timed", outcomes={"matrix": {"near": Outcome("passed", gain=0.1)}})


@pytest.fixture
def said():
    return []


@pytest.fixture
def store(artifact, said):
    manifest = read_manifest(artifact)
    return RecordStore(manifest, choose_device(manifest, "cpu"), said.append)


def test_a_record_is_for_one_device_library_set_of_weights_and_mode(artifact, store, monkeypatch):
    store.write("2-threads", RECORD)
    manifest = read_manifest(artifact)
    choice, other = choose_device(manifest, "cpu"), FileRecord(1, "0")

    def found(files=None, library=choice.library, mode="2-threads"):
        changed = replace(manifest, files=manifest.files | (files or {}))
        return RecordStore(changed, dataclasses.replace(choice, library=library), print).read(mode)

    sibling = next(each for each in manifest.libraries if each != choice.library)
    assert found() == found({sibling.file: other}) == RECORD
    assert found({choice.library.file: other}) is found({manifest.weight_files[0]: other}) is None
    assert found(library=sibling) is found(mode="3-threads") is None
    monkeypatch.setattr(record, "identity", lambda _: "another driver")
    assert found() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: data.replace(b"near", b"wide"),
        lambda _: b"\xff" * 99,
    ],
)
def test_a_damaged_record_is_named_and_replaced(store, said, damage):
    path = store.write("mode", RECORD)
    path.write_bytes(damage(path.read_bytes()))
    assert store.read("mode") is None and said == [
        f"The record {path} is damaged, so this device is checked again."
    ]
    assert store.write("mode", RECORD) == path and store.read("mode") == RECORD


def test_a_home_that_cannot_be_written_gives_way_to_a_private_folder(store, said, home, tmp_path):
    home.write_text("Even root can make no folder in a file.")
    with store.turn(True, print):
        path = store.write("mode", RECORD)
    assert path.parent.parent == tmp_path and path.parent.stat().st_mode & 0o077 == 0
    assert store.read("mode") == RECORD and store.modes() == ["mode"] and "XDG_CACHE_HOME" in said.pop()
    path.parent.chmod(0o777)  # anyone could now have written that a kernel passes
    assert store.read("mode") is None
    with store.turn(True, print):
        assert store.write("mode", RECORD) is None
    assert "nowhere to keep" in said.pop()


def test_the_oldest_records_go(store, monkeypatch):
    monkeypatch.setattr(record, "_MOST_RECORDS", 2)
    for age, mode in enumerate("abc"):
        os.utime(store.write(mode, RECORD), (age, age))
    assert store.modes() == ["b", "c"]


def test_a_machine_that_stays_busy_is_timed_ever_less_often(monkeypatch):
    now, kept, pauses = 1e9, DeviceRecord(""), []
    monkeypatch.setattr(record.time, "time", lambda: now)
    for _ in range(7):
        kept.settle(False)
        pauses.append(kept.retry_at - now)
    assert pauses == [0, 600, 2400, 9600, 38400, 86400, 86400] and not kept.due
    now -= 10  # the clock was set back
    assert kept.due
    kept.settle(True)
    assert not kept.due and not kept.tries


def test_what_counts_as_a_disturbance_and_as_a_gain():
    one, many = Bucket(1, 1), Bucket(16, 1)
    steady = Race({one: [(1.0, 0.8)] * 6, many: [(1.0, 1.1)] * 6}, 0.01)
    assert not steady.disturbed and steady._replace(waiting=0.3).disturbed
    assert Race({one: [(1.0, 1.0), *[(2.0, 1.7)] * 5]}, 0).disturbed
    timings = summarize(steady.samples(1))
    assert (
        weighted_gain(timings, {"1 row": 1, "16 rows": 1})
        > 0
        > weighted_gain(timings, {"1 row": 1, "16 rows": 9})
    )
    noisy = Race({one: [(1 / x**0.5, x**0.5) for x in (0.9, 1.08, 0.94, 1.1, 0.97, 0.98)]}, 0)
    assert weighted_gain(summarize(noisy.samples(1)), {"1 row": 1}) <= 0
