"""What holds on the one route from a neighbour's message to the mix, whatever is plugged in."""

import gc
import weakref

import numpy as np
import pytest
import torch

from peerfl import InputError, Verdict
from peerfl.defense import capabilities
from peerfl.defense.base import TrainingStats
from peerfl.defense.rules.peerguard import PeerGuard
from peerfl.defense.rules.radius import SketchGuard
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
    before = member.replica.vector.numpy().copy()
    for step in member.make_exchange(TrainingStats()).steps():
        for j in step.incoming:
            message = step.outgoing[j] + 3 * (step.name == "model")
            lent = weakref.ref(message)
            step.deliver(j, message)
            del message
            if step.name == "model":
                assert step.outgoing[j] is member.replica.vector and lent() is None
    assert np.allclose(member.replica.vector, before + 2, atol=1e-5)


class Stricter(SketchGuard):
    def verify(self, rank, model, distance):
        return Verdict(rank != 2, "not you")


def test_a_subclass_s_verify_can_refuse_a_model():
    network = Network(cluster(4), rule=f"{__name__}:Stricter").play()
    assert network.mixed(0) == [1, 3] and network.reason(0, 2) == "not you"


class SecondOpinion(SketchGuard):
    def screen(self, neighbours, sketches):
        return dict.fromkeys(super().screen(neighbours, sketches), Verdict(True))

    def verify(self, rank, model, distance):
        verdict = super().verify(rank, model, distance)
        return verdict._replace(passed=verdict.passed or rank == 2)


def test_a_subclass_s_verify_gets_the_radius_test_s_verdict_and_can_overrule_it():
    network = Network(cluster(4), rule=f"{__name__}:SecondOpinion", gamma=1e-3).play()
    assert network.mixed(0) == [2] and network.reason(0, 1) == "model too far"


class Choosy(PeerGuard):
    def add(self, rank, model):
        if rank != 2:
            super().add(rank, model)


class Clamped(PeerGuard):
    def mix(self):
        ranks = super().mix()
        self.context.w.clamp_(-0.5, 0.5)
        return ranks


def test_a_subclass_of_peerguard_has_its_add_and_mix_called():
    def play(rule):
        starts = cluster(1).repeat(4, axis=0)
        trained = 0.8 * starts + 0.2 + 0.1 * cluster(4, spread=1, seed=1)
        return Network(starts, rule=rule, outer_momentum=0).play(trained=trained)

    plain = play("peerguard")
    assert plain.mixed(0) == [1, 2, 3]
    assert play(f"{__name__}:Choosy").mixed(0) == [1, 3]
    assert np.array_equal(play(f"{__name__}:Clamped").models, plain.models.clip(-0.5, 0.5))


@pytest.mark.parametrize("name", ["Stricter", "Choosy", "Clamped"])
def test_a_subclass_with_a_hook_for_whole_models_is_refused_shares(name):
    network = Network(cluster(4), rule=f"{__name__}:{name}", pull_budget=1)
    with pytest.raises(InputError, match="needs whole models"):
        capabilities.check(network.members[0].rule, network.config)
