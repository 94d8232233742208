"""The emulated GPU of a process that has only inherited `process.environment`.

Every such process pays for `install`, so the translators are imported when a first kernel is loaded.
"""

import ctypes
import os

VARIABLE = "TVMSTACK_EMULATOR"  # the threads, the shared bytes, the chip, and the stand-ins' folder
FAULT_VARIABLE = (
    "TVMSTACK_EMULATOR_FAULT"  # in each process, the kernel with this number faults; 1 is the first
)
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
CudaTranslator = ctypes.CFUNCTYPE(_INT, _POINTER, _POINTER, _INT)
HipTranslator = ctypes.CFUNCTYPE(_INT, _POINTER, ctypes.c_char_p, _POINTER, _INT)
DRIVER, CUDART, HIP = "libcuda.so.1", "libcudart.so.13", "rocm/lib/libamdhip64.so.6"
CORE = "libemulator.so"
_callbacks = []  # kept alive for the stand-ins


def install():
    """Once loaded, the stand-ins answer to their sonames, ahead of any real driver."""
    if VARIABLE not in os.environ:
        return
    threads, shared_bytes, chip, folder = os.environ[VARIABLE].split(" ", 3)

    def translate(name, *arguments):
        from tools.emulator import translations

        return getattr(translations, name)(folder, *arguments)

    if chip.startswith("sm_"):
        stand_in = ctypes.CDLL(f"{folder}/{DRIVER}")
        ctypes.CDLL(f"{folder}/{CUDART}")
        _callbacks.append(CudaTranslator(lambda *arguments: translate("for_cuda", *arguments)))
        stand_in.emulator_set_translator(_callbacks[-1])
    else:
        stand_in = ctypes.CDLL(f"{folder}/{HIP}")
        _callbacks.append(HipTranslator(lambda *arguments: translate("for_hip", *arguments)))
        stand_in.emulator_set_hip_translator(_callbacks[-1])
    stand_in.emulator_set_chip(chip.encode())
    stand_in.emulator_configure(int(threads), int(shared_bytes), False)
    plant_fault(int(os.environ.get(FAULT_VARIABLE, 0)))


def plant_fault(launches):
    """In a process with an emulated GPU: the kernel that is that many from now faults. 1 is the next."""
    ctypes.CDLL(CORE).emulator_plant_fault(launches)
