"""tvmstack serve"""

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from tvm_stack.cli.common import chat_template_option, model_options, open_model, refuse_flags, was_given
from tvm_stack.cli.config import config_option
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

_LANGUAGE_ONLY = (
    *("max_context", "cpu_offload_gb", "step_tokens", "max_pause"),
    *("draft", "share_prefixes", "chat_template"),
)
_TENSOR_ONLY = ("max_body", "pooling")


@click.command()
@partial(model_options, replicas=True)
@config_option
@chat_template_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."
)
@click.option(
    "--served-model-name", help="The name that requests must give. By default any name is accepted."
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
    help="The largest request to a tensor model.",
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
def serve(
    host: str,
    port: int,
    served_model_name: str | None,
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
    """Serve a model over HTTP: OpenAI's API, or for a tensor model the Open Inference Protocol.

    ARTIFACT may also be a model's Hub id, folder or file, which is built first.
    """
    if no_log:
        refuse_flags(["log_format", "unlogged"], "a server with --disable-access-log")
    if api_key is None:  # not through click, which would take an empty variable for no key
        api_key = os.environ.get(API_KEY_VARIABLE)
    settings = ServerSettings(
        served_model_name=served_model_name or (),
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
    from tvm_stack.engine.tensor.model import TensorModel
    from tvm_stack.runtime.parallel.place import launched_place
    from tvm_stack.server.access_log import opened_log
    from tvm_stack.server.app import App
    from tvm_stack.server.listen import Server, allow_many_connections, bind, is_loopback, url_of
    from tvm_stack.server.process import set_up_process

    # A model's kind is known at once for an artifact, and for anything else only after its build.
    if looks_like_artifact(folder := Path(model_settings["artifact"]).expanduser()):
        manifest = read_manifest(folder)
        _check_flags(tensors=not manifest.generates)
        if manifest.ranks and len(device) == 1 and (place := launched_place()) and place.rank:
            open_model(device=device[0], **model_settings)  # only rank 0 listens; this ends the process
    with bind(host, port) as listener:
        if api_key is None and not is_loopback(listener):
            click.echo(
                f"Warning: {host} is open to other machines and there is no API key, so anyone who "
                f"reaches it can use the model. Set {API_KEY_VARIABLE} or --api-key.",
                err=True,
            )
        if len(device) > 1:
            from tvm_stack.cli.replicas import serve_replicas

            serve_replicas(listener, settings)
            return
        with open_model(device=device[0], **model_settings) as model, opened_log(settings) as log:
            _check_flags(tensors=isinstance(model, TensorModel))
            allow_many_connections()
            app = App(model, settings, log)
            paths = ["/v1"]
            if isinstance(model, TensorModel):
                paths = [f"/v2/models/{quote(app.served[0].name)}", *(paths if model.info.encoder else [])]
                if model.info.most_rows == 1 and (flags := _given(["max_batch", "batch_wait"])):
                    message = f"This model's requests cannot share a batch, whatever is given for {flags}."
                    click.echo(f"Warning: {message}", err=True)
            else:
                for subject, words in model.chat_format.items():
                    click.echo(f"{subject.capitalize()}: {words}", err=True)
            set_up_process()
            server = Server(app, listener)
            # For the moments before and after the server has its own handlers.
            signal.signal(signal.SIGTERM, server.handle_exit)
            with suppress(KeyboardInterrupt):
                urls = " and ".join(url_of(listener) + path for path in paths)
                click.echo(f"Serving {app.served[0].name} at {urls}", err=True)
                if sys.stderr.isatty() and not isinstance(model, TensorModel):  # scripts read the last line
                    click.echo(f"The chat page is at {url_of(listener)}/", err=True)
                server.run([listener])
            if server.failure:
                raise TvmStackError(server.failure)


def _check_flags(tensors: bool) -> None:
    if flags := _given(_LANGUAGE_ONLY if tensors else _TENSOR_ONLY):
        this, other = ("tensor", "language") if tensors else ("language", "tensor")
        raise TvmStackError(
            f"This is a {this} model, and only a {other} model takes {flags}. Leave that out."
        )


def _given(names: Iterable[str]) -> str:
    """Names those of the options that the user has given."""
    return " and ".join(f"--{name.replace('_', '-')}" for name in names if was_given(name))
