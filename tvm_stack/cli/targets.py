"""tvmstack targets"""

import click

from tvm_stack.artifact.profiles import Family, resolve_target, shipped_profiles
from tvm_stack.cli.common import json_option, print_json
from tvm_stack.machine import runs_here


@click.command()
@json_option
def targets(as_json: bool) -> None:
    """List the names that `build --target` takes, and which of them this machine can run."""
    rows = [
        {
            "name": profile.name,
            "description": profile.description,
            "runs_here": any(
                map(runs_here, resolve_target(profile.name) if isinstance(profile, Family) else [profile])
            ),
        }
        for profile in shipped_profiles()
    ]
    if as_json:
        print_json(rows)
        return
    width = max(len(profile.name) for profile in shipped_profiles()) + 2
    click.echo(f"{'TARGET':{width}}{'RUNS HERE':11}DEVICES")
    for row in rows:
        click.echo(f"{row['name']:{width}}{'yes' if row['runs_here'] else 'no':11}{row['description']}")
