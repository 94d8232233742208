"""tvmstack targets"""

import click

from tvm_stack.artifact.manifest import Requirements
from tvm_stack.cli.common import json_option, print_json
from tvm_stack.profiles import (
    CpuProfile,
    CudaProfile,
    Family,
    Profile,
    builds_here,
    resolve_target,
    shipped_profiles,
)
from tvm_stack.runtime import cuda, host


@click.command()
@json_option
def targets(as_json: bool) -> None:
    """List the names that `build --target` takes, and which of them this machine can run."""
    rows = [
        {
            "name": profile.name,
            "description": profile.description,
            "runs_here": any(
                map(_runs_here, resolve_target(profile.name) if isinstance(profile, Family) else [profile])
            ),
        }
        for profile in shipped_profiles()
    ]
    if as_json:
        print_json(rows)
        return
    click.echo(f"{'TARGET':16}{'RUNS HERE':11}DEVICES")
    for row in rows:
        click.echo(f"{row['name']:16}{'yes' if row['runs_here'] else 'no':11}{row['description']}")


def _runs_here(profile: Profile) -> bool:
    if isinstance(profile, CpuProfile):
        return builds_here(profile) and set(profile.requires) <= host.cpu_flags()
    if not isinstance(profile, CudaProfile):
        return False
    needs = Requirements(
        "cuda", "", "", cubins=profile.cubins, ptx=profile.ptx, cuda_version=cuda.CUDA_MAJOR * 1000
    )
    return any(cuda.obstacle(needs, index) is None for index in range(cuda.device_count()))
