"""The shared memory of ranks, with a thread for each rank."""

import functools
import platform
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm

from tvm_stack.backends.cpu.assembly import assembled
from tvm_stack.backends.link import link
from tvm_stack.backends.object_files import export_module
from tvm_stack.runtime.parallel.board import Board, board_file
from tvm_stack.runtime.parallel.place import Place


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("board") / "all_reduce.so"
    export_module(assembled("all_reduce", platform.machine()), path, link)
    return tvm.runtime.load_module(str(path))


def boards(library, ranks, crowded=False):
    with board_file(ranks) as file:
        return [Board(Place(rank, ranks, rank, ranks, None), file, library, crowded) for rank in range(ranks)]


@pytest.mark.parametrize(("ranks", "crowded"), [(2, False), (3, False), (5, True)])
def test_every_rank_gets_the_sum_in_the_order_of_the_ranks(library, ranks, crowded):
    rng = np.random.default_rng(ranks)
    shapes = [(), (0, 4), (1, 3, 5), (2**15,), (7, 14_043), *((count, 9) for count in range(1, 200))]
    terms = [rng.standard_normal((ranks, *shape), np.float32) for shape in shapes]
    message = rng.integers(-(2**31), 2**31, 2**15 * ranks + 5, np.int32)

    def take_part(rank, board):
        sums, numbers = [], np.zeros_like(message) if rank else message
        for index, term in enumerate(terms):
            own, out = tvm.runtime.tensor(term[rank, ...]), tvm.runtime.empty(term.shape[1:], "float32")
            board.all_reduce(own, *[own] * (index % 2), out)  # what lies between only orders the calls
            sums.append(out.numpy())
            if index % 50 == 0:
                board.broadcast(numbers)
        return sums, numbers

    with ThreadPoolExecutor(ranks) as pool:
        for sums, numbers in pool.map(take_part, range(ranks), boards(library, ranks, crowded)):
            np.testing.assert_array_equal(numbers, message)
            for found, term in zip(sums, terms, strict=True):
                np.testing.assert_array_equal(found, functools.reduce(np.add, term))


def test_a_waiting_rank_sleeps_until_it_is_abandoned(library):
    board, term = boards(library, 2)[0], tvm.runtime.tensor(np.ones(3, np.float32))

    def wait():
        start = time.thread_time()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="a rank is lost"):
                board.all_reduce(term, term)
        return time.thread_time() - start

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait)
        assert not futures.wait([waiting], timeout=0.5).done
        board.abandon()
        assert waiting.result() < 0.25  # seconds of CPU time


def test_the_memory_has_no_name_and_is_private():
    with board_file(2) as file:
        status = Path(file).stat()
        assert (status.st_nlink, status.st_mode & 0o777) == (0, 0o600)
