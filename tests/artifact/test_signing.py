"""With a trusted key, an unsigned or altered artifact is refused before any of it loads."""

import base64
import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import warnings

import pytest
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

import tvm_stack
from tests.artifact.copies import (
    LANGUAGE,
    TENSOR,
    answer,
    edit_manifest,
    expected,
    fields_of,
    library_of,
    rehash,
)
from tests.command_line import in_process
from tvm_stack.artifact import reader
from tvm_stack.artifact.keys import fingerprint, make_key_pair, read_private_key, trusted_keys
from tvm_stack.errors import ArtifactError, DeviceError, TrustError

# The key of RFC 8032's first test vector, as OpenSSL and OpenSSH write it. It is public knowledge.
SEED = bytes.fromhex("9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60")
PUBLIC = bytes.fromhex("d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a")
PEM = "-----BEGIN PUBLIC KEY-----\nMCowBQYDK2VwAyEA11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=\n-----END PUBLIC KEY-----\n"  # noqa: E501
LINE = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAINdamAGCsQq31Uv+08lkBzoO4XLz2qYjJa8CGmj3B1Ea me@host: work\n"
PRIVATE = ed25519.Ed25519PrivateKey.from_private_bytes(SEED)
SAVED = {
    "plain": str.encode,
    "CRLF and BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": lambda text: b"\n" + text.strip().encode(),
}


def private_text(key=PRIVATE, form=formats.PrivateFormat.PKCS8, lock=None):
    return key.private_bytes(formats.Encoding.PEM, form, lock or formats.NoEncryption()).decode()


@pytest.fixture
def key(tmp_path):
    """Its public half is beside it, as key.pub."""
    (tmp_path / "key").write_text(private_text())
    (tmp_path / "key.pub").write_text(PEM)
    return tmp_path / "key"


@pytest.fixture
def trust(key):
    return key.with_suffix(".pub")


def sign(folder, key):
    done = in_process("sign", folder, "--key", key)
    assert done.returncode == 0, done.stderr
    return folder


def refused(done, words):
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1, done.stderr


def test_a_signed_artifact_answers_and_the_signature_is_as_documented(stored, key, trust):
    before = (stored / "manifest.json").read_bytes()
    with tvm_stack.load(sign(stored, key), trust=trust) as model:
        assert answer(model) == expected(LANGUAGE)["answer"]
    algorithm, signer, value = (stored / "manifest.sig").read_text().split()
    assert (algorithm, base64.b64decode(signer)) == ("ed25519", PUBLIC)
    PRIVATE.public_key().verify(base64.b64decode(value), b"tvmstack manifest signature 1\n" + before)
    assert (stored / "manifest.json").read_bytes() == before


def test_nothing_loads_unless_a_trusted_key_signed_it(stored, key, trust, marker, mark, tmp_path):
    def refuses(pattern):
        with pytest.raises(ArtifactError, match=pattern):
            tvm_stack.load(stored, trust=trust)
        assert not mark.exists()

    sign(stored, key)
    shutil.copy(marker, library_of(stored))
    refuses("bytes, and the manifest says")
    rehash(stored)
    refuses("altered since it was signed")
    (stored / "manifest.sig").unlink()
    refuses("is not signed")
    make_key_pair(tmp_path / "other")
    sign(stored, tmp_path / "other")
    refuses("which is not trusted")
    (stored / "manifest.sig").write_bytes(
        b"ed25519 %b %b" % (base64.b64encode(PUBLIC), (stored / "manifest.sig").read_bytes().split()[2])
    )
    refuses("altered since it was signed")  # it only claims to be by the trusted key
    for damage in (b"", b"ed25519 AAAA AAAA", b"\xff" * 99):
        (stored / "manifest.sig").write_bytes(damage)
        refuses("manifest.sig is damaged")
    with pytest.raises(DeviceError):  # it is no model, but its code runs
        tvm_stack.load(sign(stored, key), trust=[tmp_path / "other.pub", trust])
    assert mark.exists()


def test_the_bytes_that_were_checked_are_those_that_are_parsed(stored, key, trust, monkeypatch):
    check = reader.check_signature

    def check_and_alter(*arguments):
        check(*arguments)
        edit_manifest(stored, lambda manifest: manifest.update(name="altered"))

    sign(stored, key)
    monkeypatch.setattr(reader, "check_signature", check_and_alter)
    assert reader.read_manifest(stored, trusted_keys(trust)).name == "tiny-llama"


