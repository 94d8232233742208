"""tvmstack serve"""

import os
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from tvm_stack.artifact.keys import trusted_keys
from tvm_stack.cli.common import (
    artifacts_of,
    chat_template_option,
    model_options,
    open_models,
    refuse_flags,
    was_given,
)
from tvm_stack.cli.config import config_option
from tvm_stack.cli.limits import bounded_in, limit_options, refuse_idle_limits
from tvm_stack.engine.settings import POOLINGS
from tvm_stack.errors import TvmStackError
from tvm_stack.server.settings import (
    API_KEY_VARIABLE,
    DRAIN_TIMEOUT,
    LOG_FORMATS,
    MAX_BODY,
    MAX_QUEUE,
    UNLOGGED_PATHS,
    ServerSettings,
)

if TYPE_CHECKING:
    from tvm_stack.server.app import App

_LANGUAGE_ONLY = (
    *("max_context", "cpu_offload_gb", "step_tokens", "max_pause"),
    *("draft", "share_prefixes", "chat_template"),
)
_TENSOR_ONLY = ("max_body", "pooling")


@click.command()
@partial(model_options, serving=True)
@config_option
@chat_template_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."
)
@click.option(
    "--served-model-name",
    multiple=True,
    help="The name that requests must give; repeat it for each model. By default a lone one takes any name.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(min=0),
    default=MAX_QUEUE,
    show_default=True,
    help="Sequences, or requests to a tensor model, that may wait beyond a full batch. More get a 429.",
)
@click.option(
    "--max-body",
    type=click.IntRange(1, 2**16),
    default=MAX_BODY // 2**20,
    show_default=True,
    metavar="MIB",
    help="The largest request to a tensor model, or with pictures or sounds.",
)
@click.option(
    "--pooling", type=click.Choice(POOLINGS), help="For a text encoder whose checkpoint does not state one."
)
@click.option("--api-key", help=f"The key that clients must send. Default: ${API_KEY_VARIABLE}, or none.")
@click.option(
    "--cors-origin", multiple=True, metavar="ORIGIN", help="A web origin that may call it. Repeatable."
)
@click.option(
    "--drain-timeout",
    type=float,
    default=DRAIN_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="How long open requests may go on after SIGTERM or Ctrl-C.",
)
@click.option(
    "--allowed-host",
    multiple=True,
    metavar="NAME",
    help="The name of a proxy in front of a server with no API key. Repeatable.",
)
@click.option(
    "--share-prefixes",
    is_flag=True,
    help="Share cached prefixes among the users that requests name. One can then tell what another sent.",
)
@click.option(
    "--log-format",
    type=click.Choice(LOG_FORMATS),
    default="text",
    show_default=True,
    help="Of the access log, which goes to standard output.",
)
@click.option(
    "--disable-uvicorn-access-log", "--disable-access-log", "no_log", is_flag=True, help="Log no requests."
)
@click.option(
    "--disable-access-log-for-endpoints",
    "unlogged",
    default=",".join(UNLOGGED_PATHS),
    metavar="PATH,...",
    help="Log only the failures of these paths. Default: the health checks and /metrics.",
)
@limit_options
def serve(
    host: str,
    port: int,
    served_model_name: tuple[str, ...],
    max_queue: int,
    max_body: int,
    api_key: str | None,
    cors_origin: tuple[str, ...],
    drain_timeout: float,
    device: tuple[str, ...],
    allowed_host: tuple[str, ...],
    share_prefixes: bool,
    log_format: str,
    no_log: bool,
    unlogged: str,
    **model_settings: Any,
) -> None:
    """Serve models over HTTP: OpenAI's API, or for a tensor model the Open Inference Protocol.

    ARTIFACT may also be a model's Hub id, folder or file, which is built first. Several models share one
    address, and each device's memory and threads; a request's `model` chooses among them.
    """
    if no_log:
        refuse_flags(["log_format", "unlogged"], "a server with --disable-access-log")
    if api_key is None:  # not through click, which would take an empty variable for no key
        api_key = os.environ.get(API_KEY_VARIABLE)
    settings = ServerSettings(
        served_model_name=served_model_name if any(served_model_name) else (),
        max_queue=max_queue,
        api_key=api_key,
        cors_origins=cors_origin,
        drain_timeout=drain_timeout,
        max_body=max_body * 2**20,
        allowed_hosts=allowed_host,
        share_prefixes=share_prefixes,
        log_format=None if no_log else log_format,
        unlogged_paths=tuple(unlogged.replace(",", " ").split()),
    )

    from tvm_stack.artifact.reader import looks_like_artifact, read_manifest
    from tvm_stack.runtime.parallel.place import launched_place
    from tvm_stack.server.access_log import opened_log
    from tvm_stack.server.app import App
    from tvm_stack.server.listen import Server, allow_many_connections, bind, is_loopback, url_of
    from tvm_stack.server.process import set_up_process

    # A model's kind is known at once for an artifact, and for anything else only after its build.
    if all(
        map(looks_like_artifact, folders := [Path(each).expanduser() for each in model_settings["artifact"]])
    ):
        settings = _checked(settings, folders)
        if (
            read_manifest(folders[0]).ranks
            and len(device) == 1
            and (place := launched_place())
            and place.rank
        ):
            open_models(device=device[0], **model_settings)  # only rank 0 listens; this ends the process
    with bind(host, port) as listener, ExitStack() as stack:
        if api_key is None and not is_loopback(listener):
            click.echo(
                f"Warning: {host} is open to other machines and there is no API key, so anyone who "
                f"reaches it can use the model. Set {API_KEY_VARIABLE} or --api-key.",
                err=True,
            )
        folders, _ = artifacts_of(
            model_settings["artifact"], None, device, trusted_keys(model_settings["trust"])
        )
        settings = _checked(settings, folders)
        if len(device) > 1:
            from tvm_stack.cli.replicas import serve_replicas

            serve_replicas(listener, settings, folders)
            return
        model_settings["artifact"] = folders
        models = open_models(device=device[0], **model_settings)
        for model in models:
            stack.enter_context(model)
        allow_many_connections()
        app = App(models, settings, stack.enter_context(opened_log(settings)))
        _describe(app)
        set_up_process()
        server = Server(app, listener)
        # For the moments before and after the server has its own handlers.
        signal.signal(signal.SIGTERM, server.handle_exit)
        with suppress(KeyboardInterrupt):
            click.echo(_announcement(app, url_of(listener)), err=True)
            if sys.stderr.isatty() and app.has_chat_page:  # scripts read the last line
                click.echo(f"The chat page is at {url_of(listener)}/", err=True)
            server.run([listener])
        if server.failure:
            raise TvmStackError(server.failure)


