"""tvmstack bundle"""

from pathlib import Path

import click

from tvm_stack import api
from tvm_stack.cli.common import trust_option
from tvm_stack.support.terminal import write_result


@click.command()
@click.argument("artifact", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="A folder, or NAME.tar.zst."
)
@click.option("--runtime-only", is_flag=True, help="Leave the artifact out: one runtime for many artifacts.")
@click.option("--platform", help="linux-x86_64 or linux-aarch64. Default: this machine's.")
@click.option("--python", metavar="3.X", help="The other machine's version. Default: this one's.")
@trust_option
def bundle(
    artifact: tuple[Path, ...],
    output: Path,
    runtime_only: bool,
    platform: str | None,
    python: str | None,
    trust: tuple[str, ...] | None,
) -> None:
    """Pack artifacts with all that runs them, for a machine that has only Python and no network."""
    made = api.bundle(
        artifact,
        output,
        runtime_only=runtime_only,
        platform=platform,
        python=python,
        trust=trust,
        progress=True,
    )
    size = sum(path.stat().st_size for path in (made, *made.rglob("*")) if path.is_file())
    step = "Copy it to" if made.is_dir() else "Unpack it on"
    click.echo(f"Wrote {size / 1e6:.1f} MB. {step} the other machine, and run its `tvmstack`.", err=True)
    write_result(f"{made}\n")
