import pytest

from tests.engine.fakes import FakeRunner, hashed_logits
from tests.server.chats import TEMPLATE
from tests.server.serving import serving


@pytest.fixture(scope="module")
def shared_chat(tmp_path_factory):
    runner = FakeRunner(max_context=1024, max_step_tokens=256)
    with serving(tmp_path_factory.mktemp("chat"), runner, TEMPLATE) as server:
        yield server


@pytest.fixture
def server(shared_chat):
    """It has the template of `chats`. Some modules define a server of their own."""
    shared_chat.runner.logits_of = hashed_logits
    return shared_chat
