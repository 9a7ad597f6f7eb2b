"""The stand-in refuses what CUDA refuses, and no more. A real GPU checks these same lists."""

import pytest
import torch

import peerfl
from tests.cuda.device import REAL, gpu
from tests.cuda.stand_in import WrongDevice
from tests.support.rig import simulate

pytestmark = pytest.mark.slow
REFUSAL = (RuntimeError, TypeError) if REAL else WrongDevice
REFUSED = {
    "sum": lambda cuda, cpu: cuda + cpu,
    "view": lambda cuda, cpu: cuda.data[1:].view(-1) * cpu[1:],
    "list": lambda cuda, cpu: torch.cat([cpu, cuda]),
    "stacked scalars": lambda cuda, cpu: torch.stack([cuda[0], cpu[0]]),
    "scalar in place": lambda cuda, cpu: cpu[0].add_(cuda[0]),
    "out": lambda cuda, cpu: torch.neg(cuda, out=cpu),
    "numpy": lambda cuda, cpu: cuda.numpy(),
    "index": lambda cuda, cpu: cpu[cuda.long()],
    "scatter": lambda cuda, cpu: cuda.__setitem__(torch.arange(3), cpu),
    "generator": lambda cuda, cpu: torch.randn(3, device="cuda", generator=torch.Generator()),
    "module": lambda cuda, cpu: torch.nn.Linear(3, 1).to("cuda")(cpu),
}
ALLOWED = {
    "scalar": (lambda cuda, cpu: cuda * cpu[0], "cuda"),
    "index": (lambda cuda, cpu: cuda[cpu.long()], "cuda"),
    "like": (lambda cuda, cpu: torch.zeros_like(cuda), "cuda"),
    "cast": (lambda cuda, cpu: cuda.to(torch.float16), "cuda"),
    "to a tensor": (lambda cuda, cpu: cpu.to(cuda), "cuda"),
    "copy": (lambda cuda, cpu: cpu.copy_(cuda), "cpu"),
    "back": (lambda cuda, cpu: cuda.cpu() + cpu, "cpu"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_tensor_on_the_wrong_device_is_refused(name):
    with gpu():
        cuda, cpu = torch.ones(3, device="cuda"), torch.ones(3)
        with pytest.raises(REFUSAL):
            REFUSED[name](cuda, cpu)


@pytest.mark.parametrize("name", ALLOWED)
def test_a_result_lies_where_cuda_puts_it(name):
    operation, device = ALLOWED[name]
    with gpu():
        assert operation(torch.ones(3).cuda(), torch.ones(3)).device.type == device


def test_autocast_rounds_to_bfloat16():
    with gpu(), torch.autocast("cuda", torch.bfloat16):
        assert (torch.ones(2, 2).cuda() @ torch.ones(2, 2).cuda()).dtype == torch.bfloat16


class Forgetful(peerfl.Rule):
    def verify(self, rank, model, distance):
        return peerfl.Verdict(bool((model - torch.zeros(len(model))).norm() > 0), "zero")


def test_a_rule_that_forgets_the_device_fails_only_on_the_gpu(tmp_path):
    assert simulate(tmp_path / "cpu", rule=Forgetful, rounds=1).records(0)[0]["mixed"] == [1, 2]
    with gpu(), pytest.raises(Exception if REAL else WrongDevice, match=r"device|GPU"):
        simulate(tmp_path / "cuda", rule=Forgetful, rounds=1, device="cuda")
