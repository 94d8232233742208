"""Sharing a test's cases out among the GPU profiles, since each pair compiles kernels of its own.

Every case runs on every CPU variant and on about a third of the GPU profiles, and every profile gets about
a third of the cases. Which third depends on the seed, so that a few commits cover every pair between them.
The GPU kit, and a run with TVMSTACK_TEST_EVERY_CASE=1, take every pair.
"""

import functools
import os
import subprocess
import zlib
from pathlib import Path

from benchmarks.gpu_kit.contents import SITE_VARIABLE

SEED_VARIABLE = "TVMSTACK_TEST_SEED"
_ROOT = Path(__file__).parents[2]


def seed_of(root):
    """The commit's first digits, or a checksum of the source in a tree that is no git checkout."""
    if (root / ".git").exists():
        return int(subprocess.check_output(["git", "-C", root, "rev-parse", "HEAD"])[:6], 16)
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(root.glob("tvm_stack/**/*.py"))))


def seed():
    """The seed is kept in the environment, so that all processes of a run collect the same tests."""
    if SEED_VARIABLE not in os.environ:
        os.environ[SEED_VARIABLE] = str(seed_of(_ROOT))
    return int(os.environ[SEED_VARIABLE])


def every_case():
    return "TVMSTACK_TEST_EVERY_CASE" in os.environ or SITE_VARIABLE in os.environ


def also(*cases):
    """Cases that repeat what others show, at the cost of more kernels. Only a run of every case has them."""
    return list(cases) if every_case() else []


def in_turns(test, but=None):
    """Within a file, a parameter `case` keeps its profiles from test to test, and so needs no new kernels."""
    test.in_turns, test.on_every_profile = True, but
    return test


def in_turns_but(case):
    return functools.partial(in_turns, but=case)


def has_turn(case, profile, turns=3):
    """Whether this run takes the pair of a case's number and a profile's. One seed in `turns` does."""
    return every_case() or (case + profile + seed()) % turns == 0


def describe():
    return "GPU cases: every pair" if every_case() else f"GPU cases: those of {SEED_VARIABLE}={seed()}"


def out_of_turn(items):
    seen = {}  # by file or test: its cases, and its profiles
    for item in items:
        if not getattr(item.function, "in_turns", False):
            continue
        others = dict(item.callspec.params)
        if profile := getattr(others.pop("target"), "profile", None):
            cases, profiles = seen.setdefault(item.module if "case" in others else item.function, ({}, {}))
            case = others.get("case", repr(others))
            numbers = cases.setdefault(case, len(cases)), profiles.setdefault(profile, len(profiles))
            if not has_turn(*numbers) and case != item.function.on_every_profile:
                yield item
