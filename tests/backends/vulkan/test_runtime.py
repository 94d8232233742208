"""The C++ runtime on lavapipe, which plays a different device for each test."""

import functools
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal

from tests.backends.vulkan import shim, tools
from tests.backends.vulkan.child import Child, on_devices, runtime
from tests.backends.vulkan.shaders import add, launcher, shader, tensor
from tests.backends.vulkan.shim import adding
from tvm_stack.backends.vulkan.module import serialize
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.vulkan import driver as vulkan
from tvm_stack.runtime.vulkan.queue import VulkanQueue

MIB = 2**20


def empty(size, index):
    return tvm.runtime.empty((size,), "uint8", tvm.vulkan(index))


def fill_staging(index):
    """Its four slots are allocated as they are first used."""
    for _ in range(4):
        tensor([0], index)


def refused(message):
    return pytest.raises(DeviceError, match=message)


# Launches.


@on_devices({})
def test_scalars_arrive_and_are_checked(index):
    body = "p.to.at[0] = p.a; p.to.at[1] = int(p.b >> 1); p.to.at[2] = int(p.c * 4);"
    launch = launcher(shader("scalars", body, ["to"], a="int32", to="buffer", b="uint32", c="float32"))
    result = tensor([0] * 3, index)
    launch(-(2**31), result, 2**32 - 1, 2.5)
    assert_array_equal(result.numpy(), [-(2**31), 2**31 - 1, 10])
    for a, b in (2**31, 0), (0, -1):
        with refused(f"of the kernel scalars is {a + b}, and must be from"):
            launch(a, result, b, 0.0)
    with refused("takes 7 arguments, not 6"):
        launch(0, result, 0)


@on_devices({})
def test_arguments_at_and_past_the_push_constants(index):
    queue = VulkanQueue(tvm.vulkan(index))
    for count in 25, 26, 27, 200:  # 26 fill them
        kinds = {f"n{i}": "int32" for i in range(count)}
        body = "p.to.at[p.n0] = " + " + ".join(f"{i + 1} * p.n{i}" for i in range(count)) + ";"
        described = shader("many", body, ["to"], to="buffer", **kinds)
        assert described.indirect == (count > 26)
        launch, result = launcher(described), tensor([0] * 150, index)
        replay = queue.record(lambda: launch(result, *range(count)))  # noqa: B023
        for first in range(1, 150):  # more than the places for such arguments
            launch(result, *range(first, first + count))
        replay()
        weights = np.arange(count) + 1
        assert_array_equal(result.numpy(), [weights @ np.arange(at, at + count) for at in range(150)])


@on_devices({"maxComputeWorkGroupCount": 3})
def test_a_grid_past_the_limit_runs_each_block_once(index):
    body = "atomicAdd(p.to.at[(block.z * 5 + block.y) * 7 + block.x], 1);"
    launch, result = launcher(shader("mark", body, ["to"], (2, 1, 1), to="buffer")), tensor([0] * 141, index)
    with adding(dispatches=3 * 2 * 2, barriers=1):
        launch(result, grid=(7, 5, 4))
        launch(result, grid=(7, 0, 4))
    assert_array_equal(result.numpy(), [2] * 140 + [0])


@on_devices({})
def test_barriers_come_only_between_conflicts(index):
    plus = add()
    a, b, c, d = (tensor([i] * 64, index) for i in range(4))  # neighbours in one block
    plus(a, 1, b)
    with adding(barriers=0):
        plus(a, 2, c)  # a read after a read
    with adding(barriers=1):
        plus(b, 10, d)  # a read after a write
    with adding(barriers=1):
        plus(c, 100, b)  # a write after a read
    with adding(barriers=0):
        plus(c, 0, a)  # the last read of `a` is behind a barrier
    tvm.vulkan(index).sync()
    with adding(barriers=1):
        plus(c, 200, b)  # a write after a write, in a later submission
    with adding(barriers=1):
        a.copyfrom(b)
    assert [int(x.numpy()[-1]) for x in (a, b, c, d)] == [202, 202, 2, 11]


@on_devices({})
def test_memory_that_is_used_again_waits_for_its_last_reader(index):
    plus = add()
    a, b, c = (tensor([i] * 64, index) for i in range(3))
    plus(a, 5, b)
    address = a.data_ptr()
    del a
    reused = tvm.runtime.empty((64,), "int32", tvm.vulkan(index))
    assert reused.data_ptr() == address
    with adding(barriers=1):
        plus(c, 1, reused)
    assert (b.numpy()[0], reused.numpy()[0]) == (5, 3)


