"""Shortcuts through LLVM, for the libraries that a test builds in its own process.

Tiny language models have most of their CPU kernels in common, so each becomes an object file that is kept.
The self-test's references are not optimized, nor is a GPU library's host code, which only launches.
The graphs that a build interprets are linked, since TVM's JIT would optimize their machine code.
"""

import contextlib
import functools
import importlib
import tempfile
import threading
from pathlib import Path
from unittest import mock

import tvm
import tvm_ffi

from tvm_stack.backends.kernel_cache import cached
from tvm_stack.backends.link import link
from tvm_stack.backends.object_files import export_module
from tvm_stack.compiler.library import LanguageLibrary, LoweredLibrary
from tvm_stack.quant import interpreter

_BUILD = importlib.import_module("tvm.tirx.build")
_usual_build, _usual_generate = tvm.tirx.build, _BUILD.tir_to_runtime
_usual_compiled = interpreter._compiled
_libraries = tempfile.TemporaryDirectory(prefix="graphs-")
_thread = threading.local()  # `library`: the one that it compiles
_objects = {}  # by function, as it was before TIR's passes


@contextlib.contextmanager
def quick_builds():
    with contextlib.ExitStack() as stack:
        stack.enter_context(_building_by(_build, _generate, _linked))
        stack.enter_context(mock.patch.object(LoweredLibrary, "compile", _noting(LoweredLibrary.compile)))
        yield


def as_shipped():
    """Within it, builds take no shortcut."""
    return _building_by(_usual_build, _usual_generate, _usual_compiled)


def lowering_anew():
    """As in a new process. A function that was kept may have other names for its variables."""
    return mock.patch.dict(_objects, clear=True)


@contextlib.contextmanager
def _building_by(build, generate, compiled):
    with (
        mock.patch.object(tvm.tirx, "build", build),
        mock.patch.object(_BUILD, "tir_to_runtime", generate),
        mock.patch.object(interpreter, "_compiled", compiled),
    ):
        yield


@functools.lru_cache(maxsize=1)
def _linked(mod, opt_level):
    executable = _usual_compiled(mod, opt_level)
    if opt_level:
        return executable
    export_module(executable.mod, path := Path(tempfile.mkdtemp(dir=_libraries.name), "graph.so"), link)
    return tvm.runtime.load_module(str(path))


def _noting(compile):
    @functools.wraps(compile)
    def noted(library, *arguments):
        with mock.patch.object(_thread, "library", library, create=True):
            return compile(library, *arguments)

    return noted


def _goes_by_function(target):
    library = getattr(_thread, "library", None)
    # A dump shows the code of one module.
    return isinstance(library, LanguageLibrary) and not library._passes.dump and target.kind.name == "llvm"


def _build(mod, target=None, pipeline="default"):
    if not _goes_by_function(target):
        return _usual_build(mod, target, pipeline)
    if "opt-level" in target.attrs:  # the self-test's references
        target = _unoptimized(target)
    whole = _usual_generate(tvm.IRModule({}, attrs=mod.attrs), {}, target)
    for name, function in mod.functions_items():
        alone = tvm.IRModule({name: function}, attrs=mod.attrs)
        key = str(target), pipeline, name.name_hint, tvm_ffi.StructuralKey(alone)
        if key not in _objects:
            with mock.patch.object(_thread, "wants_object", True, create=True):
                _objects[key] = _usual_build(alone, target, pipeline)
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            Path(file.name).write_bytes(_objects[key])
            whole.import_module(tvm.runtime.load_static_library(file.name, []))
    return whole


def _generate(host, devices, target):
    if getattr(_thread, "wants_object", False):
        return _object(host, target)
    if getattr(_thread, "library", None) and any(device.functions for device in devices.values()):
        target = _unoptimized(target)
    return _usual_generate(host, devices, target)


def _unoptimized(target):
    return tvm.target.Target({**target.export(), "opt-level": 0})


def _object(mod, target):
    """Through the kernel cache, which the processes of a run share."""

    def make():
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            _usual_generate(mod, {}, target).write_to_file(file.name)
            return {"object": Path(file.name).read_bytes()}

    return cached([tvm.__version__, str(target), tvm.ir.save_json(mod)], make)["object"]
