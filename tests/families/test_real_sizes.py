"""Plans for models of real sizes, which never get their weights."""

import pytest

import hyper_parallel as hp


@pytest.mark.ranks(1, backends=("torch",))
@pytest.mark.parametrize(("family", "ep"), [("llama", 1), ("deepseek_v3", 8)])
def test_a_large_model_is_planned_without_memory(family, ep):
    import transformers

    from hyper_parallel.models.transformers.split import Plans, twin_of

    with hp.init_empty_weights():
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=5)
        model = transformers.AutoModelForCausalLM.from_config(config)
    plans = Plans(twin_of(model), 8, 4, ep)
    assert plans.tensor.gathered == [] and plans.takes_parts and all(plans.sequence.attention.values())
    weights = dict(model.named_parameters())
    assert sum(weights[name].numel() for name in plans.tensor.cuts) > 0.99 * model.num_parameters()
    assert sum(weight.untyped_storage().nbytes() for weight in plans.twin.model.parameters()) < 10e6
