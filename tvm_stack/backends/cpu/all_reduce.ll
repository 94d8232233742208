; The all-reduce of ranks on one machine, through the memory that runtime/parallel/board.py shares among them.
;
; A term goes over in pieces. Each rank copies its piece to its own slot, the ranks meet, and each adds up all the
; slots in the order of the ranks. Two sets of slots take turns, so one meeting for each piece is enough.

; As `_State` in board.py. The fields are the rank, the number of ranks, a slot's bytes, the meetings so far, the tries
; before a sleep, whether a rank is lost, the semaphores, the slots, sem_post, sem_trywait and sem_wait.
; Those come as pointers, since linking with them would tie the library to a recent glibc.
%state = type { i64, i64, i64, i64, i64, i64, ptr, ptr, ptr, ptr, ptr }
%semaphore = type [128 x i8]
%any = type { i64, ptr }  ; TVM's TVMFFIAny: a type's index, and a value
; TVM's tensor: an object's header, then the data, the device, the number of axes, the type and the shape.
%tensor = type { [24 x i8], ptr, i64, i32, i32, ptr }

@kind = private constant [13 x i8] c"RuntimeError\00"
@message = private constant [15 x i8] c"a rank is lost\00"

; bind_all_reduce(state) gives the function that the VM calls as (term, ..., out), with float32 tensors.
define i32 @__tvm_ffi_bind_all_reduce(ptr %unused, ptr %arguments, i32 %count, ptr %result) nounwind {
  %state.at = getelementptr %any, ptr %arguments, i32 0, i32 1
  %state = load ptr, ptr %state.at
  store i64 68, ptr %result  ; kTVMFFIFunction
  %function = getelementptr %any, ptr %result, i32 0, i32 1
  %status = call i32 @TVMFFIFunctionCreate(ptr %state, ptr @all_reduce, ptr null, ptr %function)
  ret i32 %status
}

; meet_ranks(state) is one meeting.
define i32 @__tvm_ffi_meet_ranks(ptr %unused, ptr %arguments, i32 %count, ptr %result) nounwind {
  %state.at = getelementptr %any, ptr %arguments, i32 0, i32 1
  %state = load ptr, ptr %state.at
  %status = call i32 @meet(ptr %state)
  ret i32 %status
}

define internal i32 @all_reduce(ptr %at, ptr %arguments, i32 %count, ptr %result) nounwind {
entry:
  %last = sub i32 %count, 1
  %term.at = getelementptr %any, ptr %arguments, i32 0, i32 1
  %out.at = getelementptr %any, ptr %arguments, i32 %last, i32 1
  %term.object = load ptr, ptr %term.at
  %out.object = load ptr, ptr %out.at
  %term.tensor = load %tensor, ptr %term.object
  %out.tensor = load %tensor, ptr %out.object
  %term = extractvalue %tensor %term.tensor, 1
  %out = extractvalue %tensor %out.tensor, 1
  %axes = extractvalue %tensor %term.tensor, 3
  %shape = extractvalue %tensor %term.tensor, 5
  br label %measure
measure:
  %axis = phi i32 [ 0, %entry ], [ %axis.next, %multiply ]
  %bytes = phi i64 [ 4, %entry ], [ %bytes.next, %multiply ]
  %more.axes = icmp slt i32 %axis, %axes
  br i1 %more.axes, label %multiply, label %next
multiply:
  %extent.at = getelementptr i64, ptr %shape, i32 %axis
  %extent = load i64, ptr %extent.at
  %bytes.next = mul i64 %bytes, %extent
  %axis.next = add i32 %axis, 1
  br label %measure
next:
  %start = phi i64 [ 0, %measure ], [ %end, %add ]
  %left = sub i64 %bytes, %start
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %piece
piece:
  %state = load %state, ptr %at
  %rank = extractvalue %state %state, 0
  %ranks = extractvalue %state %state, 1
  %slot.bytes = extractvalue %state %state, 2
  %meetings = extractvalue %state %state, 3
  %slots = extractvalue %state %state, 7
  %size = call i64 @llvm.umin.i64(i64 %left, i64 %slot.bytes)
  %end = add i64 %start, %size
  %turn = and i64 %meetings, 1
  %set.bytes = mul i64 %ranks, %slot.bytes
  %set.offset = mul i64 %turn, %set.bytes
  %set = getelementptr i8, ptr %slots, i64 %set.offset
  %own.offset = mul i64 %rank, %slot.bytes
  %own = getelementptr i8, ptr %set, i64 %own.offset
  %source = getelementptr i8, ptr %term, i64 %start
  %total = getelementptr i8, ptr %out, i64 %start
  call void @llvm.memcpy.p0.p0.i64(ptr %own, ptr %source, i64 %size, i1 false)
  %status = call i32 @meet(ptr %at)
  %met = icmp eq i32 %status, 0
  br i1 %met, label %add, label %failed
add:
  %offset = phi i64 [ %slot.bytes, %piece ], [ %offset.next, %add ]
  %so.far = phi ptr [ %set, %piece ], [ %total, %add ]
  %slot = getelementptr i8, ptr %set, i64 %offset
  call void @add(ptr %total, ptr %so.far, ptr %slot, i64 %size)
  %offset.next = add i64 %offset, %slot.bytes
  %more.ranks = icmp ult i64 %offset.next, %set.bytes
  br i1 %more.ranks, label %add, label %next
failed:
  ret i32 %status
done:
  ret i32 0
}

