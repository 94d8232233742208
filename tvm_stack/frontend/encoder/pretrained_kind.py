"""Whether a Hugging Face checkpoint generates text, or is an encoder, a classifier or the like."""

import re

from tvm_stack.checkpoints.hub import Location, read_json
from tvm_stack.frontend.encoder.reranker_files import architecture, is_saved_reranker
from tvm_stack.frontend.encoder.sentence_files import is_sentence_model

_CLASSIFIER = re.compile(r"For(Sequence|Token|Image|Audio)Classification$|ForQuestionAnswering$")
_NO_TEXT = re.compile(r"ForObjectDetection$|Segmentation$|EncoderModel$")


def is_tensor_model(location: Location, has_examples: bool = False) -> bool:
    """Judges by the small files. A doubtful model goes to the language frontend, which says what is wrong."""
    if location.gguf or not (location.folder / "config.json").is_file():
        return False
    if is_sentence_model(location.folder) or is_saved_reranker(location.folder):
        return True  # even if `architectures` names the model that it was made from
    config = read_json(location.folder / "config.json")
    kind, name = config.get("model_type"), architecture(config)
    if config.get("is_encoder_decoder"):  # one pass through it, with no generation
        return has_examples or bool(_NO_TEXT.search(name) or _CLASSIFIER.search(name))
    if not isinstance(kind, str) or name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return False
    from transformers.models.auto import modeling_auto as auto

    causal = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    wrappers = auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if kind not in auto.MODEL_MAPPING_NAMES or name in (causal.get(kind), wrappers.get(kind)):
        return False
    encoder = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder")
    bidirectional = config.get("use_bidirectional_attention") is True or config.get("is_causal") is False
    return kind not in causal or encoder or bidirectional or bool(_CLASSIFIER.search(name))
