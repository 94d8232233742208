"""A build's options, checked before anything slow is imported."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast, get_args

from tvm_stack.artifact.manifest import VariantLevel
from tvm_stack.artifact.profiles import Profile, resolve_target
from tvm_stack.artifact.weights import KV_DTYPES
from tvm_stack.errors import BuildError
from tvm_stack.formats import CHOICES, Format
from tvm_stack.frontend.tasks import Task
from tvm_stack.machine import default_targets
from tvm_stack.quant.recipe import Recipe

_MOST_RANKS = 128
DEFAULT_VARIANTS = "few"


@dataclass(frozen=True)
class BuildOptions:
    targets: tuple[str, ...]
    profiles: tuple[Profile, ...]
    quant: str
    kv: str | None
    dump: Path | None
    optional: frozenset[str] = frozenset()  # names of profiles that came only as members of a family
    quant_given: bool = True  # otherwise `quant` is the default, and a quantized source may keep its own
    recipe: Recipe = field(default_factory=Recipe)
    ranks: int = 1  # devices that share the model
    variants: VariantLevel = "few"
    draft_head: str | None = None  # an EAGLE head's folder or id, or "none"; otherwise the checkpoint's own
    language_model_only: bool = False  # it leaves out the towers for pictures and sound
    task: Task | None = None  # what a tensor model must be able to do

    @property
    def matrices(self) -> Format:
        return CHOICES[self.quant]

    @property
    def vocabulary(self) -> Format:
        """Embeddings and the head lose the most at q4 and FP8, so they stay q8, unless a size decides."""
        return CHOICES["q8" if self.quant in ("q4", "fp8") and self.recipe.size is None else self.quant]

    @property
    def kv_dtype(self) -> str:
        return KV_DTYPES[self.kv] if self.kv else "float32" if self.quant == "f32" else "float16"


def build_options(
    targets: str | Sequence[str] | None,
    quant: str,
    kv: str | None,
    dump: str | os.PathLike[str] | None,
    variants: str | None = None,
) -> BuildOptions:
    if (level := variants or DEFAULT_VARIANTS) not in get_args(VariantLevel):
        raise BuildError(f"--variants is {level!r}, and must be one of {', '.join(get_args(VariantLevel))}.")
    if quant not in CHOICES:
        raise BuildError(f"There is no weight format {quant!r}. Choose one of {', '.join(CHOICES)}.")
    if kv is not None and kv not in KV_DTYPES:
        raise BuildError(f"There is no KV cache format {kv!r}. Choose one of {', '.join(KV_DTYPES)}.")
    names = [targets] if isinstance(targets, str | os.PathLike) else targets or default_targets()
    names = list(dict.fromkeys(map(str, names)))
    profiles: dict[str, Profile] = {}
    resolved = [resolve_target(name) for name in names]
    for profile in (profile for found in resolved for profile in found):
        if profiles.setdefault(profile.name, profile) != profile:
            raise BuildError(
                f"Two different profiles are named {profile.name}. Give one of them another `name`."
            )
    folder = None if dump is None else Path(dump).expanduser()
    if folder and folder.exists() and not folder.is_dir():
        raise BuildError(f"{folder} is a file, and --dump needs a folder.")
    optional = frozenset(profiles) - {found[0].name for found in resolved if len(found) == 1}
    return BuildOptions(
        tuple(names),
        tuple(profiles.values()),
        quant,
        kv,
        folder,
        optional,
        variants=cast(VariantLevel, level),
    )


def rank_option(tensor_parallel: int | None, size: object) -> int:
    ranks = 1 if tensor_parallel is None else tensor_parallel
    if type(ranks) is not int or not 1 <= ranks <= _MOST_RANKS:
        raise BuildError(
            f"--tensor-parallel is {ranks!r}, and must be a whole number from 1 to {_MOST_RANKS}."
        )
    if ranks > 1 and size is not None:
        raise BuildError(
            "--size is for one device. With --tensor-parallel, choose formats by --quant and --keep."
        )
    return ranks
