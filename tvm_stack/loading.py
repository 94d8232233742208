"""From an artifact's folder to a model that answers: checking its files, and putting it on a device."""

from contextlib import ExitStack
from pathlib import Path

from tvm_stack.artifact.keys import Keys
from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.provenance import read_provenance
from tvm_stack.artifact.reader import language_manifest, open_artifact
from tvm_stack.artifact.watch import Watch, steadily
from tvm_stack.autotune.tuner import Autotuner
from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.settings import DRAFTS, EngineSettings
from tvm_stack.engine.speculation.draft_head import HeadDrafter
from tvm_stack.engine.speculation.draft_model import ModelDrafter, check_tokenizers
from tvm_stack.engine.speculation.grammar import GrammarDrafter
from tvm_stack.engine.speculation.ngram import NgramDrafter
from tvm_stack.engine.speculation.speculator import Drafter
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.errors import RequestError
from tvm_stack.runtime.batch import Runner
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loader import load_runners, on_best_device
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.runtime.parallel.place import launched_place
from tvm_stack.runtime.tensor.loader import load_tensor_step, step_memory
from tvm_stack.support.host import thread_count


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
) -> LanguageModel | TensorModel:
    place, tuner = launched_place(), tuner or Autotuner(options)

    def read(watch: Watch) -> LanguageModel | TensorModel:
        manifest = open_artifact(folder, keys, watch, rank=place.rank if place else 0)
        provenance = read_provenance(folder, manifest, keys)
        model = load(manifest, watch)
        model.provenance = provenance
        return model

    def load(manifest: Manifest, watch: Watch) -> LanguageModel | TensorModel:
        if not manifest.generates:
            unused = {
                "max-context": options.max_context,
                "cpu-offload-gb": options.cpu_offload_gb or None,
                "step-tokens": settings.step_tokens,
                "max-pause": settings.max_pause,
                "draft": None if draft == "none" else draft,
                "chat-template": settings.chat_template,
            }
            if names := [name for name, value in unused.items() if value is not None]:
                raise RequestError(f"{manifest.name} is a tensor model, so --{names[0]} does not apply.")
            step = load_tensor_step(folder, manifest, options, tuner)
            memory = step_memory(manifest, step.choice, options.memory)
            return TensorModel(step, manifest.tensors, folder, manifest.name, settings, memory)
        if settings.pooling is not None:
            raise RequestError(f"{manifest.name} is a language model, so --pooling does not apply.")
        if manifest.ranks and options.cpu_offload_gb:
            raise RequestError(f"{manifest.name} is split among ranks, so --cpu-offload-gb does not apply.")
        artifacts = [(folder, manifest)]
        if draft is not None and draft not in DRAFTS:
            other = Path(draft).expanduser()
            artifacts.append((other, language_manifest(other, open_artifact(other, keys, watch))))
        check_tokenizers(artifacts)
        runner, *small = load_runners(artifacts, options, tuner)
        drafters = _drafters(draft, runner, small)
        with ExitStack() as undo:
            undo.callback(runner.close)
            model = LanguageModel(runner, manifest.text, folder, manifest.name, settings, drafters)
            undo.pop_all()
        if manifest.ranks:
            with ExitStack() as undo:
                tuner.check_ranks(undo.enter_context(model), folder, manifest)
                undo.pop_all()
        return model

    return steadily(read, lambda model: model.close())  # a rebuild may swap the folder at any moment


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
