"""What the tests' kernels for sm_90a share."""

import functools

from tests.emulator import raw

PRELUDE = r"""
typedef unsigned u32;
typedef unsigned long long u64;
struct alignas(64) Map { u64 opaque[16]; };
#define MAP const __grid_constant__ Map
#define ASM(text, ...) asm volatile(text ";" :: __VA_ARGS__ : "memory")
#define COPY ".shared::cluster.global.mbarrier::complete_tx::bytes"
#define CLUSTER_SYNC ASM("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned")
extern __shared__ __align__(1024) uint4 pool[];
inline u32 at(u32 offset) { return __cvta_generic_to_shared(pool) + offset; }
inline u32 rank() { u32 r; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(r)); return r; }
inline u32 in_block(u32 address, u32 block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}
inline void init(u32 barrier, u32 count) {
  ASM("mbarrier.init.shared::cta.b64 [%0], %1", "r"(barrier), "r"(count));
}
inline void arrive(u32 barrier) { ASM("mbarrier.arrive.shared::cluster.b64 _, [%0]", "r"(barrier)); }
inline void expect(u32 barrier, u32 bytes) {
  ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1", "r"(barrier), "r"(bytes));
}
inline void wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
      :: "r"(barrier), "r"(parity) : "memory");
}
inline void copy(u32 to, const void* from, u32 bytes, u32 barrier) {
  ASM("cp.async.bulk" COPY " [%0], [%1], %2, [%3]", "r"(to), "l"(from), "r"(bytes), "r"(barrier));
}
"""


def run(source, arrays, threads, blocks=1, shared_bytes=48 << 10, **attributes):
    shape = threads, blocks, shared_bytes, shared_bytes
    return raw.run(PRELUDE + source, arrays, *shape, profile=raw.HOPPER, **attributes)


def planted(source, right, wrong):
    assert right in source
    return source.replace(right, wrong)


@functools.cache
def wgmma(n, kind="f16", in_registers=False, transposes=(0, 0)):
    """Defines multiply(d, a, b, adds), and pin(d), which the compiler moves no use of the sums past."""
    count = n // 2
    sums, outputs = (",".join(form.format(i) for i in range(count)) for form in ("%{}", '"+f"(d[{}])'))
    a = "{" + ",".join(f"%{count + 2 + i}" for i in range(4)) + "}" if in_registers else f"%{count + 2}"
    inputs = ",".join(f'"r"(a.{field})' for field in "xyzw") if in_registers else '"l"(a)'
    depth, flags = (32, "") if kind == "e4m3" else (16, "".join(f", {x}" for x in transposes[in_registers:]))
    return f"""
inline void multiply(float* d, {"uint4" if in_registers else "u64"} a, u64 b, int adds) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 1}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{n}k{depth}.f32.{kind}.{kind} "
      "{{{sums}}}, {a}, %{count}, p, 1, 1{flags};}}"
      : {outputs} : "l"(b), "r"(adds), {inputs} : "memory");
}}
inline void pin(float* d) {{ asm volatile("" : {outputs} :: "memory"); }}
"""
