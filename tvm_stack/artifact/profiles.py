"""Devices as data: profiles from `targets/`, and tile sizes from `schedules/`."""

import contextlib
import json
import platform
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from tvm_stack.artifact.files import read_small
from tvm_stack.errors import BuildError

Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
T = TypeVar("T")
RECORDS_TABLE = "tuned"  # a schedule's table of records; `autotune/schedule_records.py` reads it
VARIANTS_TABLE = "variants"  # and this one
CROSS_MACHINES = ("x86_64", "aarch64")  # a library for these can be built on any machine
_MOST_BYTES, _MOST_DOTS = 2**22, 100  # of a file, and in a line: tomllib is quadratic in a key's parts
_MOST_MEMBERS = 200  # of a family, with those of the families in it


class _Named(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind", forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9][\w.-]*\Z", max_length=100)]
    description: str = ""


class _Device(_Named, frozen=True, kw_only=True):
    schedule: str  # a name in schedules/, or a path from the profile's folder
    machine: str = ""  # the processor's, or a GPU's host's, as `uname -m` prints it; empty means this one's
    max_step_tokens: Positive = 512  # the most tokens that a step may have
    max_head_rows: Positive = 64  # the most rows of logits that are computed at once


class CpuProfile(_Device, frozen=True, kw_only=True, tag="cpu"):
    vector_bits: Literal[128, 256, 512]
    llvm_cpu: str = ""  # empty means the architecture's baseline
    llvm_features: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()  # flags in /proc/cpuinfo, checked at load
    int8_dot: Literal["portable", "avx2", "avxvnni", "avx512vnni", "neon-dot", "neon-i8mm"] = "portable"
    converts_f16: bool = False  # has instructions that widen f16 vectors; a file for aarch64 need not say so


class _Gpu(_Device, frozen=True, kw_only=True):
    max_step_tokens: Positive = 2048
    max_head_rows: Positive = 256
    subgroup_size: Literal[1, 8, 16, 32, 64]  # threads that can shuffle among themselves; 1 means none can
    max_threads_per_block: Positive
    shared_memory_bytes: Positive
    int8_dot: bool = False  # matmuls on q4 and q8 take int8 activations, and use dot products of four


class CudaProfile(_Gpu, frozen=True, kw_only=True, tag="cuda"):
    cubins: tuple[Positive, ...]  # compute capabilities that get machine code, such as 86
    ptx: Positive  # later chips compile this one's PTX in their driver
    matrix_unit: Literal["none", "mma", "wgmma"] = "none"  # "mma" needs sm_80, and "wgmma" just sm_90
    variants_skip: tuple[Positive, ...] = ()  # of `cubins`; these chips run variants from another's, or PTX


class RocmProfile(_Gpu, frozen=True, kw_only=True, tag="rocm"):
    chip: Annotated[str, msgspec.Meta(pattern=r"^gfx[0-9a-f]{3,4}$")]
    matrix_unit: Literal["none", "mfma", "wmma11", "wmma12"] = "none"  # of CDNA, RDNA 3 and RDNA 4


class VulkanProfile(_Gpu, frozen=True, kw_only=True, tag="vulkan"):
    """A device's subgroups may be wider than `subgroup_size`, unless there is a matrix unit."""

    matrix_unit: Literal["none", "cooperative"] = "none"
    matrix_shape: tuple[Literal[8, 16], Literal[8, 16], Literal[8, 16]] = (16, 16, 16)  # M, N and K


class Family(_Named, frozen=True, kw_only=True, tag="family"):
    """Several profiles under one name. Loading takes the most demanding one that the machine can run."""

    members: tuple[str, ...]
    machine: str = ""  # CPU profiles for another are left out; empty means the build machine's


