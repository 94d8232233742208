"""vllm-router: its settings, its process and its list of replicas."""

import importlib.util
import json
import os
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

from tvm_stack.bundling.layout import running_bundle
from tvm_stack.errors import TvmStackError
from tvm_stack.fleet.child import Child, ask
from tvm_stack.server.listen import url_of
from tvm_stack.server.parsing import MAX_BODY_BYTES
from tvm_stack.server.settings import API_KEY_VARIABLE, ServerSettings

# Its own command cannot check clients' keys, and would show ours to other users of the machine.
_LAUNCH = """
import json, sys
try:
    from vllm_router.router import Router, policy_from_str
    options = json.load(sys.stdin)
    Router(**options | {"policy": policy_from_str(options["policy"])}).start()
except Exception as error:
    sys.exit(f"Error: {error}")
"""


def require_router() -> None:
    if running_bundle():
        raise TvmStackError(
            "More than one --device needs vllm-router, which a bundle does not hold. Start one server for "
            "each device with --behind-router and its own --port, and put vllm-router in front of them."
        )
    if not importlib.util.find_spec("vllm_router"):
        raise TvmStackError(
            "More than one --device needs vllm-router, which is not installed. "
            "On Linux, install it with `pip install vllm-router==0.1.17`."
        )


def routing(replicas: int) -> dict[str, Any]:
    """The settings that hold on any machine. docs/replicas.md gives them as flags."""
    return {
        # The hash policy keys a chat on a session's id, which plain clients do not send.
        "policy": "cache_aware",
        # Follow the longest prefix however short it is, as a long new message hides a conversation's.
        "cache_threshold": 0.0,
        # A shared system prompt draws all to one replica until this gap sends one to another. From then on
        # new conversations tie, and go by load. A smaller gap would move conversations that have begun.
        "balance_abs_threshold": replicas,
        # A batch's answers often end together. At its default of 1.5, the dip would move many conversations.
        "balance_rel_threshold": 8.0,
        # A retry may go to the same dead replica, so its circuit must open with tries to spare. Yet one
        # request that fails everywhere must not open a second circuit.
        "retry_max_retries": 5,
        "cb_failure_threshold": 3,
        "cb_timeout_duration_secs": 2,
        "health_check_interval_secs": 1,
        "health_success_threshold": 1,
        "worker_startup_check_interval": 1,
        "request_timeout_secs": 86400,  # it counts a whole stream
        "max_payload_size": MAX_BODY_BYTES,
    }


class Router:
    """`public` and `metrics` are bound and do not listen, so it can take their addresses."""

    def __init__(
        self, public: socket.socket, metrics: socket.socket, urls: Sequence[str], settings: ServerSettings
    ) -> None:
        self._public, self._key = public, settings.api_key
        host, _, port = urlsplit(url_of(public)).netloc.rpartition(":")
        origins = list(settings.cors_origins) or ["none"]  # to the router, an empty list allows all
        options = routing(len(urls)) | {
            "worker_urls": list(urls),
            "host": host,
            "port": int(port),
            "prometheus_host": metrics.getsockname()[0],
            "prometheus_port": metrics.getsockname()[1],
            "cors_allowed_origins": [] if "*" in origins else origins,
            "log_level": "error",
        }
        if self._key:
            # It asks a replica once whether a key is good, and then guards all its routes, its own too.
            options |= {"api_key": self._key, "api_key_validation_urls": [f"{u}/v1/models" for u in urls]}
        environment = {  # or it would reach loopback through the user's proxy
            name: value
            for name, value in os.environ.items()
            if name != API_KEY_VARIABLE and not name.lower().endswith("_proxy")
        }
        self.child = Child("The router", ["-c", _LAUNCH], environment, json.dumps(options))

    def replicas(self) -> set[str] | None:
        """None if it does not answer."""
        status, body = ask(self._public, "/list_workers", self._key)
        return set(body.get("urls", ())) if status == 200 and isinstance(body, dict) else None

    def add(self, url: str) -> None:
        ask(self._public, f"/add_worker?{urlencode({'url': url})}", self._key, "POST")

    def remove(self, url: str) -> None:
        """It then forgets that replica's prefixes too."""
        ask(self._public, f"/remove_worker?{urlencode({'url': url})}", self._key, "POST")
