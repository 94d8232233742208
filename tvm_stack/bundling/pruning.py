"""Copying of a package only what running needs, and its licence."""

import csv
import importlib.metadata
import re
import shutil
from importlib.metadata import Distribution
from pathlib import Path

from tvm_stack.errors import BuildError

_LEFT_OUT = re.compile(
    r"""
    \.\./ | bin/ | (.*/)?(__pycache__|tests|include)/
    | .*\.(pyi|pyx|pxd|pxi|c|cc|cpp|h|a|md|pth)$
    | .*\.dist-info/(INSTALLER|REQUESTED|RECORD|direct_url\.json|uv_cache\.json)$  # they tell of one install
    | tvm/lib/libtvm_(compiler|runtime_extra)
    | tvm/(3rdparty|backend/\w+|cmake|contrib|exec|lib64|relax|s_tir|src|topi|web)/
    | tvm_ffi/(3rdparty|share|src|stub)/
    | numpy/(distutils|f2py|_pyinstaller|random/_examples)/
    | numpy/_core/_simd\.  # for NumPy's own tests
    | (yaml/_yaml\.|_yaml/|wcwidth/_wcwidth_c\.)  # optional C code, whose speed is not needed
    | prompt_toolkit/contrib/
    | wcwidth/table_grapheme_overrides/_known_  # for named terminals, and prompt_toolkit names none
    | cffi/  # cryptography needs only its backend
    | nvidia/(?!.*/libcudart\.so)
    """,
    re.VERBOSE,
)
_LICENCE = re.compile(
    r".*\.dist-info/licen[cs]es/.*|(.*/)?(licen[cs]e|copying|notice)(?![^/]*\.pyc?$)[^/]*", re.IGNORECASE
)


def is_left_out(name: str) -> bool:
    return bool(_LEFT_OUT.match(name)) and (name.startswith("../") or not _LICENCE.fullmatch(name))


def copy_package(package: Distribution, folder: Path) -> list[Path]:
    """Returns the package's licence files in `folder`."""
    rows = sorted(row for row in csv.reader((package.read_text("RECORD") or "").splitlines()) if row)
    (metadata,) = (Path(name).parent for name, *_ in rows if re.fullmatch(r"[^/]+-info/METADATA", name))
    licences = [name for name, *_ in rows if _LICENCE.fullmatch(name) and not is_left_out(name)]
    rows = [row for row in rows if not is_left_out(row[0])]
    for name, *_ in rows:
        if not (source := Path(str(package.locate_file(name)))).is_file():
            raise BuildError(f"The package {package.name} lacks its file {source}. Reinstall it.")
        copy_file(source, folder / name)
    with (folder / metadata / "RECORD").open("w", newline="", encoding="utf-8") as record:
        csv.writer(record).writerows(rows)  # TVM finds its libraries by it
    if licences:
        return [folder / name for name in licences]
    stated = [
        value
        for field in ("License-Expression", "License", "Classifier")
        for value in package.metadata.get_all(field) or ()
    ]
    if not {"Apache-2.0", "License :: OSI Approved :: Apache Software License"} & set(stated):
        raise BuildError(
            f"The package {package.name} {package.version} has no licence file, so it cannot be passed on. "
            "Install a release that has one."
        )
    copy_file(own_licence(), folder / metadata / "LICENSE")  # the same text, which names no holder
    return [folder / metadata / "LICENSE"]


def own_licence() -> Path:
    """The licence is at the top of a checkout, or with an installed package's metadata."""
    top = Path(__file__).parents[2]
    if (top / "pyproject.toml").is_file() and (top / "LICENSE").is_file():
        return top / "LICENSE"
    for file in importlib.metadata.files("tvmstack") or ():
        if file.name == "LICENSE":
            return Path(file.locate())
    raise BuildError("This installation of tvmstack lacks its LICENSE. Reinstall it.")


def copy_file(source: Path, destination: Path) -> None:
    """Never makes a link, which would pass on each write to either file."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
