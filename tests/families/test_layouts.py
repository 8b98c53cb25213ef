"""`parallelize` on transformers' models. A dozen families cover each mechanism; `make test-families` runs them all."""

import copy
import itertools

import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.errors import UsageError
from hyper_parallel.platform import memory
from hyper_parallel.runtime.process_group import current_world
from tests.families.compare import assert_trains_alike, batch, gradient_faults, mesh_of, on, on_all_ranks, relative
from tests.families.tiny import model_of

pytestmark = pytest.mark.slow
TORCH = {"backends": ("torch",)}
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
# What each stands for.
AXES = {
    "llama": "tp cp pp",
    "qwen3": "tp",  # norms on each rank's heads
    "phi3": "tp",  # fused projections
    "gpt2": "tp cp pp",  # no plan, Conv1D, learned positions, tied weights, a loop that knows the sequence's length
    "gemma2": "tp cp pp",  # soft caps, windows, scaled embeddings
    "olmo2": "tp",  # a norm across all heads
    "bert": "tp cp",  # not causal, and a bias that two modules hold
    "big_bird": "tp",  # attention that is built anew in the first forward
    "bart": "cp pp",  # a loss of its own that does not shift
    "deepseek_v3": "tp cp ep",  # latent attention, shared experts
    "gpt_oss": "tp cp ep",  # sinks, experts with biases and interleaved gates
    "llama4_text": "tp cp ep",  # experts outside the interface
    "qwen3_next": "tp ep pp",  # a hybrid
}


@pytest.mark.ranks(2, **TORCH)
@pytest.mark.parametrize(("family", "axis"), [(f, axis) for f, axes in AXES.items() for axis in axes.split()])
def test_one_axis(family, axis, device):
    assert_trains_alike(model_of(family), mesh_of(device, **{axis: 2}))


@pytest.mark.ranks(2, links=("simulated", "simulated-cuda"), **TORCH)
@pytest.mark.parametrize("axis", ["tp", "cp", "ep", "pp"])
def test_on_an_accelerator(axis, device):
    for family in (family for family, axes in AXES.items() if axis in axes):
        if (family, device) == ("llama4_text", "npu"):  # that simulation has no complex numbers
            continue
        # torch's own grouped matmul, which transformers would choose, is simulated for cuda only.
        whole = model_of(family, **{"experts_implementation": "eager"} if device == "npu" else {})
        assert_trains_alike(whole, mesh_of(device, **{axis: 2}), kinds=("padded", "packed"))


@pytest.mark.ranks(4, **TORCH)
@pytest.mark.parametrize(
    "axes", ["dp tp", "tp cp", "cp ep", "ep tp", "dp ep", "pp tp", "cp pp", "pp ep", "dp_replicate cp"]
)
def test_two_axes_with_a_router_loss_and_recompute(axes, device):
    whole = model_of("mixtral", num_hidden_layers=3, num_local_experts=5, tie_word_embeddings=True, **ROUTER_LOSS)
    assert_trains_alike(whole, mesh_of(device, **dict.fromkeys(axes.split(), 2)), recompute="selective")


@pytest.mark.ranks(2, **TORCH)
def test_layers_that_number_the_tokens_themselves(device):
    kinds = {"no_rope_layers": [1, 0], "layer_types": ["chunked_attention", "full_attention"]}
    whole = model_of("llama4_text", **kinds, attention_chunk_size=4, floor_scale=12, attn_scale=2.0)
    assert_trains_alike(whole, mesh_of(device, cp=2), recompute="full")


@pytest.mark.ranks(1, **TORCH)
def test_axes_of_one_rank(device):
    assert_trains_alike(model_of("mixtral"), mesh_of(device, pp=1, dp=1, ep=1, cp=1, tp=1), recompute=True)


@pytest.mark.ranks(3, **TORCH)
@pytest.mark.parametrize("mode", ["ring", "gather", "ulysses"])
def test_the_modes_of_context_parallelism(mode, device):
    whole = model_of("mistral", num_attention_heads=6, hidden_size=48)
    assert_trains_alike(whole, mesh_of(device, cp=3), cp_mode=mode, recompute="full")


