"""What each CUDA kernel uses, read from ptxas' log and the PTX."""

import re

from tvm_stack.artifact.manifest import KernelUsage
from tvm_stack.backends.cuda.occupancy import multiprocessors
from tvm_stack.errors import BuildError

_TENSOR_CORES = re.compile(r"(?<![\w.])(?:mma(?:\.sp\S*?)?\.sync|wmma\.mma|wgmma\.mma_async|tcgen05\.mma)\.")


def kernel_usage(chip: int, log: str, ptx: str) -> list[KernelUsage]:
    ptx = re.sub(r"//(?! dynamic shared bytes).*", "", ptx)
    dynamic = re.findall(r"\.extern \.shared [^;]*?([\w$]+)\[\]", ptx)
    reports = dict(re.findall(r"entry function '([^']+)'(.*?Used [^\n]*)", log, re.DOTALL))
    limits = multiprocessors().get(f"sm_{chip}")
    kernels = []
    for entry in re.split(r"\.(?=entry |func )", ptx):
        if not (named := re.match(r"entry ([\w$]+)", entry)):
            continue
        report = reports.get(named[1], "")
        registers = re.search(r"Used (\d+) registers", report)
        frame = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        if not registers or not frame:
            raise BuildError(
                f"NVRTC's log for sm_{chip} does not give the registers and stack of {named[1]}. "
                "Install the release of nvidia-cuda-nvrtc that is known to: 13.0."
            )
        shared = int(found[1]) if (found := re.search(r"(\d+) bytes smem", report)) else 0
        # TVM leaves out the bound for a block of one thread.
        threads = int(found[1]) if (found := re.search(r"\.(?:max|req)ntid (\d+)", entry)) else 1
        noted = re.search(r"// dynamic shared bytes: (\d+)", entry)
        shared += int(noted[1]) if noted else 0
        occupancy = None
        if limits and (noted or not any(name in entry for name in dynamic)):
            occupancy = round(limits.occupancy(threads, int(registers[1]), shared), 4)
        kernels.append(
            KernelUsage(
                name=named[1],
                chip=chip,
                threads=threads,
                registers=int(registers[1]),
                shared_bytes=shared,
                local_bytes=int(frame[1]),
                spill_bytes=int(frame[2]),
                tensor_cores=bool(_TENSOR_CORES.search(entry)),
                occupancy=occupancy,
            )
        )
    return kernels
