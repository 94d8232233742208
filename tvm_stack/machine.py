"""Which targets this machine can run and has the tools for. It needs no artifact, and loads no compiler."""

import platform
import warnings

from tvm_stack.artifact.manifest import Requirements
from tvm_stack.artifact.profiles import (
    CpuProfile,
    CudaProfile,
    GpuProfile,
    Profile,
    RocmProfile,
    derived_profiles,
    machine_of,
    resolve_target,
)
from tvm_stack.backends.cuda.nvrtc import Toolchain, cuda_requirements
from tvm_stack.backends.rocm.linker import find_linker
from tvm_stack.backends.vulkan import needs as vulkan_needs
from tvm_stack.backends.vulkan.glslang import Glslang
from tvm_stack.backends.vulkan.headers import require_headers
from tvm_stack.errors import BuildError
from tvm_stack.runtime.cuda import driver as cuda
from tvm_stack.runtime.drivers import driver
from tvm_stack.support import host


def tools(kind: str) -> str:
    """What builds for that kind of GPU, in words. Raises what a build would, if something is missing."""
    if kind == "cuda":
        toolchain = Toolchain()
        chips = toolchain.architectures
        return f"NVRTC {cuda.release(toolchain.version)}, for sm_{min(chips)} to sm_{max(chips)}"
    if kind == "rocm":
        return find_linker().version
    version = Glslang().version
    require_headers()
    return f"glslang {version}, and the headers"


def obstacle(profile: GpuProfile, index: int) -> str | None:
    """Why that GPU could not load what this machine would build for the profile."""
    here = platform.system(), platform.machine()
    if isinstance(profile, CudaProfile):
        try:
            version = Toolchain().version
        except BuildError:
            version = cuda.CUDA_MAJOR * 1000
        needs = cuda_requirements(profile, version)
    elif isinstance(profile, RocmProfile):
        needs = Requirements("rocm", *here, chip=profile.chip)
    else:
        needs = vulkan_needs.requirements(profile)
    return driver(needs.device).obstacle(needs, index)


def gpu_profiles(kind: str) -> list[GpuProfile]:
    """The members of that family. For ROCm, the profiles of all other chips come before them."""
    members = [profile for profile in resolve_target(kind) if not isinstance(profile, CpuProfile)]
    return [*derived_profiles(), *members] if kind == "rocm" else members


def runs_here(profile: Profile, software: bool = True) -> bool:
    if machine_of(profile) != platform.machine():
        return False
    if isinstance(profile, CpuProfile):
        return set(profile.requires) <= host.cpu_flags()
    gpus = driver(str(profile.__struct_config__.tag))
    return any(
        obstacle(profile, index) is None and (software or not gpus.card(index).software)
        for index in range(gpus.device_count())
    )


def best_cpu_profile() -> CpuProfile:
    profiles = [p for p in resolve_target("cpu") if isinstance(p, CpuProfile) and runs_here(p)]
    return max(profiles, key=lambda profile: len(profile.requires))


def device_targets(device: str) -> list[str]:
    """What to build for a value of --device. The family `rocm` may lack the chips that this machine has."""
    name = device.partition(":")[0]
    if device == "auto":
        return default_targets()
    if name == "rocm":
        return [profile.name for profile in gpu_profiles(name) if runs_here(profile)] or [name]
    return [name]


def default_targets() -> list[str]:
    """What this machine has: its processor, its GPUs' own platforms, and Vulkan where they have none."""
    running = {
        kind: [profile.name for profile in gpu_profiles(kind) if runs_here(profile)]
        for kind in ("cuda", "rocm")
    }
    wanted = {"rocm": running["rocm"]}
    if not any(running.values()) and any(runs_here(p, software=False) for p in gpu_profiles("vulkan")):
        wanted["vulkan"] = ["vulkan"]
    targets = ["cpu", "cuda"] if cuda.device_count() else ["cpu"]
    for kind, names in wanted.items():
        try:
            targets += names if names and tools(kind) else []
        except BuildError as error:
            warnings.warn(
                f"This machine has a GPU for {kind}, which the build leaves out. {error}", stacklevel=2
            )
    return targets
