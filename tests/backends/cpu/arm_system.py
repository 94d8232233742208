"""Debian's arm64 Python and lavapipe in a folder, which `make test-arm` installs by running this file.

apt keeps its state in a folder of ours, so this needs no root and changes nothing of the machine's.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(sys.prefix).resolve() / "arm64"
PYTHON_VERSION = "3.11"
PACKAGES = ("python3", "libstdc++6", "libvulkan1", "mesa-vulkan-drivers")
# qemu looks for each path in ROOT first. Lavapipe's subgroups are 8 wide only with vectors of 256 bits.
LAVAPIPE = {
    "VK_DRIVER_FILES": "/usr/share/vulkan/icd.d/lvp_icd.aarch64.json",
    "VK_LOADER_LAYERS_DISABLE": "~implicit~",
    "LP_NATIVE_VECTOR_WIDTH": "256",
    "GALLIVM_PERF": "nopt",
}
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_SOURCE = f"deb [arch=arm64 signed-by={_KEYRING}] http://deb.debian.org/debian bookworm main\n"
_STAMP = ROOT / "installed"


def installed():
    return _STAMP.is_file() and _STAMP.read_text().split() == list(PACKAGES)


def unpack(packages, root):
    """With all that they depend on."""
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        state.chmod(0o755)  # root's apt downloads as another user
        for name in ("lists/partial", "archives/partial", "empty"):
            (state / name).mkdir(parents=True)
        (state / "sources.list").write_text(_SOURCE)
        (state / "status").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "Acquire::Languages": "none",
            "Acquire::IndexTargets::deb::DEP-11::DefaultEnabled": "false",
            "Dir::Cache": state,
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": state / "empty",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for package in sorted(state.glob("archives/*.deb")):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def install():
    shutil.rmtree(ROOT, ignore_errors=True)
    unpack(PACKAGES, ROOT)
    _STAMP.write_text("\n".join(PACKAGES))


def python(*arguments, processor="cortex-a76", **variables):
    """Runs it under qemu-user, with 16 KiB pages where qemu still offers them, and no program on PATH."""
    assert installed(), "The arm64 Python is missing: run `make test-arm`."
    qemu = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
    command = [qemu, "-cpu", processor, "-L", ROOT, ROOT / "usr/bin/python3", *arguments]
    environment = {"PATH": "", "QEMU_PAGESIZE": "16384", "TVM_THREAD_POOL_SPIN_COUNT": "0"} | variables
    environment["HOME"] = os.environ.get("XDG_CACHE_HOME", "")
    return subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=1200, check=False
    )


if __name__ == "__main__" and not installed():
    install()