@on_devices({"type": "discrete"}, {"type": "integrated"}, {}, {})
def test_work_per_submission_is_bounded(discrete, integrated, told, misled):
    heavy = add(thread_work=10**9)

    def submissions(index, launches, blocks):
        x = tensor([0] * blocks, index)
        before = shim.count("submissions")
        for _ in range(launches):
            heavy(x, 1, x)
        x.device.sync()
        made = shim.count("submissions") - before
        assert_array_equal(x.numpy(), [launches] * blocks)
        return made

    assert [submissions(index, 20, 5) for index in (discrete, integrated)] == [2, 20]
    assert submissions(discrete, 1, 120) == 3  # one launch, in parts
    with mock.patch.dict(os.environ, TVMSTACK_VULKAN_SUBMIT_WORK="1e3"):
        assert submissions(told, 1, 300) == 300
    with mock.patch.dict(os.environ, TVMSTACK_VULKAN_SUBMIT_WORK="less"), refused('WORK is "less"'):
        tensor([0], misled)


_RANGE = {"maxSubgroupSize": 32}


@on_devices({}, {"subgroupSizeControl": 0}, _RANGE | {"subgroupSizeControl": 0}, _RANGE)
def test_subgroups_are_pinned_or_the_kernel_is_refused(pinning, fixed, varying, narrowed):
    def width(index, threads=16, **options):
        body = "p.to.at[0] = int(gl_SubgroupSize);"
        result = tensor([0], index)
        launcher(shader("width", body, ["to"], (threads, 1, 1), options, to="buffer"))(result)
        return result.numpy()[0]

    with adding(pinned_lanes=8, full_subgroups=1):
        assert width(pinning, subgroup_size=8, full_subgroups=True) == 8
    with adding(pinned_lanes=0, full_subgroups=0):
        assert width(fixed, subgroup_size=8) == 8
    with adding(pinned_lanes=8, full_subgroups=2):
        assert [width(narrowed, threads, full_subgroups=True) for threads in (24, 32)] == [8, 8]
    for index, size in (pinning, 16), (varying, 8):
        with refused(f"needs subgroups of {size}"):
            width(index, subgroup_size=size)
    with refused("full subgroups in a row of 16"):
        width(varying, full_subgroups=True)
    with refused("subgroup count of 64"):
        width(pinning, 512, subgroup_size=8)


_OPTIONAL = (
    "shaderFloat16 shaderInt8 shaderInt16 shaderInt64 shaderIntegerDotProduct vulkanMemoryModel".split()
)


@on_devices(
    dict.fromkeys([*_OPTIONAL, "VK_KHR_cooperative_matrix"], 0) | {"maxComputeWorkGroupInvocations": 128}, {}
)
def test_only_features_that_the_device_has_are_enabled(poor, rich):
    for index, enabled in (poor, 0), (rich, 1):
        with adding(**dict.fromkeys([*_OPTIONAL, "cooperativeMatrix"], enabled), robustBufferAccess=0):
            x = tensor([1], index)
        add()(x, 1, x)
        assert x.numpy()[0] == 2
    with refused("needs blocks of 256"):
        launcher(shader("wide", "", block=(256, 1, 1), to="buffer"))(tensor([0], poor))


@on_devices({"name": "first"}, {"name": "second"}, {"minor": 2}, {"broken": 1})
def test_several_devices(first, second, old, broken):
    assert [tvm.vulkan(i).device_name for i in (first, second)] == [vulkan.card(first).name, "second"]
    plus, a, b = add(), tensor([1], first), tensor([2], second)
    with adding(pipelines=2):
        for x in a, b, a, b:
            plus(x, 10, x)
    assert (a.numpy()[0], b.numpy()[0]) == (21, 22)
    with refused("in no tensor on the GPU"):
        plus(a, 0, b)
    with refused("between two GPUs"):
        b.copyfrom(a)
    absent = vulkan.device_count()
    assert not tvm.vulkan(absent).exist
    for index, message in (old, "lacks Vulkan 1.3"), (broken, "vkCreateDevice"), (absent, "There is no GPU"):
        with refused(message):
            tensor([0], index)


@on_devices()
def test_a_damaged_module_is_refused():
    load, whole = tvm.get_global_func("ffi.Module.load_from_bytes.vulkan"), serialize([shader("empty", "")])
    for damaged, message in (whole[:-1], "cut short"), (b"\x63" + whole[1:], "for Vulkan runtime 99"):
        with refused(message):
            load(damaged)


# Memory.


