"""Records in schedules and in the store."""

import io
import tokenize
import tomllib
from pathlib import Path

import pytest
import tvm_ffi
from msgspec.structs import replace

from tests.artifact.copies import stand_in_builds
from tests.tuning.helpers import PROFILE, documented
from tvm_stack import cached_builds as cache
from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.autotune.schedule_records import Record, format_records, parse_records
from tvm_stack.building.targets import make_backends
from tvm_stack.compiler.tuned import space, store
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.kernels.cpu.templates import CpuTemplates
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.ops import Linear, Matrix

BASE = CpuTemplates(PROFILE)
NAME, RECORD = "matrix_q4_20x32", Record({"q4": {"vectors": 8, "tile_rows": [2]}})
MATRIX = Matrix(20, 32, FORMATS["q4"])


def saved(records, profile=PROFILE):
    kept = store.Store(records, profile, store.device_name("cpu"))
    kept.folder.mkdir(parents=True, exist_ok=True)
    kept.add({NAME: RECORD}, BASE.schedule)
    return kept


def test_a_stored_file_can_be_appended_to_a_schedule(records, tmp_path):
    own = Path(PROFILE.schedule).read_text().partition("[tuned]")[0]
    (path := tmp_path / "mine.toml").write_text(own + saved(records).path.read_text(), encoding="utf-8-sig")
    profile = replace(PROFILE, schedule=str(path))
    tuned, other = TunedTemplates(profile, CpuTemplates(profile), {}), replace(MATRIX, rows=21)
    assert tuned.matrix_arrays(MATRIX) != BASE.matrix_arrays(MATRIX)
    assert tuned.matrix_arrays(other) == BASE.matrix_arrays(other)
    measured = TunedTemplates(profile, BASE, {NAME: Record()})
    assert tvm_ffi.structural_equal(measured.pack(MATRIX), BASE.pack(MATRIX), True)
    assert len(parse_records(tomllib.loads(documented("toml")[0]), BASE.schedule, path)) == 2

    notes = []
    assert store.stored_records(profile, BASE.schedule, notes.append) == {}
    assert "are not used" in notes[0]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "gives version 2"),
        ("version = 1", "", "gives no version"),
        ("vectors = 8", "vectors = 3", r"in matrix_q4_20x32, .*q4\.vectors"),
        ("q4.vectors", "q4.wectors", "wectors"),
        ("matrix_q4", "matrix-q4", "is not a table named"),
        ("[tuned.", "[tunes.", "outside any"),
        ("[2]", "[2", "as TOML"),
        ("q4.vectors = 8", 'kernel = "gone.json"', "gone.json cannot be read"),
    ],
)
def test_a_damaged_record_stops_a_build_at_once(records, monkeypatch, old, new, words):
    path = saved(records).path
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BuildError, match=f"{words}.*TVMSTACK_RECORDS=off"):
        make_backends([PROFILE])
    monkeypatch.setenv("TVMSTACK_RECORDS", "off")
    make_backends([PROFILE])


def test_a_stored_kernel_holds_only_as_it_was_checked(tmp_path):
    record = store.write_kernel(tmp_path, "my kernel", RECORD, {"op": "code"})
    assert store.read_kernel(tmp_path, record) == {"op": "code"}
    with pytest.raises(BuildError, match="checked with other values"):
        store.read_kernel(tmp_path, Record({}, record.kernel))
    (tmp_path / record.kernel).write_text("{}")
    with pytest.raises(BuildError, match="is damaged"):
        store.read_kernel(tmp_path, record)


def test_the_cached_build_notices_records(llama, records, monkeypatch):
    builds = stand_in_builds(monkeypatch)
    for _ in range(2):
        cache.cached_build(str(llama[1]), [PROFILE.name])
    saved(records)
    cache.cached_build(str(llama[1]), [PROFILE.name])
    assert len(builds) == 2


@pytest.mark.parametrize("target", [PROFILE.name, "cuda-sm80"])
def test_every_generated_record_is_valid_and_survives_toml(target):
    (profile,) = resolve_target(target)
    schedule = (BASE if profile == PROFILE else GpuTemplates(profile)).schedule
    moves = space.moves(Linear(MATRIX), Record(), schedule)
    assert moves
    for move in moves:
        made = {NAME: space.moved(Record(), schedule, move)}
        assert made[NAME].applied(schedule) != schedule
        assert parse_records(tomllib.loads(format_records(made)), schedule, Path()) == made


@pytest.mark.parametrize(
    ("name", "first", "reworded"),
    [
        (
            "a.py",
            'def f():\n    return "#1"',
            '"""New."""\n\ndef f():  # it\'s\n    """A\n\n    b."""\n    return "#1"',
        ),
        ("a.py", 'f(\n    """#1""",\n)', 'f(\n    # "a\n    """#1""",\n)'),
        ("a.cuh", 'asm("// #1");', '// it\'s\nasm("// #1");  // "b'),
        ("a.ll", "call void @f() #1", "; a\ncall void @f() #1 ; b"),
    ],
)
def test_the_fingerprint_follows_code_and_not_its_wording(tmp_path, name, first, reworded):
    def code(text):
        (tmp_path / name).write_text(text)
        return store.code_of(tmp_path / name)

    assert code(reworded) == code(first) != code(first.replace("#1", "#2"))


def test_the_fingerprint_leaves_out_no_code_of_the_kernels():
    """Python's own tokenizer is the reference. A docstring is a string that starts a statement."""

    def words(text, docstrings):
        tokens = [t for t in tokenize.generate_tokens(io.StringIO(text).readline) if t.type not in unseen]
        return [
            token.string.split()
            for before, token in zip([None, *tokens], tokens, strict=False)
            if token.string.strip()
            and (docstrings or not token.string.startswith('"""') or (before and before.string.strip()))
        ]

    unseen = tokenize.COMMENT, tokenize.NL
    for path in Path(store.__file__).parents[2].glob("**/*.py"):
        if {"kernels", "backends"} & set(path.parts):
            assert words(store.code_of(path), True) == words(path.read_text(), False), path
