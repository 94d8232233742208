"""The sharing of GPU cases among commits."""

import subprocess

from tests.conformance.rotation import SEED_VARIABLE, has_turn, seed_of


def test_three_seeds_in_a_row_take_every_pair_once(monkeypatch):
    monkeypatch.delenv("TVMSTACK_TEST_EVERY_CASE", raising=False)
    pairs, taken = [(case, profile) for case in range(5) for profile in range(4)], []
    for seed in ("7", "8", "9"):
        monkeypatch.setenv(SEED_VARIABLE, seed)
        taken += [pair for pair in pairs if has_turn(*pair)]
    assert sorted(taken) == pairs


def test_the_seed_follows_the_commit_or_else_the_source(tmp_path):
    (source := tmp_path / "tvm_stack").mkdir()
    (source / "a.py").write_text("a = 1")
    before = seed_of(tmp_path)
    (source / "a.py").write_text("a = 2")
    assert seed_of(tmp_path) != before
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)
    assert commit.startswith(f"{seed_of(tmp_path):06x}")