@pytest.mark.ranks(2, 4, **TORCH)
def test_features_stay_split_whatever_the_heads(device):
    from hyper_parallel.models.transformers.split import Plans, twin_of

    size = hp.get_world_size()
    cases = [("llama", {}), ("llama", {"num_key_value_heads": 1}), ("deepseek_v3", {}), ("gpt2", {}), ("opt", {})]
    odd = {"num_attention_heads": 10, "num_key_value_heads": 5, "hidden_size": 80, "intermediate_size": 47}
    for family, changes in [*cases, ("llama", odd), ("phi3", odd), ("granite_swa", odd)]:
        whole = model_of(family, **changes)
        plan = Plans(twin_of(whole), size, 1, 1).tensor
        assert plan.gathered == [] and len(plan.layers) >= 8 and plan.head, family
        model = assert_trains_alike(whole, mesh_of(device, tp=size), kinds=["padded"])
        held = sum(memory.alias(weight).numel() for weight in model.parameters())
        assert held < 0.7 * whole.num_parameters(), family


@pytest.mark.ranks(2, **TORCH)
@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_lora(axis, device):
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, target_modules="all-linear", init_lora_weights=False)
    for family in ("phi3", "llama"):
        assert_trains_alike(peft.get_peft_model(model_of(family), config), mesh_of(device, **{axis: 2}))
    if axis == "tp":
        late = peft.get_peft_model(hp.parallelize(model_of("llama"), mesh_of(device, tp=2)), peft.IA3Config())
        with pytest.raises(UsageError, match=r"takes plain LoRA, and that of [kv]_proj has ia3_l"):
            late(**on(device, batch(0, 0)))


@pytest.mark.ranks(2, **TORCH)
def test_lora_on_fused_experts(device):
    import peft
    import torch

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))

    assert any("experts.lora_A" in name for name, _ in adapted(model_of("mixtral")).named_parameters())
    for axis in ("dp", "tp", "cp"):
        assert_trains_alike(adapted(model_of("mixtral")), mesh_of(device, **{axis: 2}), recompute=axis == "dp")
    late = adapted(hp.parallelize(model_of("mixtral"), mesh_of(device, dp=2)))
    assert_trains_alike(adapted(model_of("mixtral")), None, model=late)
    with pytest.raises(UsageError, match="an adapter changes the weights"):
        hp.parallelize(adapted(model_of("mixtral")), mesh_of(device, ep=2))
    with pytest.raises(UsageError, match="has dealt out"):
        adapted(hp.parallelize(model_of("mixtral"), mesh_of(device, ep=2)))


@pytest.mark.ranks(2, **TORCH)
@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_a_loss_of_your_own_and_evaluation(axis, device):
    import torch

    whole = model_of("gemma2")
    model, inputs = hp.parallelize(copy.deepcopy(whole), mesh_of(device, **{axis: 2})), batch(0, 0)
    unlabelled = {key: value for key, value in inputs.items() if key != "labels"}
    del unlabelled["use_cache"]
    for each, place in (whole, "cpu"), (model, device):
        model.set_requires_gradient_sync(False)
        (0.3 * each(**on(place, inputs), num_items_in_batch=17).loss).backward()
        model.set_requires_gradient_sync(True)
        each(**on(place, unlabelled)).logits.logsumexp(-1).square().mean().backward()
    assert not gradient_faults(whole, model)
    with torch.no_grad():
        for more in {}, {"logits_to_keep": 0, "return_dict": False}:
            found, right = model.eval()(**on(device, inputs), **more), whole.eval()(**inputs, **more)
            assert relative(found[0].cpu(), right[0]) < 1e-5 and relative(found[1].cpu(), right[1]) < 1e-4
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": axis != "pp"}
    tokens = model.generate(inputs["input_ids"].to(device), **options)
    assert torch.equal(tokens.cpu(), whole.generate(inputs["input_ids"], **options))


@pytest.mark.ranks(2, **TORCH)
@pytest.mark.parametrize("axis", ["tp", "cp"])
def test_logits_travel_only_when_they_are_read(axis, device):
    whole = model_of("llama")
    model, sent = hp.parallelize(copy.deepcopy(whole), mesh_of(device, **{axis: 2})), current_world().bytes_sent
    output = model(**on(device, batch(0, 0)), output_hidden_states=True)
    before, right = sent.total(), whole(**batch(0, 0), output_hidden_states=True)
    assert output["loss"] is output[0] is output.get("loss") is output.loss and "logits" in output and repr(output)
    assert sent.total() == before
    assert relative(dict(output)["logits"].cpu()[0], right.logits[0]) < 1e-4 and sent.total() > before
    assert type(output) is type(right)
    assert all(
        relative(a.cpu()[0], b[0]) < 1e-4 for a, b in zip(output.hidden_states, right.hidden_states, strict=True)
    )


