"""Staging under faults, for a small process of its own, whose forks cost little."""

import errno
import itertools
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

from tvm_stack.support import staging
from tvm_stack.support.full_disk import FullDiskError

NEED_ROOM = ("open", "os.mkdir", "os.rename", "os.link")
STEPS = (*NEED_ROOM, "os.remove", "os.rmdir", "fcntl.flock")
OWN = ("a", "lib/b")


def contents(output):
    if output.is_file():
        return {"": output.read_text()}
    return {str(p.relative_to(output)): p.read_text() for p in output.rglob("*") if p.is_file()}


def write(output, text):
    if output.suffix:
        with staging.staged_file(output) as path:
            path.write_text(text)
        return
    with staging.staged_folder(output, lambda _: OWN) as folder:
        (folder / "lib").mkdir()
        for name in OWN:
            (folder / name).write_text(text)


def fork(work):
    if child := os.fork():
        return child
    try:
        os._exit(work() or 0)
    except FullDiskError:
        os._exit(errno.ENOSPC)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def interrupted(output, step, kill):
    """The exit status is 2 if it got past the fault, and 0 if there are not so many steps."""
    count = itertools.count()

    def hook(event, arguments):
        reads = event == "open" and not arguments[2] & os.O_CREAT
        if (event in STEPS if kill else event in NEED_ROOM and not reads) and next(count) == step:
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def work():
        sys.addaudithook(hook)
        write(output, "new")
        return 2 * (next(count) > step)

    return wait(fork(work))


def at_each_step(root):
    for name, kill in itertools.product(("folder", "file.tar"), (True, False)):
        for step in itertools.count():
            shutil.rmtree(root, ignore_errors=True)
            write(output := root / name, "old")
            if output.is_dir():
                (output / "notes").write_text("mine")
            old = contents(output)
            new = {name: text.replace("old", "new") for name, text in old.items()}
            status = interrupted(output, step, kill)
            if status == errno.ENOSPC:
                assert contents(output) == old and list(root.iterdir()) == [output], step
            staging.recover(output)
            assert status in (0, 2, -signal.SIGKILL if kill else errno.ENOSPC), step
            assert contents(output) in ([new] if status in (0, 2) else [old, new]), step
            write(output, "new")
            assert contents(output) == new and list(root.iterdir()) == [output], step
            if not status:
                assert step >= 3
                break


def many_at_once(root):
    """To a free name at first. Each clears debris while the others make their folders."""

    def writer(number):
        for turn in range(15):
            write(root / "out", f"{number} {turn}")
            with staging.locked(root / "out"):
                assert len(found := contents(root / "out")) == 2 and len(set(found.values())) == 1

    children = [fork(lambda number=number: writer(number)) for number in range(6)]
    assert [wait(child) for child in children] == [0] * 6
    assert list(root.iterdir()) == [root / "out"]


if __name__ == "__main__":
    os.fsync = lambda _: None  # no power fails here, and a thousand waits for the disk would be slow
    if sys.argv[3] == "False":
        staging._exchange = lambda *_: False
    globals()[sys.argv[1]](Path(sys.argv[2]))
