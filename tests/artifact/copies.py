"""Copies of the stored artifacts, to alter. They cost no build."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tvm_stack.artifact.writer import staged_folder
from tvm_stack.backends.link import find_compiler

STORED = Path(__file__).parent / "stored"
LANGUAGE, TENSOR = STORED / "v1-language", STORED / "v1-tensor"
GREEDY = {"temperature": 0, "max_tokens": 12}


def expected(stored):
    """From Transformers or torch."""
    return json.loads(Path(f"{stored}.json").read_text())


def answer(model):
    return list(model.complete(expected(LANGUAGE)["messages"], **GREEDY).token_ids)


def fields_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def edit_manifest(folder, edit):
    edit(manifest := fields_of(folder))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def record(path):
    return {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def rehash(folder):
    return edit_manifest(folder, lambda m: m.update(files={x: record(folder / x) for x in m["files"]}))


def library_of(folder):
    return folder / fields_of(folder)["libraries"][0]["file"]


def other_build(folder):
    """The language model with the same sizes, but other weights and another chat template."""
    shutil.copytree(LANGUAGE, folder)
    arrays = load_file(weights := folder / "weights-000.safetensors")
    save_file({name: np.roll(array, 1, axis=0) for name, array in arrays.items()}, weights)
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant", "ASSISTANT"))
    return edit_manifest(rehash(folder), lambda manifest: manifest.update(name="other"))


def stand_in_builds(monkeypatch):
    """Each build gives a copy of the stored tensor model at once. Returns the list of their outputs."""
    outputs = []

    def build(*_, output, **__):
        with staged_folder(output) as folder:
            shutil.copytree(TENSOR, folder, dirs_exist_ok=True)
        outputs.append(output)

    monkeypatch.setattr("tvm_stack.build", build)
    return outputs


def marking_library(folder):
    """A library that makes the file $MARK as soon as it is loaded."""
    source, library = folder / "mark.cc", folder / "mark.so"
    source.write_text(
        'extern "C" { char* getenv(const char*); int creat(const char*, unsigned); }\n'
        '__attribute__((constructor)) static void mark() { creat(getenv("MARK"), 0600); }\n'
    )
    subprocess.run([find_compiler(), "-shared", "-fPIC", "-nostdlib", source, "-o", library], check=True)
    return library
