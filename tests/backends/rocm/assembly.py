"""Checks on AMDGPU assembly, for faults that the emulator cannot see because it runs the LLVM IR."""

import re

_LDS_ACCESS = re.compile(r"ds_(?!swizzle|bpermute|permute)|flat_")
# In gfx12's waits for two counters, the low byte is that of LDS.
_WAIT = re.compile(r"s_waitcnt\b.*lgkmcnt\(0\)|s_wait_(loadcnt_|storecnt_)?dscnt 0x(0|\w+00)$")
_BARRIER = re.compile(r"s_barrier(_signal\b.*)?$")  # on gfx12, the signal lets the other waves go on


def instructions(body):
    lines = (line.partition(";")[0].strip() for line in body.splitlines())
    return [line for line in lines if line and (line.endswith(":") or not line.startswith("."))]


def bare_barriers(body):
    """The barriers that a wave can reach, by any path, with an access to LDS still under way."""
    code = instructions(body)
    labels = {line[:-1]: at for at, line in enumerate(code) if line.endswith(":")}
    pending = [at for at, line in enumerate(code) if _LDS_ACCESS.match(line)]
    seen, found = set(), []
    while pending:
        at = pending.pop()
        if at in seen or at == len(code):
            continue
        seen.add(at)
        line = code[at]
        assert not line.startswith(("s_setpc", "s_swappc")), "a jump that this check cannot follow"
        if _WAIT.match(line) or line == "s_endpgm":
            continue
        if _BARRIER.match(line):
            found.append(at)
        if line.startswith(("s_branch", "s_cbranch")):
            pending.append(labels[line.split()[-1]])
        if not line.startswith("s_branch"):
            pending.append(at + 1)
    return sorted(found)


def barrier_count(body):
    return sum(bool(_BARRIER.match(line)) for line in instructions(body))


def inner_loop(body):
    """The instructions of the shortest loop that has a barrier and a matrix instruction, if there is one."""
    code = instructions(body)
    labels = {line[:-1]: at for at, line in enumerate(code) if line.endswith(":")}
    ends = (
        (at, line.split()[-1]) for at, line in enumerate(code) if line.startswith(("s_branch", "s_cbranch"))
    )
    loops = ([x for x in code[labels[label] : at + 1] if not x.endswith(":")] for at, label in ends)
    return min((x for x in loops if products(x) and any(map(_BARRIER.match, x))), key=len, default=None)


def products(code):
    return sum(line.startswith(("v_wmma", "v_mfma")) for line in code)
