"""Builds a kit: `python -m benchmarks.gpu_kit.build`, which is what `make gpu-kit` runs."""

import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from benchmarks.gpu_kit.cases import layer_kernels, timed_cases
from benchmarks.gpu_kit.conformance import ROOT
from benchmarks.gpu_kit.contents import (
    ARCHIVE_FILE,
    CONTENTS_FILE,
    READ_KERNEL,
    Contents,
    Effort,
    Kernel,
    KernelSet,
    quantize_key,
)
from benchmarks.gpu_kit.libraries import compile_kernels, read_kernel
from benchmarks.gpu_kit.packages import carry_packages
from benchmarks.gpu_kit.suites import build_suites
from benchmarks.shaped_model import build_shaped, qwen3_config
from tvm_stack.compiler.library import make_backend
from tvm_stack.compiler.options import build_options
from tvm_stack.compiler.progress import Progress
from tvm_stack.errors import BuildError, TvmStackError
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.kernels.ops import Attention, Linear, Quantize
from tvm_stack.profiles import CpuProfile, CudaProfile, Profile
from tvm_stack.runtime.drivers import GPU_KINDS
from tvm_stack.version import __version__

MOST_BYTES = 60 * 2**20
_FORMATS = ("f16", "q4")  # of the timed model; each is compiled for every profile
_MARK = "python-version"  # the file by which run.py knows its Python, and a build knows an older kit
_SOURCES = {
    "tvm_stack": "**/*.py",
    "benchmarks": "__init__.py",
    "benchmarks/gpu_kit": "*.py",
    "tests": "__init__.py",
    "tests/conformance": "*.py",
}


def build_kit(
    output: Path,
    target: str | Sequence[str] = GPU_KINDS,
    python: str = "3.12",
    config: Any = None,
    formats: Sequence[str] = _FORMATS,
    effort: Effort | None = None,
    tests: str = "",
    progress: bool = False,
) -> int:
    """Returns its size in bytes. `tests` narrows the conformance suite, as pytest's -k does."""
    config, effort, shown = config or qwen3_config(), effort or Effort(), Progress(progress)
    if output.exists() and not (output / _MARK).is_file() and (output.is_file() or any(output.iterdir())):
        raise BuildError(f"{output} exists, and is not a kit. Remove it, or choose another --output.")
    options = build_options(target, formats[0], None, None)
    profiles, targets = options.profiles, ", ".join(options.targets)
    if cpus := [profile.name for profile in profiles if isinstance(profile, CpuProfile)]:
        raise BuildError(f"The target {cpus[0]} is for a CPU, and a kit needs a GPU's, such as cuda.")
    with shown.stage("Checking the build tools"):
        for profile in profiles:  # an artifact may leave out what glslang is too old for, but not a kit
            make_backend(profile)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".gpu-kit-") as work:
        kit, compiled = Path(work, "kit"), Path(work, "compiled")
        compiled.mkdir()
        with shown.stage(f"Collecting packages for Python {python}"):
            versions = carry_packages(
                kit / "python", python, any(isinstance(p, CudaProfile) for p in profiles)
            )
            _copy_sources(kit, python)
        with shown.stage("Compiling the conformance tests' kernels"):
            suites = build_suites(profiles, tests, compiled)
        for form in formats:
            with shown.stage(f"Compiling the model at {form}"):
                build_shaped(config, compiled / form, options.targets, form)
        with shown.stage("Compiling the other timed kernels"):
            timed = tuple(_timed_kernels(profile, formats, compiled) for profile in profiles)
        about = {"tvmstack": __version__, "commit": _commit(), "target": targets, "tests": tests or "all"}
        about["model"] = f"{config.model_type}, {config.num_hidden_layers} layers of {config.hidden_size}"
        cases = tuple(timed_cases(timed[0].kernels, effort))
        contents = Contents(about | versions, effort, suites, timed, cases, {form: form for form in formats})
        (compiled / CONTENTS_FILE).write_bytes(msgspec.json.encode(contents))
        with shown.stage("Compressing"), tarfile.open(kit / ARCHIVE_FILE, "w:xz", preset=3) as archive:
            archive.add(compiled, ".")
        size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
        if size >= MOST_BYTES:
            raise BuildError(
                f"The kit has {size / 2**20:.1f} MiB, and must stay under {MOST_BYTES // 2**20}. "
                "Choose fewer chips with --target."
            )
        if output.exists():
            shutil.rmtree(output)
        kit.rename(output)
    return size


def _copy_sources(kit: Path, python: str) -> None:
    for folder, pattern in _SOURCES.items():
        for path in (ROOT / folder).glob(pattern):
            copy = kit / "python" / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    shutil.copyfile(Path(__file__).with_name("run.py"), kit / "run.py")
    shutil.copyfile(ROOT / "LICENSE", kit / "LICENSE")
    shutil.copyfile(ROOT / "docs" / "gpu-kit.md", kit / "README.md")
    (kit / _MARK).write_text(python + "\n")


def _timed_kernels(profile: Profile, formats: Sequence[str], folder: Path) -> KernelSet:
    """The models' own, and a few that no model has."""
    kernels: dict[str, Kernel] = {}
    for form in formats:
        kernels |= layer_kernels(folder, form, profile)
    templates = make_backend(profile).templates
    assert isinstance(templates, GpuTemplates)
    op = kernels["attention/f16"].op
    assert isinstance(op, Attention)
    op = replace(op, kv_dtype="int8")
    functions = {READ_KERNEL: read_kernel(templates.gpu), "attention/q8": templates.attention(op)}
    for each in (kernel.op for kernel in kernels.values()):
        if isinstance(each, Linear) and each.quantized_input:
            functions[quantize_key(each.matrix.columns)] = templates.quantize(Quantize(each.matrix.columns))
    others = compile_kernels(profile, functions, folder, f"timed-{profile.name}")
    kernels |= others.kernels
    kernels["attention/q8"] = replace(kernels["attention/q8"], op=op)
    return replace(others, kernels=kernels)


def _commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or "unknown"


@click.command(context_settings={"show_default": True})
@click.option("--output", type=click.Path(path_type=Path), default="artifacts/gpu-kit")
@click.option("--target", multiple=True, default=GPU_KINDS, help="Fewer, such as cuda-sm90, build faster.")
@click.option(
    "--quant",
    multiple=True,
    type=click.Choice(["f16", "q4", "q8"]),
    default=_FORMATS,
    help="Formats to time.",
)
@click.option("--python", type=click.Choice(["3.11", "3.12", "3.13", "3.14"]), default="3.12")
def main(output: Path, target: tuple[str, ...], quant: tuple[str, ...], python: str) -> None:
    """Write a folder that tests and times the kernels on a GPU machine with no network."""
    try:
        size = build_kit(output, target, python, formats=list(dict.fromkeys(quant)), progress=True)
    except (TvmStackError, OSError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"{output}: {size / 2**20:.1f} MiB. Copy it to the GPU's machine, and run its run.py there.")


if __name__ == "__main__":
    main()
