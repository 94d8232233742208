"""manifest.sig: an Ed25519 signature of the manifest's exact bytes, and through its hashes of every file."""

import base64
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tvm_stack.artifact.files import read_small
from tvm_stack.artifact.keys import Keys, cryptography_needed, fingerprint
from tvm_stack.artifact.manifest import SIGNATURE_FILE
from tvm_stack.errors import TrustError
from tvm_stack.support.phrases import first_few

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# Signed before the manifest, so that nothing that the key has signed for another purpose counts.
_DOMAIN = b"tvmstack manifest signature 1\n"
_ALGORITHM = "ed25519"
_MOST_BYTES = 4096
_SIGN = "Get a signed copy from its maker, or if you have built it yourself, run `tvmstack sign`."


class Signature(NamedTuple):
    key: bytes  # the signer's public key: a mere claim until it is found among the trusted ones
    value: bytes

    @classmethod
    def of(cls, manifest: bytes, key: "Ed25519PrivateKey") -> "Signature":
        return cls(key.public_key().public_bytes_raw(), key.sign(_DOMAIN + manifest))

    def encode(self) -> bytes:
        return b" ".join([_ALGORITHM.encode(), *map(base64.b64encode, self)]) + b"\n"


def read_signature(folder: Path) -> Signature | None:
    if not os.path.lexists(path := folder / SIGNATURE_FILE):
        return None
    try:
        data = read_small(path, _MOST_BYTES)
        algorithm, *words = data.decode(json.detect_encoding(data)).split()
        key, value = (base64.b64decode(word, validate=True) for word in words)
        if (algorithm, len(key), len(value)) != (_ALGORITHM, 32, 64):
            raise ValueError(algorithm)
    except OSError as error:
        raise TrustError(f"{path} cannot be read ({error.strerror}). {_SIGN}") from error
    except ValueError as error:
        raise TrustError(f"{path} is damaged: it holds no Ed25519 key and signature. {_SIGN}") from error
    return Signature(key, value)


def check_signature(folder: Path, manifest: bytes, keys: Keys) -> None:
    """The caller must go on with these very bytes."""
    with cryptography_needed():
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    if (signature := read_signature(folder)) is None:
        raise TrustError(f"{folder} is not signed, and a trusted key's signature is required. {_SIGN}")
    if signature.key not in keys.public:
        trusted = first_few(sorted(map(fingerprint, keys.public)), 5)
        raise TrustError(
            f"{folder} is signed by the key {fingerprint(signature.key)}, which is not trusted "
            f"(trusted: {trusted}). If you trust its owner, give their public key with --trust."
        )
    try:
        Ed25519PublicKey.from_public_bytes(signature.key).verify(signature.value, _DOMAIN + manifest)
    except InvalidSignature:
        raise TrustError(
            f"{folder} has been altered since it was signed: the signature does not fit its manifest. {_SIGN}"
        ) from None