class _DerivedChip(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    like: str  # the shipped profile of its generation
    description: str


GpuProfile = CudaProfile | RocmProfile | VulkanProfile
Profile = CpuProfile | GpuProfile


def data_folder(name: str) -> Path:
    """`targets` or `schedules`: inside an installed package, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    return package / "data" / name if (package / "data" / name).is_dir() else package.parent / name


def shipped_profiles() -> list[Profile | Family]:
    files = map(read_profile, data_folder("targets").glob("*.toml"))
    return sorted([*files, *derived_profiles()], key=lambda profile: profile.name)


def derived_profiles() -> list[RocmProfile]:
    """Makes profiles for AMD chips with no file: a code object runs only on the chip it was compiled for."""
    return [_derive(name, chip) for name, chip in _derived_chips().items()]


def _derived_chips() -> dict[str, _DerivedChip]:
    """The result is keyed by the target's name."""
    path = data_folder("targets") / "rocm" / "chips.toml"
    chips = _convert(read_toml(path), dict[str, _DerivedChip], path)
    return {f"rocm-{name}": chip for name, chip in chips.items()}


def _derive(name: str, chip: _DerivedChip) -> RocmProfile:
    like = read_profile(data_folder("targets") / f"{chip.like}.toml")
    assert isinstance(like, RocmProfile)
    return msgspec.structs.replace(
        like, name=name, description=chip.description, chip=name.removeprefix("rocm-")
    )


def resolve_target(target: str, near: Path | None = None, within: tuple[Path, ...] = ()) -> list[Profile]:
    """The profiles that a name or a path stands for. A family has those for one kind of processor."""
    found = _members(target, near or Path(), within, None, iter(range(_MOST_MEMBERS)))
    if not found and not within:
        raise BuildError(
            f"The target {target} has no profile for this machine's processor ({platform.machine()}). "
            "Use `--target cpu`, or name the profiles for other processors one by one."
        )
    for profile in found:
        if not builds_here(profile):
            raise BuildError(
                f"The profile {profile.name} is for the machine {profile.machine!r}, and this is "
                f"{platform.machine()}. Set `machine` to {' or '.join(CROSS_MACHINES)}, "
                "or build on a machine of that kind."
            )
    return found


def _members(
    target: str, near: Path, within: tuple[Path, ...], machine: str | None, room: Iterator[int]
) -> list[Profile]:
    """`machine` is that of the enclosing family, if there is one. Each file takes one item of `room`."""
    if next(room, None) is None:
        raise BuildError(f"The family {within[0]} has over {_MOST_MEMBERS} members. Name fewer.")
    derived = _derived_chips()
    if target in derived:
        return [_derive(target, derived[target])]
    path = _locate("targets", target, near, derived)
    if path in within:
        raise BuildError(f"The profile {path} is a member of itself. Remove it from `members`.")
    profile = read_profile(path)
    if isinstance(profile, Family):
        machine = profile.machine or machine or platform.machine()
        return [
            p for name in profile.members for p in _members(name, path.parent, (*within, path), machine, room)
        ]
    foreign = machine and isinstance(profile, CpuProfile) and machine_of(profile) != machine
    return [] if foreign else [profile]


def machine_of(profile: Profile) -> str:
    return profile.machine or platform.machine()


def builds_here(profile: Profile) -> bool:
    return machine_of(profile) in (platform.machine(), *CROSS_MACHINES)


def read_profile(path: Path) -> Profile | Family:
    fields = {"name": path.stem, **read_toml(path)}
    if isinstance(fields.get("schedule"), str):
        fields["schedule"] = str(_locate("schedules", fields["schedule"], path.parent))
    if fields.get("kind") == "cpu" and (fields.get("machine") or platform.machine()) == "aarch64":
        fields.setdefault("converts_f16", True)
    return _convert(fields, Profile | Family, path)


def read_schedule(profile: Profile, schema: type[T]) -> T:
    path = Path(profile.schedule)
    tables = {
        key: value for key, value in read_toml(path).items() if key not in (RECORDS_TABLE, VARIANTS_TABLE)
    }
    return _convert(migrated(tables), schema, path)


def migrated(tables: dict[str, Any]) -> dict[str, Any]:
    """A schedule of any release. `task_bytes` has gone, since the thread pool cuts all loops alike."""
    return {
        name: {k: v for k, v in table.items() if k != "task_bytes"} if isinstance(table, dict) else table
        for name, table in tables.items()
    }


def _locate(folder: str, name: str, near: Path, others: Iterable[str] = ()) -> Path:
    """`others` are names that have no file, for the error's list of choices."""
    shipped = {path.stem: path for path in data_folder(folder).glob("*.toml")}
    if name in shipped:
        return shipped[name]
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # too long a name, or an unknown ~user
        if (path := near / Path(name).expanduser()).is_file():
            return path.resolve()
    raise BuildError(
        f"There is no {folder[:-1]} named {name!r:.300}. "
        f"Choose one of {', '.join(sorted([*shipped, *others]))}, or give the path of your own TOML file."
    )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = read_small(path, _MOST_BYTES)
        text = raw.decode(json.detect_encoding(raw))
        if any(
            line.count(".") > _MOST_DOTS for line in text.split("\n") if not line.lstrip().startswith("#")
        ):
            raise ValueError(f"a line has over {_MOST_DOTS} dots")
        return tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise BuildError(f"Cannot read {path} as TOML: {error}.") from error


def _convert(fields: dict[str, Any], schema: Any, path: Path) -> Any:
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        raise BuildError(f"{path} is not valid: {error}. Compare it with the shipped files.") from error
