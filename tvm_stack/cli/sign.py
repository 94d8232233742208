"""tvmstack sign and tvmstack keygen"""

import contextlib
import os
import sys
from pathlib import Path

import click

from tvm_stack.artifact.keys import PASSPHRASE_VARIABLE, fingerprint, make_key_pair, read_private_key
from tvm_stack.errors import TrustError


@click.command()
@click.argument("artifact", type=click.Path(path_type=Path))
@click.option(
    "--key", required=True, metavar="FILE", help="A private Ed25519 key, in PEM or OpenSSH's format."
)
def sign(artifact: Path, key: str) -> None:
    """Check ARTIFACT's files and sign it, so that it loads with --trust.

    A key's passphrase is asked for, or taken from $TVMSTACK_PASSPHRASE.
    """
    from tvm_stack.artifact.signature import read_signature
    from tvm_stack.artifact.signing import sign_artifact

    folder, earlier = artifact.expanduser(), None
    private = read_private_key(Path(key), lambda: _passphrase(f"Passphrase of {key}"))
    with contextlib.suppress(TrustError):
        earlier = read_signature(folder)
    signature = sign_artifact(folder, private)
    if earlier and earlier.key != signature.key:
        click.echo(f"This replaces the signature by {fingerprint(earlier.key)}.", err=True)
    click.echo(f"Signed {folder} with the key {fingerprint(signature.key)}")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--passphrase",
    "locked",
    is_flag=True,
    help=f"Encrypt the private key with one that is asked for. ${PASSPHRASE_VARIABLE} gives one instead.",
)
def keygen(file: Path, locked: bool) -> None:
    """Make a key pair: FILE for `sign --key`, and FILE.pub for --trust. Neither may exist."""
    locked = locked or bool(os.environ.get(PASSPHRASE_VARIABLE))
    passphrase = _passphrase("New passphrase", confirm=True) if locked else ""
    public_file, public = make_key_pair(file.expanduser(), passphrase)
    click.echo(f"Wrote {file}, to keep secret, and {public_file}, to hand out: {fingerprint(public)}")


def _passphrase(prompt: str, confirm: bool = False) -> str:
    if given := os.environ.get(PASSPHRASE_VARIABLE):
        return given
    if not sys.stdin.isatty():
        raise TrustError(
            f"A passphrase is needed, and there is no terminal to ask at. Set {PASSPHRASE_VARIABLE}."
        )
    return click.prompt(prompt, hide_input=True, confirmation_prompt=confirm, err=True)
