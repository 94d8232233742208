"""Writing an artifact: into a folder beside the output, which then takes the output's place in one step."""

import contextlib
import json
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from tvm_stack.artifact.files import file_record
from tvm_stack.artifact.manifest import FORMAT_NAME, MANIFEST_FILE, SIGNATURE_FILE, FileRecord, Manifest
from tvm_stack.artifact.origins import remember_paths, without_paths
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import ArtifactError, BuildError
from tvm_stack.support import staging
from tvm_stack.support.access import Readers
from tvm_stack.support.scratch import lock_file
from tvm_stack.support.staging import reuse_file


class Original:
    """An artifact that a new one is made from. Another process may replace it at any time."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder.resolve(), manifest

    def check(self) -> None:
        with contextlib.suppress(ArtifactError):
            if read_manifest(self.folder) == self.manifest:
                return
        raise self._replaced()

    def readers(self) -> Readers:
        try:
            return Readers.of(self.folder, [MANIFEST_FILE, *self.manifest.files])
        except FileNotFoundError:
            raise self._replaced() from None

    def carry(self, names: Iterable[str], folder: Path, output: Path) -> None:
        """Two artifacts never share a file, or a write to one would change both."""
        for name in names:
            source, destination = self.folder / name, folder / name
            destination.parent.mkdir(parents=True, exist_ok=True)
            try:
                if output.resolve() == self.folder and source.resolve() == source:
                    reuse_file(source, destination)
                else:
                    shutil.copyfile(source, destination)
            except FileNotFoundError:
                self.check()
                raise
            if file_record(destination) != self.manifest.files[name]:
                raise self._replaced()

    def _replaced(self) -> ArtifactError:
        return ArtifactError(
            f"{self.folder} was replaced while this ran, so nothing was written. Run this again."
        )


def check_output(output: Path) -> set[str]:
    """Refuses anything but a free name, an empty folder or an artifact. Returns the artifact's own files."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return set()
    # Only these two fields are read, so that an artifact of any version, or a damaged one, can be replaced.
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        fields = json.loads((output / MANIFEST_FILE).read_bytes())
        if fields["format"] == FORMAT_NAME:
            return {MANIFEST_FILE, SIGNATURE_FILE, *fields["files"]}
    raise BuildError(
        f"{output} exists and is not an artifact (it has no readable {MANIFEST_FILE} of ours), "
        "so it was left alone. Choose another output with -o, or remove it."
    )


def earlier_targets(output: Path) -> list[str]:
    """The names of the libraries in an artifact that is about to be replaced, as far as they can be read."""
    try:
        return [
            str(each["target"]) for each in json.loads((output / MANIFEST_FILE).read_bytes())["libraries"]
        ]
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return []


@contextlib.contextmanager
def staged_folder(output: Path, original: Original | None = None) -> Iterator[Path]:
    """Yields an empty folder. If the block ends without an error, that folder becomes `output`.

    An `original` that is the output too must not have changed by then, or that change would be lost.
    A copy elsewhere is closed to those who cannot read the original.
    """
    readers = original.readers() if original and original.folder != output.resolve() else Readers()
    made: list[Path] = []
    staged: Path | None = None
    unsigned = False

    def check(output: Path) -> set[str]:
        nonlocal unsigned
        if original and original.folder == output:
            original.check()
        own = check_output(output)
        if staged:
            unsigned = _loses_signature(staged, [output, *([original.folder] if original else [])])
            made[:] = [staged, *staged.rglob("*")]
        debris = output.glob(f".{SIGNATURE_FILE}.partial-*")  # what a killed `sign` left
        return own | {x.relative_to(output).as_posix() for path in debris for x in (path, *path.glob("*"))}

    with staging.staged_folder(output, check, "artifact", lambda _: readers.restrict(made)) as folder:
        yield (staged := folder)
    if unsigned:
        warnings.warn(
            f"{output} was signed, and its new contents are not. Sign it again with `tvmstack sign`.",
            stacklevel=3,
        )


@contextlib.contextmanager
def one_at_a_time(output: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Locks an artifact for a change in place, which must start from the result of the last one."""
    output = output.resolve()
    with staging.write_errors(output, "artifact"):
        output.parent.mkdir(parents=True, exist_ok=True)
        with lock_file(staging.beside(output, staging.TURN), waiting):
            yield


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Writes the manifest with each file's hash. Its local paths go to this machine's cache instead."""
    remember_paths(manifest := msgspec.structs.replace(manifest, files=_file_records(folder)))
    text = msgspec.json.format(msgspec.json.encode(without_paths(manifest)), indent=1)
    (folder / MANIFEST_FILE).unlink(missing_ok=True)  # it may be a link to another's
    (folder / MANIFEST_FILE).write_bytes(text + b"\n")


def with_files(folder: Path, manifest: Manifest) -> Manifest:
    """Gives the manifest as `write_manifest` would write it now."""
    return without_paths(msgspec.structs.replace(manifest, files=_file_records(folder)))


def _file_records(folder: Path) -> dict[str, FileRecord]:
    return {
        name: file_record(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and (name := path.relative_to(folder).as_posix()) not in (MANIFEST_FILE, SIGNATURE_FILE)
    }


def _loses_signature(folder: Path, earlier: list[Path]) -> bool:
    """Copies an earlier signature into `folder` if it is for the very same manifest, which loses none."""
    signed = [each for each in earlier if (each / SIGNATURE_FILE).is_file()]
    for each in signed:
        with contextlib.suppress(FileNotFoundError):
            if (each / MANIFEST_FILE).read_bytes() == (folder / MANIFEST_FILE).read_bytes():
                shutil.copyfile(each / SIGNATURE_FILE, folder / SIGNATURE_FILE)
                return False
    return bool(signed)
