"""What keeps a start short and small. `benchmarks/start.py` measures it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tvm_stack.artifact.weight_files import WeightFiles
from tvm_stack.errors import ArtifactError
from tvm_stack.formats import ArrayType

IMPORT = """
import sys
sys.modules["torch"] = None
from tvm_ffi import core
del sys.modules["torch"]
look_up, found = core._object_type_key_to_index, []
core._object_type_key_to_index = counted = lambda key: found.append(look_up(key)) or found[-1]

from tvm_stack.support.tvm_import import import_tvm
import_tvm()
import tvm
assert core._object_type_key_to_index is counted and "torch" not in sys.modules
assert type(tvm.runtime.empty((1,), "int8")) is tvm.runtime.Tensor
print(len(found), found.count(None))
"""


def test_tvm_is_imported_without_torch_and_without_a_failed_lookup():
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1"}
    lookups, misses = subprocess.check_output([sys.executable, "-c", IMPORT], env=environment).split()
    assert int(lookups) > 0 and int(misses) == 0


@pytest.fixture
def stored(tmp_path):
    values = np.random.default_rng(0).uniform(0, 100, (3, 5))
    kinds = [np.int8, np.uint8, np.float16, np.float32, ml_dtypes.bfloat16]
    arrays = {np.dtype(kind).name: values.astype(kind) for kind in kinds}
    save_file(arrays, tmp_path / "a.safetensors", metadata={"note": "text"})
    return arrays, tmp_path, SimpleNamespace(weight_files=["a.safetensors"])


def test_stored_arrays_are_read_as_safetensors_wrote_them(stored):
    arrays, folder, manifest = stored
    with WeightFiles(folder, manifest) as files:
        for name, array in arrays.items():
            files.read(name, ArrayType((3, 5), name), out := np.empty_like(array))
            assert out.tobytes() == array.tobytes()


def test_an_array_that_is_absent_of_another_type_or_cut_short_is_refused(stored):
    _, folder, manifest = stored
    out = np.empty((3, 5), np.int8)
    with WeightFiles(folder, manifest) as files:
        for name, shape, found in [
            ("x", (3, 5), "absent"),
            ("int8", (5, 3), "3, 5"),
            ("uint8", (3, 5), "uint8"),
        ]:
            with pytest.raises(ArtifactError, match=f"{found}.*, and the manifest says int8"):
                files.read(name, ArrayType(shape, "int8"), out)
        os.truncate(folder / "a.safetensors", 20)
        with pytest.raises(ArtifactError, match="cut short"):
            files.read("int8", ArrayType((3, 5), "int8"), out)
    with pytest.raises(ArtifactError, match="cannot be read"):
        WeightFiles(folder, manifest)


def test_the_command_line_and_the_server_load_neither_tvm_nor_torch():
    script = "import sys, tvm_stack.cli.main, tvm_stack.server.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"tvm", "tvm_ffi", "torch", "transformers", "cryptography"} & set(loaded)
