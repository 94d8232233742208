"""A site, and a pytest plugin, that runs no kernel. It lists what each test needs, for the GPU kit.

Its results are zeros, so it turns the tests' checks off. It needs `--assert=plain`.
"""

import ast
import pickle
from importlib.machinery import SourceFileLoader
from pathlib import Path

import numpy as np

from benchmarks.gpu_kit.contents import kernel_key
from tests.conformance import generate, on_cuda

CPUS = []
PROFILES = list(on_cuda.PROFILES)  # the kit's only kind of GPU
_found = {
    name: {"profile": profile, "functions": {}, "answers": {}, "tests": []}
    for name, profile in on_cuda.PROFILES.items()
}
_used = []  # profiles, by the current test
params = generate.params


def ask(profile, question, spec):
    return _found[profile]["answers"].setdefault(
        kernel_key(question, spec), generate.answer(profile, question, spec)
    )


def run(profile, template, spec, arguments, twice):
    _used.append(profile)
    _found[profile]["functions"][kernel_key(template, spec)] = generate.function(profile, template, spec)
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
        _found[(_used or PROFILES)[0]]["tests"].append(report.nodeid)
    _used.clear()


def pytest_unconfigure(config):
    config.getoption("survey").write_bytes(pickle.dumps(_found))