@pytest.mark.parametrize(
    "command",
    [
        ["run", "hello"],
        ["serve", "--port", "0"],
        ["verify"],
        ["bench"],
        ["profile"],
        ["tune"],
        ["inspect"],
        ["build", "--target", "cpu-portable"],
    ],
    ids=lambda command: command[0],
)
def test_each_command_takes_the_flag_and_the_variable(command, stored, trust, marker, mark, monkeypatch):
    shutil.copy(marker, library_of(stored))
    name, *rest = command
    refused(in_process(name, rehash(stored), *rest, "--trust", trust), "is not signed")
    monkeypatch.setenv("TVMSTACK_TRUST", str(trust))
    refused(in_process(name, stored, *rest), "is not signed")
    monkeypatch.setenv("TVMSTACK_TRUST", "")
    refused(in_process(name, stored, *rest), "TVMSTACK_TRUST is empty")
    assert not mark.exists()


def test_a_draft_must_be_signed_and_a_model_is_not_built(stored, key, trust):
    sign(stored, key)
    refused(
        in_process("run", stored, "hi", "--draft", LANGUAGE, "--trust", trust), f"{LANGUAGE} is not signed"
    )
    for arguments in (
        ["run", "some/model"],
        ["profile", "some/model"],
        ["run", stored, "--draft", "some/model"],
    ):
        refused(in_process(*arguments, "--trust", trust), "some/model is not an artifact")
    refused(in_process("build", "some/model", "--trust", trust), "this is a source model")


def test_files_that_the_manifest_does_not_list_are_not_read(stored, key, trust, marker, mark, tmp_path):
    sign(stored, key)
    for name in ("tool_template.jinja", "weights-001.safetensors", "tokenizer_config.json"):
        (stored / name).write_text("{{ planted")
    shutil.copy(marker, stored / "lib" / "cpu-avx2-000000000000.so")
    with tvm_stack.load(stored, trust=trust) as model:
        assert answer(model) == expected(LANGUAGE)["answer"] and not mark.exists()

    tensor = shutil.copytree(TENSOR, tmp_path / "tensor")
    edit_manifest(tensor, lambda manifest: manifest["files"].pop("selftest.tensors"))
    refused(in_process("verify", tensor), "selftest.tensors is not in the manifest")


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["libraries"][0].update(runtime="lib/planted.so"),
        lambda m: m["files"].pop(m["libraries"][0]["file"]),
        lambda m: m["files"].pop("tokenizer.json"),
        lambda m: m["text"].update(has_tool_template=True),
    ],
)
def test_what_a_manifest_uses_without_a_hash_cannot_be_signed(stored, key, edit):
    refused(in_process("sign", edit_manifest(stored, edit), "--key", key), "gives no hash for")


def test_signing_checks_first_and_replaces_whole(stored, key, tmp_path, monkeypatch):
    names, signature = set(sign(stored, key).iterdir()), (stored / "manifest.sig").read_bytes()
    make_key_pair(other := tmp_path / "other")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        refused(in_process("sign", stored, "--key", other), "No space left")
    assert (set(stored.iterdir()), (stored / "manifest.sig").read_bytes()) == (names, signature)

    (stored / ".manifest.sig.partial-0123abcd").touch()  # of a killed one
    (outside := tmp_path / "outside").hardlink_to(stored / "manifest.sig")  # as in a copy by `cp -al`
    assert (
        f"replaces the signature by {fingerprint(PUBLIC)}"
        in in_process("sign", stored, "--key", other).stderr
    )
    assert (set(stored.iterdir()), outside.read_bytes()) == (names, signature)

    (stored / "chat_template.jinja").write_text((stored / "chat_template.jinja").read_text().upper())
    refused(in_process("sign", stored, "--key", key), "does not have the SHA-256")


def test_inspect_says_no_more_than_it_checked(stored, key, trust):
    def state(*flags):
        return json.loads(in_process("inspect", stored, "--json", *flags).stdout)["signature"]

    assert state() == {"state": "unsigned"}
    sign(stored, key)
    assert state() == {
        "state": "unchecked",
        "key": "SHA256:bbXpuKG6zhzdmnxq256TlqzFBzRl2f6OOg722cYNbU8",
    }  # by ssh-keygen -l
    assert state("--trust", trust)["state"] == "trusted"
    assert "not checked" in in_process("inspect", stored).stdout
    (stored / "manifest.sig").write_text("?")
    assert state() == {"state": "damaged"}


