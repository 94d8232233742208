"""tvmstack serve, with more than one --device"""

import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tvm_stack.artifact.keys import trusted_keys
from tvm_stack.artifact.reader import open_artifact, read_manifest
from tvm_stack.cli.common import artifacts_of, was_given
from tvm_stack.errors import TvmStackError
from tvm_stack.replicas.replica import Replica
from tvm_stack.replicas.router import find_haproxy
from tvm_stack.replicas.shares import share_out
from tvm_stack.replicas.supervisor import Launch, started
from tvm_stack.runtime.devices import FREE_MEMORY_VARIABLE, HOST_MEMORY_VARIABLE, choose_device
from tvm_stack.server.access_log import opened_log
from tvm_stack.server.listen import allow_many_connections, is_loopback, url_of
from tvm_stack.server.settings import API_KEY_VARIABLE, ServerSettings
from tvm_stack.support import host

_NOT_FOR_REPLICAS = ("host", "port", "api_key", "config", "model")  # the last is a bundle's


def serve_replicas(public: socket.socket, settings: ServerSettings, folders: Sequence[Path]) -> None:
    """Each replica serves all the models."""
    values = click.get_current_context().params
    find_haproxy()
    if "auto" in (device.partition(":")[0] for device in values["device"]):
        raise TvmStackError(
            "--device auto would choose the same device for each replica. "
            "Name them, as in --device cuda:0 --device cuda:1."
        )
    if settings.api_key is None and not is_loopback(public):
        # The replicas are on loopback, where they would refuse the names by which other machines call.
        values = values | {"allowed_host": (*settings.allowed_hosts, "*")}
    launches, tensors = _launches(values, settings, folders)
    url = url_of(public)
    allow_many_connections()
    with opened_log(settings) as log, started(launches, public, settings.drain_timeout, log) as fleet:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, fleet.handle_exit)
        _announce(fleet.replicas, url, tensors)
        fleet.run()


def _launches(
    values: dict[str, Any], settings: ServerSettings, folders: Sequence[Path]
) -> tuple[list[Launch], bool]:
    """Gives each replica's launch, and whether all are tensor models. `values` are the options."""
    devices, keys = values["device"], trusted_keys(values["trust"])
    _, draft = artifacts_of([], values["draft"], devices, keys)
    # With keys, the files are checked before anything is done on a manifest's word.
    manifests = [open_artifact(folder, keys) if keys else read_manifest(folder) for folder in folders]
    for manifest in reversed(
        manifests
    ):  # each must run on every device, and the first one's choices are kept
        if ranks := len(manifest.ranks):
            raise TvmStackError(
                f"{manifest.name} is split among {ranks} ranks, which take the devices from one "
                "--device on. For replicas of it, start several servers and put a router before them."
            )
        choices = [choose_device(manifest, each) for each in devices]
    shares = share_out(choices, values["memory"] is not None)
    launches = []
    for number, (device, share) in enumerate(zip(devices, shares, strict=True), 1):
        own = {"device": device, "threads": values["threads"] or share.threads, "draft": draft}
        arguments = [*_flags(values | own), "--", *map(str, folders)]
        variables = {API_KEY_VARIABLE: settings.api_key, FREE_MEMORY_VARIABLE: share.free_memory}
        variables[HOST_MEMORY_VARIABLE] = host.free_memory() // len(devices)
        environment = os.environ | {name: str(v) for name, v in variables.items() if v is not None}
        launches.append(Launch(f"Replica {number} ({device})", arguments, environment))
    return launches, not any(manifest.generates for manifest in manifests)


def _flags(values: dict[str, Any]) -> list[str]:
    """Writes the options as flags again, from the command's own list, so that a new one is not forgotten."""
    flags, context = [], click.get_current_context()
    for option in context.command.params:
        if isinstance(option, click.Option) and option.name and option.name not in _NOT_FOR_REPLICAS:
            value = values[option.name]
            if not was_given(option.name) and value == context.params[option.name]:
                continue  # a replica would refuse a default that is for the other kind of model
            for each in value if isinstance(value, tuple) else [value]:
                if each is not None and each is not False:
                    flags.append(option.opts[-1] if option.is_flag else f"{option.opts[-1]}={each}")
    return flags


def _announce(replicas: Sequence[Replica], url: str, tensors: bool) -> None:
    contexts = [replica.context for replica in replicas if replica.context]
    if len(set(contexts)) > 1:
        click.echo(
            f"Warning: the replicas' contexts are {' and '.join(map(str, contexts))} tokens, so a long "
            f"request's fate depends on where it goes. Give --max-context {min(contexts)}.",
            err=True,
        )
    click.echo(replicas[0].child.announcement.replace(replicas[0].url, url), err=True)
    if sys.stderr.isatty() and not tensors:
        click.echo(f"The chat page is at {url}/", err=True)
