"""Tiny random encoder-decoders, and one f32 build of each kind that all tests share."""

import functools

import tokenizers
import torch
import transformers

import tvm_stack
from tests.models import BEST_VARIANT, SIZES
from tests.shared import made_once

VOCABULARY, WIDTH, INNER = SIZES["vocab_size"], SIZES["hidden_size"], SIZES["intermediate_size"]
HEADS = SIZES["num_attention_heads"]
WINDOW_SECONDS, MELS, ROWS = 2, 8, 100  # of Whisper's sound
# Whisper's ids are these letters, these markers, and then its timestamps.
LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
MARKERS = "endoftext startoftranscript en de translate transcribe startofprev nospeech notimestamps".split()
WHISPER_IDS = {name: len(LETTERS) + index for index, name in enumerate(MARKERS)}

_BART = {
    "d_model": WIDTH,
    "vocab_size": VOCABULARY,
    "init_std": 0.2,
    "max_position_embeddings": 90,
    "encoder_layers": 1,
    "encoder_attention_heads": HEADS,
    "encoder_ffn_dim": INNER,
    "decoder_layers": 2,
    "decoder_attention_heads": HEADS,
    "decoder_ffn_dim": INNER,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}
_T5 = {
    "d_model": WIDTH,
    "vocab_size": VOCABULARY,
    "d_ff": INNER,
    "d_kv": WIDTH // HEADS,
    "num_heads": HEADS,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "n_positions": 90,
    "feed_forward_proj": "gated-gelu",
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_WHISPER = {
    **{name: value for name, value in _BART.items() if name != "max_position_embeddings"},
    "num_mel_bins": MELS,
    "max_source_positions": ROWS,
    "max_target_positions": 90,
    **dict.fromkeys(("bos_token_id", "pad_token_id", "eos_token_id"), WHISPER_IDS["endoftext"]),
    "decoder_start_token_id": WHISPER_IDS["startoftranscript"],
    "vocab_size": len(LETTERS) + len(MARKERS) + ROWS + 1,
    "begin_suppress_tokens": [WHISPER_IDS["endoftext"]],
}


def tiny_encoder_decoder(kind, **options):
    """Norm weights, biases and T5's position biases are random too, so that dropping one shows."""
    sizes = _WHISPER if kind == "whisper" else _T5 if kind.endswith("t5") else _BART
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    auto = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if (tensor.dim() == 1 and tensor.is_floating_point()) or "_bias" in name:
                tensor += torch.randn_like(tensor) * (1 if "relative" in name else 0.2)
            elif name == "shared.weight":  # T5 would only ever repeat its last token
                tensor *= 0.1
    return model


def save_with_tokenizer(model, folder):
    """Its tokens are bytes. A text model's prompt is `<s>`, the text and `</s>`."""
    speech = model.config.model_type == "whisper"
    first = [] if speech else ["<s>", "<pad>", "</s>"]
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate([*first, *LETTERS])}, []))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    plain.add_special_tokens(first or [f"<|{name}|>" for name in MARKERS])
    if speech:
        special = {"eos_token": "<|endoftext|>"}
        transformers.WhisperFeatureExtractor(MELS, chunk_length=WINDOW_SECONDS).save_pretrained(folder)
        settings = {
            "is_multilingual": True,
            "lang_to_id": {f"<|{code}|>": WHISPER_IDS[code] for code in ("en", "de")},
            "task_to_id": {task: WHISPER_IDS[task] for task in ("translate", "transcribe")},
            "no_timestamps_token_id": WHISPER_IDS["notimestamps"],
            "prev_sot_token_id": WHISPER_IDS["startofprev"],
            "_from_model_config": False,
        }
        vars(model.generation_config).update(settings)
    else:
        special, ends = (
            {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"},
            [("<s>", 0), ("</s>", 2)],
        )
        plain.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    transformers.TokenizersBackend(tokenizer_object=plain, **special).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@functools.cache
def built(kind):
    """The Transformers model, its checkpoint, and its artifact for this CPU. `kind` is whisper or t5."""
    model = tiny_encoder_decoder(kind)

    def build(folder):
        tvm_stack.build(
            save_with_tokenizer(model, folder / kind), BEST_VARIANT, "f32", output=folder / "artifact"
        )

    folder = made_once(f"tiny-{kind}", build)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder / kind)
    return model, folder / kind, folder / "artifact"
