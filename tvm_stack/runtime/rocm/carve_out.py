"""The memory that firmware sets aside for an AMD APU's GPU. Linux does not count it as the host's."""

from pathlib import Path

from tvm_stack.support import host

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def size(address: str) -> int | None:
    """Gives the bytes for the GPU at that PCI address, or None where amdgpu's files cannot be seen."""
    return _figure(address, "total")


def unused(address: str) -> int | None:
    total, used = size(address), _figure(address, "used")
    return None if total is None or used is None else max(total - used, 0)


def _figure(address: str, name: str) -> int | None:
    text = host.system_file(_PCI_DEVICES / address / f"mem_info_vram_{name}").strip()
    return int(text) if text.isdigit() else None
