"""Whatever is done to a manifest, a profile or a schedule, its reader gives a value or one of our errors."""

import contextlib
import copy
import json
import os
import shutil
import tomllib

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tvm_stack
from tests.artifact.copies import LANGUAGE, TENSOR, edit_manifest, fields_of
from tests.command_line import in_process
from tvm_stack.artifact.profiles import data_folder, read_schedule, resolve_target
from tvm_stack.artifact.reader import parse_manifest
from tvm_stack.artifact.rebuilding import rebuild_command
from tvm_stack.autotune.schedule_records import schedule_records
from tvm_stack.cli import inspect
from tvm_stack.errors import ArtifactError, BuildError, DeviceError
from tvm_stack.kernels.cpu.schedule import CpuSchedule
from tvm_stack.kernels.gpu.schedule import GpuSchedule
from tvm_stack.runtime.memory import plan_memory

EXAMPLES = int(os.environ.get("TVMSTACK_TEST_EXAMPLES", 150))
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
REMOVED = object()
ODD = [
    REMOVED,
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    2**62,
    2**64,
    10**400,
    0.5,
    1e308,
    float("nan"),
    [],
    {},
    [[]],
    [0],
]
ODD += [
    "",
    ".",
    "..",
    "/",
    "a\0",
    "a\n",
    "\ud800",
    "é",
    "~nobody-here",
    "x" * 5000,
    "9" * 5000,
    "cpu",
    "int8",
]


def places(value, path=()):
    """Every place in nested tables. Of a long list, the first few stand for all."""
    items = (
        value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    )
    return [place for key, inner in items for place in [(*path, key), *places(inner, (*path, key))]]


def at(tables, path):
    return at(tables[path[0]], path[1:]) if path else tables


def changed(tables, changes):
    tables = copy.deepcopy(tables)
    for path, value in changes:
        with contextlib.suppress(LookupError, TypeError):  # an earlier change took the place away
            if value is REMOVED:
                del at(tables, path[:-1])[path[-1]]
            else:
                at(tables, path[:-1])[path[-1]] = copy.deepcopy(value)
    return tables


def mutations(tables, encode):
    """The file with odd values, with values from elsewhere in it, or with bytes cut and inserted."""
    place, data = st.sampled_from(places(tables)), encode(tables)
    value = st.sampled_from(ODD) | st.integers(-2, 600) | place.map(lambda path: at(tables, path))
    edits = st.lists(st.tuples(place, value), min_size=1, max_size=2).map(
        lambda x: encode(changed(tables, x))
    )
    splices = st.builds(
        lambda start, cut, new: data[:start] + new + data[start + cut :],
        st.integers(0, len(data)),
        st.sampled_from([0, 1, 5, len(data)]),
        st.binary(max_size=4),
    )
    return st.integers(0, 4).flatmap(lambda kind: edits if kind else splices)


def as_json(tables):
    return json.dumps(tables).encode()


