"""A site, and a pytest plugin, that runs no kernel. It lists what each test needs, for the GPU kit.

Its results are zeros, so it turns the tests' checks off. It needs `--assert=plain`.
"""

import ast
import importlib
import os
import pickle
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np

from benchmarks.gpu_kit.contents import PROFILES_VARIABLE, kernel_key
from tests.backends.cuda.harness import eager
from tests.conformance import generate
from tvm_stack.artifact.profiles import GpuProfile
from tvm_stack.compiler.library import make_backend


def _machine(profile):
    """In place of CI's: a shipped profile, which runs every test that its kind of GPU can."""
    usual = importlib.import_module(f"tests.conformance.on_{profile.__struct_config__.tag}")
    return SimpleNamespace(
        PROFILES={profile.name: eager(profile)},
        COMPLETE=[profile.name],
        WIDE_OFFSETS=usual.WIDE_OFFSETS,
        backend=make_backend,
    )


generate._MACHINES = list(
    map(_machine, msgspec.json.decode(os.environ[PROFILES_VARIABLE], type=list[GpuProfile]))
)
generate.PROFILES = {name: each for machine in generate._MACHINES for name, each in machine.PROFILES.items()}
CPUS = []
PROFILES = list(generate.PROFILES)
_found = {name: {"functions": {}, "answers": {}, "tests": []} for name in PROFILES}
_used = set()  # profiles, by the current test


def _meant(profile):
    """A test that names a profile of its own may run on any."""
    return [profile] if profile in PROFILES else PROFILES


def ask(profile, question, spec):
    key = kernel_key(question, spec)
    for name in _meant(profile):
        _found[name]["answers"][key] = generate.answer(name, question, spec)
    return _found[name]["answers"][key]


def params(profile, template, spec):
    return generate.params(_meant(profile)[0], template, spec)


def run(profile, template, spec, arguments, twice):
    for name in _meant(profile):
        _used.add(name)
        _found[name]["functions"][kernel_key(template, spec)] = generate.function(name, template, spec)
    return np.zeros(arguments[-1].shape, arguments[-1].dtype)


def keep(profile, rows, first_row):
    return None


def pytest_addoption(parser):
    parser.addoption("--survey", type=Path, help="the file to write")


class _Unchecked(ast.NodeTransformer):
    def visit_Assert(self, node):
        """The condition still runs, since it may call a kernel."""
        return ast.copy_location(ast.Expr(node.test), node)


def pytest_configure():
    usual = SourceFileLoader.get_code

    def get_code(loader, name):
        path = Path(loader.path)
        if path.parent != Path(__file__).parent:
            return usual(loader, name)
        return compile(_Unchecked().visit(ast.parse(path.read_bytes())), loader.path, "exec")

    SourceFileLoader.get_code = get_code
    for name in dir(np.testing):
        if name.startswith("assert_"):
            setattr(np.testing, name, lambda *_, **__: None)


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        for name in _used or PROFILES:
            _found[name]["tests"].append(report.nodeid)
    _used.clear()


def pytest_unconfigure(config):
    config.getoption("survey").write_bytes(pickle.dumps(_found))
