; The functions that tvm_stack/kernels/gpu calls by name, for AMD's chips. Where a name has a suffix,
; `Chip.variants` in backends/rocm/chips.py says which one a chip takes.

; s_barrier alone does not wait for the accesses to shared memory before it. A fence should, but at the head
; of a loop LLVM 22 can drop its wait although the last turn's stores are pending. So the wait is explicit.
define linkonce_odr i32 @tvmstack_barrier.gfx9() convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.waitcnt(i32 u0xC07F)  ; lgkmcnt(0), on gfx10 too
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret i32 0
}

define linkonce_odr i32 @tvmstack_barrier.gfx11() convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.waitcnt(i32 u0xFC07)  ; lgkmcnt(0)
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret i32 0
}

define linkonce_odr i32 @tvmstack_barrier.gfx12() convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.wait.dscnt(i16 0)
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret i32 0
}

define linkonce_odr i32 @tvmstack_wave_barrier() convergent {
  fence syncscope("wavefront") release
  call void @llvm.amdgcn.wave.barrier()
  fence syncscope("wavefront") acquire
  ret i32 0
}

define linkonce_odr void @tvmstack_subgroup_barrier() convergent {
  call i32 @tvmstack_wave_barrier()
  ret void
}

; A workgroup's fence need not wait for a wave's stores to reach L2, so each wave makes this one.
define linkonce_odr void @tvmstack_release_stores() {
  fence syncscope("agent") release
  ret void
}

; The barrier before it has the fence that a workgroup needs.
define linkonce_odr void @tvmstack_acquire_stores() {
  ret void
}

define linkonce_odr i32 @tvmstack_count_arrival(ptr addrspace(1) %counter) {
  %before = atomicrmw add ptr addrspace(1) %counter, i32 1 syncscope("agent") acq_rel, align 4
  ret i32 %before
}

define linkonce_odr void @tvmstack_schedule_barrier() convergent {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret void
}

; `mask` is a constant, so one branch remains. DPP moves data within rows of 16 lanes, in the vector unit.
define linkonce_odr i32 @tvmstack_shuffle_xor(i32 %value, i32 %mask) convergent {
  switch i32 %mask, label %any [
    i32 1, label %one  i32 2, label %two  i32 4, label %four  i32 8, label %eight  i32 16, label %sixteen
  ]
one:  ; quad_perm:[1,0,3,2]
  %by1 = call i32 @llvm.amdgcn.update.dpp.i32(i32 poison, i32 %value, i32 177, i32 15, i32 15, i1 true)
  ret i32 %by1
two:  ; quad_perm:[2,3,0,1]
  %by2 = call i32 @llvm.amdgcn.update.dpp.i32(i32 poison, i32 %value, i32 78, i32 15, i32 15, i1 true)
  ret i32 %by2
four:  ; row_half_mirror, then quad_perm:[3,2,1,0]
  %by7 = call i32 @llvm.amdgcn.update.dpp.i32(i32 poison, i32 %value, i32 321, i32 15, i32 15, i1 true)
  %by4 = call i32 @llvm.amdgcn.update.dpp.i32(i32 poison, i32 %by7, i32 27, i32 15, i32 15, i1 true)
  ret i32 %by4
eight:  ; row_ror:8
  %by8 = call i32 @llvm.amdgcn.update.dpp.i32(i32 poison, i32 %value, i32 296, i32 15, i32 15, i1 true)
  ret i32 %by8
sixteen:  ; lane & 31 | 0 ^ 16, with five bits for each of the three masks
  %by16 = call i32 @llvm.amdgcn.ds.swizzle(i32 %value, i32 16415)
  ret i32 %by16
any:
  %low = call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 0)
  %lane = call i32 @llvm.amdgcn.mbcnt.hi(i32 -1, i32 %low)
  %other = xor i32 %lane, %mask
  %address = shl i32 %other, 2
  %permuted = call i32 @llvm.amdgcn.ds.bpermute(i32 %address, i32 %value)
  ret i32 %permuted
}