def as_toml(tables):
    def spelled(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {spelled(x)}" for key, x in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(spelled, value))}]"
        return {"null": "1979-05-27", "NaN": "nan"}.get(text := json.dumps(value), text)

    return "".join(f"{key} = {spelled(value)}\n" for key, value in tables.items()).encode()


def language_fields():
    """With the fields that only later releases and GPU libraries fill."""
    fields = fields_of(LANGUAGE) | {"keep": ["o_proj=q8"], "size_budget": 10**6}
    fields["calibration"] = {"file": "a.txt", "sha256": "00", "tokens": 5, "token_limit": 9}
    usage = {
        "name": "a",
        "chip": 80,
        "threads": 32,
        "shared_bytes": 0,
        "tensor_cores": False,
        "occupancy": 0.5,
    }
    usage |= dict.fromkeys(("registers", "local_bytes", "spill_bytes"), 8)
    library = fields["libraries"][0] | {"pool_windows": [0, 0], "records": [["a", '{"kernel": "a.json"}']]}
    needs = library["requires"] | {
        "device": "cuda",
        "cubins": [80],
        "ptx": 80,
        "glibc": "2.17",
        "machine": "z",
    }
    step = {"workspace": [{"shape": [4], "dtype": "int32"}], "replayable": True}
    gpu = {"target": "cuda", "requires": needs, "kernels": [usage, dict(usage)], "step": step}
    gpu["switches_order"] = True
    return fields | {"libraries": [library, copy.deepcopy(library) | gpu]}


def encoder_fields():
    fields = fields_of(TENSOR)
    info = fields["tensors"]
    info["inputs"][0]["name"] = info["indices"][0]["input"] = "input_ids"
    info["conditions"] = [["<=", ["*", "batch", 2], ["+", "input_1", 600]]]
    info["encoder"] = {"output": "output", "pooling": "mean", "normalize": True, "max_tokens": 9, "pad_id": 0}
    fields["files"]["tokenizer.json"] = {"size": 1, "sha256": ""}
    return fields


def use_manifest(data):
    """All that `inspect` and `load` work out from a manifest alone."""
    manifest = parse_manifest(data, LANGUAGE)
    str(inspect._summary(manifest)).encode()
    rebuild_command(manifest, LANGUAGE)
    for library in manifest.libraries:
        inspect._describe(library, None, None)
        inspect.print_kernels(library)
        if manifest.generates:
            with contextlib.suppress(DeviceError):
                plan_memory([(manifest.model, library)], 10**9, None, None, 4)
    if not manifest.generates:
        assert manifest.tensors.most_rows != -1
    assert parse_manifest(msgspec.json.encode(manifest), LANGUAGE) == manifest


@pytest.mark.parametrize("fields", [language_fields(), encoder_fields()], ids=["language", "tensor"])
def test_manifests(fields):
    use_manifest(as_json(fields))

    @seeded
    @given(mutations(fields, as_json))
    def check(data):
        with contextlib.suppress(ArtifactError):
            use_manifest(data)

    check()


def shipped(folder, name):
    return tomllib.loads((data_folder(folder) / f"{name}.toml").read_text())


def test_profiles(tmp_path):
    names = ("cpu-avx2", "cuda-tensor", "rocm-gfx1100", "vulkan-matrix", "cpu")

    @seeded
    @given(st.one_of([mutations({"name": "mine"} | shipped("targets", name), as_toml) for name in names]))
    def check(data):
        (tmp_path / "mine.toml").write_bytes(data)
        with contextlib.suppress(BuildError):
            for profile in resolve_target(str(tmp_path / "mine.toml")):
                assert profile.name.isprintable() and "/" not in profile.name and len(profile.name) < 200

    check()


@pytest.mark.parametrize(
    ("target", "name", "schema", "change"),
    [
        ("cpu-portable", "cpu-portable", CpuSchedule, {"q4": {"vectors": 4}}),
        ("cuda-tensor", "gpu", GpuSchedule, {"gemv": {"rows": 4}}),
    ],
)
def test_schedules(tmp_path, target, name, schema, change):
    profile = msgspec.structs.replace(resolve_target(target)[0], schedule=str(file := tmp_path / "mine.toml"))
    tables = shipped("schedules", name) | {"tuned": {"version": 1, "matrix_q4_32x32": change}}

    def read(data):
        file.write_bytes(data)
        return schedule_records(file, read_schedule(profile, schema))

    @seeded
    @given(mutations(tables, as_toml))
    def check(data):
        with contextlib.suppress(BuildError):
            read(data)

    assert read(as_toml(tables))
    check()


def test_profiles_that_would_hang_or_overflow(tmp_path):
    def family(number, members):
        (tmp_path / f"{number}.toml").write_text(f'kind = "family"\nmembers = {json.dumps(members)}')

    for number in range(40):  # 2**40 members
        family(number, [f"{number + 1}.toml"] * 2)
    family(40, ["cpu-portable"])
    (tmp_path / "deep.toml").write_text("a = " + "[" * 10**5)
    (tmp_path / "dotted.toml").write_text("a." * 10**5 + "a = 1")
    (tmp_path / "large.toml").touch()
    os.truncate(tmp_path / "large.toml", 2**33)
    os.mkfifo(tmp_path / "pipe.toml")
    for name in ("0", "deep", "dotted", "large", "pipe"):
        with pytest.raises(BuildError):
            resolve_target(str(tmp_path / f"{name}.toml"))


@pytest.mark.parametrize(
    "change", [{"pack": "pack_2"}, {"pack": "absent"}, {"arrays": [{"shape": [1], "dtype": "int32"}]}]
)
def test_a_manifest_at_odds_with_its_library(stored, change):
    edit_manifest(stored, lambda manifest: library(manifest)["parameters"][0].update(change))
    with pytest.raises(DeviceError, match="Cannot load"):
        tvm_stack.load(stored)


def library(manifest):
    return manifest["libraries"][0]


@pytest.mark.parametrize(
    ("source", "edit", "words"),
    [
        (LANGUAGE, lambda m: m["weights"][0].update(shape=[256, 64]), "and the manifest says"),
        (LANGUAGE, lambda m: m["weights"][0].update(shape=[256]), "is not a matrix"),
        (LANGUAGE, lambda m: m["weights"][0]["format"].update(bits=3), "unknown format"),
        (LANGUAGE, lambda m: m["model"].update(input_vocab_size=10**6), "no weight has that many rows"),
        (LANGUAGE, lambda m: m["model"].update(vocab_size=257), "over input_vocab_size"),
        (LANGUAGE, lambda m: m["model"].update(page_size=32), "page_size is 32"),
        (LANGUAGE, lambda m: m["model"]["layers"].pop(), "do not fit the layers"),
        (LANGUAGE, lambda m: m["text"].update(end_token_ids=[256]), "end token"),
        (LANGUAGE, lambda m: library(m)["pools"][0].update(dtype="object"), "not one of"),
        (LANGUAGE, lambda m: library(m).update(pool_windows=[0, 8]), "not the layers' windows"),
        (LANGUAGE, lambda m: library(m).update(pool_windows=[0]), "not the layers' windows"),
        (LANGUAGE, lambda m: m.pop("model"), "either `model` or `tensors`"),
        (TENSOR, lambda m: library(m).update(entry_points={"main": ["weights", "inputs"]}), "entry points"),
        (
            LANGUAGE,
            lambda m: library(m)["parameters"][1]["arrays"][0].update(dtype="int32"),
            "arrays that it lacks",
        ),
        (TENSOR, lambda m: m["tensors"]["indices"][0].update(input="other"), "index range"),
        (TENSOR, lambda m: m["tensors"].update(conditions=[["<=", "other", 1]]), "no input's dimension"),
        (TENSOR, lambda m: m["tensors"].update(inputs=[]), "no dynamic first axis"),
    ],
)
def test_a_manifest_at_odds_with_itself_or_its_weights(tmp_path, source, edit, words):
    folder = edit_manifest(shutil.copytree(source, tmp_path / "copy"), edit)
    assert words in in_process("inspect", folder).stderr
    with pytest.raises(ArtifactError, match=words):
        tvm_stack.load(folder)