@on_devices({"type": "discrete"})
def test_tensors_share_blocks_and_memory_goes_back(index):
    random = np.random.default_rng(0)
    free = vulkan.free_memory(index)
    fill_staging(index)
    assert vulkan.free_memory(index) == free - 64 * MIB
    before = shim.count("allocations")
    with adding(allocations=0, device_bytes=0):
        live = []
        for _ in range(5):
            live += [empty(int(size), index) for size in random.integers(0, 100_000, 2500)]
            live = [x for x in live if random.random() < 0.8]
        live.append(empty(100 * MIB, index))
        assert len(live) > 4096 and shim.count("allocations") - before < 10
        ranges = np.array(sorted((x.data_ptr(), x.data_ptr() + max(x.shape[0], 1)) for x in live))
        assert (ranges[1:, 0] >= ranges[:-1, 1]).all() and not (ranges[:, 0] % 64).any()
        launcher(shader("touch", "p.to.at[0] = 1;", ["to"], to="buffer"))(live[-1])  # still to run
        del live
    with adding(allocations=0):  # the gaps have merged
        empty(63 * MIB, index)


@on_devices({"maxMemoryAllocationCount": 8, "maxMemoryAllocationSize": 100 * MIB})
def test_allocations_are_shared_more_as_they_run_out(index):
    live = [empty(20 * MIB, index) for _ in range(3 + 3 + 4 * 5)]
    with refused("allows 8 allocations"):
        empty(20 * MIB, index)
    live.pop()
    assert empty(20 * MIB, index).shape == (20 * MIB,)


@on_devices({"maxMemoryAllocationSize": MIB}, {"maxBufferSize": 2 * MIB}, {"maxMemoryAllocationSize": 2**40})
def test_a_buffer_past_the_limit_is_refused(*indices):
    for index, limit in zip(indices, (MIB, 2 * MIB, 2**31), strict=True):
        assert vulkan.card(index).largest_buffer == limit
        with refused(f"{limit + 1} bytes is needed, and the largest .* is {limit} .*maxMemoryAllocationSize"):
            empty(limit + 1, index)
    values = np.arange(MIB // 4)
    assert_array_equal(tensor(values, indices[0]).numpy(), values)


@on_devices({"memory": 30 * MIB})
def test_running_out_of_memory_leaves_the_device_usable(index):
    held = empty(20 * MIB, index)
    with refused(f"out of memory: {20 * MIB} more bytes"):
        empty(20 * MIB, index)
    del held
    assert_array_equal(tensor(np.arange(5 * MIB), index).numpy(), np.arange(5 * MIB))


@on_devices({"coherent": 1}, {"coherent": 0})
def test_threads_copy_and_launch_through_bounded_cached_staging(*indices):
    plus = add()

    def work(index, seed):
        random = np.random.default_rng(seed)
        for size in 1, 13, 9 * MIB + 3, 255:
            values = random.integers(0, 256, size, np.uint8)
            assert_array_equal(tvm.runtime.tensor(values, tvm.vulkan(index)).numpy(), values)
        x = tensor([seed] * 10, index)
        for _ in range(100):
            plus(x, 1, x)
        assert_array_equal(x.numpy(), [seed + 100] * 10)

    for index in indices:
        with adding(cached_bytes=16 * MIB, uncached_bytes=0), ThreadPoolExecutor(6) as pool:
            list(pool.map(work, [index] * 6, range(6)))


@on_devices({})
def test_copies_between_views(index):
    x = tensor(range(8), index)
    first, middle, last = (x._create_view((4,), relative_byte_offset=offset) for offset in (0, 8, 16))
    first.copyfrom(last)
    assert_array_equal(x.numpy(), [4, 5, 6, 7] * 2)
    with refused("overlaps"):
        first.copyfrom(middle)
    assert tensor([], index).numpy().size == 0


# The queue.


@on_devices({"coherent": 1}, {"coherent": 0})
def test_steps_overlap_and_replay(*indices):
    plus = add(thread_work=1)

    def check(index):
        queue, x = VulkanQueue(tvm.vulkan(index)), tensor([0] * 5, index)
        with queue.current():
            slots = [(queue.staging(5), queue.staging(5)) for _ in range(2)]
            with adding(submissions=0):
                replay = queue.record(lambda: [plus(x, 1, x) for _ in range(300)])
        assert x.numpy()[0] == 0
        with adding(waits=0, dispatches=0, submissions=2 * 4, host_barriers=2):
            for step, (plan, tokens) in enumerate(slots):
                with queue.current():
                    plan.array[:] = np.arange(5) + 1000 * step
                    plan.upload(x, 5)
                    replay()
                    tokens.download(x, 5)
        for step, (_, tokens) in enumerate(slots):
            tokens.wait()
            assert_array_equal(tokens.array, np.arange(5) + 1000 * step + 300)
        with adding(waits=0, submissions=1), queue.current():
            for _ in range(50):
                plus(x, 1, x)
        assert x.numpy()[0] == 1350

    for index in indices:
        check(index)


@on_devices({})
def test_a_recording_takes_only_its_own_threads_launches(index):
    queue, plus, x, y = VulkanQueue(tvm.vulkan(index)), add(), tensor([0], index), tensor([0], index)

    def work():
        plus(x, 1, x)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(plus, y, 1, y).result()

    fill_staging(index)
    replay = queue.record(work)
    for action, wrong in ("allocate", lambda: empty(1, index)), ("copy", x.numpy), ("replay", replay):
        with refused(f"tried to {action}"):
            queue.record(wrong)
    plus = None  # its pipeline lives on in the recording
    gc.collect()
    replay()
    replay()
    del replay
    assert (x.numpy()[0], y.numpy()[0]) == (2, 1)


@on_devices({})
def test_staging_checks_its_sizes_and_lasts_as_long_as_its_array(index):
    queue, x = VulkanQueue(tvm.vulkan(index)), tensor([0] * 8, index)
    with refused("does not fit"):
        queue.staging(4).upload(x, 5)
    with refused("in no tensor"):
        queue.staging(9).download(x, 9)
    with adding(cached_bytes=0):
        with adding(cached_bytes=8 * MIB):
            view = queue.staging(2 * MIB).array[1:]
            gc.collect()
        del view


# Faults, and whole processes.


def lose_devices():
    for index in range(3):
        queue, plus, x = VulkanQueue(tvm.vulkan(index)), add(), tensor([0], index)
        large, staging = empty(100 * MIB, index), queue.staging(1)
        replay = queue.record(functools.partial(plus, x, 1, x))
        replay()
        assert x.numpy()[0] == 1
        with refused(rf"vulkan:{index} .* was lost \(VK_ERROR_DEVICE_LOST"):
            replay()
            x.numpy()
        calls = [x.numpy, replay, queue.finish, staging.wait, x.device.sync]
        calls += [functools.partial(plus, x, 1, x), functools.partial(empty, 1, index)]
        with adding(submissions=0, waits=0):
            for call in calls:
                with refused("was lost"):
                    call()
            del large
    global _left
    _left = x, replay, staging, tensor([0] * 1000, 3)
    plus(_left[-1], 1, _left[-1])  # the others work on, and this is never waited for
    assert _left[-1].numpy()[0] == 1
    plus(_left[-1], 1, _left[-1])


def test_a_lost_device_fails_every_later_call_and_the_process_ends_cleanly():
    ways = {}, {"lose_in": "wait"}, {"lose_in": "counter"}
    with Child(shim.environment(*({"lose_after": 3} | way for way in ways), {})) as child:
        child.call(lose_devices)


@on_devices(*[{}] * 4, {"driverVersion": 1})
def test_the_pipeline_cache_is_kept_checked_and_optional(first, second, damaged, unwritable, updated):
    plus, root = add(), Path(os.environ["XDG_CACHE_HOME"], "pipelines")

    def run(index, root=root):
        """Bytes that the driver started from."""
        before = shim.count("cache_bytes")
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(root)):
            x = tensor([1], index)
        plus(x, 1, x)
        VulkanQueue(x.device).finish()
        assert x.numpy()[0] == 2
        return shim.count("cache_bytes") - before

    assert run(first) == 0
    (file,) = (root / "tvmstack" / "vulkan").iterdir()
    whole = file.read_bytes()
    assert run(second) == len(whole) - 8 > 0
    file.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert run(damaged) == 0
    assert file.read_bytes() == whole
    assert run(unwritable, file) == run(updated) == 0
    assert len(list(file.parent.iterdir())) == 2


