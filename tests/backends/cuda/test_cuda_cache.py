import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tvm_stack.backends import kernel_cache
from tvm_stack.backends.cuda.nvrtc import Toolchain

SOURCE = 'extern "C" __global__ void kernel(int* out) { *out = 7; }'


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tvmstack" / "kernels"


@pytest.fixture
def compiled(monkeypatch):
    """The chips that NVRTC really ran for."""
    calls, real = [], Toolchain._run
    monkeypatch.setattr(Toolchain, "_run", lambda *args: calls.append(args[2]) or real(*args))
    return calls


def test_only_what_is_new_is_compiled(compiled):
    first = Toolchain().compile(SOURCE, [80], 80)
    assert Toolchain().compile(SOURCE, [80], 80) == first and "registers" in first.logs[80]
    Toolchain().compile(SOURCE, [80, 86], 80)
    assert Toolchain().compile(SOURCE.replace("7", "8"), [80], 80).fatbin != first.fatbin
    assert compiled == ["sm_80", "sm_86", "sm_80"]


def test_a_changed_header_or_compiler_is_noticed(compiled, monkeypatch, tmp_path):
    def build(value):
        if value:
            (tmp_path / "include").mkdir(exist_ok=True)
            (tmp_path / "include" / "value.h").write_text(f"#define VALUE {value}\n")
        toolchain = Toolchain()
        toolchain._includes.append(tmp_path / "include")
        return toolchain.compile('#include "value.h"\n' + SOURCE.replace("7", "VALUE"), [80], 80).ptx

    assert "12345" in build(12345) and "654321" in build(654321)
    assert "654321" in build(None) and len(compiled) == 2
    monkeypatch.setattr(Toolchain, "version", 13990)
    assert "654321" in build(None) and len(compiled) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_entry_is_compiled_again(compiled, folder, damage):
    first = Toolchain().compile(SOURCE, [80], 80)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert Toolchain().compile(SOURCE, [80], 80).ptx == first.ptx
    assert Toolchain().compile(SOURCE, [80], 80).ptx == first.ptx and len(compiled) == 2


def test_an_unwritable_cache_only_warns(tmp_path):
    (tmp_path / "cache").touch()  # permissions would not stop root
    with pytest.warns(UserWarning, match="cannot be kept.*XDG_CACHE_HOME"):
        assert ".entry kernel" in Toolchain().compile(SOURCE, [80], 80).ptx


@pytest.mark.filterwarnings("error")
def test_writers_at_once_leave_one_whole_entry(folder):
    parts = {"code": bytes(1 << 20)}
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: kernel_cache.cached(["key"], lambda: parts) == parts, range(32)))
    assert len(list(folder.iterdir())) == 1


def test_what_was_used_longest_ago_goes_first(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MOST_BYTES", 2500)
    made = []

    def get(key):
        kernel_cache.cached([key], lambda: made.append(key) or {"code": bytes(1000)})
        for entry in folder.iterdir():  # a file system's clock may be coarse
            os.utime(entry, (0, entry.stat().st_mtime - 10))

    for key in "abacab":
        get(key)
    assert made == list("abcb")
