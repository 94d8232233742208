"""An artifact that is replaced while it loads, or under a running server, never gives a mixture of builds."""

import os
import shutil
import threading

import httpx
import numpy as np
import pytest

import tvm_stack
from tests.artifact.copies import (
    GREEDY,
    LANGUAGE,
    TENSOR,
    answer,
    edit_manifest,
    expected,
    library_of,
    other_build,
    record,
)
from tests.command_line import in_process
from tvm_stack.artifact import reader, watch
from tvm_stack.autotune import session
from tvm_stack.engine import model as language_model
from tvm_stack.errors import ArtifactError
from tvm_stack.runtime import code, loaded
from tvm_stack.server.app import App
from tvm_stack.server.listen import Server, bind, url_of
from tvm_stack.server.settings import ServerSettings

# From the manifest's being read to the last file's.
MOMENTS = [
    (reader, "check_files"),
    (code, "load_library"),
    (loaded, "load_weights"),
    (language_model, "InputProcessor"),
]


@pytest.fixture
def other(tmp_path):
    return other_build(tmp_path / "other")


def swap(first, second):
    aside = first.rename(first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def overwrite(folder, source):
    """As `cp -r` does, into the same files."""
    shutil.copytree(source, folder, dirs_exist_ok=True)


def before(monkeypatch, moment, action, times=1):
    function, left = getattr(*moment), iter(range(times))

    def delayed(*arguments, **options):
        if next(left, None) is not None:
            action()
        return function(*arguments, **options)

    monkeypatch.setattr(*moment, delayed)


@pytest.mark.parametrize("replace", [swap, overwrite])
@pytest.mark.parametrize("moment", MOMENTS, ids=lambda moment: moment[1])
def test_load_starts_again(stored, other, monkeypatch, moment, replace):
    with tvm_stack.load(other) as model:
        whole = answer(model)
    assert whole != expected(LANGUAGE)["answer"]
    before(monkeypatch, moment, lambda: replace(stored, other))
    with tvm_stack.load(stored) as model:
        assert (model.name, answer(model)) == ("other", whole)


@pytest.mark.parametrize("linked", [False, True])
def test_a_swap_that_is_undone_is_noticed(stored, other, monkeypatch, linked):
    places = [stored, other]
    if linked:
        places = [stored.with_name(name) for name in ("current", "next")]
        for link, folder in zip(places, (stored, other), strict=True):
            link.symlink_to(folder)
    for moment in MOMENTS[2:]:
        before(monkeypatch, moment, lambda: swap(*places))
    with tvm_stack.load(places[0]) as model:
        assert answer(model) == expected(LANGUAGE)["answer"]


def test_one_that_never_holds_still_is_an_error(stored, other, monkeypatch):
    threads = set(threading.enumerate())
    before(monkeypatch, MOMENTS[2], lambda: swap(stored, other), times=99)
    with pytest.raises(ArtifactError, match="changed while it was being read"):
        tvm_stack.load(stored)
    assert set(threading.enumerate()) <= threads


def test_verify_blames_no_kernel_for_a_rebuild(stored, other, monkeypatch):
    before(monkeypatch, (session.Session, "_prove"), lambda: swap(stored, other))
    done = in_process("verify", stored, "--self-test")
    assert (done.returncode, done.stdout) == (1, "") and "changed while it was being read" in done.stderr


def test_code_that_arrives_after_the_check_never_runs(stored, marker, mark, monkeypatch):
    library = library_of(stored)
    planted = marker.read_bytes().ljust(library.stat().st_size, b"\0")
    monkeypatch.setattr(watch.Watch, "changed", lambda _: None)  # even where file times tell nothing
    before(monkeypatch, MOMENTS[1], lambda: library.write_bytes(planted))
    with pytest.raises(ArtifactError, match="has changed since it was checked"):
        tvm_stack.load(stored)
    assert not mark.exists()


@pytest.mark.parametrize("memfd", [True, False])
def test_the_same_path_gives_the_new_code(tmp_path, monkeypatch, memfd):
    """Even if the library keeps its name, which ours do not."""
    if not memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)

    def install(source):
        shutil.rmtree(folder := tmp_path / "model", ignore_errors=True)
        library = library_of(shutil.copytree(source, folder)).rename(folder / "lib/model.so")

        def rename(manifest):
            del manifest["files"][manifest["libraries"][0]["file"]]
            manifest["files"]["lib/model.so"], manifest["libraries"][0]["file"] = (
                record(library),
                "lib/model.so",
            )

        return edit_manifest(folder, rename)

    with tvm_stack.load(install(LANGUAGE)) as first, tvm_stack.load(install(TENSOR)) as second:
        output = second.run({"input": expected(TENSOR)["input"]})["output"]
        np.testing.assert_allclose(output, expected(TENSOR)["output"], atol=1e-5)
        assert answer(first) == expected(LANGUAGE)["answer"]


def empty_each_file(folder, _):
    for path in filter(os.path.isfile, folder.rglob("*")):
        os.truncate(path, 0)


def served_answers(folder, disturb):
    """The first request of each kind comes after `disturb`, so anything that is read late would show."""
    chat = {"model": "any", "messages": expected(LANGUAGE)["messages"], **GREEDY}
    grammar = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}
    requests = [
        ("chat/completions", chat | {"logprobs": True}),
        ("chat/completions", chat | {"response_format": grammar}),
        ("completions", {"model": "any", "prompt": "One, two", **GREEDY}),
    ]
    with tvm_stack.load(folder) as model, bind("127.0.0.1", 0) as listener:
        server = Server(App(model, ServerSettings()), listener)
        with httpx.Client(
            base_url=f"{url_of(listener)}/v1/", trust_env=False, timeout=60, verify=False
        ) as http:
            (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
            try:
                http.get("models").raise_for_status()
                disturb()
                return [
                    http.post(path, json=body).raise_for_status().json()["choices"] for path, body in requests
                ]
            finally:
                server.drain()
                thread.join(60)


@pytest.fixture(scope="module")
def undisturbed():
    return served_answers(LANGUAGE, lambda: None)


@pytest.mark.parametrize(
    "disturb", [swap, overwrite, empty_each_file, lambda folder, _: shutil.rmtree(folder)]
)
def test_a_running_server_keeps_its_answers(stored, other, undisturbed, disturb):
    assert served_answers(stored, lambda: disturb(stored, other)) == undisturbed
