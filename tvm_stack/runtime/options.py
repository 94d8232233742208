"""How a model is to be loaded."""

import msgspec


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
