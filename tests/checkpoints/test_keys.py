"""Every key that Transformers, PEFT and llama.cpp apply is followed, has no effect, or is refused by name.

A test here fails when one of them gains a key. Find out what the key does, then handle it and list it.
"""

import dataclasses
import inspect
import json
import re
import typing
from pathlib import Path
from types import SimpleNamespace

import gguf
import peft
import pytest
import transformers
from transformers import processing_utils, tokenization_utils_base
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import quantization_config

from tests.checkpoints.test_gguf_text import CONTROL, NORMAL, USER_DEFINED, byte_level, sentencepiece
from tvm_stack.checkpoints.adapter_config import read_adapter_config
from tvm_stack.checkpoints.chat_templates import gguf_templates
from tvm_stack.checkpoints.gguf.file import GgufFile
from tvm_stack.checkpoints.gguf.generation import gguf_generation
from tvm_stack.checkpoints.gguf.model import gguf_config
from tvm_stack.checkpoints.gguf.tokenizer import gguf_tokenizer
from tvm_stack.checkpoints.gguf.vocabulary import Kind, Vocabulary
from tvm_stack.checkpoints.hub import _SMALL_FILES
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.decoder.cached_generation import CACHE_SETTINGS

PACKAGE = Path(transformers.__file__).parent


def words(*texts):
    return set(" ".join(texts).split())


def found_in(pattern, *sources):
    """Each source is a function, or a file of Transformers."""
    texts = [(PACKAGE / x).read_text() if isinstance(x, str) else inspect.getsource(x) for x in sources]
    return {name for text in texts for name in re.findall(pattern, text)}


def gguf_keys(group=gguf.Keys):
    members = [value for name, value in vars(group).items() if not name.startswith("_")]
    return {key for x in members for key in (gguf_keys(x) if isinstance(x, type) else [x])}


def has_effect(read, key, metadata, value):
    try:
        return read(metadata | {key: value}) != read(metadata)
    except (UnsupportedModelError, SourceError) as error:
        return key in str(error) or str(value) in str(error)


@pytest.mark.parametrize("architecture", "llama qwen2 qwen3 qwen3moe phi3 gemma gemma2 gemma3".split())
def test_gguf_settings_of_a_model(architecture):
    """test_gguf_families.py has the other architectures."""
    sizes = {"embedding_length": 64, "attention.head_count": 4, "context_length": 99, "block_count": 6}
    sizes |= {"feed_forward_length": 96, "attention.layer_norm_rms_epsilon": 0.1}
    sizes |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 2}
    if architecture in ("llama", "qwen3moe"):
        sizes |= {"expert_count": 4, "expert_used_count": 2}
    if architecture == "qwen3moe":
        sizes["expert_feed_forward_length"] = 32
    metadata = {f"{architecture}.{key}": x for key, x in sizes.items()} | {
        "general.architecture": architecture
    }

    def read(fields):
        return gguf_config(GgufFile("a.gguf", fields, {"token_embd.weight": SimpleNamespace(shape=(9, 64))}))

    keys = {key.replace("{arch}", architecture) for key in gguf_keys() if key.startswith("{arch}")}
    idle = {key.partition(".")[2] for key in keys if not has_effect(read, key, metadata, 8)}
    # The tensors give the sizes, and llama.cpp only prints the other.
    assert idle - {"expert_shared_feed_forward_length"} == {"vocab_size", "rope.scaling.finetuned"}


_GGUF_IDLE = re.compile(
    # What describes a model, and the keys of other kinds of file, which are refused whole.
    r"general\.(name|author|version|organization|finetune|basename|description|quantized_by|size_label|url|doi"
    r"|uuid|repo_url|tags|languages|license.*|(source|base_model|dataset)\..*)"
    r"|(adapter|clip|imatrix|diffusion|xielu|quantize)\..*"
    # The reader of the file's parts and tensors applies these.
    r"|general\.(alignment|file_type|quantization_version|type|architecture)|split\..*"
    # Only for samplers that are refused.
    r"|general\.sampling\.(mirostat_tau|mirostat_eta|xtc_threshold)"
    # Only for WordPiece, Unigram and RWKV vocabularies, which are refused, and for pairs of texts.
    r"|tokenizer\.ggml\.(token_type_count|seperator_token_id|mask_token_id|add_sep_token)"
    r"|tokenizer\.ggml\.(remove_extra_whitespaces|precompiled_charsmap)|tokenizer\.rwkv\.world"
    # llama.cpp reads neither.
    r"|tokenizer\.(huggingface\.json|chat_templates)"
)


