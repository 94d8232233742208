"""Builds a kit: `python -m benchmarks.gpu_kit.build`, which is what `make gpu-kit` runs."""

import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from benchmarks.gpu_kit.conformance import ROOT
from benchmarks.gpu_kit.contents import CASES_FOLDER, CONTENTS_FILE, LOADER_FOLDER, PROGRAM, Contents, Sizes
from benchmarks.gpu_kit.models import build_models
from benchmarks.gpu_kit.run import ARCHIVE_FILE
from benchmarks.gpu_kit.suites import build_suites
from benchmarks.shaped_model import qwen3_config
from tvm_stack.artifact.profiles import CpuProfile, Profile
from tvm_stack.artifact.weights import KV_DTYPES
from tvm_stack.autotune.schedule_records import Record, format_records, schedule_records
from tvm_stack.building.options import build_options
from tvm_stack.bundling import layout
from tvm_stack.bundling.contents import write_runtime
from tvm_stack.bundling.packages import RUN_SIDE
from tvm_stack.bundling.platforms import choose_platform
from tvm_stack.bundling.pruning import copy_file, own_licence
from tvm_stack.compiler.library import make_backend
from tvm_stack.errors import BuildError, TvmStackError
from tvm_stack.runtime.drivers import GPU_KINDS
from tvm_stack.support.progress import Progress
from tvm_stack.version import __version__

MOST_BYTES = 60 * 2**20
_MARK = "python-version"  # the file by which a build knows an older kit
_SOURCES = "benchmarks/__init__.py", "benchmarks/gpu_kit/*.py", "tests/__init__.py", "tests/conformance/*.py"
_LOADER = "libvulkan.so.1"
_LAUNCHER = '#!/bin/sh\nexec "${TVMSTACK_PYTHON:-python3}" "$(dirname "$0")/run.py" tvmstack "$@"\n'


@dataclass(frozen=True)
class KitOptions:
    targets: Sequence[str] = GPU_KINDS
    formats: Sequence[str] = ("q8",)
    kv: str | None = None
    variants: str | None = None  # for the sweep; by default many for one library, and few for several
    records: Path | None = None
    python: str = "3.12"
    config: Any = field(default_factory=qwen3_config)
    sizes: Sizes = field(default_factory=Sizes)
    tests: str = ""  # narrows the conformance suite, as pytest's -k does


