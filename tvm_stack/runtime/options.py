"""How a model is to be loaded."""

import msgspec

from tvm_stack.errors import RequestError


class LoadOptions(msgspec.Struct, frozen=True):
    """The options of `tvm_stack.load`. With ranks, `threads` and `memory` are for each."""

    device: str = "auto"
    threads: int | None = None
    max_context: int | None = None
    memory: int | str | None = None
    max_batch: int | None = None
    deterministic: bool = False
    step_tokens: int | None = None
    autotune: bool = True
    progress: bool = False
    cpu_offload_gb: float | None = None  # None: as much as a GPU cannot hold
    most_free: int | None = None  # bytes that a language model may take for free, where others share a device

    def __post_init__(self) -> None:
        size = self.cpu_offload_gb
        if size is not None and (
            type(size) is bool or not isinstance(size, int | float) or not 0 <= size <= 1e6
        ):
            message = f"cpu_offload_gb must be a number of GiB from 0 on, but is {size!r:.40}."
            raise RequestError(message, "cpu_offload_gb")