def test_gguf_settings_of_text():
    infill = dict.fromkeys(["<PRE>", "<SUF>", "<MID>"], USER_DEFINED)
    files = [byte_level({"<a>": CONTROL} | infill), sentencepiece({"a": 0, "aa": 2, "aaa": 1}, infill)]
    files[1] |= {"general.sampling.penalty_repeat": 1.5, "general.sampling.temp": 0.5}

    def read(fields):
        vocabulary = Vocabulary(file := GgufFile(Path("a.gguf"), fields, {}))
        text = gguf_tokenizer(vocabulary).to_str(), gguf_templates(fields, file.path), gguf_generation(file)
        return text, vocabulary.end_ids, vocabulary.id_of("padding")

    def other_value(key, metadata):
        stated, name = metadata.get(key), key.rpartition(".")[2]
        if name == "token_type":
            return [NORMAL] * len(stated)
        if isinstance(stated, list):
            return {"merges": [], "scores": list(range(len(stated)))}.get(name, stated[::-1])
        if name.startswith("add_"):
            return name == "add_eos_token"
        return "{{ 5 }}" if "template" in key or name in ("model", "pre", "sequence") else 5

    keys = {key.replace("{name}", "tool_use") for key in gguf_keys() if not key.startswith("{arch}")}
    for key in sorted(keys):
        if not _GGUF_IDLE.fullmatch(key):
            assert any(has_effect(read, key, file, other_value(key, file)) for file in files), key
    assert {kind.name: kind.value for kind in gguf.TokenType}.items() <= Kind.__members__.items()


def test_peft(tmp_path):
    followed = words(
        "peft_type base_model_name_or_path revision r",
        "lora_alpha rank_pattern alpha_pattern use_rslora use_dora",
        "target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out lora_bias",
        "modules_to_save ensure_weight_tying init_lora_weights",
        "bias task_type",  # by the tensors that they put into the file
    )
    idle = words(
        "auto_mapping peft_version inference_mode runtime_config megatron_config megatron_core",
        "lora_dropout eva_config loftq_config",  # for training
        "qalora_group_size",  # only with use_qalora
    )

    def is_refused(key, value):
        config = {"peft_type": "LORA", "init_lora_weights": False, key: value}
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            read_adapter_config(tmp_path / "config.json")
        except UnsupportedModelError as error:
            return key in str(error)
        return False

    keys = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert followed | idle <= keys
    assert [key for key in keys - followed - idle if not is_refused(key, {"a": 1})] == []
    starts = typing.get_args(typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1])
    assert {x for x in starts if not is_refused("init_lora_weights", x)} == words("gaussian eva orthogonal")


@pytest.mark.parametrize(
    ("name", "read", "told_by_tensors", "idle"),
    [
        (
            "GPTQConfig",
            "bits group_size desc_act format checkpoint_format meta",
            "sym block_name_to_quantize modules_in_block_to_quantize",
            "tokenizer dataset damp_percent act_group_aware true_sequential backend model_seqlen batch_size "
            "module_name_preceding_first_block pad_token_id max_input_length cache_block_outputs",
        ),
        ("AwqConfig", "bits group_size backend format version", "zero_point modules_to_not_convert", ""),
        (
            "FineGrainedFP8Config",
            "weight_block_size scale_fmt expert_dtype quant_method",
            "modules_to_not_convert modules_to_convert ignored_layers",
            "activation_scheme dequantize",
        ),
        ("FbgemmFp8Config", "", "modules_to_not_convert", "activation_scale_ub"),
        (
            "CompressedTensorsConfig",
            "config_groups format quant_method",
            "ignore quantization_status",
            "kv_cache_scheme global_compression_ratio run_compressed dequantize use_optimized_inference",
        ),
    ],
)
def test_quantization(name, read, told_by_tensors, idle):
    """The idle keys steer the quantizer, choose its kernels, or round activations, which take our formats."""
    start = getattr(quantization_config, name).__init__
    keys = set(inspect.signature(start).parameters) | found_in(r'kwargs\.(?:pop|get)\("(\w+)"', start)
    assert keys - words("self kwargs") == words(read, told_by_tensors, idle)