; out = a + b, for so many bytes of floats.
define internal void @add(ptr %out, ptr %a, ptr %b, i64 %bytes) nounwind {
entry:
  %whole = and i64 %bytes, -64
  br label %vectors
vectors:
  %i = phi i64 [ 0, %entry ], [ %i.next, %vector ]
  %more.vectors = icmp ult i64 %i, %whole
  br i1 %more.vectors, label %vector, label %scalars
vector:
  %a.i = getelementptr i8, ptr %a, i64 %i
  %b.i = getelementptr i8, ptr %b, i64 %i
  %out.i = getelementptr i8, ptr %out, i64 %i
  %xs = load <16 x float>, ptr %a.i, align 4
  %ys = load <16 x float>, ptr %b.i, align 4
  %sums = fadd <16 x float> %xs, %ys
  store <16 x float> %sums, ptr %out.i, align 4
  %i.next = add i64 %i, 64
  br label %vectors
scalars:
  %j = phi i64 [ %whole, %vectors ], [ %j.next, %scalar ]
  %more.scalars = icmp ult i64 %j, %bytes
  br i1 %more.scalars, label %scalar, label %done
scalar:
  %a.j = getelementptr i8, ptr %a, i64 %j
  %b.j = getelementptr i8, ptr %b, i64 %j
  %out.j = getelementptr i8, ptr %out, i64 %j
  %x = load float, ptr %a.j
  %y = load float, ptr %b.j
  %sum = fadd float %x, %y
  store float %sum, ptr %out.j
  %j.next = add i64 %j, 4
  br label %scalars
done:
  ret void
}

; Posts to every other rank's semaphore, and takes as many posts from its own. A post for the next meeting may stand
; in for a late one, since its sender has then seen all the ranks arrive.
;
; Whoever marks a rank as lost posts once more, which ends a sleep.
define internal i32 @meet(ptr %at) nounwind {
entry:
  %state = load %state, ptr %at
  %rank = extractvalue %state %state, 0
  %ranks = extractvalue %state %state, 1
  %meetings = extractvalue %state %state, 3
  %most.tries = extractvalue %state %state, 4
  %semaphores = extractvalue %state %state, 6
  %sem_post = extractvalue %state %state, 8
  %sem_trywait = extractvalue %state %state, 9
  %sem_wait = extractvalue %state %state, 10
  %meetings.at = getelementptr %state, ptr %at, i32 0, i32 3
  %lost.at = getelementptr %state, ptr %at, i32 0, i32 5
  %own = getelementptr %semaphore, ptr %semaphores, i64 %rank
  %meetings.next = add i64 %meetings, 1
  store i64 %meetings.next, ptr %meetings.at
  br label %post
post:
  %step = phi i64 [ 1, %entry ], [ %step.next, %post ]
  %beyond = add i64 %rank, %step
  %other = urem i64 %beyond, %ranks
  %its = getelementptr %semaphore, ptr %semaphores, i64 %other
  %posted = call i32 %sem_post(ptr %its)
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, %ranks
  br i1 %more, label %post, label %check
check:
  %arrived = phi i64 [ 1, %post ], [ %arrived.next, %take ]
  %tries = phi i64 [ 0, %post ], [ %tries.next, %take ]
  %lost = load atomic i64, ptr %lost.at acquire, align 8
  %whole = icmp eq i64 %lost, 0
  br i1 %whole, label %count, label %failed
count:
  %all = icmp eq i64 %arrived, %ranks
  br i1 %all, label %done, label %take
take:
  %early = icmp ult i64 %tries, %most.tries
  %wait = select i1 %early, ptr %sem_trywait, ptr %sem_wait
  %status = call i32 %wait(ptr %own)  ; A signal ends a sleep without a post.
  %taken = icmp eq i32 %status, 0
  %gain = zext i1 %taken to i64
  %arrived.next = add i64 %arrived, %gain
  %tries.next = add i64 %tries, 1
  br label %check
failed:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @kind, ptr @message)
  ret i32 -1
done:
  ret i32 0
}

declare i32 @TVMFFIFunctionCreate(ptr, ptr, ptr, ptr)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)
