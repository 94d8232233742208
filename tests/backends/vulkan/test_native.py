"""Compiling the runtime, and the device module, on a machine with no device."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tvm  # noqa: F401  (the runtimes link to it)

from tests.backends.vulkan import tools
from tests.backends.vulkan.child import runtime
from tvm_stack.backends import native
from tvm_stack.backends.vulkan import module as vulkan_module
from tvm_stack.errors import BuildError

_EXPORT = 'extern "C" __attribute__((visibility("default")))'


def test_the_runtime_needs_only_old_libraries_and_names_no_build_folder():
    library = runtime().read_bytes()
    assert (3, 4) <= native.newest_version(library, "GLIBCXX") <= (3, 4, 25)
    assert native.oldest_glibc(runtime()) == "2.30"
    assert os.fsencode(native.SOURCES) not in library and os.fsencode(sys.prefix) not in library


def test_a_library_is_compiled_once_for_its_content(tmp_path):
    source = tmp_path / "answer.cc"
    source.write_text(f"{_EXPORT} int tvmstack_answer() {{ return 1; }}")
    with mock.patch.object(native, "_compile", wraps=native._compile) as compiled:
        with ThreadPoolExecutor(4) as pool:
            (first,) = set(pool.map(native.compile_runtime, [tmp_path] * 4))
        first.unlink()  # as in another process
        assert ctypes.CDLL(native.compile_runtime(tmp_path)).tvmstack_answer() == 1
        assert compiled.call_count == 1
    source.write_text("wrong")
    with pytest.raises(BuildError, match=r"(?s)cannot compile the device runtime.*answer\.cc"):
        native.compile_runtime(tmp_path)


def test_a_library_that_needs_a_new_libstdcxx_carries_it(tmp_path):
    (tmp_path / "new.cc").write_text(
        f"""#include <filesystem>
        {_EXPORT} int tvmstack_exists(const char* path) {{ return std::filesystem::exists(path); }}"""
    )
    path = native.compile_runtime(tmp_path)
    assert native.newest_version(path.read_bytes(), "GLIBCXX") == ()
    exists = ctypes.CDLL(path).tvmstack_exists
    assert [exists(os.fsencode(tmp_path / name)) for name in ("new.cc", "old.cc")] == [1, 0]


@pytest.mark.parametrize(
    ("header", "found"),
    [("#include <absent.h>", "there are none here"), ("#define VK_VERSION_1_2 1", "those here are for 1.2")],
)
def test_missing_or_old_headers_give_the_install_command(tmp_path, monkeypatch, header, found):
    (tmp_path / "include" / "vulkan").mkdir(parents=True)
    (tmp_path / "include" / "vulkan" / "vulkan_core.h").write_text(header)
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path))
    with pytest.raises(BuildError, match=f"{found}.*apt-get install libvulkan-dev"):
        vulkan_module.runtime_library()


def test_too_many_arguments_are_refused_at_build_time():
    shader = vulkan_module.Shader("wide", b"", ("int32", "buffer") * 65, frozenset(), (1, 1, 1))
    with pytest.raises(BuildError, match="wide has 1040 bytes of arguments"):
        vulkan_module.serialize([shader])


_BUILD = """
from tvm_stack.support.tvm_import import import_tvm
import_tvm()
from tvm_stack.backends.vulkan.module import Shader, device_module
module = device_module([Shader("one", b"code", ("buffer",), frozenset(), (1, 1, 1))])
print(module.kind, module.implements_function("one"), "libvulkan" in open("/proc/self/maps").read())
"""


def test_making_a_module_opens_no_loader():
    runtime()
    command = [sys.executable, "-c", _BUILD]
    done = subprocess.run(command, env=tools.environment(), capture_output=True, text=True, check=True)
    assert done.stdout == "vulkan True False\n"
