"""Derives how a model reads sound from its own processor, and checks that the run side does the same."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from tvm_stack.artifact.sound import HtkMel, SoundRecipe, SpeechInfo, WhisperMel
from tvm_stack.checkpoints.hub import as_plain_utf8, read_json
from tvm_stack.engine.media.log_mel import features_of, frame_count, row_count
from tvm_stack.engine.media.sound_files import Samples
from tvm_stack.errors import SourceError, UnsupportedModelError, first_line

_TOLERANCE = 2e-3  # f32 transforms differ most in bands far below a frame's loudest
FEATURES = "input_features"  # Transformers' name for them
_HTK_SECONDS = 30  # the most that Gemma's extractor takes
_ANY_SECONDS = 3600  # for a processor that names no limit
_TASKS = ("transcribe", "translate")
_MULTILINGUAL_VOCABULARY = 51865  # English-only models have one token less
_SETTINGS = (
    *("return_timestamps", "max_initial_timestamp_index", "condition_on_prev_tokens"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
)


def sample_sound(count: int, rate: int) -> Samples:
    """So many samples of something like speech: syllables of a gliding voice, over a little noise."""
    seconds = np.arange(count) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2 * np.pi * 0.7 * seconds)) / rate
    voice = np.sin(phase + (3 + 2.5 * np.sin(2 * np.pi * 1.9 * seconds)) * np.sin(2 * phase))
    syllables = np.maximum(np.cos(2 * np.pi * 3.1 * seconds), 0) ** 2
    return (0.3 * voice * syllables + np.random.default_rng(0).normal(0, 0.002, count)).astype(np.float32)


def speech_info(folder: Path, config: Any, tokenizer_file: Path) -> SpeechInfo:
    """For a model that transcribes as Whisper does. `tokenizer_file` is the artifact's."""
    with as_plain_utf8(folder) as plain:
        try:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(plain, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            raise SourceError(
                f"{folder} has no usable preprocessor_config.json, which says how the model reads sound "
                f"({first_line(error)}). Copy it from the model that this one was trained from."
            ) from error
    if not isinstance(features := checked_features(extractor), WhisperMel):
        raise UnsupportedModelError("Only speech models with Whisper's features can transcribe.")
    if not tokenizer_file.exists():
        raise SourceError(f"{folder} has no tokenizer, which a speech model needs. Add its tokenizer.json.")
    added = tokenizers.Tokenizer.from_file(str(tokenizer_file)).get_added_tokens_decoder()
    ids = {entry.content: token for token, entry in added.items()}
    path = folder / "generation_config.json"
    settings = read_json(path) if path.exists() else {}
    settings = {name: value for name, value in settings.items() if value is not None}

    def token(name: str, setting: str) -> Any:
        if (found := settings.get(setting, ids.get(f"<|{name}|>"))) is None:
            raise UnsupportedModelError(
                f"This model has no token <|{name}|>, and only speech models that are prompted as Whisper "
                "is can transcribe."
            )
        return found

    try:
        fields = {
            "features": features,
            "start": token("startoftranscript", "decoder_start_token_id"),
            "end": token("endoftext", ""),
            "previous": token("startofprev", "prev_sot_token_id"),
            "no_timestamps": token("notimestamps", "no_timestamps_token_id"),
            "timestamp_frames": features.frames // config.max_source_positions,
            **{name: settings[name] for name in _SETTINGS if name in settings},
        }
        if settings.get("is_multilingual", config.vocab_size >= _MULTILINGUAL_VOCABULARY):
            fields |= _languages(settings, getattr(config, "forced_decoder_ids", None), ids)
        info = msgspec.convert(fields, SpeechInfo)
    except (msgspec.ValidationError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise SourceError(f"{path} has a bad setting for speech ({error}). Correct or remove it.") from error
    if not info.fits(config.vocab_size):
        raise SourceError(f"{path} names tokens outside the model's vocabulary. Correct it.")
    return info


def _languages(settings: dict[str, Any], config_forced: Any, ids: dict[str, int]) -> dict[str, Any]:
    """Older checkpoints leave the tables to the tokenizer, and force their language and task by id."""
    spelled = settings.get("lang_to_id") or {
        name: ids[name] for code in TO_LANGUAGE_CODE.values() if (name := f"<|{code}|>") in ids
    }
    languages = {name[2:-2]: token for name, token in spelled.items()}
    names = {name: code for name, code in TO_LANGUAGE_CODE.items() if code in languages}
    tasks = settings.get("task_to_id") or {task: ids[f"<|{task}|>"] for task in _TASKS}
    language, task = settings.get("language"), settings.get("task")
    if language is None and task is None:
        forced = dict(settings.get("forced_decoder_ids", config_forced) or ())
        language = next((code for code, token in languages.items() if token == forced.get(1)), None)
        task = next((name for name, token in tasks.items() if token == forced.get(2)), None)
    elif language is not None:
        language = names.get(language.lower(), language.lower().strip("<|>"))
    if language not in (None, *languages) or task not in (None, *tasks) or not set(_TASKS) <= set(tasks):
        raise ValueError(f"the model does not have the language {language!r} or the task {task!r}")
    own = {"language": language, "task": task or "transcribe"}
    return {"languages": languages, "language_names": names, "tasks": tasks, **own}


def processor_outputs(processor: Any, text: str, sounds: list[Samples]) -> dict[str, Any]:
    """The torch tensors that a chat model's processor gives for a text with that many placeholders."""
    try:
        rate = processor.feature_extractor.sampling_rate
        return dict(processor(text=[text], audio=sounds, sampling_rate=rate, return_tensors="pt"))
    except Exception as error:  # any code of the processor's
        kind = type(processor).__name__
        raise UnsupportedModelError(f"{kind} fails on a sound: {first_line(error)}.") from error


def sound_recipe(processor: Any) -> SoundRecipe:
    """For a chat model with an audio tower. Its processor is run on sounds of many lengths."""
    kind, features = type(processor).__name__, checked_features(getattr(processor, "feature_extractor", None))
    tokenizer, token = processor.tokenizer, str(getattr(processor, "audio_token", ""))

    def processed(count: int) -> tuple[list[int], dict[str, Any]]:
        """The ids for a sound of so many samples, and the other inputs that come with it."""
        given = processor_outputs(processor, token, [sample_sound(count, features.rate)])
        ids = given["input_ids"]
        return ids[0].tolist(), {
            name: each.numpy() for name, each in given.items() if each.shape != ids.shape
        }

    own, plain = tokenizer.convert_tokens_to_ids(token), tokenizer(token)["input_ids"]
    window = features.window_samples if isinstance(features, WhisperMel) else _HTK_SECONDS * features.rate
    ids = processed(window)[0]
    if own not in ids or own not in plain:
        raise UnsupportedModelError(f"{kind} writes no placeholder for a sound.")
    rows, lead = ids.count(own), plain.index(own)
    before = tokenizer.decode(ids[lead : ids.index(own)])
    after = tokenizer.decode(ids[ids.index(own) + rows : len(ids) - (len(plain) - lead - 1)])
    stride = max(round(frame_count(window, features) / rows), 1)
    # A count of frames for each remainder, and then ends within a frame and in a second window.
    counts = [(window // features.hop // 3 + extra) * features.hop for extra in range(stride)]
    counts += [counts[-1] + 1, counts[0] - 1, window + window // 3 + 1]
    probes = {count: processed(count) for count in counts}
    most = int(getattr(processor, "max_audio_len", _ANY_SECONDS) * features.rate // window * window)
    if probes[counts[-1]][0] == ids:
        most, _ = window, probes.pop(counts[-1])

    def text(count: int, recipe: SoundRecipe) -> list[int]:
        return tokenizer(before + token * row_count(count, recipe) + after)["input_ids"]

    recipes = (SoundRecipe(features, token, stride, offset, most, before, after) for offset in range(stride))
    for recipe in recipes:
        if all(text(count, recipe) == ids for count, (ids, _) in probes.items()):
            break
    else:
        raise UnsupportedModelError(f"The tokens that {kind} writes for a sound follow no known rule.")
    for count, (_, inputs) in probes.items():
        _compare(sample_sound(count, features.rate), features, inputs.pop(FEATURES, None), kind)
        for name, mask in inputs.items():
            if not np.array_equal(mask.ravel(), np.arange(mask.size) < frame_count(count, features)):
                raise UnsupportedModelError(f"{kind} gives the model {name}, which is no mask of the frames.")
    return recipe


def checked_features(extractor: Any) -> WhisperMel | HtkMel:
    """The features of a Transformers extractor, once ours have matched its own."""
    kind, features = type(extractor).__name__, _features_like(extractor)
    window = features.window_samples if isinstance(features, WhisperMel) else features.rate
    for count in (window, window // 7):
        samples = sample_sound(count, features.rate)
        given = extractor([samples], sampling_rate=features.rate, return_tensors="np")
        _compare(samples, features, given.get(FEATURES), kind)
    return features


def _features_like(extractor: Any) -> WhisperMel | HtkMel:
    try:
        rate, hop, mels = extractor.sampling_rate, extractor.hop_length, extractor.feature_size
        if hasattr(extractor, "nb_max_frames"):
            return WhisperMel(rate, extractor.n_fft, hop, mels, extractor.nb_max_frames)
        hertz = (float(extractor.min_frequency), float(extractor.max_frequency))
        return HtkMel(
            rate, extractor.frame_length, hop, mels, extractor.fft_length, hertz, float(extractor.mel_floor)
        )
    except AttributeError:
        raise UnsupportedModelError(
            f"The model reads sound through a {type(extractor).__name__}, and only the log-mel features of "
            "Whisper and of Gemma 4 are supported."
        ) from None


def _compare(samples: Samples, features: WhisperMel | HtkMel, theirs: Any, kind: str) -> None:
    ours = features_of(samples, features)
    if isinstance(features, HtkMel) and np.ndim(theirs) == 3 and not theirs[:, ours.shape[1] :].any():
        theirs = theirs[:, : ours.shape[1]]  # without its padding
    if np.shape(theirs) != ours.shape:
        raise UnsupportedModelError(
            f"{kind} gives features of shape {np.shape(theirs)}, and we {ours.shape}."
        )
    if not (error := np.abs(ours - theirs).max()) <= _TOLERANCE:
        raise UnsupportedModelError(
            f"The features that {kind} gives differ from ours by {error:.2g}, where {_TOLERANCE} is allowed. "
            "Its config may ask for dither, pre-emphasis or normalization, which are not supported."
        )
