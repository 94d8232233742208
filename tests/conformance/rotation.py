"""Sharing a test's cases out among the GPU profiles, since each pair compiles kernels of its own.

Every case runs on every CPU variant and on about a third of the GPU profiles, and every profile gets about
a third of the cases. The GPU kit, and a run with TVMSTACK_TEST_EVERY_CASE=1, take every pair.
"""

import functools
import os

from benchmarks.gpu_kit.contents import SITE_VARIABLE

_TURNS = 3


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


def has_turn(case, profile):
    """By their numbers."""
    return every_case() or (case + profile) % _TURNS == 0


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
