; The thread pool that each CPU library carries, in place of TVM's. runtime/threads.py calls it.
;
; A parallel loop is cut into chunks, and each thread has an equal share of them. A thread takes the chunks of its
; own share, and then what is left of the others'. The caller waits only for threads that have begun.
;
; The build fills in $$futex, the number of that system call, and $$pause, the hint for a spinning loop.

%env = type { ptr, i32 }  ; TVM's TVMParallelGroupEnv. The second field counts the chunks.
%job = type { ptr, ptr, %env }  ; the loop's body, its captured values, and the above
; Each thread has one, in 128 bytes of its own, and the caller has the first. The fields are the state, the chunks
; taken from its share, the job, any error, whether the pool is closed, and the number of threads.
%seat = type { i32, i32, %job, ptr, i32, i32, [72 x i8] }
; The states: 0 is idle, 1 has been offered a job, 2 works, 3 sleeps, and 4 works while the caller sleeps.

@tvmstack_tasks = weak global i64 0  ; see kernels/builder.py
@seats = internal thread_local global ptr null

define void @tvmstack_pool_use(ptr %seats) nounwind {
  store ptr %seats, ptr @seats
  ret void
}

; Its memory is never freed, since a worker may outlive the interpreter.
define ptr @tvmstack_pool_open(i32 %threads) nounwind {
  %count = zext i32 %threads to i64
  %bytes = shl i64 %count, 7
  %seats = call ptr @aligned_alloc(i64 128, i64 %bytes)
  call void @llvm.memset.p0.i64(ptr %seats, i8 0, i64 %bytes, i1 false)
  %size = getelementptr %seat, ptr %seats, i32 0, i32 5
  store i32 %threads, ptr %size
  ret ptr %seats
}

define void @tvmstack_pool_close(ptr %seats, i32 %index) nounwind {
  %seat = getelementptr %seat, ptr %seats, i32 %index
  %closed = getelementptr %seat, ptr %seat, i32 0, i32 4
  store atomic i32 1, ptr %closed seq_cst, align 4
  %awake = cmpxchg ptr %seat, i32 3, i32 0 seq_cst seq_cst
  call void @wake(ptr %seat)
  call void @wake(ptr %closed)
  ret void
}

; Stands for TVMBackendParallelLaunch. A thread with no workers runs the loop as one chunk.
define i32 @tvmstack_pool_launch(ptr %body, ptr %values, i32 %unused) nounwind {
entry:
  %job = alloca %job
  %env = getelementptr %job, ptr %job, i32 0, i32 2
  %chunks.at = getelementptr %env, ptr %env, i32 0, i32 1
  %with.body = insertvalue %job zeroinitializer, ptr %body, 0
  %with.values = insertvalue %job %with.body, ptr %values, 1
  store %job %with.values, ptr %job
  %seats = load ptr, ptr @seats
  %alone = icmp eq ptr %seats, null
  br i1 %alone, label %serial, label %shared
serial:
  store i32 1, ptr %chunks.at
  %whole = call i32 %body(i32 0, ptr %env, ptr %values)
  ret i32 %whole
shared:
  %size = getelementptr %seat, ptr %seats, i32 0, i32 5
  %threads = load i32, ptr %size
  %chunks = mul i32 %threads, $share
  store i32 %chunks, ptr %chunks.at
  %offer = load %job, ptr %job
  %first.taken = getelementptr %seat, ptr %seats, i32 0, i32 1
  store atomic i32 0, ptr %first.taken monotonic, align 4
  br label %offering
offering:
  %i = phi i32 [ 1, %shared ], [ %i.next, %offered ]
  %seat = getelementptr %seat, ptr %seats, i32 %i
  %taken = getelementptr %seat, ptr %seat, i32 0, i32 1
  %its.job = getelementptr %seat, ptr %seat, i32 0, i32 2
  store atomic i32 0, ptr %taken monotonic, align 4
  store %job %offer, ptr %its.job
  %was = atomicrmw xchg ptr %seat, i32 1 seq_cst
  %slept = icmp eq i32 %was, 3
  br i1 %slept, label %waking, label %offered
waking:
  call void @wake(ptr %seat)
  br label %offered
offered:
  %i.next = add i32 %i, 1
  %more = icmp ult i32 %i.next, %threads
  br i1 %more, label %offering, label %working
working:
  %own = call i32 @take_chunks(ptr %seats, i32 0, ptr %job)
  br label %joining
joining:
  %j = phi i32 [ 1, %working ], [ %j.next, %joining ]
  %so.far = phi i32 [ %own, %working ], [ %status, %joining ]
  %worker = getelementptr %seat, ptr %seats, i32 %j
  %its = call i32 @join(ptr %worker)
  %status = or i32 %so.far, %its
  %j.next = add i32 %j, 1
  %others = icmp ult i32 %j.next, %threads
  br i1 %others, label %joining, label %done
done:
  ret i32 %status
}