define linkonce_odr float @tvmstack_exp2(float %value) {
  %power = call float @llvm.amdgcn.exp2.f32(float %value)
  ret float %power
}

define linkonce_odr float @tvmstack_maximum(float %first, float %second) {
  %larger = call float @llvm.maxnum.f32(float %first, float %second)
  ret float %larger
}

; LLVM needs no such hint here.
define linkonce_odr i64 @tvmstack_opaque(i64 %value) {
  ret i64 %value
}

define linkonce_odr float @tvmstack_fused(float %first, float %second, float %addend) {
  %result = call float @llvm.fma.f32(float %first, float %second, float %addend)
  ret float %result
}

; Not v_cvt_pkrtz, which rounds toward zero.
define linkonce_odr i32 @tvmstack_pack_f16(float %first, float %second) {
  %low = fptrunc float %first to half
  %high = fptrunc float %second to half
  %partial = insertelement <2 x half> poison, half %low, i32 0
  %halves = insertelement <2 x half> %partial, half %high, i32 1
  %pair = bitcast <2 x half> %halves to i32
  ret i32 %pair
}

define linkonce_odr i32 @tvmstack_repeat_half(i32 %pair, i32 %which) {
  %shift = shl i32 %which, 4
  %moved = lshr i32 %pair, %shift
  %halves = bitcast i32 %moved to <2 x half>
  %twice = shufflevector <2 x half> %halves, <2 x half> poison, <2 x i32> zeroinitializer
  %result = bitcast <2 x half> %twice to i32
  ret i32 %result
}

define linkonce_odr i32 @tvmstack_subtract_f16(i32 %pair, i32 %other) {
  %a = bitcast i32 %pair to <2 x half>
  %b = bitcast i32 %other to <2 x half>
  %halves = fsub <2 x half> %a, %b
  %result = bitcast <2 x half> %halves to i32
  ret i32 %result
}

define linkonce_odr i32 @tvmstack_multiply_f16(i32 %pair, i32 %other) {
  %a = bitcast i32 %pair to <2 x half>
  %b = bitcast i32 %other to <2 x half>
  %halves = fmul <2 x half> %a, %b
  %result = bitcast <2 x half> %halves to i32
  ret i32 %result
}

; v_perm takes a byte for each nibble of the selector, and its bytes 4 to 7 are those of its first operand.
define linkonce_odr i32 @tvmstack_pick_bytes(i32 %source, i32 %selector) {
  %up8 = shl i32 %selector, 8
  %both8 = or i32 %selector, %up8
  %pairs = and i32 %both8, u0x00FF00FF
  %up4 = shl i32 %pairs, 4
  %both4 = or i32 %pairs, %up4
  %bytes = and i32 %both4, u0x0F0F0F0F
  %picked = call i32 @llvm.amdgcn.perm(i32 0, i32 %source, i32 %bytes)
  ret i32 %picked
}

; Byte i of the result is the one that byte i of `selector` names: 0 to 3 of `first`, and 4 to 7 of `second`.
define linkonce_odr i32 @tvmstack_permute(i32 %first, i32 %second, i32 %selector) {
  %picked = call i32 @llvm.amdgcn.perm(i32 %second, i32 %first, i32 %selector)
  ret i32 %picked
}

define linkonce_odr i32 @tvmstack_mask_and_flip.rdna(i32 %source, i32 %mask, i32 %flip) {
  %masked = and i32 %source, %mask
  %flipped = xor i32 %masked, %flip
  ret i32 %flipped
}

; Here v_and_or takes one constant, so LLVM would make two instructions of it. mbcnt of no bits adds nothing
; to `flip`, and keeps it in a vector register.
define linkonce_odr i32 @tvmstack_mask_and_flip.cdna(i32 %source, i32 %mask, i32 %flip) {
  %masked = and i32 %source, %mask
  %flipped = xor i32 %masked, %flip
  %held = call i32 @llvm.amdgcn.mbcnt.lo(i32 0, i32 %flip)
  %joined = or i32 %masked, %held
  %common = and i32 %mask, %flip
  %disjoint = icmp eq i32 %common, 0
  %result = select i1 %disjoint, i32 %joined, i32 %flipped
  ret i32 %result
}

