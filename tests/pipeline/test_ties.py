"""A weight that is tied across stages but not named in `tied_weights` is refused, unless its user keeps it tied."""

import contextlib
import copy
import gc
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, LlamaConfig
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


def assert_refused(schedule, steps=2):
    with pytest.raises(ValueError, match="look like copies of one tied weight"):
        for step in range(steps):
            ids, labels = toy.tokens(step, 4, 3, schedule.stages[0].group.device_type)
            schedule.step(ids, target=labels)
            toy.descend(schedule.parameters(), schedule.take_gradients())
    schedule.take_gradients()


@pytest.mark.ranks(2, links=("simulated",))
@pytest.mark.parametrize("name", ["1f1b", "zbv_zero_bubble"])
@pytest.mark.parametrize("is_named", [False, True])
def test_the_parts_of_a_llama_are_tied_or_refused(device, name, is_named):
    rank, count = hp.get_rank(), 2 if name == "1f1b" else 4
    indices, each = [rank, 3 - rank][: count // 2], 4 // count
    with hp.init_empty_weights():
        whole = Llama(CONFIG)
        parts = [
            Llama(CONFIG, layers=range(i * each, (i + 1) * each), first=i == 0, last=i == count - 1) for i in indices
        ]
    ties = dict.fromkeys((0, count - 1) if is_named else (), {"words": "model.embed_tokens.weight"})  # noqa: RUF024
    stages = [hp.PipelineStage(part, i, count, device, tied_weights=ties.get(i)) for part, i in zip(parts, indices)]
    schedule = toy.SCHEDULES[name](stages, 2, toy.summed_loss, scale_grads=False, static_shapes=True)
    for model in whole, *parts:
        hp.materialize(model, device=device)
    assert_trains_alike(schedule, whole, named(whole).get) if is_named else assert_refused(schedule)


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
def test_parts_of_a_live_model_are_refused_if_it_has_a_tie():
    for tie in "head", "inner":
        own = language_model(tie, seed=hp.get_rank())
        assert_refused(scheduled(cut(own)), steps=1)  # the ranks drew other values
    whole, own = language_model(None), language_model(None)
    assert_trains_alike(scheduled(cut(own)), whole, twins(whole))


@pytest.mark.ranks(2, backends=("torch",))
def test_copies_of_parts_are_warned_of_and_refused():
    for tie in "head", "inner":
        whole = language_model(tie)
        part = copy.deepcopy(cut(whole))
        with contextlib.nullcontext() if hp.get_rank() else pytest.warns(UserWarning, match="are one tied weight"):
            schedule = scheduled(part)
        assert_refused(schedule)


@pytest.mark.ranks(2, backends=("torch",))
def test_a_tie_that_is_frozen_at_first_is_refused_once_it_is_trained():
    whole = language_model()
    whole.head.weight.requires_grad_(False)
    schedule = scheduled(cut(whole))
    whole.head.weight.requires_grad_(True)
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert_refused(schedule)
    assert hp.get_rank() or any("are one tied weight" in str(each.message) for each in seen)


@pytest.mark.ranks(2)
def test_a_head_that_equals_the_embedding_is_refused_unless_it_is_declared_separate():
    part = cut(language_model(seed=7))
    gc.collect()
    ids, labels = toy.tokens(0, 4, 3, "cpu")
    schedule = scheduled(part)
    schedule.eval(ids, target=labels)
    before = hp.full_state_dict(part)
    assert_refused(schedule)
    hp.load_full_state_dict(part, before)
    schedule, whole = scheduled(part, tied_weights={}), language_model(None, seed=7)
    hp.get_platform().memory.write(whole.head.weight, *toy.trainable(whole.embed))
    assert_trains_alike(schedule, whole, twins(whole))


@pytest.mark.ranks(2, backends=("torch",))
@pytest.mark.parametrize("is_found", [False, True])
def test_a_tie_that_the_user_sums_counts_once(is_found):
    import torch.distributed as dist

    kept = language_model(seed=5)
    part = cut(kept)
    if not is_found:
        del kept
        gc.collect()
    schedule, group = scheduled(part), hp.init_device_mesh("cpu", (2,)).get_group()
    whole, tied = language_model(seed=5), (part.b if hp.get_rank() else part.a).weight
    for step in range(3):
        ids, labels = toy.tokens(step, 4, 3, "cpu")
        _, expected = toy.one_process([whole], lambda: toy.summed_loss(whole(ids), labels))  # noqa: B023
        schedule.step(ids, target=labels)
        dist.all_reduce(tied.grad.data, group=group)
        toy.assert_close(tied.grad, expected[id(whole.head.weight)], 1e-4)
        toy.descend(schedule.parameters(), schedule.take_gradients())
        toy.descend(toy.trainable(whole), expected.values())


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
def test_a_model_of_transformers_is_refused_when_it_is_cut_in_place():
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
    assert_refused(scheduled(part))
