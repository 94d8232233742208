"""A model built for the boards, run from its aarch64 bundle under qemu-user. `make test-arm` runs this file.

It takes minutes and an arm64 system of its own, so its name keeps it out of `make test`.
"""

import json
import subprocess

import pytest
import tokenizers
import transformers

import tvm_stack
from tests import mock_driver
from tests.backends.cpu import arm_system
from tests.backends.cpu.test_boards import device_code
from tests.backends.vulkan import building
from tests.models import SIZES, expected_logits, save, tiny_model
from tvm_stack.artifact.profiles import data_folder
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.backends.link import find_compiler

PROMPT, COUNT = [5, 17, 3, 200, 41, 99, 8], 12


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def answer(model):
    tokens = list(PROMPT)
    for _ in range(COUNT):
        tokens.append(int(expected_logits(model, tokens)[-1].argmax()))
    assert len(set(tokens[len(PROMPT) :])) > COUNT // 2
    return tokens[len(PROMPT) :]


@pytest.fixture(scope="module")
def built(model, tmp_path_factory):
    """At f32, so that the tokens must be those of Transformers. Each token's text is its id."""
    folder = tmp_path_factory.mktemp("boards")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(token): token for token in range(SIZES["vocab_size"])}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    source = save(model, folder / "source")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    own = folder / "amd-on-arm.toml"
    own.write_text((data_folder("targets") / "rocm-gfx1030.toml").read_text() + 'machine = "aarch64"\n')
    targets = ["raspberry-pi-5", "jetson-orin", own, "cpu-portable", "cuda-orin", "vulkan-dot"]
    with building.with_tools():
        return tvm_stack.build(source, targets, quant="f32", output=folder / "artifact")


@pytest.fixture(scope="module")
def bundle(built):
    folder = built.with_name("bundle")
    return tvm_stack.bundle(built, folder, platform="linux-aarch64", python=arm_system.PYTHON_VERSION)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The folder of an Orin's NVIDIA driver, which answers queries and runs nothing."""
    folder = tmp_path_factory.mktemp("driver")
    command = [find_compiler("aarch64"), "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=mock_driver.SOURCE, text=True, check=True)
    return folder


def generate(bundle, *options, **variables):
    settings = "--raw", "--temperature", 0, "--max-tokens", COUNT, "--threads", 2, "--max-context", 64
    prompt = " ".join(map(str, PROMPT))
    done = arm_system.python("-I", "-S", bundle / "tvmstack", "run", prompt, *settings, *options, **variables)
    assert done.returncode == 0, done.stderr
    return list(map(int, done.stdout.split())), done.stderr


def test_a_raspberry_pi_5_gives_the_tokens_of_transformers(bundle, answer):
    tokens, said = generate(bundle)
    assert tokens == answer and "Running cpu-neon-dot" in said


def test_this_machine_takes_its_own_library_from_the_same_artifact(built, answer):
    with tvm_stack.load(built, "cpu") as loaded:
        assert loaded.complete(PROMPT, max_tokens=COUNT, temperature=0).token_ids == answer


def test_an_orin_on_jetpack_6_says_why_it_leaves_cuda(bundle, answer, driver):
    tokens, said = generate(bundle, LD_LIBRARY_PATH=str(driver), MOCK_CHIP="87", MOCK_VERSION="12060")
    assert tokens == answer and "Running cpu-neon-dot" in said
    assert "Passed over jetson-orin-cuda: The NVIDIA driver supports CUDA 12.6" in said


def test_the_orins_vulkan_library_gives_those_tokens_on_lavapipe(bundle, answer):
    tokens, said = generate(bundle, "--device", "jetson-orin-vulkan", **arm_system.LAVAPIPE)
    assert tokens == answer and "Running jetson-orin-vulkan on vulkan:0" in said


@pytest.mark.parametrize(
    ("crossed", "usual"), [("jetson-orin-cuda", "cuda-orin"), ("jetson-orin-vulkan", "vulkan-dot")]
)
def test_the_host_changes_no_byte_of_device_code(built, crossed, usual):
    files = {library.target: built / library.file for library in read_manifest(built).libraries}
    assert device_code(files[crossed]) == device_code(files[usual])


_LOAD = """
import ctypes, json, os, sys
from pathlib import Path
sys.path.append(sys.argv[1])
import tvm
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.runtime.vulkan import driver as vulkan
for kind, runtime, file in json.loads(sys.argv[2]):
    for path in filter(None, [runtime, file]):
        ctypes.CDLL(path, os.RTLD_NOW)
    if kind != "rocm":  # whose runtime registers only once it has found HIP
        {"cuda": cuda, "vulkan": vulkan}[kind].load_runtime(runtime and Path(runtime))
        assert tvm.runtime.load_module(file).implements_function("vm_load_executable")
    print(kind)
"""


def test_each_gpu_library_loads_with_all_its_symbols(built, bundle, driver):
    libraries = [
        (library.requires.device, library.runtime and str(built / library.runtime), str(built / library.file))
        for library in read_manifest(built).libraries
        if library.requires.machine == "aarch64" and library.requires.device != "cpu"
    ]
    arguments = "-I", "-S", "-c", _LOAD, bundle / "lib", json.dumps(libraries)
    done = arm_system.python(*arguments, LD_LIBRARY_PATH=str(driver), TVM_USE_RUNTIME_LIB="1")
    assert {*done.stdout.split()} == {"cuda", "vulkan", "rocm"} and done.returncode == 0, done.stderr