; Gives 0, or the status of a chunk that failed. Every share is taken from its front, where prefetching leads.
define internal i32 @take_chunks(ptr %seats, i32 %own, ptr %job) nounwind {
entry:
  %body = load ptr, ptr %job
  %values.at = getelementptr %job, ptr %job, i32 0, i32 1
  %values = load ptr, ptr %values.at
  %env = getelementptr %job, ptr %job, i32 0, i32 2
  %chunks.at = getelementptr %env, ptr %env, i32 0, i32 1
  %chunks = load i32, ptr %chunks.at
  %threads = udiv i32 %chunks, $share
  br label %share
share:
  %owner = phi i32 [ %own, %entry ], [ %following, %emptied ]
  %taken = getelementptr %seat, ptr %seats, i32 %owner, i32 1
  %first = mul i32 %owner, $share
  br label %look
look:  ; Looking before claiming spares an empty share's cache line.
  %seen = load atomic i32, ptr %taken monotonic, align 4
  %some = icmp ult i32 %seen, $share
  br i1 %some, label %claim, label %emptied
claim:
  %place = atomicrmw add ptr %taken, i32 1 monotonic
  %won = icmp ult i32 %place, $share
  br i1 %won, label %run, label %emptied
run:
  %chunk = add i32 %first, %place
  %status = call i32 %body(i32 %chunk, ptr %env, ptr %values)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %look, label %failed
failed:
  ret i32 %status
emptied:
  %next = add i32 %owner, 1
  %wraps = icmp eq i32 %next, %threads
  %following = select i1 %wraps, i32 0, i32 %next
  %all = icmp eq i32 %following, %own
  br i1 %all, label %done, label %share
done:
  ret i32 0
}

; Withdraws the offer, or else waits for the worker and raises any error of its.
; After 50 us the caller sleeps, so that a worker that has lost its core can have this one.
define internal i32 @join(ptr %seat) nounwind {
entry:
  %seen = load atomic i32, ptr %seat acquire, align 4
  switch i32 %seen, label %finished [ i32 1, label %withdraw  i32 2, label %begin ]
withdraw:
  %withdrawn = cmpxchg ptr %seat, i32 1, i32 0 acquire acquire
  br label %begin
begin:
  %start = call i64 @clock(i32 1)
  br label %check
check:
  %state = load atomic i32, ptr %seat acquire, align 4
  switch i32 %state, label %finished [ i32 2, label %spin  i32 4, label %sleep ]
spin:
  call void $pause
  %now = call i64 @clock(i32 1)
  %waited = sub i64 %now, %start
  %long = icmp sgt i64 %waited, 50000
  br i1 %long, label %announce, label %check
announce:
  %announced = cmpxchg ptr %seat, i32 2, i32 4 monotonic monotonic
  br label %check
sleep:
  call void @wait(ptr %seat, i32 4, ptr null)
  br label %check
finished:
  %error.at = getelementptr %seat, ptr %seat, i32 0, i32 3
  %error = load ptr, ptr %error.at
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %done, label %raise
raise:
  store ptr null, ptr %error.at
  call void @TVMFFIErrorSetRaised(ptr %error)
  %dropped = call i32 @TVMFFIObjectDecRef(ptr %error)
  ret i32 -1
done:
  ret i32 0
}

