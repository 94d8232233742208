"""The runtime's CUDA queue on the emulator's streams, with each mistake of ordering planted."""

import pytest

from tests.emulator.process import emulate
from tests.emulator.raw import PROFILE, fatbin_of
from tools.emulator import streams

ADD = 'extern "C" __global__ void add(int* number, int amount) { *number += amount; }'


def run(scenario, *arguments):
    return emulate(PROFILE, streams.run, fatbin_of(ADD), scenario, *arguments)


@pytest.mark.parametrize(
    ("waits", "result"),
    [((True, True), 11), ((False, True), 21), ((True, False), -1)],
    ids=["right", "rewritten early", "read early"],
)
def test_a_missing_wait_on_pinned_memory_gives_a_wrong_result(waits, result):
    assert run(streams.round_trip, *waits) == result


def test_neither_an_event_nor_the_default_stream_waits_for_later_work():
    assert run(streams.work_after_an_event) == (1, 2)


def test_a_capture_runs_nothing_and_freezes_the_arguments():
    assert run(streams.replay, False) == [0, 1]


def test_a_graph_faults_on_memory_that_has_been_freed():
    with pytest.raises(RuntimeError, match=r"cudaStreamSynchronize.*out-of-bounds global read"):
        run(streams.replay, True)


@pytest.mark.parametrize("call", ["cudaMalloc", "synchronizing", "cudaEventSynchronize", "cudaGraphLaunch"])
def test_an_illegal_call_spoils_the_capture_and_not_the_stream(call):
    (refusal, ending, raised), value = run(streams.illegal_capture, call)
    assert f"{call} is not permitted" in refusal and f"{call} is not permitted" in raised
    assert "invalidated" in ending and value == 1
