"""Importing TVM quickly, and without torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


def import_tvm() -> None:
    """TVM's FFI imports torch if it can, which costs seconds and 200 MB. Hide it for that moment."""
    if sys.modules.get("tvm"):
        return
    hide = "torch" not in sys.modules
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with _quick_type_lookups():
            import tvm  # noqa: F401
    finally:
        if hide:
            del sys.modules["torch"]


@contextmanager
def _quick_type_lookups() -> Iterator[None]:
    """Without its compiler, TVM looks up some 150 types that are absent.

    Each miss is a C++ exception, whose backtrace reads the symbols of every loaded library: 0.3 s and 25 MB
    in all. This answers from the list of types instead. The FFI's version is pinned.
    """
    from tvm_ffi import core, registry

    look_up, known = core._object_type_key_to_index, set[str]()

    def checked(type_key: str) -> int | None:
        if type_key not in known:
            known.update(registry.get_registered_type_keys())
        return look_up(type_key) if type_key in known else None

    core._object_type_key_to_index = checked
    try:
        yield
    finally:
        core._object_type_key_to_index = look_up
