"""The kit's command line, which the bundle's launcher `gpu-kit` starts."""

import argparse
import ctypes
import os
import platform
import shutil
import signal
import sys
import time
from pathlib import Path

import msgspec

from benchmarks.gpu_kit import report
from benchmarks.gpu_kit.commands import CARD, Commands
from benchmarks.gpu_kit.contents import CASES_FOLDER, LOADER_FOLDER, read_contents
from benchmarks.gpu_kit.outcomes import Result, Skipped
from benchmarks.gpu_kit.tasks import Runner, Stage, Task
from benchmarks.gpu_kit.weights import with_weights
from tvm_stack.autotune.schedule_records import format_records
from tvm_stack.bundling import layout

_STARTED_VARIABLE = "GPU_KIT_STARTED"  # by time.monotonic; run.py sets it before it unpacks the bundle
_MODEL_VARIABLE = "GPU_KIT_MODEL"
_CLOSING_SECONDS = 15  # kept back, for a worker that is slow to die and for removing the weights


class Run:
    def __init__(self, cases: Path, options: argparse.Namespace, started: float) -> None:
        self._cases, self._options, self._started = cases, options, started
        self._contents = read_contents(cases)
        self._end = started + options.seconds - min(_CLOSING_SECONDS, options.seconds / 5)
        self._runner = Runner(self._end, options.patience, options.only, self.write)
        self._stages: list[Stage] = []
        self._commands: Commands | None = None

    def work(self) -> None:
        options, runner, tasks = self._options, self._runner, [Task("card", "check", "describe")]
        self.write()
        runner.work(Stage(CARD, (self._cases, options.device), lambda: tasks, 1), tasks, self._end)
        if not (card := runner.results.get("card")) or card.status != "passed":
            return
        self._commands = commands = Commands(
            self._cases, self._contents, card.figures, options.torch_python, runner.results
        )
        self._stages = (
            commands.prove(options.device)
            if options.command == "prove"
            else getattr(commands, options.command)()
        )
        self.write()
        runner.run(self._stages)

    def write(self) -> report.Report:
        done, options = self._runner.results, self._options
        roles = {
            "card": "check",
            **{x.name: x.role for stage in self._stages for x in self._runner.chosen(stage)},
        }
        unfinished = "The time ran out, or the run was stopped. --only reruns a task."
        results = [
            done.get(name) or Result(name, role, "unfinished", detail=unfinished)
            for name, role in roles.items()
        ]
        card, records = results[0].figures, ""
        if options.command == "sweep" and self._commands:
            warning = "# These times were not a GPU's. Do not ship them.\n" if card["emulated"] else ""
            if disturbed := sum(each.figures.get("disturbed", False) for each in results):
                warning += f"# Other work disturbed {disturbed} of the races.\n"
            tables = format_records(self._commands.records())
            # It starts with a line break, so that it can be appended to any file.
            records = f"\n# For {card['library']}, on {card['name']}.\n{warning}{tables}"
            _replace(options.records, records.encode())
        made = report.Report(
            command=options.command,
            verdict=report.verdict(results),
            emulated=card.get("emulated", False),
            seconds=round(time.monotonic() - self._started, 1),
            card=card,
            build=self._contents.build,
            machine={"system": platform.platform(), "python": sys.version},
            records=records,
            results=results,
        )
        _replace(options.report, msgspec.json.format(msgspec.json.encode(made), indent=1))
        return made


