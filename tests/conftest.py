"""Builds that many tests share. A test that damages one copies it first."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Ours alone moves. Hugging Face's and pip's follow XDG_CACHE_HOME too, so they are pinned first."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        for variable, name in (("HF_HOME", "huggingface"), ("PIP_CACHE_DIR", "pip")):
            patch.setenv(variable, os.environ.get(variable, str(usual / name)))
        base = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:  # a parallel run's processes share their compiled code
            base = base.parent
        (base / "cache").mkdir(exist_ok=True)
        patch.setenv("XDG_CACHE_HOME", str(base / "cache"))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with tied embeddings, and its checkpoint in three or more shards."""
    from tests.models import save, tiny_model

    model = tiny_model(tie_word_embeddings=True)
    return model, save(model, tmp_path_factory.mktemp("tiny llama"), max_shard_size="150kB")


@pytest.fixture(scope="session")
def artifact(llama, tmp_path_factory):
    """That model at q8 for every CPU variant. Its dump is in the folder `dump` beside it."""
    import tvm_stack

    folder = tmp_path_factory.mktemp("built")
    return tvm_stack.build(llama[1], "cpu", output=folder / "artifact", dump=folder / "dump")
