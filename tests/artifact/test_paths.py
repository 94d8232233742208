"""A manifest names nothing outside its folder, and nothing that could hang the reader."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.artifact.copies import LANGUAGE, edit_manifest, fields_of, record
from tvm_stack.artifact.reader import MOST_MANIFEST_BYTES, open_artifact
from tvm_stack.errors import ArtifactError

OUTSIDE = [
    "../outside",
    "lib/../../outside",
    "/etc/hostname",
    "a\0b",
    "",
    ".",
    "lib/",
    "./graph.json",
    "x" * 300,
]


def refused(folder, pattern):
    with pytest.raises(ArtifactError, match=pattern):
        open_artifact(folder)


@pytest.mark.parametrize("field", ["files", "file", "runtime"])
def test_names_that_leave_the_folder(stored, field):
    (outside := stored.parent / "outside").write_text("secret")
    for name in OUTSIDE:
        manifest = fields_of(LANGUAGE)
        manifest["files"][name] = record(outside)
        manifest["libraries"][0][field] = name
        (stored / "manifest.json").write_text(json.dumps(manifest))
        refused(stored, "outside the artifact")


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"target": "../mine.toml"}, "not a target's name"),
        ({"records": [["matrix_q4_32x32", '{"kernel": "/dev/zero"}']]}, "outside the folder of records"),
    ],
)
def test_other_fields_that_become_paths(stored, change, pattern):
    refused(edit_manifest(stored, lambda manifest: manifest["libraries"][0].update(change)), pattern)


@pytest.mark.parametrize("name", ["tokenizer.json", "lib", "manifest.sig"])
def test_a_link_may_not_lead_out(stored, name):
    (stored / "manifest.sig").touch()
    (stored / name).rename(outside := stored.parent / "outside")
    (stored / name).symlink_to(outside)
    refused(stored, "a link to a place outside")
    (stored / "manifest.json").rename(stored.parent / "manifest.json")  # which does not widen the artifact
    (stored / "manifest.json").symlink_to("../manifest.json")
    refused(stored, "a link to a place outside")
    (stored / name).unlink()
    outside.rename(stored / "inside")
    (stored / name).symlink_to("inside")
    open_artifact(stored)


def test_an_artifact_that_is_links_as_a_whole(tmp_path):
    (tmp_path / "current").symlink_to(LANGUAGE)
    open_artifact(tmp_path / "current")
    open_artifact(shutil.copytree(LANGUAGE, tmp_path / "farm", copy_function=os.symlink))

    def as_the_hub_caches(source, link):
        own, shared = (tmp_path / "hub" / place for place in ("models--a--b/blobs", "blobs/ab"))
        for folder in (own, shared):
            folder.mkdir(parents=True, exist_ok=True)
        blob = own / Path(source).name
        if source.endswith(".safetensors"):
            blob.symlink_to(shutil.copy(source, shared))
        else:
            shutil.copy(source, blob)
        Path(link).symlink_to(os.path.relpath(blob, Path(link).parent))

    snapshot = tmp_path / "hub/models--a--b/snapshots/0123"
    open_artifact(shutil.copytree(LANGUAGE, snapshot, copy_function=as_the_hub_caches))


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda x: x.symlink_to("/dev/zero"), lambda x: x.symlink_to(x)]
)
@pytest.mark.parametrize("name", ["manifest.json", "graph.json"])
def test_what_is_no_ordinary_file(stored, name, make):
    (stored / name).unlink()
    make(stored / name)
    refused(stored, name)


def test_size_and_nesting(stored):
    manifest, text = stored / "manifest.json", (stored / "manifest.json").read_text()
    os.truncate(manifest, MOST_MANIFEST_BYTES + 1)
    refused(stored, "over the limit")
    for nested in ("[" * 10**6, '{"a":' * 10**5, text.replace('"revision": null', '"a": ' + "[" * 10**5)):
        manifest.write_text(nested)
        refused(stored, "cannot be read")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows(stored, encoding):
    manifest = stored / "manifest.json"
    manifest.write_bytes(manifest.read_text().replace("\n", "\r\n").encode(encoding))
    assert open_artifact(stored) == open_artifact(LANGUAGE)
