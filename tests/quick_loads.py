"""A shortcut for the models that a test builds and loads in its own process.

They carry no variants, and load without the check of a first load, which takes a process and seconds.
`tests/autotune` tests both, and every command that a test starts as a process has the check.
"""

import contextlib
from unittest import mock

from tvm_stack.autotune.tuner import Autotuner
from tvm_stack.measure.catalog import FixedVariants


class Unchecked(FixedVariants):
    def __init__(self, options=None):
        super().__init__()

    def check_ranks(self, model, folder, manifest):
        pass


@contextlib.contextmanager
def _loading_by(tuner, variants):
    with (
        mock.patch("tvm_stack.loading.Autotuner", tuner),
        mock.patch("tvm_stack.building.options.DEFAULT_VARIANTS", variants),
    ):
        yield


def quick_loads() -> contextlib.AbstractContextManager[None]:
    return _loading_by(Unchecked, "none")


def as_users_load():
    """Within it, builds and loads take no shortcut."""
    return _loading_by(Autotuner, "few")


def skip_first_loads():
    """For the rest of a process that runs a device for the tests."""
    mock.patch("tvm_stack.loading.Autotuner", Unchecked).start()
