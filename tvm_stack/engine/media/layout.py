"""The text that stands for a picture in a prompt."""

from collections.abc import Iterator
from string import Template

from tvm_stack.artifact.pictures import Layout
from tvm_stack.engine.media.geometry import Plan


def labels(plan: Plan) -> Iterator[tuple[str, dict[str, int]]]:
    """For each tile or cell, the field of `Layout` that has its label, and the numbers for that."""
    lines, columns = plan.grid
    for index in range(lines * columns):
        line, column = divmod(index, columns)
        kind = "next" if column else "line" if line else "first" if plan.count > 1 else "alone"
        yield kind, {"row": line + 1, "column": column + 1, "index": index + 1}
    if plan.overview:
        yield "overview", {"row": lines, "column": columns, "index": plan.count}


def text_of(layout: Layout, plan: Plan) -> str:
    rows, parts = layout.row_token * layout.rows, list[str]()
    for kind, numbers in labels(plan):
        label = getattr(layout, kind)
        parts += Template(label).safe_substitute(numbers) if "$" in label else label, rows
    return "".join([*parts, layout.end])
