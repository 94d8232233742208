"""The tests compile shaders with glslang's library, and users with its program."""

import pytest

from tests.backends.cuda import harness
from tests.backends.vulkan import building, resident_glslang
from tests.conformance.specs import attention_op
from tvm_stack.backends.vulkan.glslang import Glslang
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Linear, Matrix


@pytest.mark.parametrize(
    ("profile", "template", "spec"),
    [
        ("vulkan-dot", "linear", Linear(Matrix(77, 172, FORMATS["q4"]), quantized_input=True)),
        ("vulkan-lavapipe", "attention", attention_op(9, 3, 64, rotary_dim=64)),
    ],
)
def test_both_give_the_same_bytes(profile, template, spec, tmp_path):
    with building.with_tools():
        harness.export(building.backend(building.profile(profile)), {"kernel": (template, spec)}, tmp_path)
        glslang = Glslang()
    sources = [path.read_text() for path in tmp_path.glob("shaders/*.comp")]
    assert len(sources) > 1
    for source in sources:
        expected = resident_glslang.by_program(glslang, "kernel", source)
        assert resident_glslang.compile_shader(glslang, "kernel", source) == expected
