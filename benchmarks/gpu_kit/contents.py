"""What a kit holds beside a bundle's own files, and the sizes of its cases."""

from pathlib import Path
from typing import Any

import msgspec

from tvm_stack.measure.catalog import Param
from tvm_stack.measure.subjects import Bucket

CONTENTS_FILE = "cases.json"
CASES_FOLDER = "cases"  # holds that file, the models without their weights, and single kernels
LOGITS_FILE = "transformers.npz"  # in a shallow model's folder
LOADER_FOLDER = "vulkan"
PROGRAM = "gpu-kit"  # the bundle's launcher for the kit's commands
SITE_VARIABLE = "CONFORMANCE_SITE"  # names the module in which the conformance tests find their targets
PROFILES_VARIABLE = "GPU_KIT_PROFILES"  # gives the survey the shipped profiles, as JSON
READ_KERNEL = "read"  # the key of the kernel that measures bandwidth


class Carried(msgspec.Struct, frozen=True):
    """A single kernel."""

    file: str
    symbol: str
    params: tuple[Param, ...]


class Suite(msgspec.Struct, frozen=True):
    """What the kit has for one library, beside the models."""

    kernels: dict[str, Carried]  # by `kernel_key`
    answers: dict[str, str | bool | int | list[str]]  # what the tests ask of its templates, by the same keys
    tests: tuple[str, ...]  # pytest's ids
    schedule: dict[str, Any]  # the tables that its variants' records change


class Sizes(msgspec.Struct, frozen=True):
    """Of the cases. Lengths are in tokens."""

    layers: int = 2  # of the shallow model
    compared: int = 600  # the prompt whose logits are compared with Transformers'
    positions: int = 24  # of that prompt, at which they are compared
    batches: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # sequences that decode at once
    context: int = 512  # of each of those
    prompts: tuple[int, ...] = (512, 2048, 8192)
    crowd: int = 64  # sequences of a ragged step, a mixed step, top-p and the engine's load
    answer: int = 64  # of each request in that load
    bandwidth_bytes: int = 2**30
    rounds: int = 7
    round_seconds: float = 0.1  # of the whole model's steps

    @property
    def longest(self) -> int:
        return max(self.prompts)

    @property
    def ragged(self) -> Bucket:
        return Bucket(self.crowd, 1, self.longest, shortest=16)

    @property
    def steps(self) -> tuple[Bucket, ...]:
        """Those at which single kernels are checked and timed."""
        decode = (Bucket(batch, 1, self.context) for batch in self.batches)
        prefill = (Bucket(1, length, length) for length in self.prompts)
        return *decode, Bucket(1, 1, self.longest), self.ragged, *prefill


class Contents(msgspec.Struct, frozen=True):
    build: dict[str, str]  # the commit and the build's options, for the report
    config: dict[str, Any]  # the whole model's, as Transformers writes it
    formats: tuple[str, ...]  # each names a whole model, and `shallow` names its first layers
    sizes: Sizes
    suites: dict[str, Suite]  # by library


def shallow(form: str) -> str:
    return f"{form}-shallow"


def kernel_key(template: str, spec: object) -> str:
    return f"{template} {spec!r}"  # not JSON, which omits a default only if it is the very same object


def read_contents(cases: Path) -> Contents:
    return msgspec.json.decode((cases / CONTENTS_FILE).read_bytes(), type=Contents)
