"""From an artifact's folder to a model that answers: checking its files, and putting it on a device."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tvm_stack.artifact.keys import Keys
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.provenance import read_provenance
from tvm_stack.artifact.reader import language_manifest, open_artifact
from tvm_stack.artifact.watch import Watch, steadily
from tvm_stack.autotune.tuner import Autotuner
from tvm_stack.engine.loads import Load, several_loads
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.settings import DRAFTS, EngineSettings
from tvm_stack.engine.speculation.draft_head import HeadDrafter
from tvm_stack.engine.speculation.draft_model import ModelDrafter, check_tokenizers
from tvm_stack.engine.speculation.grammar import GrammarDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter
from tvm_stack.engine.speculation.speculator import Drafter
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.engine.turns import SharedDevice, SharedTurn
from tvm_stack.errors import TvmStackError
from tvm_stack.runtime.batch import Runner
from tvm_stack.runtime.budget import Claim, groups_of, shared_out
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loader import draft_choice, load_runners, on_best_device
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.parallel.place import launched_place
from tvm_stack.runtime.tensor.loader import load_tensor_step, step_memory
from tvm_stack.runtime.threads import Workers, share_workers
from tvm_stack.support.host import thread_count

Model = LanguageModel | TensorModel


def prepared_choice(folder: Path, manifest: Manifest, options: LoadOptions) -> Choice:
    """The library, device and variants that loading would take."""
    tuner, threads = Autotuner(options), thread_count(options.threads)
    return on_best_device(
        folder, manifest, options, tuner, lambda choice: tuner.prepared(folder, manifest, choice, threads)
    )


def load_model(
    folder: Path,
    options: LoadOptions,
    settings: EngineSettings,
    draft: str | Path | None,
    keys: Keys | None,
    tuner: Autotuner | None = None,
) -> Model:
    place, tuner = launched_place(), tuner or Autotuner(options)

    def read(watch: Watch) -> Model:
        manifest = open_artifact(folder, keys, watch, rank=place.rank if place else 0)
        load = Load(folder, manifest, options, settings, draft)
        load.check_options()
        return _load(load, _artifacts(load, keys, watch), keys, tuner)

    return steadily(read, lambda model: model.close())  # a rebuild may swap the folder at any moment


def load_models(
    folders: Sequence[Path],
    options: LoadOptions,
    settings: EngineSettings,
    draft: str | Path | None,
    keys: Keys | None,
) -> list[Model]:
    """All load, or none does. Those on one device share its memory budget and its threads."""
    if len(folders) == 1:
        return [load_model(folders[0], options, settings, draft, keys)]
    tuner = Autotuner(options)

    def read(watch: Watch) -> list[Model]:
        manifests = [open_artifact(folder, keys, watch) for folder in folders]
        loads = several_loads(folders, manifests, options, settings, draft)
        artifacts = [_artifacts(load, keys, watch) for load in loads]
        claims = []
        for load, own in zip(loads, artifacts, strict=True):  # first loads, while the devices are empty
            with _naming(load):
                claims.append(_claim(own, load.options, tuner))
        models: list[Model] = []
        with ExitStack() as undo:
            for load, own, held in zip(loads, artifacts, shared_out(claims), strict=True):
                with _naming(load):
                    models.append(_load(load._replace(options=held), own, keys, tuner))
                undo.callback(models[-1].close)
            undo.pop_all()
        _take_turns(models, [claim.choice for claim in claims], thread_count(options.threads))
        return models

    def close(models: list[Model]) -> None:
        for model in models:
            model.close()

    return steadily(read, close)


def _artifacts(load: Load, keys: Keys | None, watch: Watch) -> list[tuple[Path, Manifest]]:
    """The model's, and after it any draft model's."""
    artifacts = [(load.folder, load.manifest)]
    if load.draft is not None and load.draft not in DRAFTS:
        other = Path(load.draft).expanduser()
        artifacts.append((other, language_manifest(other, open_artifact(other, keys, watch))))
    if load.manifest.generates:
        check_tokenizers(artifacts)
    return artifacts


def _load(load: Load, artifacts: list[tuple[Path, Manifest]], keys: Keys | None, tuner: Autotuner) -> Model:
    folder, manifest, options, settings, draft = load
    provenance = read_provenance(folder, manifest, keys)
    model: Model
    with ExitStack() as undo:
        if manifest.generates:
            runner, *small = load_runners(artifacts, options, tuner)
            undo.callback(runner.close)
            model = LanguageModel(
                runner, manifest.text, folder, manifest.name, settings, _drafters(draft, runner, small)
            )
            undo.pop_all()  # the engine closes it from here on
            if manifest.ranks:
                tuner.check_ranks(undo.enter_context(model), folder, manifest)
        else:
            step = load_tensor_step(folder, manifest, options, tuner)
            memory = step_memory(manifest, step.choice, options.memory)
            model = TensorModel(step, manifest.tensors, folder, manifest.name, settings, memory)
        undo.pop_all()
    model.provenance = provenance
    return model


def _claim(artifacts: list[tuple[Path, Manifest]], options: LoadOptions, tuner: Autotuner) -> Claim:
    """The device that the model would take if it were alone."""
    (folder, manifest), *drafts = artifacts
    choice, threads = prepared_choice(folder, manifest, options), thread_count(options.threads)
    for reason in choice.passed_over if options.progress else ():  # its load is told the device
        print(f"{manifest.name}: Passed over {reason}.", file=sys.stderr)
    small = [(draft[1], draft_choice(*draft, choice, threads, tuner)) for draft in drafts]
    return Claim([(manifest, choice), *small], options)


@contextmanager
def _naming(load: Load) -> Iterator[None]:
    try:
        yield
    except TvmStackError as error:
        error.args = (f"Cannot load {load.folder}, so none of the models is loaded. {error}",)
        raise


def _take_turns(models: Sequence[Model], choices: Sequence[Choice], threads: int) -> None:
    for places in groups_of(choices, Choice.shares_device_with):
        if len(places) > 1:
            device = SharedDevice(partial(share_workers, Workers(threads)))
            for place in places:
                models[place]._engine.turn = SharedTurn(device)


def _drafters(draft: str | Path | None, runner: Runner, small: list[Runner]) -> list[Drafter]:
    """`small` has the draft model's runner, if there is one."""
    # Whether a step has guesses depends on timing, so by default it has them only where that changes no bit.
    if draft == "none" or (draft is None and not runner.deterministic):
        return []
    drafters: list[Drafter] = [GrammarDrafter()]
    if draft == "ngram" or (draft != "grammar" and not runner.on_gpu):
        drafters.append(NgramDrafter())
    if draft is None and runner.draft_head:
        drafters.append(HeadDrafter(runner.draft_head, runner.vocab_size, runner.page_size))
    return [*drafters, *(ModelDrafter(each, runner.vocab_size) for each in small)]