def build_kit(output: Path, options: KitOptions, progress: bool = False, level: Literal[0, 6] = 6) -> int:
    """Returns its size in bytes. `level` is that of xz."""
    if output.exists() and not (output / _MARK).is_file() and (output.is_file() or any(output.iterdir())):
        raise BuildError(f"{output} exists, and is not a kit. Remove it, or choose another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".gpu-kit-") as work:
        kit, bundle, shown = Path(work, "kit"), Path(work, "bundle"), Progress(progress)
        write_bundle(bundle, options, shown)
        copy_file(Path(__file__).with_name("run.py"), kit / "run.py")
        copy_file(own_licence(), kit / "LICENSE")
        copy_file(ROOT / "docs/internals/gpu-kit.md", kit / "README.md")
        (kit / _MARK).write_text(options.python + "\n")
        (kit / layout.LAUNCHER_FILE).write_text(_LAUNCHER)
        (kit / layout.LAUNCHER_FILE).chmod(0o755)
        with shown.stage("Compressing"), tarfile.open(kit / ARCHIVE_FILE, "w:xz", preset=level) as archive:
            archive.add(bundle, bundle.name)
        size = sum(path.stat().st_size for path in kit.iterdir())
        if size >= MOST_BYTES:
            raise BuildError(
                f"The kit has {size / 2**20:.1f} MiB, and must stay under {MOST_BYTES // 2**20}. "
                "Choose fewer chips with --target, fewer formats, or --variants few."
            )
        if output.exists():
            shutil.rmtree(output)
        kit.rename(output)
    return size


def write_bundle(folder: Path, options: KitOptions, progress: Progress) -> None:
    """A kit as it is unpacked."""
    profiles = build_options(options.targets, options.formats[0], options.kv, None).profiles
    if cpus := [profile.name for profile in profiles if isinstance(profile, CpuProfile)]:
        raise BuildError(f"The target {cpus[0]} is for a CPU, and a kit needs a GPU's, such as cuda.")
    with progress.stage("Checking the build tools"):
        # An artifact may leave out what glslang is too old for, but not a kit.
        kinds = {make_backend(profile).requirements.device for profile in profiles}
    records, config = _read_records(options.records, profiles), options.config
    variants = options.variants or ("many" if len(profiles) == 1 else "few")
    (cases := folder / CASES_FOLDER).mkdir(parents=True)
    for form in options.formats:
        build_models(
            cases, config, options.targets, form, options.kv, variants, records, options.sizes, progress
        )
    with progress.stage("Compiling the conformance tests' kernels"):
        suites = build_suites(profiles, options.tests, cases)
    about = {
        "tvmstack": __version__,
        "commit": _commit(),
        "target": ", ".join(options.targets),
        "variants": variants,
        "records": format_records(records) if records else "",
        "tests": options.tests or "all",
    }
    contents = Contents(about, config.to_dict(), tuple(options.formats), options.sizes, suites)
    (cases / CONTENTS_FILE).write_bytes(msgspec.json.encode(contents))
    if "vulkan" in kinds:
        _carry_loader(folder, progress)
    write_runtime(
        folder,
        [*RUN_SIDE, "pytest", *([layout.CUDA_RUNTIME] if "cuda" in kinds else [])],
        choose_platform(python=options.python),
        f"{config.model_type}-shaped",
        progress,
        sources={path.relative_to(ROOT): path for pattern in _SOURCES for path in ROOT.glob(pattern)},
        programs={PROGRAM: "benchmarks.gpu_kit.main"},
    )


def _read_records(path: Path | None, profiles: Sequence[Profile]) -> dict[str, Record]:
    if path is None:
        return {}
    if len(profiles) > 1:
        raise BuildError(
            f"Records are for one library, and this kit has {len(profiles)}. "
            f"Give as --target the one that the comment in {path} names."
        )
    return schedule_records(path, make_backend(profiles[0]).templates.schedule)


def _carry_loader(folder: Path, progress: Progress) -> None:
    """The SDK's, since a system's own may need a newer glibc than the card's machine has."""
    sdk = os.environ.get("VULKAN_SDK")
    if not sdk or not (loader := Path(sdk, "lib", _LOADER)).is_file():
        progress.note(f"There is no $VULKAN_SDK/lib/{_LOADER}, so the card's machine needs its own loader.")
        return
    copy_file(loader, folder / LOADER_FOLDER / _LOADER)
    copy_file(own_licence(), folder / layout.LICENCES_FOLDER / "vulkan-loader" / "LICENSE")  # Apache 2.0 too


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
    type=click.Choice(["q8", "q4", "bf16", "f16"]),
    default=["q8"],
    help="The models' formats.",
)
@click.option(
    "--kv", type=click.Choice(list(KV_DTYPES)), help="The KV cache's format, as in `tvmstack build`."
)
@click.option(
    "--variants",
    type=click.Choice(["few", "many"]),
    help="For the sweep; by default many if there is one library.",
)
@click.option(
    "--records",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A sweep's records, to confirm.",
)
@click.option("--python", type=click.Choice(["3.11", "3.12", "3.13", "3.14"]), default="3.12")
def main(output: Path, target: tuple[str, ...], quant: tuple[str, ...], **settings: Any) -> None:
    """Write a folder that tests and times the kernels on a GPU machine with no network."""
    try:
        size = build_kit(output, KitOptions(target, list(dict.fromkeys(quant)), **settings), progress=True)
    except (TvmStackError, OSError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"{output}: {size / 2**20:.1f} MiB. Copy it to the GPU's machine, and run its run.py there.")


if __name__ == "__main__":
    main()
