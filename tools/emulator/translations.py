"""Kernels for processes that inherit the emulator. Each is translated once in a test run, and then shared."""

import ctypes
import functools
import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

from tools.emulator import device, hip, toolchain
from tvm_stack.runtime.loader import import_tvm


def for_cuda(folder, image, text, capacity):
    return device.reply(text, capacity, _cuda_library, Path(folder), device.fatbin_at(image))


def for_hip(folder, image, kernel, text, capacity):
    arguments = Path(folder), hip.code_object_at(image)
    if kernel:
        return device.reply(text, capacity, _hip_library, *arguments, kernel.decode())
    return device.reply(text, capacity, hip._check_code_object, *arguments)


def _once(folder, key, make):
    """Processes that come together each make it, and the last one's stays."""
    record = folder / f"{hashlib.sha256(key).hexdigest()}.translated"
    if not record.exists():
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pickle.dumps(make()))
        draft.replace(record)
    return pickle.loads(record.read_bytes())


def _cuda_library(folder, fatbin):
    library, handlers = _once(
        folder, fatbin, lambda: (toolchain.build_kernels(fatbin, folder), toolchain.loaded_handlers)
    )
    for path in set(handlers.values()):
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    toolchain.loaded_handlers.update(handlers)
    return library


def _hip_library(folder, code_object, kernel):
    def ask():
        compiler = _compiler()
        pickle.dump((folder, code_object, kernel), compiler.stdin)
        compiler.stdin.flush()
        if isinstance(answer := pickle.load(compiler.stdout), Exception):
            raise answer
        return answer

    return _once(folder, hip._ir_file(folder, code_object).read_bytes() + code_object + kernel.encode(), ask)


@functools.cache
def _compiler():
    """AMD's kernels need TVM's LLVM, which a process that only runs models leaves out. It ends with us."""
    variables = {name: value for name, value in os.environ.items() if name != "TVM_USE_RUNTIME_LIB"}
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)


def _serve():
    import_tvm()
    while sys.stdin.buffer.peek(1):
        try:
            answer = hip._kernel_library(*pickle.load(sys.stdin.buffer))
        except Exception as error:  # TVM's errors cannot be pickled
            answer = RuntimeError(str(error))
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