def use_two_runtimes(other, foreign):
    """On the real loader."""
    assert vulkan.card(0).software and vulkan.device_count() == 1
    x = tensor([1], 0)
    vulkan.load_runtime(Path(other))
    with refused("does not load"):
        vulkan.load_runtime(Path(foreign))
    with mock.patch.object(vulkan, "INTERFACE", 2), refused("has interface 1, and this release .* has 2"):
        vulkan.load_runtime(Path(other))
    add()(x, 1, x)
    assert x.numpy()[0] == 2
    assert "libVkLayer_khronos_validation" in Path("/proc/self/maps").read_text()


def test_a_second_runtime_file_shares_the_first_and_the_cache_is_saved_at_exit(tmp_path):
    shutil.copy(runtime(), tmp_path / "other.so")
    with Child(tools.environment() | {"XDG_CACHE_HOME": str(tmp_path)}) as child:
        child.call(use_two_runtimes, str(tmp_path / "other.so"), str(tools.LOADER))
    assert len(list(tmp_path.glob("tvmstack/vulkan/*"))) == 1


def copy_twice():
    a, b = tensor([1], 0), tensor([2], 0)
    a.copyfrom(b)
    b.copyfrom(a)
    b.device.sync()


def test_validation_reports_a_missing_barrier():
    with Child(shim.environment({"barriers": 0})) as child:
        with pytest.raises(AssertionError, match="SYNC-HAZARD"):
            child.call(copy_twice)
