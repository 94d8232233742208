"""`tvmstack serve` on a compiled tensor model."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tvm_stack
from tests.command_line import in_process
from tests.engine.fakes import PATIENCE
from tests.server.serving import metrics
from tests.server.tensor_fakes import body_of
from tests.server.test_process import running


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(11, 5), torch.nn.Linear(5, 3)).eval()
    output = tmp_path_factory.mktemp("tensors") / "artifact"
    return module, tvm_stack.build(module, "cpu-portable", example_inputs=torch.tensor([1, 7]), output=output)


def test_requests_share_a_batch_and_match_pytorch(built):
    module, folder = built
    with running(folder, "--max-batch", "4", "--batch-wait", "10000") as server, ThreadPoolExecutor() as pool:
        (tensor,) = server.http.get("/v2/models/any").json()["inputs"]

        def infer(ids):
            return server.http.post("/v2/models/any/infer", json=body_of({tensor["name"]: np.array(ids)}))

        assert "from 0 to 10" in infer([11]).json()["error"]
        requests = [[3], [10, 0], [5]]
        for ids, response in zip(requests, pool.map(infer, requests), strict=True):
            expected = module(torch.tensor(ids)).detach().ravel()
            np.testing.assert_allclose(response.json()["outputs"][0]["data"], expected, atol=1e-5)
        assert metrics(server.http)["batches_total"] == 1
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(PATIENCE), server.process.stderr.read()) == (0, "")


def test_flags_of_the_other_kind_of_model_are_refused(built, artifact):
    for folder, flag in (
        (built[1], "--max-context"),
        (built[1], "--step-tokens"),
        (built[1], "--draft"),
        (artifact, "--max-body"),
    ):
        done = in_process("serve", folder, "--port", "0", flag, "8")
        assert done.returncode == 1
        assert f"model takes {flag}." in done.stderr
