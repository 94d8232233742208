"""Which of the options for loading apply to which model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.reader import refuse_ranks
from tvm_stack.engine.settings import DRAFTS, EngineSettings
from tvm_stack.errors import RequestError
from tvm_stack.runtime.options import LoadOptions


class Load(NamedTuple):
    folder: Path
    manifest: Manifest
    options: LoadOptions
    settings: EngineSettings
    draft: str | Path | None

    def check_options(self) -> None:
        _, manifest, options, settings, draft = self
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
        elif settings.pooling is not None:
            raise RequestError(f"{manifest.name} is a language model, so --pooling does not apply.")
        elif manifest.ranks and options.cpu_offload_gb:
            raise RequestError(f"{manifest.name} is split among ranks, so --cpu-offload-gb does not apply.")


def several_loads(
    folders: Sequence[Path],
    manifests: Sequence[Manifest],
    options: LoadOptions,
    settings: EngineSettings,
    draft: str | Path | None,
) -> list[Load]:
    """Each model gets the options that it can follow. One that none can follow is refused."""
    for folder, manifest in zip(folders, manifests, strict=True):
        refuse_ranks(folder, manifest, "loaded beside other models")
    languages = [each for each in manifests if each.generates]
    if not languages:
        Load(folders[0], manifests[0], options, settings, draft).check_options()
    if settings.pooling and not any(map(_lacks_pooling, manifests)):
        raise RequestError(
            "None of the models is an encoder that lacks a pooling of its own, so --pooling does not apply. "
            "Leave it out.",
            "pooling",
        )
    # A draft model and a template are made for one model. An encoder-decoder beside it is not that one.
    decoders = [each for each in languages if not each.model.cross_layers] or languages
    own_draft = draft is not None and draft not in DRAFTS
    if len(decoders) > 1 and (own_draft or settings.chat_template is not None):
        raise RequestError(
            f"{'--draft ARTIFACT' if own_draft else '--chat-template'} is for one language model, and there "
            f"are {len(decoders)}: {', '.join(each.name for each in decoders)}. Serve that one by itself."
        )
    longest = max((each.model.max_context for each in languages), default=0)

    def load(folder: Path, manifest: Manifest) -> Load:
        if not manifest.generates:
            pooling = settings.pooling if _lacks_pooling(manifest) else None
            plain = msgspec.structs.replace(options, max_context=None, cpu_offload_gb=None, step_tokens=None)
            own = replace(settings, step_tokens=None, max_pause=None, chat_template=None, pooling=pooling)
            return Load(folder, manifest, plain, own, None)
        context, is_meant = options.max_context, any(manifest is each for each in decoders)
        if context and context <= longest:  # otherwise it suits none, as loading will say
            context = min(context, manifest.model.max_context)
        return Load(
            folder,
            manifest,
            msgspec.structs.replace(options, max_context=context),
            replace(settings, pooling=None, chat_template=settings.chat_template if is_meant else None),
            draft if is_meant or not own_draft else None,
        )

    return list(map(load, folders, manifests))


def _lacks_pooling(manifest: Manifest) -> bool:
    encoder = None if manifest.generates else manifest.tensors.encoder
    return encoder is not None and not encoder.pooling
