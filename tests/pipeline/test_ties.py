"""A weight that is tied across stages stays tied without `tied_weights`, or is refused."""

import copy
import gc

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, LlamaConfig
from tests import simulator
from tests.pipeline import toy
from tests.pipeline.test_compositions import named
from tests.tensor_parallel import native

CONFIG = LlamaConfig(
    vocab_size=toy.VOCAB,
    hidden_size=8,
    intermediate_size=7,
    num_hidden_layers=4,
    num_attention_heads=2,
    tie_word_embeddings=True,
)


def assert_trains_alike(schedule, whole, twin_of, forward=None, steps=3):
    """`twin_of` gives the whole model's parameter for a name in one of the stages."""
    mesh = hp.DeviceMesh.from_group(schedule.stages[0].group, device := schedule.stages[0].group.device_type)
    pairs = [(p, twin_of(name)) for stage in schedule.stages for name, p in named(stage.submod).items()]
    parameters = [parameter for parameter, _ in pairs]
    for step in range(steps):
        ids, labels = toy.tokens(step, 4, 3, device)
        _, expected = toy.one_process([whole], lambda: toy.summed_loss((forward or whole)(ids), labels))  # noqa: B023
        schedule.step(ids, target=labels, return_outputs=False)
        grads = schedule.take_gradients()
        for (parameter, twin), grad in zip(pairs, grads, strict=True):
            toy.assert_close(hp.full_grad(parameter, grad), expected[id(twin)], 1e-4)
        norm = hp.clip_grad_norm_(parameters, 1.0, grads=grads, pp_mesh=mesh)
        wanted = hp.clip_grad_norm_(toy.trainable(whole), 1.0, grads=list(expected.values()))
        assert float(norm) == pytest.approx(float(wanted), rel=1e-3)
        toy.descend(parameters, grads)
        toy.descend(toy.trainable(whole), expected.values())


def scheduled(part, **options):
    stage = hp.PipelineStage(part, hp.get_rank(), 2, **options)
    return hp.Schedule1F1B(stage, 2, toy.summed_loss, scale_grads=False)


