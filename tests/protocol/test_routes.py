"""What holds on the one route from a neighbour's message to the mix, whatever is plugged in."""

import gc
import weakref

import numpy as np
import pytest
import torch

from peerfl import Verdict
from peerfl.defense.rules.radius import SketchGuard
from peerfl.support.stopwatch import Stopwatch
from tests.support.rig import Network, cluster

DIM = 8 * 256 + 3  # no other tensor has so many numbers


def tensors_of_a_model_s_size():
    gc.collect()
    tensors = [
        each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_floating_point()
    ]
    return {each.untyped_storage().data_ptr() for each in tensors if each.numel() == DIM}


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "sketchguard"},
        {"rule": "peerguard"},
        {"rule": "balance", "fallback": "nearest", "gamma": 1e-6},
        {"rule": "median", "nnm": True},
    ],
    ids=str,
)
def test_a_rule_keeps_no_copy_of_a_model_between_rounds_but_in_its_memory(options):
    network = Network(cluster(4, DIM), **options)
    before = tensors_of_a_model_s_size()
    network.play(trained=0.9 * network.models + 0.1)
    assert network.mixed(0)
    remembered = {
        value.data_ptr() for each in network.members for value in each.rule.memory.values()
    }
    assert tensors_of_a_model_s_size() <= before | remembered


def test_a_whole_model_is_sent_without_a_copy_and_let_go_once_it_is_summed():
    member = Network(cluster(3, DIM), rule="fedavg").members[0]
    before = member.flat.vector.numpy().copy()
    for step in member.exchange(0, Stopwatch()).steps():
        for j in step.incoming:
            message = step.outgoing[j] + 3 * (step.name == "model")
            lent = weakref.ref(message)
            step.deliver(j, message)
            del message
            if step.name == "model":
                assert step.outgoing[j] is member.flat.vector and lent() is None
    assert np.allclose(member.flat.vector, before + 2, atol=1e-5)


class Stricter(SketchGuard):
    def verify(self, rank, model, distance):
        return Verdict(rank != 2, "not you")


def test_a_subclass_s_verify_adds_to_the_radius_test():
    network = Network(cluster(4), rule=f"{__name__}:Stricter").play()
    assert network.mixed(0) == [1, 3] and network.reason(0, 2) == "not you"