; A worker's life. With no job it spins, after 20 us it yields its core as it spins, and after 1 ms it sleeps.
;
; A worker that loses its core within a chunk stalls the caller for a whole time slice. So every 4 ms it checks that
; it has run for two thirds of the time, and otherwise it rests. Rests grow from 1 to 256 ms while that goes on.
define void @tvmstack_pool_work(ptr %seats, i32 %index) nounwind {
entry:
  %timeout = alloca { i64, i64 }
  %idle.since = alloca i64
  %watched.since = alloca i64
  %used.before = alloca i64
  %rest = alloca i64
  %seat = getelementptr %seat, ptr %seats, i32 %index
  %job = getelementptr %seat, ptr %seat, i32 0, i32 2
  %error = getelementptr %seat, ptr %seat, i32 0, i32 3
  %closed = getelementptr %seat, ptr %seat, i32 0, i32 4
  store i64 1000000, ptr %rest
  store i64 0, ptr %idle.since
  br label %watch
watch:
  %start = call i64 @clock(i32 1)
  %used.then = call i64 @clock(i32 3)
  store i64 %start, ptr %watched.since
  store i64 %used.then, ptr %used.before
  br label %look
look:
  %state = load atomic i32, ptr %seat monotonic, align 4
  %offered = icmp eq i32 %state, 1
  br i1 %offered, label %accept, label %idle
accept:
  %tried = cmpxchg ptr %seat, i32 1, i32 2 acquire monotonic
  %accepted = extractvalue { i32, i1 } %tried, 1
  br i1 %accepted, label %work, label %idle
work:
  %status = call i32 @take_chunks(ptr %seats, i32 %index, ptr %job)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %finish, label %keep
keep:
  call void @TVMFFIErrorMoveFromRaised(ptr %error)
  br label %finish
finish:
  %was = atomicrmw xchg ptr %seat, i32 0 release
  %awaited = icmp eq i32 %was, 4
  br i1 %awaited, label %waking, label %fresh
waking:
  call void @wake(ptr %seat)
  br label %fresh
fresh:
  %free.at = call i64 @clock(i32 1)
  store i64 %free.at, ptr %idle.since
  br label %idle
idle:
  call void $pause
  %now = call i64 @clock(i32 1)
  %watched.from = load i64, ptr %watched.since
  %watched = sub i64 %now, %watched.from
  %due = icmp sgt i64 %watched, 4000000
  br i1 %due, label %review, label %linger
review:
  %used.now = call i64 @clock(i32 3)
  %used.from = load i64, ptr %used.before
  %used = sub i64 %used.now, %used.from
  %thrice = mul i64 %used, 3
  %twice = mul i64 %watched, 2
  %crowded = icmp slt i64 %thrice, %twice
  %span = load i64, ptr %rest
  %longer = mul i64 %span, 4
  %shorter = lshr i64 %span, 1
  %most = call i64 @llvm.umin.i64(i64 %longer, i64 256000000)
  %least = call i64 @llvm.umax.i64(i64 %shorter, i64 1000000)
  %next.span = select i1 %crowded, i64 %most, i64 %least
  store i64 %next.span, ptr %rest
  br i1 %crowded, label %resting, label %watch
resting:
  %spec = insertvalue { i64, i64 } zeroinitializer, i64 %span, 1
  store { i64, i64 } %spec, ptr %timeout
  call void @wait(ptr %closed, i32 0, ptr %timeout)
  br label %watch
linger:
  %idle.from = load i64, ptr %idle.since
  %waited = sub i64 %now, %idle.from
  %brief = icmp slt i64 %waited, 20000
  br i1 %brief, label %look, label %slow
slow:
  %long = icmp sgt i64 %waited, 1000000
  br i1 %long, label %announce, label %yield
yield:
  %yielded = call i32 @sched_yield()
  br label %look
announce:
  %announced = cmpxchg ptr %seat, i32 0, i32 3 seq_cst seq_cst
  %ending = load atomic i32, ptr %closed seq_cst, align 4
  %open = icmp eq i32 %ending, 0
  br i1 %open, label %sleep, label %done
sleep:
  call void @wait(ptr %seat, i32 3, ptr null)
  %woken = call i64 @clock(i32 1)
  %slept = sub i64 %woken, %now
  %shifted = add i64 %watched.from, %slept  ; Sleep is not lost time.
  store i64 %shifted, ptr %watched.since
  store i64 %woken, ptr %idle.since
  br label %look
done:
  ret void
}

; Nanoseconds. Clock 1 is CLOCK_MONOTONIC, and 3 is the thread's own CPU time.
define internal i64 @clock(i32 %which) nounwind {
  %time = alloca { i64, i64 }
  %status = call i32 @clock_gettime(i32 %which, ptr %time)
  %both = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %both, 0
  %rest = extractvalue { i64, i64 } %both, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %rest
  ret i64 %total
}

; FUTEX_WAIT_PRIVATE: sleeps if the word has that value.
define internal void @wait(ptr %word, i32 %value, ptr %timeout) nounwind {
  %wide = zext i32 %value to i64
  %status = call i64 (i64, ...) @syscall(i64 $futex, ptr %word, i64 128, i64 %wide, ptr %timeout)
  ret void
}

; FUTEX_WAKE_PRIVATE
define internal void @wake(ptr %word) nounwind {
  %status = call i64 (i64, ...) @syscall(i64 $futex, ptr %word, i64 129, i64 1)
  ret void
}

declare ptr @aligned_alloc(i64, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i64 @syscall(i64, ...)
declare void @TVMFFIErrorMoveFromRaised(ptr)
declare void @TVMFFIErrorSetRaised(ptr)
declare i32 @TVMFFIObjectDecRef(ptr)
