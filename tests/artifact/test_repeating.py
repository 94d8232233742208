"""The same inputs give the same bytes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import tvm

import tvm_stack
from tests.artifact.test_writing import contents
from tests.frontend.onnx.graphs import Graph
from tests.quick_builds import lowering_anew
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.compiler.library import make_backend
from tvm_stack.compiler.tensor.library import TensorLibrary
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.formats import FORMATS
from tvm_stack.frontend.threads import one_thread
from tvm_stack.quant import feedback, products

PROGRAM = """
import gc, os, sys
gc.disable()
from tests.artifact.test_repeating import build_both
from tests.quick_builds import quick_builds
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
with quick_builds():
    build_both(*sys.argv[1:], "elsewhere")
os._exit(0)
"""


def build_both(checkpoint, onnx, folder):
    tvm_stack.build(checkpoint, "cpu-portable", "q4", output=Path(folder, "language"), variants="few")
    tvm_stack.build(onnx, ["cpu-portable", "cuda-sm80"], output=Path(folder, "tensor"), variants="few")


def test_another_process_builds_the_same_bytes(llama, tmp_path):
    graph = Graph()  # TVM would order the sizes that it takes, and their formulas, by address
    joined = graph.Concat(graph.input("x", "n", "t", 8), graph.input("z", "n", "u", 8), axis=1)
    graph.output(y=graph.MatMul(graph.Softmax(joined, axis=1), graph.normal(8, 8)))
    sources = llama[1], graph.save(tmp_path)
    with lowering_anew():
        build_both(*sources, tmp_path / "here")
    env = dict.fromkeys(("PYTHONHASHSEED", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "3")
    env |= {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2]), "TZ": "Asia/Tokyo"}
    subprocess.run([sys.executable, "-c", PROGRAM, *sources], cwd=tmp_path, env=os.environ | env, check=True)
    ours, theirs = contents(tmp_path / "here"), contents(tmp_path / "elsewhere")
    assert ours.keys() == theirs.keys() and [name for name in ours if ours[name] != theirs[name]] == []

    # Two processes may agree by chance. Each of these modules stays, so the next has other addresses.
    (profile,), text = resolve_target("cpu-portable"), ours[Path("tensor/graph.json")].decode()
    backend = make_backend(profile)
    settings = profile, backend, None, TunedTemplates(profile, backend.templates, {}), "none"
    lowered = [TensorLibrary(tvm.ir.load_json(text), *settings) for _ in range(5)]
    assert len({tvm.ir.save_json(library._module) for library in lowered}) == 1


def test_calibration_does_not_depend_on_the_cores(monkeypatch):
    random, usual, results = np.random.default_rng(0), torch.get_num_threads(), []
    x, values = (torch.from_numpy(random.standard_normal(s, np.float32)) for s in ((700, 300), (450, 300)))
    for cores in (1, 3):
        monkeypatch.setattr(products, "usable_cores", lambda cores=cores: cores)
        products._pool.cache_clear()
        torch.set_num_threads(cores)
        with one_thread():
            y = products.product(x, values.T)
            arrays = feedback.round_with_feedback(values, x, y / 10, FORMATS["q4"])
            hessian = feedback._lower_gram(x).tril()
            wide = products.wide_product(x, values)
        assert torch.get_num_threads() == cores
        results.append([np.asarray(array).tobytes() for array in (y, hessian, wide, *arrays)])
    torch.set_num_threads(usual)
    products._pool.cache_clear()
    assert results[0] == results[1]
    exact = x.numpy().astype(np.float64) @ values.numpy().T
    np.testing.assert_allclose(y, exact, atol=1e-3)
    np.testing.assert_allclose(hessian, np.tril(x.double().T @ x.double()), atol=1e-2)
    np.testing.assert_allclose(wide, exact, rtol=1e-7)
