"""Tiny processors of vision-language families, with their real tokens, on a tokenizer of bytes."""

import json

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tvm_stack.checkpoints.processors import NoVideo, without_video

BOS, END, START = "<bos>", "<end>", "<start>"
VOCAB_SIZE = 320  # no family's tokenizer has more

_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
_IDEFICS = {
    "tokens": [
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        "<video>",
        *_TILES,
    ],
    "images": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    "own": {"image_seq_len": 4},
    "written": "<image>",
}
_QWEN = {
    "tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "kind": "Qwen2VL",
    "images": {"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 4, "merge_size": 2},
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
}
FAMILIES = {
    "idefics3": _IDEFICS | {"processor": "Idefics3"},
    "smolvlm": _IDEFICS | {"processor": "SmolVLM"},
    "qwen2_vl": _QWEN | {"processor": "Qwen2VL"},
    "qwen2_5_vl": _QWEN | {"processor": "Qwen2_5_VL"},
    "qwen3_vl": _QWEN | {"processor": "Qwen3VL"},  # also Qwen3.5's
    "gemma3": {
        "processor": "Gemma3",
        "named": {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "images": {"size": {"height": 32, "width": 32}},
        "own": {"image_seq_length": 4},
        "written": "<start_of_image>",
    },
    "gemma4": {
        "processor": "Gemma4",
        "tokens": ["<|video|>"],
        "named": {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
        | {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"},
        "images": {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2},
        "written": "<|image|>",
    },
    "pixtral": {
        "processor": "Pixtral",
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "images": {"size": {"longest_edge": 64}, "patch_size": 4},
        "own": {"patch_size": 4, "spatial_merge_size": 2},
        "written": "[IMG]",
    },
    "llava": {
        "processor": "Llava",
        "kind": "CLIP",
        "tokens": ["<image>"],
        "images": {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}},
        "own": {
            "patch_size": 8,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
        "written": "<image>\n",
        "opening": "",  # its tokenizer adds BOS
    },
    "internvl": {
        "processor": "InternVL",
        "kind": "GotOcr2",
        "named": {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>"}
        | {"video": "<video>"},
        "images": {"size": {"height": 32, "width": 32}, "max_patches": 6},
        "own": {"image_seq_length": 4},
        "written": "<IMG_CONTEXT>\n",
    },
}


def template_of(written, opening="{{ bos_token }}"):
    return (
        opening + "{% for m in messages %}<start>{{ m.role }}:{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{% if part.type == 'image' %}{{ " + json.dumps(written) + " }}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant:{% endif %}"
    )


def tiny_processor(family, images=None, **own):
    """`images` has settings of the image processor, and `own` those of the whole."""
    spec = FAMILIES[family] if isinstance(family, str) else family
    kind = getattr(transformers, f"{spec.get('kind', spec['processor'])}ImageProcessorPil")
    parts = {
        "image_processor": kind(**spec["images"] | (images or {})),
        "tokenizer": _tokenizer(spec.get("tokens", []), spec.get("named", {})),
        "video_processor": NoVideo(),
    }
    template = template_of(spec["written"], spec.get("opening", "{{ bos_token }}"))
    with without_video(f"{spec['processor']}Processor") as whole:
        if "feature_extractor" in whole.get_attributes():
            parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
        given = {name: parts[name] for name in whole.get_attributes()}
        return whole(**given, **{"chat_template": template} | spec.get("own", {}) | own)


def write_processor(family, folder, images=None, **own):
    """Saves it as the Hub's checkpoints have theirs, and returns it."""
    processor = tiny_processor(family, images, **own)
    folder.mkdir(parents=True, exist_ok=True)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    spec = FAMILIES[family] if isinstance(family, str) else family
    settings = spec.get("own", {}) | own | {"processor_class": type(processor).__name__}
    if extractor := getattr(processor, "feature_extractor", None):
        settings["feature_extractor"] = json.loads(extractor.to_json_string())
    settings.pop("chat_template", None)
    (folder / "processor_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(processor.chat_template)
    return processor


def _tokenizer(tokens, named):
    """Two line ends are one token, as in real vocabularies, so a picture's text can join its neighbours."""
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([BOS, END, START, "<pad>", *named.values(), *tokens])
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
    )
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        bos_token=BOS,
        eos_token=END,
        pad_token="<pad>",
        **{f"{role}_token": token for role, token in named.items()},
    )
