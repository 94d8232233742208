"""How to build an artifact again as it was: for the same devices, and with the same options."""

import functools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from tvm_stack.artifact.manifest import Library, Manifest, VariantLevel
from tvm_stack.artifact.origins import with_paths
from tvm_stack.artifact.profiles import Family, resolve_target, shipped_profiles
from tvm_stack.artifact.weights import KV_DTYPES
from tvm_stack.errors import BuildError

DECLINED = "it was built with --language-model-only"  # why an artifact may refuse a modality


def rebuild_command(manifest: Manifest, folder: Path) -> str:
    """Gives a shell command, or a Python call where the source was a PyTorch module."""
    manifest = with_paths(manifest)
    source, targets = manifest.source, target_names([library.target for library in manifest.libraries])
    if not manifest.generates and "/" not in source.model and not source.revision:
        return (
            f"tvm_stack.build(model, {targets}, {manifest.quant!r}, example_inputs=..., "
            f"variants={variant_level(manifest.libraries)!r}, output={str(folder)!r})"
        )
    chosen = manifest.kept_formats or manifest.size_budget
    level = variant_level(manifest.libraries)
    options = {
        "--quant": None if chosen else manifest.quant,
        "--kv": _kv_option(manifest) if manifest.generates else None,
        "--tensor-parallel": str(len(manifest.ranks) or ""),
        "--revision": source.revision,
        "--lora": source.lora,
        "--draft-head": source.draft_head,
        "--rope-scaling": source.rope_scaling,
        "--variants": None if level == "few" else level,
    }
    words = [word for flag, value in options.items() if value for word in (flag, value)]
    words += _recipe_words(manifest) if manifest.generates else []
    words += ["--language-model-only"] if DECLINED in manifest.text.media.refused.values() else []
    words += ["--trust-remote-code"] if source.trust_remote_code else []
    words += [word for target in targets for word in ("--target", target)]
    return shlex.join(["tvmstack", "build", source.model, *words, "-o", str(folder)])


def target_names(libraries: Sequence[str]) -> list[str]:
    """Values of --target for those libraries: a family where all of it is there, or a profile's own file."""
    shipped, families = _shipped()
    names = {name: name if name in shipped else f"{name}.toml" for name in libraries}
    for family in sorted(families, key=lambda name: (len(families[name]), -len(name))):  # the last wins
        if len(members := families[family]) > 1 and members <= names.keys():
            names |= dict.fromkeys(members, family)
    return list(dict.fromkeys(names.values()))


def variant_level(libraries: Sequence[Library]) -> VariantLevel | None:
    """Gives the highest --variants among the libraries, or None if they are from before there were any."""
    levels = [library.variants.level for library in libraries if library.variants]
    return max(levels, key=get_args(VariantLevel).index, default=None)


@functools.cache
def _shipped() -> tuple[set[str], dict[str, set[str]]]:
    """The names of all shipped targets, and each family's members."""
    shipped = shipped_profiles()
    families = {each.name: _members(each.name) for each in shipped if isinstance(each, Family)}
    return {each.name for each in shipped}, families


def _members(family: str) -> set[str]:
    try:
        return {profile.name for profile in resolve_target(family)}
    except BuildError:  # it has nothing for this machine's processor
        return set()


def _kv_option(manifest: Manifest) -> str | None:
    option = {dtype: name for name, dtype in KV_DTYPES.items()}.get(manifest.model.kv_dtype)
    return None if option == "f16" and manifest.quant != "f32" else option


def _recipe_words(manifest: Manifest) -> list[str]:
    words = [word for rule in manifest.keep for word in ("--keep", rule)]
    if manifest.size_budget:
        words += ["--size", str(manifest.size_budget)]
    if text := manifest.calibration:
        words += ["--calibrate", *filter(None, [text.file]), "--calibration-tokens", str(text.token_limit)]
    elif not manifest.kept_formats and any(weight.format.name == "q4" for weight in manifest.weights):
        words.append("--no-calibrate")
    return words
