"""A .pt2 or TorchScript file runs no code of its own, unless it is trusted."""

import io
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.frontend.torch.files import import_file

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"a-b": nn.Linear(2, 2)})

    def forward(self, x, *, scale):
        with torch.no_grad():
            y = nn.functional.gelu(self.layers["a-b"](x), approximate="tanh")
        return {"all rows": y[: x.shape[0] // 2 + 1] * scale * x.shape[0] ** -0.5 + torch.tensor([1, 2])}


@pytest.fixture(scope="module")
def entries():
    shapes = {"x": {0: torch.export.Dim.AUTO}, "scale": None}
    program = torch.export.export(
        Plain(), (torch.ones(6, 2),), {"scale": torch.ones(2)}, dynamic_shapes=shapes
    )
    torch.export.save(program, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def written(entries, path):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)
    return path


def test_a_plain_program_needs_no_trust(entries, tmp_path):
    assert import_file(written(entries, tmp_path / "m.pt2"), None, None, False).outputs == ("all rows",)


@pytest.mark.parametrize("way", ["pickle", "expr_str", "target", "name", "native code"])
def test_a_program_with_code_is_refused_before_it_runs(entries, way, tmp_path):
    mark, model = tmp_path / "ran", entries["models/model.json"].decode()
    torch.save((Touch(mark),), pickled := io.BytesIO())
    edits = {
        "expr_str": ('"Symbol(', f"\"open('{mark}', 'w') and Symbol("),
        "target": ("aten.gelu.default", "aten.from_file.default"),
        "name": ('"forward_arg_names": ["x"', f"\"forward_arg_names\": [\"x=open('{mark}', 'w')\""),
    }
    change = {
        "pickle": {"data/sample_inputs/model.pt": pickled.getvalue()},
        "native code": {"data/aotinductor/model/model.so": b""},
    }.get(way) or {"models/model.json": model.replace(*edits[way])}
    with pytest.raises(UnsupportedModelError, match=f"{way}.*--trust-remote-code"):
        import_file(written(entries | change, tmp_path / "m.pt2"), None, None, False)
    assert not mark.exists()


class SavesWhenCalled(nn.Module):
    def __init__(self, path: str):
        super().__init__()
        self.path = path

    def forward(self, x):
        torch.save(x, self.path)
        return x + 1


class SavesWhenLoaded(SavesWhenCalled):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def __getstate__(self) -> tuple[str, bool]:
        return self.path, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]) -> None:
        self.path, self.training = state
        torch.save(torch.ones(1), self.path)


@pytest.mark.parametrize(
    ("kind", "found"), [(SavesWhenCalled, "aten::save"), (SavesWhenLoaded, "__setstate__")]
)
def test_torchscript_writes_no_file_unless_it_is_trusted(kind, found, tmp_path):
    mark, path = tmp_path / "ran", tmp_path / "m.pt"
    torch.jit.save(torch.jit.script(kind(str(mark))), path)
    with pytest.raises(UnsupportedModelError, match=f"{found}.*--trust-remote-code"):
        import_file(path, torch.ones(2), None, False)
    assert not mark.exists()
    if kind is SavesWhenLoaded:
        assert import_file(path, torch.ones(2), None, True).outputs == ("output",) and mark.exists()
