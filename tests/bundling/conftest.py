"""A whole bundle takes seconds to make, so tests of the writer use ones of a few made-up packages."""

import sys
import zipfile
from pathlib import Path

import pytest

from tvm_stack.bundling import contents, writer


def write_wheel(folder, name, tag="py3-none-any", version="1.0", fields=(), licence=True):
    about = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": f"TAG = {tag!r}\n",
        f"{name}/tests/test_it.py": "",
        f"{name}/it.h": "",
        f"{about}/METADATA": "\n".join(
            ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields, ""]
        ),
        f"{about}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **({f"{about}/licenses/LICENSE": f"The licence of {name}"} if licence else {}),
    }
    files[f"{about}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{about}/RECORD"])
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """The run side is then the package `root`, which this can replace."""
    site = tmp_path / "site"
    monkeypatch.setattr(sys, "path", [str(site), *sys.path])
    monkeypatch.setattr(writer, "RUN_SIDE", ("root",))
    for decoders in ("PICTURES", "SOUND"):
        monkeypatch.setattr(writer, decoders, ())
    monkeypatch.setattr(contents, "run_side_files", lambda: {Path("tvm_stack/it.py"): Path(__file__)})

    def install(name, *args, **options):
        with zipfile.ZipFile(write_wheel(tmp_path / "installed", name, *args, **options)) as wheel:
            wheel.extractall(site)

    install("root")
    return install
