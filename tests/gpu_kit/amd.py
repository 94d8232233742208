"""The AMDGPU emulator in place of HIP, for an interpreter that has none of its sources."""

import contextlib
import os
import threading
from multiprocessing.connection import Client, Listener
from pathlib import Path

from tests.emulator.process import emulate, rocm_path, scratch
from tools.emulator import hip
from tools.emulator.toolchain import HIP
from tvm_stack.backends import kernel_cache

# Runs as the interpreter starts. It asks this process to check code objects, and to translate kernels.
_DRIVER = """
import ctypes, struct
from multiprocessing.connection import Client

def translate(image, kernel, text, capacity):
    sections_at, size, count = struct.unpack_from("<Q10xHH", ctypes.string_at(image, 64), 40)
    with Client({address!r}) as connection:
        connection.send((ctypes.string_at(image, sections_at + size * count), kernel))
        status, answer = connection.recv()
    answer = answer.encode()[: capacity - 1] + b"\\0"
    ctypes.memmove(text, answer, len(answer))
    return status

hip, pointer = ctypes.CDLL({hip!r}), ctypes.c_void_p
translator = ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_char_p, pointer, ctypes.c_int)(translate)
hip.emulator_set_hip_translator(translator)
hip.emulator_set_chip({profile.chip!r}.encode())
hip.emulator_configure({profile.max_threads_per_block}, {profile.shared_memory_bytes}, False)
"""


@contextlib.contextmanager
def emulated_hip(folder, profile):
    """In a bare Python's folder. The kit must have been built here, with the present kernel cache."""
    _register_cached_code()
    rocm_path()
    with Listener(family="AF_UNIX") as listener:
        source = _DRIVER.format(address=listener.address, hip=str(scratch() / HIP), profile=profile)
        (folder / "emulated_hip.py").write_text(source)
        server = threading.Thread(target=_serve, args=(listener, profile))
        server.start()
        try:
            yield
        finally:
            (folder / "emulated_hip.py").unlink()
            with Client(listener.address) as connection:
                connection.send(None)
            server.join()


def _register_cached_code():
    """The emulator runs the IR behind a code object. A kit has none, but the cache keeps both."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    for path in root.glob("tvmstack/kernels/" + "?" * 64):
        if "hsaco" in (parts := kernel_cache._read(path) or {}):
            hip.register(scratch(), parts["hsaco"], parts["llvm"].decode())


def _serve(listener, profile):
    while True:
        with contextlib.suppress(EOFError, OSError), listener.accept() as connection:  # a worker was killed
            if not (request := connection.recv()):
                return
            connection.send(_answer(profile, *request))


def _answer(profile, code_object, kernel):
    function, *rest = (hip._kernel_library, kernel.decode()) if kernel else (hip._check_code_object,)
    try:
        return 0, str(emulate(profile, function, scratch(), code_object, *rest))
    except RuntimeError as error:
        return 1, str(error)
