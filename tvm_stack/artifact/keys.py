"""Ed25519 keys, as OpenSSL and OpenSSH write them. `cryptography` loads only when one is used."""

import base64
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_stack.errors import TrustError, first_line

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

TRUST_VARIABLE = "TVMSTACK_TRUST"
PASSPHRASE_VARIABLE = "TVMSTACK_PASSPHRASE"

_MOST_BYTES = 2**20
_NEW_KEY = "Make a pair with `tvmstack keygen FILE`."
_ENTRY = re.compile(r"-----BEGIN [^\n]*?-----.*?(?:-----END [^\n]*?-----|\Z)|\S[^\n]*", re.DOTALL)
_INLINE = re.compile(r"\s*(-----BEGIN |(ssh|ecdsa|sk)-\S+ AAAA)")


@dataclass(frozen=True)
class Keys:
    """The trusted public keys, of 32 bytes each."""

    public: frozenset[bytes]


class OwnBuild:
    """A value for `trust`: this process has just built the artifact privately, so it needs no signature."""


Trust = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Keys | OwnBuild


def trusted_keys(trust: Trust | None = None) -> Keys | None:
    """Reads keys from files or from their own text, by default the variable's. None means no check."""
    if isinstance(trust, Keys | OwnBuild):
        return trust if isinstance(trust, Keys) else None
    origin = "--trust"
    if trust is None:
        if (text := os.environ.get(TRUST_VARIABLE)) is None:
            return None
        trust, origin = [text] if _INLINE.match(text) else text.split(os.pathsep), TRUST_VARIABLE
    entries = list(trust) if isinstance(trust, Iterable) and not isinstance(trust, str) else [trust]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise TrustError(f"`trust` is {trust!r:.40}. Give a public key's file, or a list of them.")
    if not (names := [name for entry in entries if (name := os.fspath(entry)).strip()]):
        raise TrustError(
            f"{origin} is empty, so no artifact is trusted. Give it a public key's file, "
            "or to load unsigned artifacts, leave it out altogether."
        )
    return Keys(frozenset(key for name in names for key in _public_keys(name, origin)))


def fingerprint(public: bytes) -> str:
    """Gives a key's fingerprint as `ssh-keygen -l` prints it."""
    digest = hashlib.sha256(b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + public).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def read_private_key(path: Path, passphrase: Callable[[], str]) -> "Ed25519PrivateKey":
    """`passphrase` is called only if the key has one."""
    with cryptography_needed():
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if "PRIVATE KEY-----" not in (text := _read(path)):
        found = "a public key" if _INLINE.match(text) else "no key in PEM or OpenSSH's format"
        raise TrustError(f"{path} holds {found}, and signing needs a private one. {_NEW_KEY}")
    load = serialization.load_ssh_private_key if "OPENSSH" in text else serialization.load_pem_private_key
    problem = "it is damaged"
    try:
        try:
            key = load(text.encode(), None)
        except TypeError:  # it is encrypted
            problem = "the passphrase is wrong"
            key = load(text.encode(), os.fsencode(passphrase()))
    except (ValueError, TypeError) as error:
        raise TrustError(f"The key in {path} cannot be read: {problem}.") from error
    except UnsupportedAlgorithm as error:
        raise TrustError(f"The key in {path} cannot be used ({first_line(error)}). {_NEW_KEY}") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise _other_kind(str(path), key)
    return key


def make_key_pair(path: Path, passphrase: str = "") -> tuple[Path, bytes]:
    """Writes the private key there, and replaces nothing. Returns the public key's file, and that key."""
    with cryptography_needed():
        from cryptography.hazmat.primitives import serialization as formats
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, secret, pem = Ed25519PrivateKey.generate(), os.fsencode(passphrase), formats.Encoding.PEM
    lock = formats.BestAvailableEncryption(secret) if secret else formats.NoEncryption()
    public, public_path = key.public_key(), Path(f"{path}.pub")
    with contextlib.ExitStack() as undo:
        for file, mode, data in (
            (path, 0o600, key.private_bytes(pem, formats.PrivateFormat.PKCS8, lock)),
            (public_path, 0o644, public.public_bytes(pem, formats.PublicFormat.SubjectPublicKeyInfo)),
        ):
            try:
                with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as out:
                    undo.callback(file.unlink)
                    out.write(data)
                    out.flush()
                    os.fsync(out.fileno())
            except FileExistsError as error:
                raise TrustError(f"{file} exists, and was left alone. Choose another name.") from error
            except OSError as error:
                raise TrustError(f"Cannot write {file}: {error.strerror}. Choose another place.") from error
        undo.pop_all()
    return public_path, public.public_bytes_raw()


@contextlib.contextmanager
def cryptography_needed() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise TrustError(
            f"Signatures need the package `cryptography`, which does not load here ({first_line(error)}). "
            "Install it with pip."
        ) from error


def _public_keys(given: str, origin: str) -> list[bytes]:
    with cryptography_needed():
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    name, text = (origin, given) if _INLINE.match(given) else (given, _read(Path(given)))
    if "PRIVATE KEY-----" in text:
        raise TrustError(
            f"{name} holds a private key, which should stay with the signer. {origin} takes the public one: "
            "the .pub file beside it, or what `openssl pkey -in FILE -pubout` prints."
        )
    keys = []
    for entry in (entry for entry in _ENTRY.findall(text) if not entry.startswith("#")):
        is_pem = entry.startswith("-----")
        load = serialization.load_pem_public_key if is_pem else serialization.load_ssh_public_key
        try:
            key = load(entry.encode())
        except (ValueError, UnsupportedAlgorithm) as error:
            raise TrustError(
                f"{name} holds something other than public keys. Each must be in PEM "
                "(-----BEGIN PUBLIC KEY-----), or a line as in OpenSSH's .pub files (ssh-ed25519 AAAA...)."
            ) from error
        if not isinstance(key, Ed25519PublicKey):
            raise _other_kind(name, key)
        keys.append(key.public_bytes_raw())
    if not keys:
        raise TrustError(f"{name} holds no key, so no artifact is trusted. Put a public key in it.")
    return keys


def _other_kind(name: str, key: object) -> TrustError:
    kind = re.sub("(Public|Private)Key$", "", type(key).__name__)
    return TrustError(f"{name} holds a key of type {kind}, and artifacts are signed with Ed25519. {_NEW_KEY}")


def _read(path: Path) -> str:
    """Reads a key's file, which may be a pipe, as from a password manager."""
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123
            data = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        shown = "given" if "PRIVATE KEY" in str(path) else path
        raise TrustError(f"Cannot read the key file {shown}: {reason}. Give the path of one.") from error
    if len(data) > _MOST_BYTES:
        raise TrustError(f"{path} is over 1 MiB, so it is no key file. Give the path of one.")
    return "\n".join(data.decode(json.detect_encoding(data), "replace").splitlines()) + "\n"
