"""The files of tvmstack itself that a bundle carries."""

import ast
from collections.abc import Iterator
from pathlib import Path

from tvm_stack.artifact.profiles import data_folder

_PACKAGE = Path(__file__).parents[1]
# From these, a bundle takes only what the rest imports at its top, such as what `doctor` needs.
_BUILD_SIDE = (
    *("ir/", "checkpoints/", "frontend/", "kernels/", "backends/", "compiler/", "quant/", "building/"),
    *("tuning/", "bundling/", "support/progress.py", "cached_builds.py", "torch_backend.py"),
)
_LEFT_OUT = {"__pycache__", "data", "native"}


def run_side_files() -> dict[Path, Path]:
    """Maps each file's place under the packages' folder to the file here."""
    waiting = [
        path
        for path in _PACKAGE.rglob("*")
        if path.is_file()
        and not (name := path.relative_to(_PACKAGE)).as_posix().startswith(_BUILD_SIDE)
        and not any(part in _LEFT_OUT or part.startswith(".") for part in name.parts)
    ]
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _imported_files(path) if path.suffix == ".py" else ()
    files = {path.relative_to(_PACKAGE.parent): path for path in found}
    for folder in map(data_folder, ("schedules", "targets")):  # for `doctor`
        for path in folder.rglob("*.toml"):
            files[Path(_PACKAGE.name, "data", path.relative_to(folder.parent))] = path
    return files


def _imported_files(path: Path) -> Iterator[Path]:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, *parts = (start + alias.name).split(".")
                for count in range(1, len(parts) + 1) if top == _PACKAGE.name else ():
                    place = _PACKAGE.joinpath(*parts[:count])
                    yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))
