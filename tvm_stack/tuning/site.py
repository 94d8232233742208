"""Where a run of the tuner works: one library on one device, and the folder of its records."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.autotune.tune_options import TuneOptions
from tvm_stack.building.targets import make_backends
from tvm_stack.compiler.tuned.store import VARIABLE, Store, device_name, records_folder
from tvm_stack.errors import BuildError
from tvm_stack.runtime.devices import Choice
from tvm_stack.support.full_disk import room_errors
from tvm_stack.support.progress import Progress
from tvm_stack.support.staging import clear_leftovers, clear_partial
from tvm_stack.tuning.setting import make_setting, profile_of


class Site:
    def __init__(
        self, artifact: Path, manifest: Manifest, choice: Choice, options: TuneOptions, progress: Progress
    ) -> None:
        self.manifest, self.options, self.progress = manifest, options, progress
        if not (root := records_folder()):
            raise BuildError(
                f"{VARIABLE} is off, and tuning needs a folder for its records. Name one, or unset it."
            )
        profile = profile_of(artifact, choice.library, options.profile)
        self.backend = make_backends([profile])[profile]
        self.schedule, self.device = self.backend.templates.schedule, device_name(choice.kind, choice.index)
        self.store = Store(root, profile, self.device)
        self.setting = make_setting(artifact, manifest, choice, profile, options.threads, self.store.folder)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        path = self.store.folder / f"{self.device}.lock"
        try:
            clear_partial(path.parent)
            clear_leftovers(self.options.output)
            with room_errors("tune", path.parent, "The artifact is unchanged, and the search will resume."):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    yield
        except BlockingIOError as error:
            raise BuildError(
                f"Another run is tuning {path.parent.name} on this device, and each would spoil the other's "
                "timings. Wait for it to end."
            ) from error
        except OSError as error:
            raise BuildError(
                f"Cannot keep tuning records in {path.parent}: {error}. Set {VARIABLE} to another folder."
            ) from error