def _checked(settings: ServerSettings, folders: Sequence[Path]) -> ServerSettings:
    """Refuses what is wrong before anything loads. With several models, the result has their names."""
    from tvm_stack.artifact.names import distinct_names
    from tvm_stack.artifact.reader import read_manifest

    manifests = list(map(read_manifest, folders))
    if len({manifest.generates for manifest in manifests}) == 1:
        tensors = not manifests[0].generates
        takes_files = any(manifest.towers.keys() - {"text"} for manifest in manifests)
        if flags := _given(_LANGUAGE_ONLY if tensors else ["pooling"] if takes_files else _TENSOR_ONLY):
            this, other = ("tensor", "language") if tensors else ("language", "tensor")
            found = f"This is a {this} model" if len(folders) == 1 else f"These are {this} models"
            raise TvmStackError(f"{found}, and only a {other} model takes {flags}. Leave that out.")
    refuse_idle_limits([modality for manifest in manifests for modality in bounded_in(manifest)])
    names = settings.names_for(distinct_names(folders, manifests))
    return replace(settings, served_model_name=tuple(names)) if len(names) > 1 else settings


def _describe(app: "App") -> None:
    from tvm_stack.engine.tensor.model import TensorModel

    several = len(app.served) > 1
    for served in app.served:
        if not isinstance(model := served.model, TensorModel):
            for subject, words in model.chat_format.items():
                click.echo(f"{f'{served.name}: ' * several}{subject.capitalize()}: {words}", err=True)
        elif model.info.most_rows == 1 and (flags := _given(["max_batch", "batch_wait"])):
            whose = f"{served.name}'s" if several else "This model's"
            click.echo(
                f"Warning: {whose} requests cannot share a batch, whatever is given for {flags}.", err=True
            )


def _announcement(app: "App", url: str) -> str:
    """One line, with the paths that clients take as their base."""
    paths = [path for served in app.served for path in served.paths if path.startswith("/v")]
    tensors = [quote(path.removesuffix("/infer")) for path in paths if path.startswith("/v2/")]
    bases = tensors if len(app.served) == 1 else ["/v2"] * bool(tensors)
    bases += ["/v1"] * (len(tensors) < len(paths))
    names = ", ".join(served.name for served in app.served)
    return f"Serving {names} at {' and '.join(url + base for base in bases)}"


def _given(names: Iterable[str]) -> str:
    """Names those of the options that the user has given."""
    return " and ".join(f"--{name.replace('_', '-')}" for name in names if was_given(name))