def _replace(path: Path, data: bytes) -> None:
    """In one step, so that a kill leaves a whole file. A pipe or a device is written as it is."""
    if not (path := path.resolve()).is_file():
        path.write_bytes(data)
        return
    (partial := path.with_name(f"{path.name}.partial")).write_bytes(data)
    partial.replace(path)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "run.py",
        description="prove checks the kernels on a GPU, sweep finds faster variants, confirm times those.",
        epilog="The exit status is 0 if the checks passed, 1 if a task failed, and 2 if a check is left.",
    )
    add = parser.add_argument
    add("command", nargs="?", choices=["prove", "sweep", "confirm"], default="prove")
    add(
        "--report",
        type=Path,
        help="the file to write; gpu-kit-report.json for prove, else gpu-kit-COMMAND.json",
    )
    add("--records", type=Path, help="the file for a sweep's records; by default the report's, with .toml")
    add("--device", default="auto", help="as for tvmstack, such as vulkan or rocm:1")
    add("--seconds", type=float, default=480, help="the limit for the whole run (480)")
    add("--patience", type=float, default=60, help="seconds of silence after which a task has hung (60)")
    add(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="tasks with this in their names; * is any text",
    )
    add(
        "--conformance-only",
        action="append_const",
        dest="only",
        const="conformance/",
        help="--only conformance/",
    )
    add(
        "--torch-python",
        default=sys.executable,
        metavar="PATH",
        help="the Python that has PyTorch; by default this one",
    )
    options = parser.parse_args()
    if not (0 < options.seconds < 1e6 and 0 < options.patience < 1e6):
        parser.error("--seconds and --patience must be above 0 and below a million.")
    if not shutil.which(options.torch_python):
        parser.error(f"--torch-python {options.torch_python} is not a program.")
    name = "report" if options.command == "prove" else options.command
    options.report = options.report or Path(f"gpu-kit-{name}.json")
    options.records = options.records or options.report.with_suffix(".toml")
    for path in [options.report, options.records] if options.command == "sweep" else [options.report]:
        try:
            path.open("a").close()
        except OSError as error:
            parser.error(f"Cannot write {path}: {error.strerror}. Choose another --report or --records.")
    return options


def _offer_loader(top: Path) -> None:
    """To the processes that this one starts, if the machine has no Vulkan loader of its own."""
    if (top / LOADER_FOLDER).is_dir():
        try:
            ctypes.CDLL("libvulkan.so.1")
        except OSError:
            folders = os.environ.get("LD_LIBRARY_PATH"), str(top / LOADER_FOLDER)
            os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def _become_tvmstack(top: Path, arguments: list[str]) -> None:
    """Makes one of the models the bundle's artifact, and hands over to the bundle's own launcher."""
    cases = top / CASES_FOLDER
    models = sorted(path.name for path in cases.iterdir() if path.is_dir())
    if (model := os.environ.get(_MODEL_VARIABLE) or read_contents(cases).formats[0]) not in models:
        sys.exit(f"Error: {_MODEL_VARIABLE} is {model}, and this kit has {', '.join(models)}.")
    try:
        if arguments and "--help" not in arguments:
            print(f"Making the seeded weights of {model} ...", file=sys.stderr)
            with_weights(cases / model)
    except Skipped as reason:
        sys.exit(f"Error: {reason}")
    (top / layout.ARTIFACT_FOLDER).unlink(missing_ok=True)
    (top / layout.ARTIFACT_FOLDER).symlink_to(Path(CASES_FOLDER, model))
    os.execv(sys.executable, [sys.executable, "-I", "-S", str(top / layout.LAUNCHER_FILE), *arguments])


def main() -> None:
    started, bundle = float(os.environ.get(_STARTED_VARIABLE, time.monotonic())), layout.running_bundle()
    assert bundle
    _offer_loader(top := bundle[0])
    if sys.argv[1:2] == [layout.LAUNCHER_FILE]:
        _become_tvmstack(top, sys.argv[2:])
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run = Run(top / CASES_FOLDER, options, started)
    try:
        run.work()
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal's signal comes again from run.py
        signal.signal(number, signal.SIG_IGN)
    made = run.write()
    if made.card and len(made.results) == 1:
        print(f"No task of {options.command} has such a name. The report of a whole run lists them.")
    print(f"{report.summary(made)}\nThe report is {options.report}.")
    sys.exit(report.EXIT_STATUS[made.verdict])
