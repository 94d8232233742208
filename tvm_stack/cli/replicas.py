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
from tvm_stack.artifact.manifest import Manifest, TensorManifest
from tvm_stack.artifact.reader import open_any_artifact, read_any_manifest
from tvm_stack.cli.common import artifacts_of
from tvm_stack.errors import TvmStackError
from tvm_stack.fleet.replica import Replica
from tvm_stack.fleet.router import require_router
from tvm_stack.fleet.shares import share_out
from tvm_stack.fleet.supervisor import Launch, started
from tvm_stack.runtime.devices import FREE_MEMORY_VARIABLE, choose_device
from tvm_stack.server.listen import allow_many_connections, is_loopback, url_of
from tvm_stack.server.settings import API_KEY_VARIABLE, ServerSettings

_NOT_FOR_REPLICAS = ("host", "port", "api_key", "cors_origin", "max_body")


def serve_replicas(public: socket.socket, settings: ServerSettings) -> None:
    values = click.get_current_context().params
    _check_access(public, settings)
    require_router()
    if "auto" in (device.partition(":")[0] for device in values["device"]):
        raise TvmStackError(
            "--device auto would choose the same device for each replica. "
            "Name them, as in --device cuda:0 --device cuda:1."
        )
    launches = _launches(values, settings)
    allow_many_connections()
    with started(launches, public, settings) as fleet:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, fleet.handle_exit)
        _announce(fleet.replicas, url_of(public), settings)
        fleet.run()


def _check_access(public: socket.socket, settings: ServerSettings) -> None:
    if is_loopback(public):
        return
    danger = "could add a server of their own to the router, and read the prompts that go to it"
    if settings.api_key is None:
        raise TvmStackError(
            f"{public.getsockname()[0]} is open to other machines and there is no API key, so anyone who "
            f"reaches it {danger}. Set {API_KEY_VARIABLE} or --api-key."
        )
    click.echo(f"Warning: whoever has the API key {danger} until it is removed again.", err=True)


def _check_artifact(folder: Path) -> Manifest:
    if isinstance(manifest := read_any_manifest(folder), TensorManifest):
        raise TvmStackError(
            f"{manifest.name} is a tensor model, whose binary requests the router cannot carry. Give one "
            "--device, and put several such servers behind any HTTP load balancer."
        )
    if manifest.ranks:
        raise TvmStackError(
            f"{manifest.name} is split among {len(manifest.ranks)} ranks, which take the devices from one "
            "--device on. For replicas of it, start several servers and put a router before them."
        )
    return manifest


def _launches(values: dict[str, Any], settings: ServerSettings) -> list[Launch]:
    """`values` are the command's own."""
    devices, keys = values["device"], trusted_keys(values["trust"])
    folder, draft = artifacts_of(values["artifact"], values["draft"], devices, keys)
    if keys:  # before anything is done on its manifest's word
        open_any_artifact(folder, keys)
    manifest = _check_artifact(folder)
    shares = share_out([choose_device(manifest, each) for each in devices], values["memory"] is not None)
    launches = []
    for number, (device, share) in enumerate(zip(devices, shares, strict=True), 1):
        own = {"device": device, "threads": values["threads"] or share.threads, "draft": draft}
        arguments = [*_flags(values | own | {"behind_router": True}), "--", str(folder)]
        variables = {API_KEY_VARIABLE: settings.api_key, FREE_MEMORY_VARIABLE: share.free_memory}
        environment = os.environ | {name: str(v) for name, v in variables.items() if v is not None}
        launches.append(Launch(f"Replica {number} ({device})", arguments, environment))
    return launches


def _flags(values: dict[str, Any]) -> list[str]:
    """From the command's own list of options, so that a new one cannot be forgotten."""
    flags = []
    for option in click.get_current_context().command.params:
        if isinstance(option, click.Option) and option.name and option.name not in _NOT_FOR_REPLICAS:
            value = values[option.name]
            for each in value if isinstance(value, tuple) else [value]:
                if each is not None and each is not False:
                    flags.append(option.opts[0] if option.is_flag else f"{option.opts[0]}={each}")
    return flags


def _announce(replicas: Sequence[Replica], url: str, settings: ServerSettings) -> None:
    contexts = [replica.card["max_model_len"] for replica in replicas]
    if len(set(contexts)) > 1:
        click.echo(
            f"Warning: the replicas' contexts are {' and '.join(map(str, contexts))} tokens, so a long "
            f"request's fate depends on where it goes. Give --max-context {min(contexts)}.",
            err=True,
        )
    click.echo(f"Serving {replicas[0].card['id']} at {url}/v1", err=True)
    if sys.stderr.isatty():
        # With a key, the router refuses a browser the page's own files.
        click.echo(f"The chat page is at {replicas[0].url if settings.api_key else url}/", err=True)
