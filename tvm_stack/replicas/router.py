"""HAProxy: its configuration and its process. It passes requests on as they came, for replicas to judge."""

import json
import os
import re
import resource
import shutil
import socket
from collections.abc import Sequence
from functools import partial
from urllib.parse import unquote

from tvm_stack.errors import TvmStackError
from tvm_stack.replicas.service import Service
from tvm_stack.server.access_log import AccessLog, Entry, request_id
from tvm_stack.server.connection import IDLE_SECONDS, MAX_CONNECTIONS

_SPARE_FILES = 256  # descriptors for health checks and for HAProxy itself

# It uses only directives that HAProxy 2.4 has. examples/haproxy.cfg is a copy.
_CONFIGURATION = """\
global
    nbthread 1
    maxconn {connections}
    # A request that fits in this many bytes can be sent again after a replica has taken it and died.
    tune.bufsize 65536

defaults
    mode http
    option abortonclose
    option http-no-delay
    timeout connect 2s
    timeout check 5s
    timeout client {idle}s
    timeout http-request {idle}s
    timeout server 24h
    retries 4
    option redispatch 1
    retry-on conn-failure empty-response 503
{errors}

frontend clients
    bind {address}
    option disable-h2-upgrade
    monitor-uri /readiness
    monitor fail if {{ nbsrv(replicas) eq 0 }}

    # Replicas log the requests that they answer, so this logs only the others.
    option forwardfor
    option dontlognull
    log stderr len 4096 format raw local0
    http-request capture req.fhdr(x-request-id) len 129
    log-format "unanswered %ts %ST %Ta %ci %HM %HPO %hr"
    http-response set-log-level silent

    acl own_report path /metrics /status /version
    acl names_replica url_param(replica) -m found
    acl known_replica url_param(replica) -m str {numbers}
    http-request deny deny_status 404 if own_report names_replica !known_replica
    use_backend replica%[url_param(replica)] if own_report names_replica
    default_backend replicas

backend replicas
    balance leastconn
    option httpchk GET /health

    # The last of these that is found names the conversation: at best, the user's first message.
    acl text path /v1/chat/completions /v1/completions /v1/responses /v1/messages
    http-request wait-for-body time 1s if text
    http-request set-var(txn.name) req.body,bytes(0,256) if text
    # The files of pictures begin alike.
    http-request set-var(txn.name) req.body,bytes(0,8192) if text {{ req.body_size gt 32768 }}
    http-request set-var(txn.name) req.body,json_query('$.prompt'),bytes(0,256) if text
    http-request set-var(txn.name) req.body,json_query('$.input') if text
{first_messages}

    # It returns to its last replica, unless it has another request open, or a replica idles in a crowd.
    stick-table type integer size 100k expire 1h store conn_cur
    http-request track-sc0 var(txn.name),crc32 if text
    acl crowd be_conn gt {crowd}
{idle_rules}
    stick match var(txn.name),crc32 unless {{ sc0_conn_cur gt 1 }} || crowd {{ var(txn.idle) -m found }}
    stick store-request var(txn.name),crc32

    default-server check inter 1s fall 2 rise 1
{servers}
{alone}"""
_IDLE_RULE = "    http-request set-var(txn.idle) int(1) if {{ srv_is_up({0}) }} {{ srv_conn({0}) eq 0 }}"
# An ending that starts with C is a client's hang-up, which its replica logs.
_UNANSWERED = re.compile(
    r"unanswered [^C]\S (?P<status>\d+) (?P<ms>-?\d+) (?P<client>\S+) (?P<method>\S+) (?P<path>\S+)"
    r"( \{(?P<id>.*)\})?"
)
_FIRST_MESSAGE = """\
    acl {0}_after_system req.body,json_query('$.{0}[1].role') -m str user
    http-request set-var(txn.name) req.body,json_query('$.{0}[0].content') if text
    http-request set-var(txn.name) req.body,json_query('$.{0}[0].content[0].text') if text
    http-request set-var(txn.name) req.body,json_query('$.{0}[1].content') if text {0}_after_system
    http-request set-var(txn.name) req.body,json_query('$.{0}[1].content[0].text') if text {0}_after_system"""
_ERRORS = {
    400: "The request is not valid HTTP, or its headers are too long.",
    404: "There is no replica of that number. They are counted from 1.",
    408: "The request did not arrive in time.",
    502: "The replica stopped before it answered. Try again.",
    503: "No replica can take the request now. Try again later.",
    504: "The replica did not answer in time. Try again.",
}


def find_haproxy() -> str:
    folders = [*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"]  # a user's PATH often lacks these
    if program := shutil.which("haproxy", path=os.pathsep.join(folders)):
        return program
    raise TvmStackError(
        "More than one --device needs HAProxy 2.4 or later, which is not installed. Install the system's "
        "package, as with `sudo apt-get install haproxy`, or put the program on PATH."
    )


def configuration(address: str, replicas: Sequence[str], connections: int = MAX_CONNECTIONS) -> str:
    """Each of `replicas` is a host and a port."""
    servers = [(f"replica{number}", place) for number, place in enumerate(replicas, 1)]
    return _CONFIGURATION.format(
        address=address,
        connections=connections,
        idle=IDLE_SECONDS,
        errors="\n".join(map(_error_line, _ERRORS)),
        first_messages="\n".join(map(_FIRST_MESSAGE.format, ("messages", "input"))),
        numbers=" ".join(str(number) for number, _ in enumerate(servers, 1)),
        crowd=2 * len(servers),
        idle_rules="\n".join(_IDLE_RULE.format(name) for name, _ in servers),
        servers="\n".join(f"    server {name} {place}" for name, place in servers),
        alone="".join(f"\nbackend {name}\n    server {name} {place}\n" for name, place in servers),
    )


def start_router(public: socket.socket, replicas: Sequence[str], log: AccessLog | None = None) -> Service:
    """The router takes over `public`. It is closed here, so that the port closes with the router."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    connections = min(MAX_CONNECTIONS, max(files - _SPARE_FILES, 2) // 2)  # each also has one to a replica
    with public:
        text = configuration(f"fd@{public.fileno()}", replicas, connections)
        command = [find_haproxy(), "-db", "-f", "/dev/stdin"]
        record = partial(_record, log, "{}:{}".format(*public.getsockname()))
        return Service("The router", command, {}, text, [public.fileno()], record)


def _record(log: AccessLog | None, server: str, line: str) -> bool:
    """Puts a refusal by the router itself into the access log. Returns whether the line is of a request."""
    if not line.startswith("unanswered "):
        return False
    found = _UNANSWERED.match(line)
    if log and found and int(found["status"]) in _ERRORS:
        path, status, spent = unquote(found["path"]), int(found["status"]), max(float(found["ms"]), 0)
        log.record(
            Entry(found["client"], found["method"], path, status, spent, request_id(found["id"]), server)
        )
    return True


def _error_line(status: int) -> str:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    body = json.dumps({"error": {"message": _ERRORS[status], "type": kind, "param": None, "code": None}})
    return f"    http-error status {status} content-type application/json string '{body}'"
