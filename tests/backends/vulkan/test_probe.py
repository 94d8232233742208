"""What the probe says of played devices, and its layouts against the real header."""

import ctypes
import re
import subprocess
import sys
from unittest import mock

import pytest

from tests.backends.vulkan import shim, tools
from tests.backends.vulkan.child import on_devices
from tvm_stack.artifact.manifest import Requirements
from tvm_stack.backends.link import find_compiler
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.rocm import carve_out
from tvm_stack.runtime.vulkan import driver as vulkan
from tvm_stack.runtime.vulkan import types as vulkan_types
from tvm_stack.support import host

FEATURES = (
    *("bufferDeviceAddress", "storageBuffer8BitAccess", "storageBuffer16BitAccess", "shaderFloat16"),
    *("shaderInt8", "shaderInt16", "shaderInt64", "shaderIntegerDotProduct", "cooperativeMatrix"),
    *("vulkanMemoryModel", "subgroupSizeControl", "computeFullSubgroups", "subgroupShuffle"),
    "shaderSignedZeroInfNanPreserveFloat32",
)


def obstacle(index, **needs):
    return vulkan.obstacle(Requirements("vulkan", "Linux", "x86_64", **needs), index)


def test_layouts_and_constants_are_the_headers():
    claims = []
    for name, value in vars(vulkan_types).items():
        if name.startswith("VK_"):
            claims.append(f"{name} == {value}")
        elif isinstance(value, vulkan_types.Struct):
            claims.append(f"sizeof({name}) == {value.size}")
            for field, (offset, kind) in value.fields.items():
                claims.append(f"offsetof({name}, {field}) == {offset}")
                claims.append(f"sizeof({name}::{field}) == {ctypes.sizeof(kind)}")
            if value.tag is not None:
                words = re.findall(r"KHR|EXT|AMD|PCI|[A-Z][a-z]+|\d", name.removeprefix("Vk"))
                claims.append(f"VK_STRUCTURE_TYPE_{'_'.join(words).upper()} == {value.tag}")
    for name, field in ("Features2", "features"), ("MemoryProperties2", "memoryProperties"):
        claims.append(f"offsetof(VkPhysicalDevice{name}, {field}) == {vulkan_types.HEADER}")
    assert len(claims) > 100
    source = "#include <vulkan/vulkan_core.h>\n" + "".join(f"static_assert({claim});\n" for claim in claims)
    command = [find_compiler(), "-std=c++17", "-fsyntax-only", f"-I{tools.PREFIX / 'include'}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@on_devices({"type": "discrete", "name": "Big"}, {"type": "integrated", "name": "Small"}, {"name": "Soft"})
def test_cards(discrete, integrated, software):
    assert vulkan.card(discrete) == Card("Big", False, False, 2**31)
    assert vulkan.card(integrated) == Card("Small", False, True, 2**31)
    assert vulkan.card(software) == Card("Soft", True, True, 2**31)
    for absent in -1, vulkan.device_count():
        with pytest.raises(DeviceError, match=f"There is no GPU vulkan:{absent}, as Vulkan sees"):
            vulkan.card(absent)


@on_devices({"name": "Big", "driverVersion": 16}, {"name": "Big", "driverVersion": 17})
def test_the_identity_changes_with_the_driver_and_opens_no_device(old, new):
    opened = shim.count("bufferDeviceAddress")
    pattern = r"Big, vendor 0x10005, device 0x0000, driver 13, version 0x10 \(Mesa \d.*\)"
    assert re.fullmatch(pattern, vulkan.identity(old))
    assert vulkan.identity(new) == vulkan.identity(old).replace("version 0x10", "version 0x11")
    assert shim.count("bufferDeviceAddress") == opened


@on_devices({}, *({feature: 0} for feature in FEATURES))
def test_each_missing_feature_is_named_first(whole, *lacking):
    assert obstacle(whole, features=FEATURES) is None
    assert "lacks shaderTelepathy" in obstacle(whole, features=("shaderTelepathy",))
    for index, feature in zip(lacking, FEATURES, strict=True):
        assert f"lacks {feature}," in obstacle(index, features=FEATURES, threads=10**6)
        if feature != "bufferDeviceAddress":
            assert obstacle(index, features=tuple(set(FEATURES) - {feature})) is None


@on_devices({"minor": 2}, {"maxComputeWorkGroupInvocations": 256, "maxComputeSharedMemorySize": 16384})
def test_versions_and_limits(old, small):
    assert "has Vulkan 1.2, and 1.3 is needed" in obstacle(old, features=FEATURES)
    assert obstacle(small, threads=256, shared_bytes=16384) is None
    assert "runs 256 threads in a block, and the library needs 257" in obstacle(small, threads=257)
    assert "16384 bytes of shared memory, and the library needs 16385" in obstacle(small, shared_bytes=16385)


_WIDE = {"minSubgroupSize": 16, "maxSubgroupSize": 32, "maxComputeWorkgroupSubgroups": 8, "matrix": 16}


@on_devices(_WIDE, _WIDE | {"subgroupSizeControl": 0}, {"subgroupSizeControl": 0}, {"cooperativeMatrix": 0})
def test_subgroups_and_matrices(wide, unpinned, fixed, plain):
    large, small = {"matrix_shape": (16, 16, 16)}, {"matrix_shape": (8, 8, 8)}
    assert obstacle(wide, subgroup_size=16) is None
    assert "as narrow as 16, and the library needs 32" in obstacle(wide, subgroup_size=32)
    assert obstacle(wide, subgroup_size=32, threads=256, **large) is None
    assert "runs 128 threads" in obstacle(wide, subgroup_size=16, threads=256, **large)
    assert "16 to 32, and the library needs exactly 64" in obstacle(wide, subgroup_size=64, **large)
    assert "as it chooses" in obstacle(unpinned, subgroup_size=32, **large)
    assert obstacle(fixed, subgroup_size=8, threads=1024, **small) is None
    # It has the larger shape too, but only with f16 sums.
    assert "of 8x8x8, and the library needs 16x16x16" in obstacle(fixed, subgroup_size=8, **large)
    assert "of no shape" in obstacle(plain, subgroup_size=8, **small)


_GB = {"memory": 10**9, "type": "discrete"}


@on_devices(_GB, _GB | {"type": "integrated"}, _GB | {"VK_EXT_memory_budget": 0})
def test_free_memory(discrete, integrated, unbudgeted):
    from tests.backends.vulkan.shaders import tensor

    with mock.patch.object(host, "free_memory", return_value=1000):
        free = [vulkan.free_memory(index) for index in (discrete, integrated, unbudgeted)]
    assert free == [10**9, 1000, 8 * 10**8]
    tensor([0], unbudgeted)
    assert vulkan.free_memory(unbudgeted) == 8 * 10**8 - (64 + 4) * 2**20


def _integrated(vendor, name="GPU", **settings):
    return {"type": "integrated", "vendorID": vendor, "name": name, "cooperativeMatrix": 0, **settings}


_SMALL = (
    _integrated(0x14E4, "V3D 7.1.7.0", maxComputeSharedMemorySize=32768),
    _integrated(0x13B5, "Mali-G610"),
    _integrated(0x8086, "Intel(R) UHD Graphics 620 (KBL GT2)"),
    _integrated(0x1002, activeComputeUnitCount=2),
)
_LARGE = (
    _integrated(0x8086, "Intel(R) Arc(tm) Graphics (MTL)"),
    _integrated(0x8086, "Intel(R) Graphics (LNL)", cooperativeMatrix=1),
    _integrated(0x1002, activeComputeUnitCount=40),
    _integrated(0x10DE, "NVIDIA Tegra Orin"),
    _integrated(0x8086, type="discrete"),
)


@on_devices(*_SMALL, *_LARGE)
def test_small_integrated_gpus_are_known_by_their_makers(*indices):
    small = [index for index in indices if vulkan.card(index).small]
    assert small == list(indices[: len(_SMALL)])


@on_devices(_integrated(0x1002, pciBus=0xC5, memory=96 * 10**9), _integrated(0x8086, memory=96 * 10**9))
def test_an_apus_carve_out_is_not_capped_at_the_hosts_memory(apu, other):
    def found(index, **figures):
        """In GB, on a host that has 32, and 28 of them free."""
        folder = carve_out._PCI_DEVICES / "0000:c5:00.0"
        files = {folder / f"mem_info_vram_{name}": f"{size * 10**9}\n" for name, size in figures.items()}
        with mock.patch.multiple(
            host,
            free_memory=lambda: 28 * 10**9,
            total_memory=lambda: 32 * 10**9,
            system_file=lambda path: files.get(path, ""),
        ):
            return vulkan.card(index).carve_out / 10**9, vulkan.free_memory(index) / 10**9

    assert found(apu, total=96, used=1) == (96, 96)
    assert found(apu, total=4, used=1) == (4, 31)
    assert found(apu) == (64, 92)
    assert found(other) == (0, 28)


_PROBE = """
import sys
from tvm_stack.artifact.manifest import Requirements
from tvm_stack.runtime.vulkan import driver as vulkan
print(vulkan.device_count(), vulkan.obstacle(Requirements("vulkan", "", ""), 0), "tvm" in sys.modules)
"""


def probe(environment):
    command = [sys.executable, "-c", _PROBE]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def test_probing_needs_no_tvm_and_names_a_missing_loader_or_driver(tmp_path):
    plain = tools.environment(validate=False)
    assert probe(plain) == "1 None False\n"
    assert probe(plain | {"VK_DRIVER_FILES": str(tmp_path / "none.json")}).startswith(
        "0 Vulkan sees no device"
    )
    assert probe(shim.environment(validate=False)).startswith("0 Vulkan sees no device")
    (tmp_path / "libvulkan.so.1").write_text("not a library")
    assert probe(plain | {"LD_LIBRARY_PATH": str(tmp_path)}).startswith("0 There is no Vulkan loader")
