"""A run keeps the base that it began with, and sites with different ones are told so."""

import json
import shutil
import threading

import huggingface_hub
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from torch import nn

import peerfl
from peerfl.build import make_parameters
from peerfl.config.hub import pinned
from peerfl.jobs import make_job
from peerfl.learning.replica import Replica
from peerfl.topology import Topology
from tests.support.checkpoints import WORDS, checkpoint, job, save_tokenizer
from tests.support.hub import NAME, Hub
from tests.support.tables import command

pytestmark = pytest.mark.slow
EMBEDDINGS = "model.embed_tokens.weight"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With two checkpoints to push, in the folders `first` and `second`."""
    for seed, name in enumerate(["first", "second"]):
        checkpoint(tmp_path / name, head="ForCausalLM", seed=seed)
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Clients keep the address that they were made with, and outlive the test.
        usual = constants.ENDPOINT
        address = property(lambda _: hub.url, lambda api, _: vars(api).update(endpoint=usual))
        monkeypatch.setattr(huggingface_hub.HfApi, "endpoint", address, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield hub
        hub.shutdown()


def embeddings(folder):
    return load_file(folder / "model.safetensors")[EMBEDDINGS]


def stored_model(run):
    return yaml.safe_load((run / "config.yaml").read_text())["model"]


@pytest.mark.parametrize("branch", ["", "@dev"])
def test_a_run_keeps_its_commit_when_the_branch_moves(hub, tmp_path, branch):
    from peft import AutoPeftModelForCausalLM

    commit = hub.push(tmp_path / "first", branch[1:] or "main")
    options = job(tmp_path, f"hf://{NAME}{branch}", target=None, lora=2)
    run = peerfl.simulate(**options).out
    assert stored_model(run) == f"hf://{NAME}{branch}@{commit}"
    other = hub.push(tmp_path / "second", branch[1:] or "main")
    shutil.rmtree(tmp_path / "cache")
    peerfl.simulate(**options | {"resume": True, "rounds": 2})
    result = peerfl.simulate(resume=True, out=run, rounds=3, model=f"hf://{NAME}@{commit}")
    first = embeddings(tmp_path / "first")
    assert result.state_dict(0)[f"base_model.model.{EMBEDDINGS}"].equal(first)
    command("export", run, "--to", tmp_path / "model")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.get_input_embeddings().weight.equal(first)
    with pytest.raises(peerfl.InputError, match=f"has --model .*{commit}, not .*{other}"):
        peerfl.simulate(resume=True, out=run, model=f"hf://{NAME}@{other}")


def test_a_run_without_a_stored_commit_goes_on_with_the_one_in_the_cache(hub, tmp_path):
    commit = hub.push(tmp_path / "first")
    options = job(tmp_path, f"hf://{NAME}", lora=2)
    run = peerfl.simulate(**options).out
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(f"@{commit}", ""))
    hub.push(tmp_path / "second")
    command("export", run, "--to", tmp_path / "model")
    assert json.loads((tmp_path / "model/adapter_config.json").read_text())["revision"] == commit
    peerfl.simulate(**options | {"resume": True, "rounds": 2})
    assert stored_model(run) == f"hf://{NAME}@{commit}"


def test_an_unknown_revision_is_refused(hub, tmp_path):
    hub.push(tmp_path / "first")
    with pytest.raises(peerfl.InputError, match=r"(?i)@v9.*revision not found"):
        peerfl.simulate(**job(tmp_path, f"hf://{NAME}@v9"))


def test_a_repository_of_pickles_is_refused_and_not_sent_for_conversion(hub, tmp_path, monkeypatch):
    asked = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda *a, **k: asked.append(a)
    )
    weights = tmp_path / "first/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    hub.push(tmp_path / "first")
    with pytest.raises(peerfl.InputError, match="has no safetensors weights"):
        peerfl.simulate(**job(tmp_path, f"hf://{NAME}"))
    assert not asked
    assert not any(path.endswith(".bin") for path in hub.requests)


def test_an_export_follows_a_folder_that_moved_and_refuses_one_that_changed(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    peerfl.simulate(**job(old, checkpoint(old / "base")))
    old.rename(new)
    command("export", new / "run", "--to", tmp_path / "model")
    save_tokenizer(new / "base", [*WORDS[:4], *WORDS[:3:-1]])
    assert "has changed" in command("export", new / "run", "--to", tmp_path / "again", status=2)
    assert not (tmp_path / "again").exists()


def test_a_run_on_gpus_under_nccl_exports_without_them(tmp_path):
    run = peerfl.simulate(**job(tmp_path, checkpoint(tmp_path / "base"))).out
    command("export", run, "--to", tmp_path / "before")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(stored | {"device": "cuda", "backend": "nccl"}))
    command("export", run, "--to", tmp_path / "after")
    assert embeddings(tmp_path / "after").equal(embeddings(tmp_path / "before"))


def difference(*sites):
    ours, theirs = (make_parameters(c, Replica(model), Topology.of(c)) for c, model in sites)
    return ours.difference(theirs.digests())


@pytest.mark.parametrize("init", ["shared", "independent"])
@pytest.mark.parametrize("lora", [None, 2])
def test_the_handshake_names_what_differs_between_two_bases(hub, tmp_path, init, lora):
    def site(name, rank=1):
        options = job(tmp_path, f"hf://{name}", init=init, lora=lora, nodes=2)
        config = pinned(peerfl.Config(**options))
        return config, make_job(config).model(rank)

    commit = hub.push(tmp_path / "first")
    ours = site(NAME, rank=0)
    assert difference(ours, site(tmp_path / "first")) is None
    hub.push(tmp_path / "second")
    save_tokenizer(tmp_path / "first", [*WORDS[:4], *WORDS[:3:-1]])
    causes = {
        NAME: "model revision, pretrained weights",
        tmp_path / "second": "pretrained weights",
        tmp_path / "first": "tokenizer or image processor",
    }
    for name, cause in causes.items():
        message = difference(ours, site(name))
        assert message.startswith(f"it differs in {cause};") and commit in message
        assert "independent" not in message


def test_a_pretrained_model_in_a_users_loop_is_checked_too(hub, tmp_path):
    def site(name, seed, **options):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / name)
        return peerfl.Config(**options), nn.Sequential(model)

    unseeded = difference(site("first", 0), site("first", 1))
    assert "manual_seed" in unseeded and "independent" not in unseeded
    free = {"init": "independent"}
    assert difference(site("first", 0, **free), site("first", 1, **free)) is None
    assert "pretrained weights" in difference(site("first", 0, **free), site("second", 0, **free))
