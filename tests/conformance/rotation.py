"""Sharing a test's cases out among the GPU profiles, since each pair compiles kernels of its own.

Every case runs on every CPU variant and on about a third of the GPU profiles, and every profile gets about
a third of the cases. The GPU kit, and a run with TVMSTACK_TEST_EVERY_CASE=1, take every pair.
"""

import os

from benchmarks.gpu_kit.contents import SITE_VARIABLE

_TURNS = 3


def every_case():
    return "TVMSTACK_TEST_EVERY_CASE" in os.environ or SITE_VARIABLE in os.environ


def in_turns(test):
    test.in_turns = True
    return test


def out_of_turn(items):
    seen = {}  # by test: its cases, and its profiles
    for item in [] if every_case() else items:
        if not getattr(item.function, "in_turns", False):
            continue
        others = dict(item.callspec.params)
        if profile := getattr(others.pop("target"), "profile", None):
            cases, profiles = seen.setdefault(item.function, ({}, {}))
            turn = cases.setdefault(repr(others), len(cases)) + profiles.setdefault(profile, len(profiles))
            if turn % _TURNS:
                yield item