def test_a_models_config():
    """A model's own keys act through its code, which is traced. The library reads these beside it."""
    keys = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    keys |= found_in(r'kwargs\.(?:pop|get)\("(\w+)"', transformers.PreTrainedConfig.__post_init__)
    keys |= found_in(
        r'(?:(?:get|has)attr\((?:\w+\.)?\w*config, |config_dict(?:\.get\(|\[))"(\w+)"',
        *("modeling_utils.py", "configuration_utils.py", "cache_utils.py", "conversion_mapping.py"),
        *("models/auto/auto_factory.py", "models/auto/configuration_auto.py"),
    )
    assert keys == words(
        # Transformers' own classes apply these for us too.
        "model_type architectures auto_map per_layer_config rope_scaling rope_theta head_dim",
        "num_key_value_heads vocab_size tie_word_embeddings",
        "first_k_dense_replace mlp_layer_types ple_layer_ids",
        "chunk_size_feed_forward id2label label2id num_labels problem_type",
        # We follow or refuse these ourselves.
        "transformers_weights configuration_files quantization_config is_encoder_decoder",
        # These shape the cache. Its windows bound the context, and the rest is for layers that store no keys.
        "layer_types sliding_window attention_chunk_size kv_sharing_modes number_of_conv_states",
        # These choose how the same values are computed, stored or returned.
        "dtype torch_dtype attn_implementation _attn_implementation experts_implementation fusion_config",
        "_experts_implementation compile_config distributed_config return_dict output_attentions",
        "output_hidden_states num_mtp_layers mtp_layer_types mtp_mlp_layer_types mtp_per_layer_config",
        # For training, for a warning, and for the record.
        "attention_dropout gradient_checkpointing init_std initializer_factor initializer_range sep_token_id",
        "transformers_version name_or_path _name_or_path _commit_hash",
    )
    configs = "".join(path.read_text() for path in PACKAGE.glob("models/*/configuration_*.py"))
    assert re.findall(r'model_type = "(\w+)"(?:(?!\nclass )[\s\S])*?\n    extra_files', configs) == ["jev"]
    assert "jev" not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def test_settings_of_the_cache():
    """The trace runs without a cache, so it cannot see what a model does with one."""
    settings, own_layers = set(), set()
    for name in {model_type_to_module_name(kind) for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}:
        config, code = (f"models/{name}/{part}_{name}.py" for part in ("configuration", "modeling"))
        if (PACKAGE / code).exists():
            settings |= found_in(r"(?m)^    (\w*cache\w*):", config)
            if found_in(
                r"(?m)^class \w+\(\w*(?:Cache|Dynamic|Static|Dummy)\w*\)|cache\.layers\S* \+?= ", code
            ):
                own_layers.add(name)
    # Of the others, one is the width of LFM2's convolution, and no model's code reads the second.
    assert settings == {"use_cache", *CACHE_SETTINGS, "conv_L_cache", "mamba_ssm_cache_dtype"}
    # Beside Dory's, these are for recurrent layers and for attention to an image.
    assert own_layers == {"dory", "inkling2_loop", "minimax", "mllama"}


def test_a_tokenizers_config():
    base, fast = transformers.PreTrainedTokenizerBase, transformers.TokenizersBackend
    readers = (base.__init__, base.from_pretrained, base._from_pretrained, fast.__init__)
    pattern = r'(?:kwargs|tokenizer_config)(?:\.pop\(|\.get\(|\[)\s*"([a-z]\w+)"'
    assert found_in(pattern, *readers, transformers.AutoTokenizer.from_pretrained) == words(
        # Transformers puts these into the tokenizer that we export.
        "tokenizer_class auto_map init_inputs",
        "fast_tokenizer_files add_bos_token add_eos_token add_prefix_space",
        "added_tokens_decoder additional_special_tokens extra_special_tokens model_specific_special_tokens",
        "vocab merges unk_id post_processor vocab_file tokenizer_file tokenizer_object",
        # We follow or refuse these ourselves.
        "chat_template chat_control_tokens sanitize_control_tokens fix_mistral_regex split_special_tokens",
        "clean_up_tokenization_spaces",
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
        # These act only where a caller pads, truncates, batches or parses, and never on a prompt's ids.
        "model_max_length max_len padding_side truncation_side tokenizer_padding tokenizer_truncation",
        "model_input_names response_template response_schema",
        # Records, and arguments of the call that loads it.
        "backend files_loaded name_or_path processor_class",
        "verbose is_local local_files_only gguf_file proxies",
        "subfolder tokenizer cache_dir code_revision config mistral_format revision token tokenizer_type",
        "trust_remote_code use_fast",
    )


def test_a_hub_build_fetches_the_files_of_a_tokenizer_and_a_processor():
    readers = {
        tokenization_utils_base: transformers.PreTrainedTokenizerBase.from_pretrained,
        processing_utils: transformers.ProcessorMixin.get_processor_dict,
    }
    pattern = r"\b[A-Z_]+_(?:FILE|DIR|NAME)\b"
    names = {getattr(module, name) for module, read in readers.items() for name in found_in(pattern, read)}
    for path in PACKAGE.glob("models/*/tokenization_*.py"):
        if "(TokenizersBackend)" in (text := path.read_text()):
            names |= set(re.findall(r'_file": "([\w.-]+)"', text))
    assert {name for name in names if not any(map(Path(name).match, _SMALL_FILES))} == {
        "additional_chat_templates"  # a folder, which is fetched too
    }
    assert names >= {"chat_template.json", "processor_config.json", "merges.txt"}
