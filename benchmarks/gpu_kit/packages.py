"""The Python packages that a kit carries, at the versions installed here, with their licences."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tvm_stack.errors import BuildError

# Each distribution, and a pattern for the files that stay behind.
_CARRIED = {
    "apache-tvm": r"tvm/(lib/libtvm_compiler|(3rdparty|cmake|include|lib64|relax|s_tir|src|topi|web)/)",
    "apache-tvm-ffi": r"tvm_ffi/(3rdparty|include|share|src)/",
    "nvidia-cuda-runtime": r"nvidia/(?!.*/libcudart\.so)",
    "iniconfig": "",
    "ml-dtypes": "",
    "msgspec": "",
    "packaging": "",
    "pluggy": "",
    "pygments": "",
    "pytest": "",
    "safetensors": "",
    "typing-extensions": "",
}


def carry_packages(folder: Path, python: str, cuda: bool = True) -> dict[str, str]:
    """Copies them into `folder`, for a Python such as 3.12. Returns their versions."""
    names = [name for name in _CARRIED if cuda or not name.startswith("nvidia")]
    found = {name: importlib.metadata.distribution(name) for name in names}
    versions = {name: distribution.version for name, distribution in found.items()}
    with tempfile.TemporaryDirectory() as other:
        if foreign := [name for name, distribution in found.items() if not _runs_on(distribution, python)]:
            _install([f"{name}=={versions[name]}" for name in foreign], python, other)
            for name in foreign:
                (found[name],) = importlib.metadata.distributions(name=name, path=[other])
        for name, distribution in found.items():
            _copy(distribution, _CARRIED[name], folder)
    return versions


def _runs_on(distribution: importlib.metadata.Distribution, python: str) -> bool:
    tags = re.findall(r"^Tag: \w+-(\w+)-", distribution.read_text("WHEEL") or "", re.MULTILINE)
    return bool({"none", "abi3", "cp" + python.replace(".", "")} & set(tags))


def _install(requirements: list[str], python: str, folder: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", "--python-version", python, "--target", folder, *requirements]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(
            f"pip could not fetch {', '.join(requirements)} for Python {python}: {done.stderr.strip()}"
        )


def _copy(distribution: importlib.metadata.Distribution, left_out: str, folder: Path) -> None:
    files = [
        file
        for file in distribution.files or ()
        if not {"..", "__pycache__"} & set(file.parts) and not (left_out and re.match(left_out, str(file)))
    ]
    if not any("licen" in str(file).lower() for file in files):
        raise BuildError(f"The package {distribution.name} has no licence file, so a kit cannot carry it.")
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.locate(), folder / file)
