"""Every import of the run side, lazy or not, finds its module in a bundle."""

import ast
import importlib.metadata
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tvm_stack.bundling.packages import PICTURES, RUN_SIDE, SOUND
from tvm_stack.bundling.pruning import is_left_out
from tvm_stack.bundling.run_side import run_side_files

ROOT = Path(__file__).parents[2]
CARRIED = (*RUN_SIDE, *PICTURES, *SOUND)

# A bundle never gets as far as the imports in these functions.
UNREACHED = {
    "api.py": {"build", "_add_targets", "_search", "bundle"},
    "cli/common.py": {"_artifact_of"},
    "cli/verify.py": {"_compare"},
}


def imports(node, skipped):
    """As dotted names, each of which ends with a module or with something in one."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif not (isinstance(node, ast.FunctionDef) and node.name in skipped):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, skipped)


def test_the_run_side_imports_only_what_a_bundle_carries():
    files = run_side_files()
    theirs = {str(file) for name in CARRIED for file in importlib.metadata.files(name)}
    exists = theirs | {str(path.relative_to(ROOT)) for path in ROOT.glob("tvm_stack/**/*.py")}
    carried = {name for name in theirs if not is_left_out(name)} | set(map(str, files))
    missing = set()
    for place, source in files.items():
        name = str(place.relative_to("tvm_stack"))
        for module in (
            imports(ast.parse(source.read_text()), UNREACHED.get(name, ())) if name.endswith(".py") else ()
        ):
            parts = module.split(".")
            stems = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
            needed = {stem + end for stem in stems for end in (".py", "/__init__.py")} & exists
            if parts[0] not in sys.stdlib_module_names and not (needed and needed <= carried):
                missing.add(f"{name}: {module}")
    # Loading refuses an artifact with ranks before it gets here, where there is no torch.
    missing -= {f"runtime/parallel/group.py: {module}" for module in ("torch", "torch.distributed")}
    assert not missing, "Add the package to RUN_SIDE, or import our module at the top of the file."
    build_side = {"ir", "checkpoints", "frontend", "compiler", "quant", "building", "tuning"}
    assert not {place.parts[1] for place in files} & build_side


def test_what_it_carries_is_installed_with_tvmstack():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(CARRIED) <= {canonicalize_name(Requirement(each).name) for each in declared}
