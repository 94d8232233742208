"""A template in a checkpoint, through a real build and server."""

from benchmarks.chat_templates import check
from tests.engine.chat.templates import CHANNELS


def test_a_reciting_model_reasons_and_calls_in_its_templates_channels(tmp_path):
    template = (
        CHANNELS.replace("<end>", "<|end|>").replace("<lane>", "<|lane|>").replace("<over>", "<|over|>")
    )
    said, faults = check(template, tmp_path)
    assert faults == []
    assert said[0] == "Tool calls: JSON in a channel, from the chat template"
