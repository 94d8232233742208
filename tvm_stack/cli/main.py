"""The entry point."""

import contextlib
import signal
import sys
import warnings

import click

from tvm_stack.cli import (
    bench,
    build,
    bundle,
    cache,
    doctor,
    inspect,
    profile,
    run,
    serve,
    sign,
    targets,
    tune,
    verify,
)
from tvm_stack.cli.common import Commands
from tvm_stack.errors import TvmStackError
from tvm_stack.support.terminal import guard_streams
from tvm_stack.version import __version__


@click.group(
    cls=Commands,
    commands=[
        build.build,
        run.run,
        serve.serve,
        inspect.inspect,
        verify.verify,
        bench.bench,
        profile.profile,
        tune.tune,
        bundle.bundle,
        sign.sign,
        sign.keygen,
        cache.cache,
        targets.targets,
        doctor.doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tvmstack")
def tvmstack() -> None:
    """Compile a model into one portable artifact, and serve it."""


def main(commands: click.Group = tvmstack) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped build cleans up
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    guard_streams()
    try:
        try:
            commands()
        finally:
            with contextlib.suppress(BrokenPipeError):
                print(end="", flush=True)
    except TvmStackError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
