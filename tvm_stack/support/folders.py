"""Where tvmstack keeps things between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Raises RuntimeError for a user with no home folder, unless XDG_CACHE_HOME is set."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tvmstack").expanduser()


def state_folder() -> Path:
    """Raises RuntimeError for a user with no home folder, unless XDG_STATE_HOME is set."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tvmstack").expanduser()
