"""The instructions that sm_90a adds, as C, and the checks on registers that a wgmma has in flight."""

import re
from collections import defaultdict

from tools.emulator.instructions import poll, rule, vector, wait

# Clusters lie along x.
SPECIAL = {
    "%nsmid": "MULTIPROCESSORS",
    "%cluster_ctarank": "t->rank",
    "%cluster_nctarank": "t->cluster",
    "%cluster_ctaid.x": "t->rank",
    "%cluster_nctaid.x": "t->cluster",
    "%clusterid.x": "(t->ctaid[0]/t->cluster)",
    "%nclusterid.x": "(t->nctaid[0]/t->cluster)",
}
SHARED = r"\.shared(?:::cta|(::cluster))?"
COPY = r"\.shared::(cta|cluster)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes(\.multicast::cluster)?"
HINT = r"(?:\.L2::cache_hint)?"
REGISTER_FILE = 65536


def first_registers(threads, blocks):
    """What ptxas gives each thread of a kernel that has setmaxnreg, by its launch bounds."""
    return threads and min(REGISTER_FILE // (threads * max(blocks, 1)) // 8 * 8, 256)


class Operands:
    """The registers of a kernel's wgmma instructions.

    NVVM copies accumulators around inline assembly, and ptxas gives a value and its copies one register. So a
    `mov` between registers touches no accumulator, and a value that is in flight stays so in its copies.
    """

    def __init__(self, body):
        self.sums, self.fragments = set(), set()
        for sums, fragments in re.findall(r"wgmma\.mma_async\S*\s*(\{.*?\})\s*,\s*(\{.*?\})?", body, re.S):
            self.sums.update(vector(sums))
            self.fragments.update(vector(fragments) if fragments else ())
        self.held = self.sums | self.fragments
        self.copies, targets = set(self.sums), defaultdict(set)
        for to, source in re.findall(r"mov\.\w+\s+([%\w]+),\s*([%\w]+);", body) if self.sums else ():
            targets[source].add(to)
        while more := set().union(*(targets.pop(name, ()) for name in self.copies)):
            self.copies |= more

    def checks(self, opcode, operands):
        """The steps that go before an instruction, each as an opcode and its operand."""
        if not self.sums:
            return []
        first, rest = re.match(r"(\{.*?\}|[^,]*)(.*)", operands, re.S).groups()
        if first.startswith("["):
            first, rest = "", operands
        written, read = (re.findall(r"[%\w]+", text) for text in (first, rest))
        if opcode.startswith("wgmma"):
            written = []
        elif opcode.startswith("mov") and re.fullmatch(r"[%\w]+,\s*[%a-zA-Z]\w*", operands):
            written, read = [name for name in written if name in self.fragments], []
        reads = [("check_result", name) for name in read if name in self.copies]
        return reads + [("check_operand", name) for name in written if name in self.held]


@rule("check_result")
def _check_result(a):
    """The translator's own, as is the next."""
    return (
        f'if((s64){a[0]}>>32>t->completed)emulator_fault("a read of an accumulator with a wgmma in flight");'
    )


@rule("check_operand")
def _check_operand(a):
    return f'if((s64)(&{a[0]})[1]>t->completed)emulator_fault("a write to a register of a wgmma in flight");'


@rule(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)(?:k16\.f32\.(b?f16)\.\2|k32\.f32\.e4m3\.e4m3)")
def _multiply(a, n, kind):
    """The accumulators' numbers are the step's first words. FP8 operands cannot be transposed."""
    in_registers, code, a = a[1].startswith("{"), "", a if kind else [*a, "0", "0"]
    if in_registers:
        for i, register in enumerate(vector(a[1])):
            code += f"t->words[{i}]={register};(&{register})[1]=t->committed+1;"
        a = [a[0], "0", *a[2:6], "0", a[6]]
    flags = f"{int(kind == 'bf16')},{int(in_registers)},{a[3]}&1,{a[6]},{a[7]},{int(not kind)}"
    fields = f"s+2,{a[1]},{a[2]},{n},{a[4]}*{a[5]},{flags}"
    return f"{code}t->wgmma=(Wgmma){{{fields}}};return suspend(t,AT_WGMMA,SITE,next);"


@rule(r"cvt\.rn\.satfinite\.e4m3x2\.f32")
def _convert_to_e4m3(a):
    return f"{a[0]}=(u32)to_e4m3(f32({a[1]}))<<8|to_e4m3(f32({a[2]}));"


@rule(r"wgmma\.fence\.sync\.aligned")
def _fence_registers(a):
    return "t->has_fenced=1;"


@rule(r"wgmma\.commit_group\.sync\.aligned")
def _commit_group(a):
    return "++t->committed;"


@rule(r"wgmma\.wait_group\.sync\.aligned")
def _wait_group(a):
    return f"emulator_wait_wgmma(t,{a[0]});"


@rule(r"mbarrier\.init\.shared(?:::cta)?\.b64")
def _initialize(a):
    return f"emulator_mbarrier_init({a[0][1:-1]},{a[1]});"


@rule(rf"mbarrier\.arrive(\.expect_tx)?(?:\.release\.(?:cta|cluster))?{SHARED}\.b64")
def _arrive(a, expects, anywhere):
    """The state that it returns is for a form of wait that is refused."""
    count, size = ("1", a[2]) if expects else ([*a, "1"][2], "0")
    return f"emulator_mbarrier_arrive({a[1][1:-1]},{int(bool(anywhere))},{count},{size});"


@rule(rf"mbarrier\.expect_tx(?:\.relaxed\.(?:cta|cluster))?{SHARED}\.b64")
def _expect(a, anywhere):
    return f"emulator_mbarrier_arrive({a[0][1:-1]},{int(bool(anywhere))},0,{a[1]});"


@rule(r"mbarrier\.try_wait\.parity(?:\.acquire\.(?:cta|cluster))?\.shared(?:::cta)?\.b64")
def _try_wait(a):
    """It may wait for as long as the system likes, and here that is until it succeeds."""
    return poll(f"emulator_mbarrier_wait({a[1][1:-1]},{a[2]})") + f"{a[0]}=1;"


@rule(r"fence\.proxy\.async(?:\.shared::(?:cta|cluster))?")
def _fence_proxies(a):
    return "emulator_proxy_fence();"


@rule(r"fence(?:(\.mbarrier_init\.release)|\.sc|\.acq_rel)?\.cluster")
def _fence_cluster(a, only_init):
    return f"emulator_cluster_fence({int(bool(only_init))});"


@rule(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?")
def _cluster_arrive(a, relaxed):
    return wait("AT_SHUFFLE", "~0u") + f"emulator_cluster_arrive({int(bool(relaxed))});"


@rule(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?")
def _cluster_wait(a):
    return poll("emulator_cluster_wait()")


@rule(r"mapa\.shared::cluster\.u32")
def _map_address(a):
    check = f'if((u32){a[2]}>=t->cluster)emulator_fault("mapa of a rank outside the cluster");'
    return f"{check}{a[0]}=(u32){a[2]}<<RANK_SHIFT|({a[1]})&(1<<RANK_SHIFT)-1;"


def _copy(call, to, space, mask):
    check = f'if((u32)({to})>>RANK_SHIFT!=t->rank)emulator_fault("a .shared::cta copy to another block");'
    return check * (space == "cta") + f"{call},{f'(u16){mask[0]}' if mask else -1});"


@rule(rf"cp\.async\.bulk{COPY}{HINT}")
def _bulk_copy(a, space, multicast):
    call = f"emulator_bulk_copy({a[0][1:-1]},{a[1][1:-1]},{a[2]},{a[3][1:-1]}"
    return _copy(call, a[0][1:-1], space, multicast and a[4:])


@rule(rf"cp\.async\.bulk\.tensor\.([1-5])d{COPY}{HINT}")
def _tensor_copy(a, rank, space, multicast):
    """`[map, {x, y}]` comes as three operands."""
    call = f"emulator_tensor_copy({a[0][1:-1]},{a[1][1:]},(int[]){a[2]},{rank},{a[4][1:-1]}"
    return _copy(call, a[0][1:-1], space, multicast and a[5:])


@rule(rf"cp\.async\.bulk\.prefetch\.L2\.global{HINT}")
def _bulk_prefetch(a):
    return f"emulator_prefetch({a[0][1:-1]},{a[1]},16);"


@rule(r"prefetch(?:\.param)?\.tensormap")
def _prefetch_map(a):
    return f"emulator_prefetch_map({a[0][1:-1]});"


@rule(r"griddepcontrol\.wait")
def _wait_for_grids(a):
    return "if(emulator_dependent)emulator_wait_for_grids();"


@rule(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _set_registers(a, action):
    return poll(f"emulator_set_registers({a[0]},{int(action == 'inc')})")


@rule(r"elect\.sync")
def _elect(a):
    lane, flag = a[0].split("|")
    return wait("AT_SHUFFLE", a[1]) + f"u64 _;{flag}=t->laneid==({lane}=__builtin_ctz(t->mask));"
