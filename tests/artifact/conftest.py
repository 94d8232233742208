import shutil

import pytest

from tests.artifact.copies import LANGUAGE, marking_library


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(LANGUAGE, tmp_path / "model")


@pytest.fixture(scope="session")
def marker(tmp_path_factory):
    return marking_library(tmp_path_factory.mktemp("marker"))


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """The file that `marker` makes."""
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    return tmp_path / "mark"
