"""Build GPU kernels for CUDA, to run them on the emulator or to read the binaries."""

import copy
import functools
import re
import tempfile
from pathlib import Path

import tvm
from msgspec.structs import replace

from tests.conformance.specs import make_kernel
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.cuda.backend import CudaBackend
from tvm_stack.compiler.functions import compile_functions

HOPPER, SHIPPED, TURING = resolve_target("cuda")
PROFILES = {
    "ordinary": replace(SHIPPED, cubins=(80,)),
    "small": replace(TURING, cubins=(80,), ptx=80, shared_memory_bytes=16384, max_threads_per_block=96),
}
# The emulator runs the PTX, and assembling that takes longer than making it.
PTX_ONLY = replace(PROFILES["ordinary"], cubins=())
FOLDING = "fold = { norm_tokens = 4, attention_tokens = 8 }\n"


def eager(profile):
    """With a schedule that takes large tiles, splits keys and folds launches, even for small inputs."""
    text = FOLDING + Path(profile.schedule).read_text()
    for key, value in {"busy_blocks": 1, "least_bytes": 1}.items():
        text, found = re.subn(rf"(?m)^{key} = \d+", f"{key} = {value}", text)
        assert bool(found) == (f"{key} =" in text)  # a schedule for cooperative matrices has no tensor tiles
    text = text.replace("\n[warpgroup]\n", "\n[warpgroup]\nfp8_tokens = 32\n")  # for ops that allow it
    path = Path(_FOLDER.name, f"{profile.name}.toml")
    path.write_text(text)
    return replace(profile, schedule=str(path))


_FOLDER = tempfile.TemporaryDirectory(prefix="schedules-")
EAGER = {name: eager(profile) for name, profile in PROFILES.items()}  # the conformance suite's
EAGER["dot"] = replace(EAGER["small"], int8_dot=True)  # so that the emulator checks those kernels for races
EAGER["sm90"] = eager(HOPPER)


@functools.cache
def backend(profile):
    return CudaBackend(PROFILES[profile])


@functools.cache
def ptx_backend():
    return CudaBackend(PTX_ONLY)


def export(cuda, specs, folder):
    """Compiles {name: (template, spec)} into folder/library.so, and dumps the code beside it."""
    functions = {
        name: make_kernel(cuda.templates, template, spec) for name, (template, spec) in specs.items()
    }
    return export_functions(cuda, functions, folder)


def export_functions(cuda, functions, folder):
    quick = copy.copy(cuda)
    # The host's code only checks arguments and launches. Builds of whole models optimize it.
    quick.target = cuda.target.with_host(tvm.target.Target({**cuda.target.host.export(), "opt-level": 0}))
    compile_functions(quick, functions, folder / "library.so", folder)
    return folder / "library.so"


def norm_kernels(names):
    """Those that apply the norm after a matmul. Each is the last kernel of its function."""
    ordered = sorted((name for name in names if "_norm_kernel" in name), key=lambda name: (len(name), name))
    return set({name.partition("_kernel")[0]: name for name in ordered}.values())


def resources(folder):
    """From ptxas' log: each kernel's bytes of shared memory, and of local memory (its stack, with spills)."""
    found = {}
    for entry in (folder / "ptxas-sm_80.log").read_text().split("Compiling entry function '")[1:]:
        shared = re.search(r"(\d+) bytes smem", entry)
        found[entry.partition("'")[0]] = {
            "shared": int(shared[1]) if shared else 0,
            "local": int(re.search(r"(\d+) bytes stack frame", entry)[1]),
        }
    return found
