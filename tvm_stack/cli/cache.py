"""tvmstack cache"""

import sys
from pathlib import Path

import click

from tvm_stack.cli.common import json_option, print_json
from tvm_stack.errors import BuildError, TvmStackError
from tvm_stack.support.folders import cache_folder
from tvm_stack.support.phrases import counted


@click.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """List or remove the builds that `run` and `serve` made for themselves."""
    if context.invoked_subcommand is None:
        context.invoke(list_)


@cache.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the cached builds, the newest first. `tvmstack cache` alone does the same."""
    from tvm_stack.artifact.cache import list_builds
    from tvm_stack.runtime.memory import format_bytes

    builds = list_builds()
    if as_json:
        print_json(builds)
        return
    rows = [("NAME", "SIZE", "BUILT", "TARGETS", "MODEL")]
    for build in builds:
        built, model = f"{build.built.astimezone():%Y-%m-%d %H:%M}", build.model or "(damaged)"
        rows.append((build.name, format_bytes(build.size), built, ",".join(build.targets), model))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if builds else ():
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    total = format_bytes(sum(build.size for build in builds))
    click.echo(f"{counted(len(builds), 'build')} in {cache_folder()}, with {total}.", err=True)


@cache.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Remove every cached build.")
def remove(names: tuple[str, ...], everything: bool) -> None:
    """Remove cached builds. NAME is a listed name, or a model, for all of its builds.

    Compiled kernels, first-load results, tuning records and downloads stay.
    """
    from tvm_stack.artifact.cache import list_builds, remove_build
    from tvm_stack.runtime.memory import format_bytes

    if bool(names) == everything:
        raise click.UsageError("Give either --all, or names that `tvmstack cache` lists.")
    builds = list_builds()
    chosen = {build.name: build for build in builds if everything}
    for name in names:
        spellings = {name, str(Path(name).expanduser().resolve())} if name else set()
        if not (found := [build for build in builds if spellings & {build.name, build.path, build.model}]):
            raise TvmStackError(
                f"{name!r} is no cached build, so nothing was removed. `tvmstack cache` lists them."
            )
        chosen |= {build.name: build for build in found}
    failed = False
    for build in chosen.values():
        try:
            remove_build(build)
        except BuildError as error:
            click.echo(f"Error: {error}", err=True)
            failed = True
        else:
            click.echo(f"Removed {build.name}, which had {format_bytes(build.size)}.")
    if failed:
        sys.exit(1)
