"""`parallelize` on what users make of transformers' models: other heads, subclasses, hooks and loops of their own."""

import copy

import pytest

import hyper_parallel as hp
from hyper_parallel.errors import UsageError
from hyper_parallel.platform.common.transfers import finish_checks
from tests.families.compare import batch, gradient_faults, mesh_of, on
from tests.families.tiny import config_of, model_of

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2, backends=("torch",))]


def assert_same_step(whole, mesh, loss_of=lambda model, inputs: model(**inputs).loss, then=lambda model: None):
    """`then` changes the model after `parallelize`."""
    model, losses = hp.parallelize(copy.deepcopy(whole), mesh), []
    for each, place in (whole, "cpu"), (model, mesh.device_type):
        then(each)
        losses.append(loss_of(each, on(place, batch(0, 0))))
        losses[-1].backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=1e-4)
    assert not gradient_faults(whole, model)


def built(head, family, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{head}").from_config(config_of(family, **changes)).train()


@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_other_heads(axis, device):
    def classified(model, inputs):
        return model(**inputs | {"labels": inputs["input_ids"][:, 0] % 2}).loss

    def embedded(model, inputs):
        return model(inputs["input_ids"]).last_hidden_state.sin().sum()

    mesh, classifier = mesh_of(device, **{axis: 2}), built("ForSequenceClassification", "llama", pad_token_id=None)
    assert_same_step(classifier, mesh, classified, lambda model: setattr(model.config, "pad_token_id", 0))
    if axis == "pp":
        with pytest.raises(UsageError, match="a LlamaModel returns no logits"):
            hp.parallelize(built("", "llama"), mesh)
    else:
        assert_same_step(built("", "llama"), mesh, embedded)
    with pytest.raises(UsageError, match="a vit model has no vocabulary"):
        hp.parallelize(built("", "vit"), mesh)


def test_an_encoder_and_a_decoder_that_hand_on_a_bias_for_each_head(device):
    sizes = {"d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    assert_same_step(built("ForSeq2SeqLM", "t5", **sizes), mesh_of(device, tp=2))


@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_the_users_own_loss_gets_whole_logits_of_all_rows(axis, device):
    import torch
    import transformers

    class WithValues(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value = torch.nn.Linear(config.vocab_size, 1)

        def forward(self, input_ids, labels=None, **more):
            output = super().forward(input_ids, labels=labels, **more)
            if self.training and labels is not None:
                output.loss = output.loss + self.value(output.logits)[:, 5].sum()
            return output

    def penalised(model, args, output):
        output.loss = output.loss + output.logits.logsumexp(-1)[:, 5].sum()

    def summed(logits, labels, **unused):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    torch.manual_seed(0)
    assert_same_step(WithValues(config_of("llama")), mesh := mesh_of(device, **{axis: 2}))
    for change in (
        lambda model: model.register_forward_hook(penalised),
        lambda model: model.lm_head.register_forward_hook(lambda *call: call[2] / call[2].norm(dim=-1, keepdim=True)),
        lambda model: setattr(model, "loss_function", summed),
    ):
        assert_same_step(model_of("llama"), mesh, then=change)


def test_code_around_the_model(device):
    import peft
    import torch

    class Scored(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model_of("llama")

        def forward(self, **inputs):
            return (output := self.inner(**inputs)).loss + output.logits.logsumexp(-1)[:, 5].mean()

    assert_same_step(Scored(), mesh_of(device, tp=2), lambda model, inputs: model(**inputs))
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for model, axis, cause in (
        (Scored(), "pp", "within a Scored"),
        (peft.get_peft_model(model_of("llama"), prefix), "pp", "within PEFT's PREFIX_TUNING"),
        (peft.get_peft_model(model_of("llama"), prefix), "tp", "keys for all heads"),
    ):
        with pytest.raises(UsageError, match=cause):
            hp.parallelize(model, mesh_of(device, **{axis: 2}))


def test_a_hook_runs_on_one_stage_and_a_stage_may_be_frozen(device):
    def steered(model):
        for layer in model.model.layers:
            layer.register_forward_hook(lambda *call: call[2] + 0.3)
            layer.register_forward_pre_hook(lambda _, args: (args[0] * 1.5,))

    whole = model_of("llama", num_hidden_layers=4)
    for module in (whole.model.embed_tokens, *whole.model.layers[:2]):
        module.requires_grad_(False)
    assert_same_step(whole, mesh_of(device, pp=2), then=steered)


@pytest.mark.parametrize(("axis", "part"), [("tp", "features"), ("cp", "tokens")])
def test_a_hook_that_sees_a_part_is_named(axis, part, device):
    model = hp.parallelize(model_of("llama"), mesh_of(device, **{axis: 2}))
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *call: None)
    with pytest.warns(UserWarning, match=f"'model.layers.1.mlp.up_proj' sees only this rank's {part}"):
        model(**on(device, batch(0, 0)))


@pytest.mark.parametrize("axis", ["cp", "pp"])
def test_a_decoding_loop_cannot_lose_its_past(axis, device):
    import torch

    model = hp.parallelize(model_of("llama"), mesh_of(device, **{axis: 2}))
    ids = batch(0, 0)["input_ids"].to(device)
    with torch.no_grad():
        cache = model(ids[:, :-1]).past_key_values
        with pytest.raises(UsageError, match="use_cache="):
            model(ids[:, -1:], past_key_values=cache)


@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_different_rows_are_refused(axis, device):
    model = hp.parallelize(model_of("llama"), mesh_of(device, **{axis: 2}))
    ids = batch(0, 0)["input_ids"].roll(hp.get_rank(), 0).to(device)
    with pytest.raises(UsageError, match=f"differ only in {axis} were given different token ids"):
        model(ids, labels=ids)
        finish_checks()


def test_weights_may_be_tied_again_in_a_pipeline(device):
    whole = model_of("llama", tie_word_embeddings=True)
    assert_same_step(whole, mesh_of(device, pp=2), then=lambda model: model.tie_weights())


def test_a_pipeline_takes_two_forwards_in_one_loss_and_asks_whether_rows_are_packed(device):
    def loss_of(model, inputs):
        return sum(model(ids).logits.square().mean() for ids in (inputs["input_ids"], inputs["input_ids"].flip(1)))

    assert_same_step(model_of("llama"), mesh := mesh_of(device, pp=2), loss_of)
    model, ids = hp.parallelize(model_of("llama", use_cache=True), mesh), batch(0, 0)["input_ids"].to(device)
    with pytest.raises(ValueError, match="Pass use_cache=False"):
        model(ids, position_ids=ids * 0, labels=ids)
