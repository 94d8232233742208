"""Which kernel to ask about, and the source that makes it."""

import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import FrameType

from tvm_stack import kernels
from tvm_stack.artifact.keys import Keys
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.errors import ArtifactError
from tvm_stack.kernels import builder
from tvm_stack.kernels.templates import Templates
from tvm_stack.loading import load_model
from tvm_stack.measure.catalog import Entry
from tvm_stack.ops import Op
from tvm_stack.profiling.measure import profile_language, profile_tensors
from tvm_stack.profiling.report import Profile
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.selftest.tensor_answers import read_answers
from tvm_stack.tuning.bench import Setting


def profile_model(setting: Setting, keys: Keys | None) -> Profile:
    device = f"{setting.profile.name}:{setting.choice.index}"
    options = LoadOptions(device, setting.threads, cpu_offload_gb=0)
    with load_model(setting.artifact, options, EngineSettings(), "none", keys) as model:
        if isinstance(model, TensorModel):
            return profile_tensors(model, read_answers(setting.artifact, "input") or {}, rounds=1)
        return profile_language(model, setting.artifact, rounds=1)


def furthest(profile: Profile, catalog: Mapping[str, Entry]) -> tuple[str, str]:
    """The subject whose distance from its ceiling costs the model most time, and its standing in words."""
    names = {use.main: name for name, entry in catalog.items() for use in entry.uses}
    lost, lines = dict[str, float](), dict[str, list[str]]()
    for phase in profile.phases:
        for row in (row for row in phase.kernels if row.name in names):
            name, reached = names[row.name], row.of_ceiling or 0
            lost[name] = lost.get(name, 0) + row.share * max(1 - reached, 0)
            lines.setdefault(name, []).append(
                f"{phase.title}: the kernel takes {row.share:.0%} of the time, at {reached:.0%} of the "
                f"{row.bound or 'unknown'} ceiling."
            )
    if not lost:
        raise ArtifactError(f"The profile of {profile.model} shows no kernel that can be replaced.")
    ceilings = profile.ceilings
    rates = [f"{rate / 1e9:.0f} GOP/s of {kind}" for kind, rate in ceilings.operations_per_second.items()]
    rates.append(f"{(ceilings.bytes_per_second or 0) / 1e9:.0f} GB/s of memory")
    name = max(lost, key=lost.__getitem__)
    return name, "\n".join([f"The ceilings, on {profile.device}: {', '.join(rates)}.", *lines[name]])


def template_modules(templates: Templates, op: Op) -> dict[str, str]:
    """The source of the modules that make the op's kernel.

    A module counts by the calls that it is on the stack for, so the kernel's own precede their helpers.
    """
    counts, files = Counter[str](), {builder.__name__: builder.__file__}

    def count(frame: FrameType | None, event: str, _: object) -> None:
        seen = set()
        while frame and event == "call":
            name = frame.f_globals.get("__name__", "")
            if name.startswith(f"{kernels.__name__}.") and not name.endswith(".templates"):
                seen.add(name)
                files[name] = frame.f_globals["__file__"]
            frame = frame.f_back
        counts.update(seen)

    sys.setprofile(count)
    try:
        templates.kernel(op)
    finally:
        sys.setprofile(None)
    first, *rest = (name for name, _ in counts.most_common() if name != builder.__name__)
    return {name: Path(files[name]).read_text(encoding="utf-8") for name in (first, builder.__name__, *rest)}