define linkonce_odr i32 @tvmstack_dot4.signed(i32 %first, i32 %second, i32 %total) {
  %sum = call i32 @llvm.amdgcn.sdot4(i32 %first, i32 %second, i32 %total, i1 false)
  ret i32 %sum
}

; From RDNA 3, each operand has a flag for its sign.
define linkonce_odr i32 @tvmstack_dot4.mixed(i32 %first, i32 %second, i32 %total) {
  %sum = call i32 @llvm.amdgcn.sudot4(i1 true, i32 %first, i1 true, i32 %second, i32 %total, i1 false)
  ret i32 %sum
}

define linkonce_odr <4 x float> @tvmstack_multiply_fragments_f16.mfma(
    <2 x i32> %a, <2 x i32> %b, <4 x float> %c) convergent {
  %left = bitcast <2 x i32> %a to <4 x half>
  %right = bitcast <2 x i32> %b to <4 x half>
  %sums = call <4 x float> @llvm.amdgcn.mfma.f32.16x16x16f16(
      <4 x half> %left, <4 x half> %right, <4 x float> %c, i32 0, i32 0, i32 0)
  ret <4 x float> %sums
}

define linkonce_odr <4 x float> @tvmstack_multiply_fragments_bf16.mfma(
    <2 x i32> %a, <2 x i32> %b, <4 x float> %c) convergent {
  %left = bitcast <2 x i32> %a to <4 x i16>
  %right = bitcast <2 x i32> %b to <4 x i16>
  %sums = call <4 x float> @llvm.amdgcn.mfma.f32.16x16x16bf16.1k(
      <4 x i16> %left, <4 x i16> %right, <4 x float> %c, i32 0, i32 0, i32 0)
  ret <4 x float> %sums
}

define linkonce_odr <8 x float> @tvmstack_multiply_fragments_f16.wmma11(
    <8 x i32> %a, <8 x i32> %b, <8 x float> %c) convergent {
  %left = bitcast <8 x i32> %a to <16 x half>
  %right = bitcast <8 x i32> %b to <16 x half>
  %sums = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v16f16(
      <16 x half> %left, <16 x half> %right, <8 x float> %c)
  ret <8 x float> %sums
}

define linkonce_odr <8 x float> @tvmstack_multiply_fragments_bf16.wmma11(
    <8 x i32> %a, <8 x i32> %b, <8 x float> %c) convergent {
  %left = bitcast <8 x i32> %a to <16 x i16>
  %right = bitcast <8 x i32> %b to <16 x i16>
  %sums = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v16i16(
      <16 x i16> %left, <16 x i16> %right, <8 x float> %c)
  ret <8 x float> %sums
}

define linkonce_odr <8 x float> @tvmstack_multiply_fragments_f16.wmma12(
    <4 x i32> %a, <4 x i32> %b, <8 x float> %c) convergent {
  %left = bitcast <4 x i32> %a to <8 x half>
  %right = bitcast <4 x i32> %b to <8 x half>
  %sums = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v8f16(
      <8 x half> %left, <8 x half> %right, <8 x float> %c)
  ret <8 x float> %sums
}

define linkonce_odr <8 x float> @tvmstack_multiply_fragments_bf16.wmma12(
    <4 x i32> %a, <4 x i32> %b, <8 x float> %c) convergent {
  %left = bitcast <4 x i32> %a to <8 x i16>
  %right = bitcast <4 x i32> %b to <8 x i16>
  %sums = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v8i16(
      <8 x i16> %left, <8 x i16> %right, <8 x float> %c)
  ret <8 x float> %sums
}