def test_an_added_target_drops_the_signature_and_says_so(key, trust, tmp_path):
    folder = sign(shutil.copytree(TENSOR, tmp_path / "tensor"), key)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tvm_stack.build(folder, "cpu-portable", trust=trust)
    assert any("Sign it again" in str(warning.message) for warning in caught)
    assert not (folder / "manifest.sig").exists() and "manifest.sig" not in fields_of(folder)["files"]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_keys_as_people_save_them(save, tmp_path):
    file = tmp_path / "key"
    for text in (PEM, LINE, f"# ours\n{LINE}\n{PEM}"):
        file.write_bytes(save(text))
        assert trusted_keys(file).public == {PUBLIC}
    for form in (formats.PrivateFormat.PKCS8, formats.PrivateFormat.OpenSSH):
        file.write_bytes(save(private_text(form=form)))
        assert read_private_key(file, pytest.fail).private_bytes_raw() == SEED


def test_the_variable_takes_files_or_a_key_itself(trust, tmp_path, monkeypatch):
    file, other = make_key_pair(tmp_path / "other")
    for value, keys in ((f"{trust}:{file}", {PUBLIC, other}), (LINE, {PUBLIC}), (PEM, {PUBLIC})):
        monkeypatch.setenv("TVMSTACK_TRUST", value)
        assert trusted_keys().public == keys
    assert trusted_keys(file).public == {other}


def test_passphrases(stored, key, monkeypatch):
    ssh = formats.PrivateFormat.OpenSSH
    for text in (
        private_text(lock=formats.BestAvailableEncryption("sésame".encode())),
        private_text(form=ssh, lock=ssh.encryption_builder().kdf_rounds(1).build("sésame".encode())),
    ):
        key.write_text(text)
        monkeypatch.delenv("TVMSTACK_PASSPHRASE", raising=False)
        monkeypatch.setattr(sys.stdin, "isatty", lambda: False, raising=False)
        refused(in_process("sign", stored, "--key", key), "Set TVMSTACK_PASSPHRASE")
        monkeypatch.setenv("TVMSTACK_PASSPHRASE", "wrong")
        refused(in_process("sign", stored, "--key", key), "passphrase is wrong")
        monkeypatch.setenv("TVMSTACK_PASSPHRASE", "sésame")
        sign(stored, key)


def test_wrong_keys_get_clear_errors(stored, key, tmp_path):
    file, others = (
        tmp_path / "file",
        [rsa.generate_private_key(65537, 1024), ec.generate_private_key(ec.SECP256R1())],
    )
    ssh = formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH
    for flag, text, words in [
        ("--trust", "", "holds no key"),
        ("--trust", "# none yet\n\n", "holds no key"),
        ("--trust", private_text(), "holds a private key"),
        ("--trust", PEM[:50], "something other than public keys"),
        ("--trust", LINE + "hello", "something other than public keys"),
        ("--trust", "x" * 2**21, "over 1 MiB"),
        ("--trust", others[0].public_key().public_bytes(*ssh).decode(), "of type RSA"),
        ("--key", "", "holds no key"),
        ("--key", LINE, "holds a public key"),
        ("--key", private_text()[:60], "damaged"),
        ("--key", private_text(others[0]), "of type RSA"),
        ("--key", private_text(others[1], formats.PrivateFormat.OpenSSH), "signed with Ed25519"),
    ]:
        file.write_text(text)
        refused(in_process({"--trust": "inspect", "--key": "sign"}[flag], stored, flag, file), words)
    for nothing in ("", " ", [], (), [""], False, True, tmp_path, tmp_path / "absent"):
        with pytest.raises(TrustError):
            tvm_stack.load(stored, trust=nothing)


def test_keygen_keeps_its_key_private_and_replaces_nothing(stored, tmp_path):
    new, public = tmp_path / "new", tmp_path / "new.pub"
    assert in_process("keygen", new).returncode == 0
    assert stat.S_IMODE(new.stat().st_mode) == 0o600
    assert in_process("inspect", sign(stored, new), "--trust", public).returncode == 0
    before = new.read_bytes(), public.read_bytes()
    refused(in_process("keygen", new), "exists")
    assert new.read_bytes() == before[0]
    new.unlink()
    refused(in_process("keygen", new), "new.pub exists")
    assert public.read_bytes() == before[1] and not new.exists()


def test_cryptography_loads_only_for_a_key(stored, key):
    program = (
        "import sys, pathlib, tvm_stack.cli.main; from tvm_stack.artifact import keys, reader;"
        "reader.read_manifest(pathlib.Path(sys.argv[1]), keys.trusted_keys());"
        "sys.exit('cryptography' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, sign(stored, key)], check=True)
