"""CUDA_VISIBLE_DEVICES and its kin, for Vulkan. Its drivers list a card that those variables hide."""

import os

from tvm_stack.errors import DeviceError
from tvm_stack.runtime.drivers import Card, driver

_PLATFORMS = {"nvidia": ("cuda", "CUDA"), "amd": ("rocm", "HIP")}  # by vendor: the kind, and its name


def hidden(card: Card, index: int) -> str | None:
    """Why that Vulkan device is not to be taken unless it is named, or None if it may be."""
    if not (settings := _settings(card.vendor)):
        return None
    kind, platform = _PLATFORMS[card.vendor]
    said = " and ".join(f"{name}={value!r}" for name, value in settings.items())
    subject, remedy = f"vulkan:{index} ({card.name})", f"only `--device vulkan:{index}` takes it"
    firsts = [value.partition(",")[0].strip() for value in settings.values()]
    if any(first == "" or first.startswith("-") for first in firsts):  # the usual ways to hide them all
        return f"{subject} is hidden by {said}, so {remedy}"
    # The vendor's own driver applies the variables, in a numbering that Vulkan's need not share.
    if visible := _addresses(kind):
        if card.address in visible:
            return None
        if card.address:
            return f"{subject} is hidden by {said}, so {remedy}"
    if set(firsts) == {"0"} and _is_only_card(card):
        return None
    return f"{subject} may be hidden by {said}, as {platform} does not list it, so {remedy}"


def _settings(vendor: str) -> dict[str, str]:
    """Gives the variables in force for the vendor's cards. HIP reads CUDA's where its own is not set."""
    names = []
    if vendor == "nvidia":
        names = ["CUDA_VISIBLE_DEVICES"]
    elif vendor == "amd":
        own = "HIP_VISIBLE_DEVICES"
        names = ["ROCR_VISIBLE_DEVICES", own if own in os.environ else "CUDA_VISIBLE_DEVICES"]
    return {name: os.environ[name] for name in names if name in os.environ}


def _addresses(kind: str) -> list[str]:
    gpus = driver(kind)
    try:
        return [gpus.card(index).address for index in range(gpus.device_count())]
    except DeviceError:
        return []


def _is_only_card(card: Card) -> bool:
    """A vendor's only card is number 0 to any driver. Two Vulkan drivers may list one card."""
    gpus = driver("vulkan")
    cards = [gpus.card(index) for index in range(gpus.device_count())]
    return len({each.address or index for index, each in enumerate(cards) if each.vendor == card.vendor}) == 1
