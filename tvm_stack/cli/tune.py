"""tvmstack tune"""

from typing import Any

import click

from tvm_stack import api
from tvm_stack.cli.common import DEVICE_HELP, json_option, print_json, trust_option


@click.command()
@click.argument("artifact")
@click.option(
    "--budget", default="5m", show_default=True, metavar="TIME", help="For the whole run, such as 90s or 1h."
)
@click.option("--device", default="auto", show_default=True, help=DEVICE_HELP)
@click.option(
    "--threads", type=click.IntRange(min=1), help="As many as will serve it. Default: all usable cores."
)
@click.option(
    "--candidates",
    metavar="DIR",
    help="Also try kernels (.py) and schedule changes (.toml) in this folder or file. It runs their code.",
)
@click.option(
    "--propose",
    metavar="URL",
    help="Ask a model at this OpenAI-compatible address for kernels, and try them in a sandbox.",
)
@click.option("--propose-model", metavar="NAME", help="That model. Any key goes in $TVMSTACK_PROPOSE_KEY.")
@click.option(
    "-o", "--output", metavar="DIR", help="Where to write the tuned artifact. Default: in its place."
)
@click.option("--profile", metavar="FILE", help="Your own profile, if the library was built from one.")
@click.option(
    "--timeout",
    default="60s",
    show_default=True,
    metavar="TIME",
    help="A candidate that takes longer has hung.",
)
@click.option("--restart", is_flag=True, help="Forget the candidates that earlier runs tried.")
@click.option(
    "--carried",
    is_flag=True,
    help="Compile nothing, as in a bundle: choose among the variants that ARTIFACT carries, for this device.",
)
@trust_option
@json_option
def tune(artifact: str, as_json: bool, **options: Any) -> None:
    """Search for faster kernels for ARTIFACT on this machine, and keep those that win.

    The results stay the same, bit for bit. Later builds on this machine use the winners too.
    """
    try:
        report = api.tune(artifact, progress=True, **options)
    except KeyboardInterrupt:
        click.echo("\nStopped. The same command goes on from here.", err=True)
        raise SystemExit(130) from None
    if as_json:
        print_json(report)
    else:
        click.echo(report)