@pytest.mark.ranks(2, links=("simulated",))
@pytest.mark.parametrize("name", ["1f1b", "zbv_zero_bubble"])
def test_the_parts_of_a_llama_stay_tied(platform, device, name):
    rank, count = hp.get_rank(), 2 if name == "1f1b" else 4
    indices, each = [rank, 3 - rank][: count // 2], 4 // count
    with hp.init_empty_weights():
        whole = Llama(CONFIG)
        parts = [
            Llama(CONFIG, layers=range(i * each, (i + 1) * each), first=i == 0, last=i == count - 1) for i in indices
        ]
    stages = [hp.PipelineStage(part, index, count, device) for part, index in zip(parts, indices)]
    schedule = toy.SCHEDULES[name](stages, 2, toy.summed_loss, scale_grads=False, static_shapes=True)
    for model in whole, *parts:
        hp.materialize(model, device=device)
    assert_trains_alike(schedule, whole, named(whole).get)
    if platform.name == "torch":
        ids, labels = toy.tokens(0, 4, 3, device)
        report = simulator.measure(lambda: schedule.step(ids, target=labels))
        assert not report.faults and all("p2p.py" in why or "memory.py" in why for why in report.syncs), report


def language_model(tie="head", seed=0):
    """Of the framework's own layers. Its head is tied to its embedding, or its two inner layers to each other."""
    native.seed(seed)
    layers = {"embed": native.nn().Embedding(toy.VOCAB, 6), "head": native.linear(6, toy.VOCAB, False)}
    layers |= {"first": native.linear(6, 6, False), "second": native.linear(6, 6, False)}
    model = native.module(lambda self, ids: self.head(self.second(self.first(self.embed(ids)))), **layers)
    for index, parameter in enumerate(toy.trainable(model)):
        values = np.random.default_rng([seed, index]).normal(0, 0.4, parameter.shape)
        hp.get_platform().memory.write(parameter, toy.tensor(values))
    if tie == "head":
        (model.head.weight,) = toy.trainable(model.embed)
    elif tie == "inner":
        model.second.weight = model.first.weight
    return model


def cut(model):
    inner, outer = (model.second, model.head) if hp.get_rank() else (model.embed, model.first)
    return native.module(lambda self, x: self.b(self.a(x)), a=inner, b=outer)


def twins(whole):
    return named(cut(whole)).get


@pytest.mark.ranks(2)
def test_parts_of_a_live_model_stay_tied_even_if_the_ranks_drew_other_values():
    for tie in "head", "inner", None:
        whole, own = language_model(tie), language_model(tie, seed=hp.get_rank() if tie else 0)
        part = cut(own)
        for name, parameter in named(part).items():  # only the tied weight keeps this rank's own values
            if name != {"head": "b.weight", "inner": "a.weight"}.get(tie):
                hp.get_platform().memory.write(parameter, twins(whole)(name))
        assert_trains_alike(scheduled(part), whole, twins(whole))


@pytest.mark.ranks(2, backends=("torch",))
def test_copies_of_parts_stay_tied_also_in_a_later_schedule():
    for tie in "head", "inner":
        whole = language_model(tie)
        part = copy.deepcopy(cut(whole))
        if hp.get_rank():
            schedule = scheduled(part)
        else:
            with pytest.warns(UserWarning, match="are one tied weight"):
                schedule = scheduled(part)
        assert_trains_alike(schedule, whole, twins(whole))
        assert_trains_alike(scheduled(part), whole, twins(whole), steps=1)


@pytest.mark.ranks(2)
def test_a_head_that_equals_the_embedding_is_refused_unless_it_is_declared_separate():
    part = cut(language_model(seed=7))
    gc.collect()
    ids, labels = toy.tokens(0, 4, 3, "cpu")
    schedule = scheduled(part)
    schedule.eval(ids, target=labels)
    with pytest.raises(ValueError, match=r"of stage 0 and 'b.weight' of stage 1 look like copies of one tied weight"):
        schedule.step(ids, target=labels)
    schedule.take_gradients()
    schedule, whole = scheduled(part, tied_weights={}), language_model(None, seed=7)
    hp.get_platform().memory.write(whole.head.weight, *toy.trainable(whole.embed))
    assert_trains_alike(schedule, whole, twins(whole))


@pytest.mark.ranks(2)
def test_equal_weights_that_are_not_tied_stay_apart(platform):
    """Each rank builds the same model, with a tie inside it, and holds an embedding or a head that it never uses."""

    def forward(self, x):
        hidden = self.second(self.first(x if x.ndim == 3 else self.embed(x)))
        return self.head(hidden) if x.ndim == 3 else hidden

    def half():
        return native.module(forward, **dict(platform.modules.children(language_model("inner", seed=9))))

    halves, part = [half(), half()], half()
    ids, labels = toy.tokens(0, 4, 3, "cpu")
    _, expected = toy.one_process(halves, lambda: toy.summed_loss(toy.chain(halves, ids), labels))
    schedule = scheduled(part)
    schedule.step(ids, target=labels)
    for twin, grad in zip(toy.trainable(halves[hp.get_rank()]), schedule.take_gradients(), strict=True):
        toy.assert_close(grad, expected[id(twin)], 1e-4)


@pytest.mark.slow
@pytest.mark.ranks(2, backends=("torch",))
def test_a_model_of_transformers_stays_tied_when_it_is_cut_in_place():
    import torch
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=toy.VOCAB, tie_word_embeddings=True, use_cache=False, **sizes)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    if hp.get_rank():
        model.model.embed_tokens, model.model.layers = None, model.model.layers[1:]
        part = native.module(lambda self, hidden: self.model(inputs_embeds=hidden).logits, model=model)
    else:
        model.lm_head, model.model.norm, model.model.layers = None, torch.nn.Identity(), model.model.layers[:1]
        part = native.module(lambda self, ids: self.model.model(ids).last_hidden_state, model=model)
    gc.collect()
    schedule = scheduled(part)
    torch.manual_seed(0)
    whole = transformers.LlamaForCausalLM(config)

    def twin_of(name):
        return whole.get_parameter(name.removeprefix("model.").replace("layers.0", f"layers.{hp.get_rank()}"))

    assert_trains_alike(schedule, whole, twin_of, lambda ids: whole(ids).logits)