@pytest.mark.ranks(2, **TORCH)
def test_dropout_is_shared_where_values_are_and_differs_between_heads(device):
    import torch

    rates = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.3)
    mesh, grads, arrived = mesh_of(device, tp=2), [], []
    for recompute in ("off", "full"):
        model = hp.parallelize(model_of("gpt2", **rates), mesh, recompute=recompute)
        model.transformer.h[0].attn.c_proj.register_forward_pre_hook(lambda _, args: arrived.append(args[0][:, 0] == 0))
        torch.manual_seed(hp.get_rank())
        (loss := model(**on(device, batch(0, 0, "plain"))).loss).backward()
        grads.append([hp.full_grad(weight) for weight in model.parameters()])
        assert len({*on_all_ranks((loss.item(), grads[-1][1].sum().item()).__repr__())}) == 1
    assert all(relative(*pair) < 1e-4 for pair in zip(*grads))
    first, second = on_all_ranks(arrived[0].tolist())  # the first token sees only itself, so a dropped head is zero
    assert first != second


@pytest.mark.ranks(2, **TORCH)
@pytest.mark.parametrize("axis", ["tp", "cp", "ep", "pp"])
def test_it_loads_each_ranks_part_and_computes_in_16_bits(axis, device, tmp_path):
    import torch
    import transformers

    whole, folder = model_of("qwen3_moe", tie_word_embeddings=True), tmp_path / "base"
    if hp.get_rank() == 0:
        whole.save_pretrained(folder)
    hp.barrier()
    for dtype in (torch.bfloat16, None):
        with hp.init_empty_weights():
            model = transformers.AutoModelForCausalLM.from_config(whole.config).train()
        hp.parallelize(model, mesh_of(device, **{axis: 2}), mp_policy=hp.MixedPrecisionPolicy(dtype))
        assert all(weight.is_meta for weight in model.parameters())
        models.load_pretrained(model, folder)
        if dtype:
            (loss := model(**on(device, batch(0, 0))).loss).backward()
            assert abs(loss.item() - whole(**batch(0, 0)).loss.item()) < 0.05
    assert_trains_alike(whole, None, model=model, kinds=["padded"])
    models.save_pretrained(model, tmp_path / "tuned")
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert relative(tuned(**batch(0, 0)).logits[0], whole(**batch(0, 0)).logits[0]) < 1e-4


@pytest.mark.ranks(2, **TORCH)
def test_refusals_name_the_cause_and_leave_the_model_whole(device):
    refused = [
        ("qwen3_next", "cp", "Qwen3NextGatedDeltaNet.* is a recurrent layer"),
        ("minimax", "cp", "'model.layers.1' .* passes values from token to token"),
        ("bloom", "cp", "outside transformers' AttentionInterface"),
        ("hy_v4", "cp", "chooses itself which keys a query sees"),
        ("llama", "ep", "has no experts"),
        ("mamba", "tp", "no linear layers"),
        ("hrm_text", "pp", "each once and in order"),
    ]
    for family, axis, cause in refused:
        model = model_of(family)
        before = model(**batch(0, 0)).loss
        with pytest.raises(UsageError, match=f"{cause}.*Leave {axis} out"):
            hp.parallelize(model, mesh_of(device, **{axis: 2}))
        assert model(**batch(0, 0)).loss == before
    with pytest.raises(UsageError, match="already split"):
        hp.parallelize(hp.parallelize(model_of("llama"), mesh_of(device, dp=2)))
    staged = hp.parallelize(model_of("llama"), mesh_of(device, pp=2))
    with pytest.raises(UsageError, match="use_cache=False"):
        staged.generate(batch(0, 0)["input_ids"].to(device), max_new_tokens=2)
    with pytest.raises(UsageError, match="Call the whole model"):
        staged.model.layers[1 - hp.get_rank()](batch(0, 0)["input_ids"])


@pytest.mark.ranks(2, fresh=True, **TORCH)
@pytest.mark.parametrize(("rank", "dropped"), [(0, 0), (1, 1)], ids=["the first", "the one that brings the inputs"])
def test_layerdrop_in_a_pipeline_is_named(rank, dropped, device):
    class Rate:
        """Above 0, and above the draw for one layer of four."""

        layers = itertools.cycle(range(4))

        def __gt__(self, draw):
            return isinstance(draw, float) or (next(self.layers) == dropped and hp.get_rank() == rank)

    model = hp.parallelize(model_of("opt", num_hidden_layers=4), mesh_of(device, pp=2))
    model.model.decoder.layerdrop = Rate()
    with pytest.raises(Exception, match="Turn layerdrop off"):
        model(**on(device, batch(0, 0))).loss.backward()
