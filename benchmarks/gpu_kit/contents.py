"""contents.json: the compiled code in a kit, and the work that there is for it."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from tvm_stack.artifact.manifest import Library
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.kernels.ops import AnyOp

CONTENTS_FILE = "contents.json"
ARCHIVE_FILE = "compiled.tar.xz"  # holds that file, and all that it names
FOLDER_VARIABLE = "GPU_KIT_FOLDER"  # tells a worker where the archive is unpacked
DEVICE_VARIABLE = "GPU_KIT_DEVICE"
SITE_VARIABLE = "CONFORMANCE_SITE"  # names the module in which the conformance tests find their targets
PROFILES_VARIABLE = "GPU_KIT_PROFILES"  # gives the survey the shipped profiles, as JSON
READ_KERNEL = "read"  # the key of the kernel that measures bandwidth


class Param(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None  # a name stands for a size known only at the call; None for a scalar

    def array_type(self, sizes: Mapping[str, int]) -> ArrayType:
        shape = (sizes[size] if isinstance(size, str) else size for size in self.shape or ())
        return ArrayType(tuple(shape), self.dtype)


class Kernel(msgspec.Struct, frozen=True):
    file: str
    symbol: str
    params: tuple[Param, ...]
    op: AnyOp | None = None  # of a timed kernel


class KernelSet(msgspec.Struct, frozen=True):
    """Kernels of one profile."""

    library: Library  # for its target's name and its requirements
    kernels: dict[str, Kernel]


class Suite(msgspec.Struct, frozen=True):
    """The conformance tests of one profile."""

    profile: str
    kernels: KernelSet  # by `kernel_key`
    answers: dict[str, str | bool | list[str]]  # what the tests ask of its templates, by the same keys
    tests: tuple[str, ...]  # pytest's ids


class Case(msgspec.Struct, frozen=True):
    """A kernel to time."""

    name: str
    kernel: str
    tokens: int  # of each sequence
    sequences: int = 1
    context: int = 0  # positions of each sequence, those tokens included


class Effort(msgspec.Struct, frozen=True):
    """How much work goes into each figure."""

    batches: tuple[int, ...] = (1, 16, 128)
    prompt: int = 512  # tokens; also the context of the whole model's decode
    long_context: int = 2048  # tokens, for decode attention alone
    bandwidth_bytes: int = 2**30
    rotation_bytes: int = 2**29  # weights take turns in this much memory, several times any L2 cache
    launches: int = 32  # at least, in a recording
    rounds: int = 5
    round_seconds: float = 0.03  # of a kernel
    model_seconds: float = 1.5  # of each figure of the whole model


class Contents(msgspec.Struct, frozen=True):
    build: dict[str, str]  # versions, the commit and the model's shape, for the report
    effort: Effort
    suites: tuple[Suite, ...]
    timed: tuple[KernelSet, ...]  # one for each library of the models
    cases: tuple[Case, ...]
    models: dict[str, str]  # weight format -> an artifact that lacks its weights


def kernel_key(template: str, spec: object) -> str:
    return f"{template} {spec!r}"  # not JSON, which omits a default only if it is the very same object


def quantize_key(width: int) -> str:
    """Of the kernel that makes the input of a timed matmul which takes quantized activations."""
    return f"quantize/{width}"


def read_contents(folder: Path) -> Contents:
    return msgspec.json.decode((folder / CONTENTS_FILE).read_bytes(), type=Contents)