; These take 32 columns of int8, which is two instructions except from CDNA 3 on.
define linkonce_odr <4 x i32> @tvmstack_multiply_fragments_s8.mfma(
    <2 x i32> %a, <2 x i32> %b, <4 x i32> %c) convergent {
  %a0 = extractelement <2 x i32> %a, i32 0
  %a1 = extractelement <2 x i32> %a, i32 1
  %b0 = extractelement <2 x i32> %b, i32 0
  %b1 = extractelement <2 x i32> %b, i32 1
  %half = call <4 x i32> @llvm.amdgcn.mfma.i32.16x16x16i8(i32 %a0, i32 %b0, <4 x i32> %c, i32 0, i32 0, i32 0)
  %sums = call <4 x i32> @llvm.amdgcn.mfma.i32.16x16x16i8(i32 %a1, i32 %b1, <4 x i32> %half, i32 0, i32 0, i32 0)
  ret <4 x i32> %sums
}

define linkonce_odr <4 x i32> @tvmstack_multiply_fragments_s8.cdna3(
    <2 x i32> %a, <2 x i32> %b, <4 x i32> %c) convergent {
  %left = bitcast <2 x i32> %a to i64
  %right = bitcast <2 x i32> %b to i64
  %sums = call <4 x i32> @llvm.amdgcn.mfma.i32.16x16x32.i8(i64 %left, i64 %right, <4 x i32> %c, i32 0, i32 0, i32 0)
  ret <4 x i32> %sums
}

; The flag before an operand makes it signed, and the last one would clamp the sums.
define linkonce_odr <8 x i32> @tvmstack_multiply_fragments_s8.wmma11(
    <8 x i32> %a, <8 x i32> %b, <8 x i32> %c) convergent {
  %a0 = shufflevector <8 x i32> %a, <8 x i32> poison, <4 x i32> <i32 0, i32 1, i32 2, i32 3>
  %a1 = shufflevector <8 x i32> %a, <8 x i32> poison, <4 x i32> <i32 4, i32 5, i32 6, i32 7>
  %b0 = shufflevector <8 x i32> %b, <8 x i32> poison, <4 x i32> <i32 0, i32 1, i32 2, i32 3>
  %b1 = shufflevector <8 x i32> %b, <8 x i32> poison, <4 x i32> <i32 4, i32 5, i32 6, i32 7>
  %half = call <8 x i32> @llvm.amdgcn.wmma.i32.16x16x16.iu8.v8i32.v4i32(
      i1 true, <4 x i32> %a0, i1 true, <4 x i32> %b0, <8 x i32> %c, i1 false)
  %sums = call <8 x i32> @llvm.amdgcn.wmma.i32.16x16x16.iu8.v8i32.v4i32(
      i1 true, <4 x i32> %a1, i1 true, <4 x i32> %b1, <8 x i32> %half, i1 false)
  ret <8 x i32> %sums
}

define linkonce_odr <8 x i32> @tvmstack_multiply_fragments_s8.wmma12(
    <4 x i32> %a, <4 x i32> %b, <8 x i32> %c) convergent {
  %a0 = shufflevector <4 x i32> %a, <4 x i32> poison, <2 x i32> <i32 0, i32 1>
  %a1 = shufflevector <4 x i32> %a, <4 x i32> poison, <2 x i32> <i32 2, i32 3>
  %b0 = shufflevector <4 x i32> %b, <4 x i32> poison, <2 x i32> <i32 0, i32 1>
  %b1 = shufflevector <4 x i32> %b, <4 x i32> poison, <2 x i32> <i32 2, i32 3>
  %half = call <8 x i32> @llvm.amdgcn.wmma.i32.16x16x16.iu8.v8i32.v2i32(
      i1 true, <2 x i32> %a0, i1 true, <2 x i32> %b0, <8 x i32> %c, i1 false)
  %sums = call <8 x i32> @llvm.amdgcn.wmma.i32.16x16x16.iu8.v8i32.v2i32(
      i1 true, <2 x i32> %a1, i1 true, <2 x i32> %b1, <8 x i32> %half, i1 false)
  ret <8 x i32> %sums
}

!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}
