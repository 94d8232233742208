import pytest

from tests.quick_loads import as_users_load


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test starts on a device that has met no library. Compiled code stays where the run keeps it."""
    monkeypatch.setattr("tvm_stack.autotune.record.cache_folder", lambda: tmp_path / "home")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("TVMSTACK_AUTOTUNE")
    with as_users_load():
        yield tmp_path / "home"
