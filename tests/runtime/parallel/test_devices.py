"""What ranks do before they take a GPU."""

import subprocess
import sys

import pytest

from tests.artifact.test_devices import fleet, machine  # noqa: F401  (fixtures)
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.parallel import loader
from tvm_stack.runtime.parallel.place import Place

_UP_TO_CHOOSING = """
import sys
from types import SimpleNamespace as Fake
from tvm_stack.runtime.parallel import loader

own = Fake(libraries=[Fake(requires=Fake(device=sys.argv[1]))])
loader._choose = lambda *_: sys.exit(print("torch" in sys.modules))
artifacts = [(None, Fake(ranks=[0, 1], of_rank=lambda _: own))]
loader.load_ranks(artifacts, Fake(threads=1, device="auto"), None, None)
"""


@pytest.mark.parametrize(("kind", "imported"), [("rocm", "True"), ("cuda", "False")])
def test_rank_0_imports_torch_before_it_can_open_hip(kind, imported):
    said = subprocess.check_output([sys.executable, "-c", _UP_TO_CHOOSING, kind], text=True)
    assert said.strip() == imported


def test_no_rank_counts_up_to_a_hidden_card(machine, fleet, monkeypatch):  # noqa: F811
    cards = [(Card("big", vendor="nvidia", address=address),) for address in "ab"]
    machine["vulkan"].cards, machine["cuda"].cards = cards, cards[:1]
    monkeypatch.setattr(loader, "driver", machine.__getitem__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    second = Place(1, 2, 1, 2, None)
    with pytest.raises(DeviceError, match=r"Rank 1 has no GPU: vulkan:1 \(big\) is hidden"):
        loader._choose(fleet, "vulkan", second)
    assert loader._choose(fleet, "vulkan:0", second).index == 1
