import re
from pathlib import Path

from tvm_stack.machine import best_cpu_profile

PROFILE = best_cpu_profile()
HEAD, GATED = "matrix_q8_259x72", "matrix_q8_344x72_gated"  # of the shared artifact; the first is tied


def documented(language):
    """The blocks of code in the manual."""
    text = (Path(__file__).parents[2] / "docs/guide/tuning.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def spoiled(statement, template="linear", when="True"):
    """A candidate's source: the built-in kernel, and then that statement."""
    return f"""
from tvm import tirx
from tvm_stack.kernels.builder import Array, Builder

def {template}(op, templates):
    if not {when}:
        return None
    own, b = templates.{template}(op), Builder()
    arrays = [Array(b, param) for param in own.params]
    x, out, n = arrays[0], arrays[-1], own.params[0].ty.shape[0]
    b.emit(own.body)
    {statement}
    return own.with_body(b.finish().body)
"""


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
