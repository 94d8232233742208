"""tvmstack doctor"""

import sys
from pathlib import Path

import click

from tvm_stack.cli.common import json_option, print_fields, print_json


@click.command()
@click.argument("artifact", required=False, type=click.Path(path_type=Path))
@json_option
def doctor(artifact: Path | None, as_json: bool) -> None:
    """Say what this machine can build and run, and why not.

    Exits with 1 if the artifact runs nowhere here, or if this is a damaged bundle.
    """
    from tvm_stack.doctor import examine

    report = examine(artifact)
    if as_json:
        print_json(report)
    else:
        print_fields({check.name: f"{'ok' if check.ok else 'NO'}  {check.detail}" for check in report.checks})
        click.echo()
        verdicts = {
            "builds for": report.builds,
            "runs on": report.runs,
            "artifact runs on": report.artifact_runs,
        }
        print_fields(
            {name: ", ".join(kinds) or "nothing" for name, kinds in verdicts.items() if kinds is not None}
        )
    if report.artifact_runs == [] or any(check.name == "bundle" and not check.ok for check in report.checks):
        sys.exit(1)
