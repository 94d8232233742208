"""Builds that many tests share. A test that damages one copies it first."""

import gc
import os
from pathlib import Path

import pytest

from tests.conformance.rotation import describe, out_of_turn, seed
from tests.shared import RUN_VARIABLE, made_once

# Idle threads spin, and take the cores from the other test process. Libraries read these as they load.
for variable, value in {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TVM_THREAD_POOL_SPIN_COUNT": "0",
}.items():
    os.environ.setdefault(variable, value)

# For the processes that this one starts. Compilers allocate without pause, and run about 5% faster so.
_MALLOC = "hugetlb=1 tcache_count=2000 top_pad=16777216 mmap_threshold=33554432 trim_threshold=268435456"
os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{each}" for each in _MALLOC.split()))

# torch and Transformers leave a million objects for each collection to walk, so those are set aside below.
gc.set_threshold(20_000)
gc.disable()

# A parallel run hands out whole files in this order, so that its processes end together. The first compiles
# the emulator and the device runtimes, while the second needs neither.
FIRST = (
    "tests/conformance/test_attention.py",
    "tests/test_real_model.py",
    "tests/backends/rocm/test_assembly.py",
    "tests/backends/vulkan/test_models.py",
    "tests/conformance/",
    "tests/test_",
    "tests/gpu_kit/",
)
LAST = ("tests/engine/", "tests/server/")


def pytest_configure():
    seed()  # before the workers of a parallel run start


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(describe())


def pytest_collection_modifyitems(config, items):
    def rank(item):
        if item.nodeid.startswith(LAST):
            return len(FIRST) + 1
        return next((i for i, start in enumerate(FIRST) if item.nodeid.startswith(start)), len(FIRST))

    if others := set(out_of_turn(items)):
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Ours alone moves. Hugging Face's and pip's follow XDG_CACHE_HOME too, so they are pinned first.

    TVMSTACK_TEST_CACHE names a folder in which compiled code outlasts the run.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        for variable, name in (("HF_HOME", "huggingface"), ("PIP_CACHE_DIR", "pip")):
            patch.setenv(variable, os.environ.get(variable, str(usual / name)))
        base = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:  # a parallel run's processes share their compiled code
            base = base.parent
        cache = Path(os.environ.get("TVMSTACK_TEST_CACHE") or base / "cache").absolute()
        cache.mkdir(parents=True, exist_ok=True)
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setenv(RUN_VARIABLE, str(base))
        patch.delenv("TVMSTACK_RECORDS", raising=False)  # a user's own tuning
        patch.setenv("TVMSTACK_AUTOTUNE", "off")  # timings mean nothing beside another test
        yield


@pytest.fixture(scope="session", autouse=True)
def shortcuts():
    from tests.quick_builds import quick_builds
    from tests.quick_loads import quick_loads

    with quick_builds(), quick_loads():
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with tied embeddings, and its checkpoint in three or more shards."""
    from tests.models import save, tiny_model

    model = tiny_model(tie_word_embeddings=True)
    return model, save(model, tmp_path_factory.mktemp("tiny llama"), max_shard_size="150kB")


@pytest.fixture(scope="session")
def artifact(llama):
    """That model at q8 for every CPU variant. Its dump is in the folder `dump` beside it."""
    import tvm_stack
    from tests.dumps import passes_only_in

    def build(folder):
        with passes_only_in("graph", "cpu-portable"):
            tvm_stack.build(llama[1], "cpu", output=folder / "artifact", dump=folder / "dump")

    return made_once("built", build) / "artifact"
