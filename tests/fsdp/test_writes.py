"""Writes to a sharded model's weights land where they would in one process, or raise."""

import contextlib
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.platform.common.transfers import finish_checks
from tests.fsdp.twins import *

on_torch = pytest.mark.ranks(1, 3, backends=("torch",), links=("default", "simulated"))


def add_to(weight, amount):
    """Unseen by any version counter."""
    if is_torch():
        weight.data += amount
    else:
        framework().ops.assign(weight, weight + amount)


def rebind(weight, amount):
    if is_torch():
        weight.data = weight.data + amount
    else:
        weight.set_data(weight + amount)


def set_rows(weight, amount):
    with no_grad():
        weight[-2:] = amount[:2]


@pytest.mark.ranks(1, 3, links=(*LINKS, "simulated"))
@pytest.mark.parametrize("scope", ["gathered", "gathered without gradients", "unshard", "none"])
def test_a_write_reaches_the_shards(scope):
    twins = Twins()
    for number, write in enumerate((add_to, rebind, set_rows)):
        write(twins.plain.a.up.weight, change := random((5, 4), number) * 0.1)
        with contextlib.ExitStack() as stack:
            if scope == "unshard":
                twins.sharded.a.unshard()
            elif scope != "none":
                stack.enter_context(hp.gathered(twins.sharded))
            if scope != "gathered":
                stack.enter_context(no_grad())
            write(twins.sharded.a.up.weight, change)
            if number == 1:
                twins.check_weights()
            if scope != "unshard":
                close(twins.sharded(batch(0)), twins.plain(batch(0)))
        twins.train(steps=1)


@pytest.mark.ranks(4, links=LINKS)
@pytest.mark.parametrize("writer", [0, 3])
def test_one_rank_may_write_for_all_inside_gathered(writer, device):
    twins = Twins(mesh=hp.init_device_mesh(device, (2, 2)))
    with no_grad(), hp.gathered(twins.sharded):
        for model in (twins.plain, twins.sharded)[: 1 + (hp.get_rank() == writer)]:
            add_to(model.b.up.weight, random((7, 4), 1))
            weight = parameters_of(model)["a.up.weight"]
            weight[-1] = weight.mean(0)
    twins.train()


@pytest.mark.ranks(2, links=LINKS)
def test_writes_and_steps_inside_gathered_keep_their_order():
    twins = Twins()
    with hp.gathered(twins.sharded):
        for _ in range(2):
            for model in (twins.plain, twins.sharded):
                with no_grad():
                    add_to(model.a.up.weight, 0.25)
            twins.train(steps=1)
        with no_grad():
            add_to(twins.sharded.a.up.weight, 1.0)
        hp.load_full_state_dict(twins.sharded, hp.full_state_dict(twins.plain))
    twins.train()


@pytest.mark.ranks(2)
def test_a_write_in_a_narrower_dtype_spares_the_other_elements():
    twins = Twins(mp_policy=hp.MixedPrecisionPolicy("float16"))
    before, change = values(twins.plain.a.up.weight), tensor(np.full((5, 4), 0.01), "float16")
    with no_grad(), warnings.catch_warnings(action="error"), hp.gathered(twins.sharded):
        add_to(twins.sharded.a.up.weight, change)
        add_to(twins.sharded.a.up.weight, -change)
    close(hp.full_tensor(twins.sharded.a.up.weight), before, tolerance=0)
    with no_grad(), pytest.warns(UserWarning, match="rounded"), hp.gathered(twins.sharded):
        twins.sharded.a.up.weight[:, 0] = 2.0
    before[:, 0] = 2
    close(hp.full_tensor(twins.sharded.a.up.weight), before, tolerance=0)


@pytest.mark.ranks(2, links=("stand-in", "simulated"))
def test_a_hidden_write_by_a_forward_is_refused(platform):
    def forward(self, x):
        platform.memory.write(platform.memory.alias(self.up.weight).data, tensor([1.0]))
        return self.up(x)

    twins = Twins(lambda: net(forward, up=linear()), ())
    with pytest.raises(RuntimeError, match=r"'up.weight' .* was changed in place"):
        gradients(twins.sharded, lambda model: energy(model(batch(0))))
        finish_checks()


@pytest.mark.ranks(2)
def test_values_of_the_shards_shape_that_repeat_are_refused():
    twins = Twins()
    weight, write = twins.sharded.b.up.weight, "copy_" if is_torch() else "set_data"
    with no_grad():
        getattr(weight, write)(random(weight.shape, 0))
        with pytest.raises(RuntimeError, match=r"'up.weight' of 'b' repeats its rows.*whole shape, \(7, 4\)"):
            twins.sharded(batch(0))
        hp.barrier()
        for other, own in ((twins.sharded.a.up.weight, hp.get_rank()), (twins.sharded.a.down.weight, None)):
            getattr(other, write)(tensor(np.ones(other.shape)) if own is None else random(other.shape, own))
        twins.sharded(batch(0))


@pytest.mark.ranks(2)
def test_data_of_another_shape_is_refused_at_once():
    twins = Twins()
    with pytest.raises(RuntimeError, match=r"shape \(5, 4\) was given data of shape \(6, 4\).*before it is sharded"):
        twins.sharded.a.up.weight.data = random((6, 4), 0)
    twins.train()


def draw(model):
    torch = framework()
    for p in model.parameters():
        p.data.normal_()
        p.data += torch.randn_like(p) * 0.1
    torch.nn.init.xavier_uniform_(model.b.up.weight)
    model.b.up.weight.data[-2:] = model.b.up.weight.data[:-2].mean(0)
    first, last = model.a.up.weight.data[0], model.a.up.weight.data[-1]
    first.zero_(), last.mul_(2)


def normalise_and_prune(model):
    for p in (model.a.up.weight, model.b.down.weight):
        p.data = p.data / p.data.norm(dim=1, keepdim=True)
        p.data[p.abs() < 0.2] = 0


def perturb_as_a_vector(model):
    utils = framework().nn.utils
    vector = utils.parameters_to_vector(model.parameters())
    utils.vector_to_parameters(vector * framework().linspace(0.5, 1, len(vector)).to(vector), model.parameters())


def flatten_by_hand(model):
    flat, at = framework().cat([p.data.view(-1) for p in model.parameters()]), 0
    flat.div_(flat.norm())
    for p in model.parameters():
        p.data.copy_(flat[at : at + p.numel()].view(p.shape))
        at += p.numel()


def index_by_sizes(model):
    bias, weight = model.b.up.bias, model.a.up.weight
    bias.data[bias.size(0) // 4 : bias.size(0) // 2].fill_(1)
    weight[weight.shape[0] - 1] = 0
    weight.data[:] = weight.data * 0.5
    buffer = weight.new_zeros(40)
    buffer[1 : 1 + weight.numel()] = weight.view(-1)
    weight.copy_(2 * buffer[1 : 1 + weight.numel()].view(weight.shape))


def average_with_a_copy(model):
    for p in model.parameters():
        average = p.detach().clone()
        average.mul_(0.5).add_(p.sign(), alpha=0.1)
        p.copy_(average)


@on_torch
@pytest.mark.parametrize(
    "change", [draw, normalise_and_prune, perturb_as_a_vector, flatten_by_hand, index_by_sizes, average_with_a_copy]
)
def test_habits_on_bare_parameters(change):
    twins = Twins().train(steps=1)
    for model in (twins.plain, twins.sharded):
        framework().manual_seed(0)
        with no_grad():
            change(model)
    twins.train(steps=1)


@pytest.mark.ranks(3, links=("default", "simulated"))
def test_a_hook_from_after_sharding_sees_the_whole_gradient():
    def freeze_rows(grad):
        kept = grad.clone() if is_torch() else grad.copy()
        kept[:3] = 0.0
        return kept

    twins = Twins()
    for model in (twins.plain, twins.sharded):
        model.a.up.weight.register_hook(freeze_rows)
        model.b.up.weight.register_hook(lambda grad: grad * random((7, 4), 0) / (1 + grad.max()))
        model.head.bias.register_hook(lambda grad: None)
    twins.train()


@on_torch
def test_a_plain_tensor_that_a_gradient_is_added_to_stays_plain():
    torch, twins = framework(), Twins()
    gradients(twins.sharded, lambda model: energy(model(batch(0))))
    grad = twins.sharded.a.up.weight.grad
    assert type(torch.zeros(grad.shape, device=grad.device).add_(grad)) is torch.Tensor


@on_torch
def test_a_penalty_may_use_whole_norms():
    twins = Twins()
    twins.sharded.set_allow_shard_gradients(True)
    twins.train(lambda model, x, rank: energy(model(x)) + sum(p.norm() for p in model.parameters()) * 0.1)


@pytest.mark.ranks(2, fresh=True)
def test_a_whole_operation_on_one_rank_is_named():
    weight = Twins().sharded.a.up.weight
    with pytest.raises(hp.RankDivergenceError, match="for `sum`, which all ranks must call"):
        if hp.get_rank() == 0:
            weight.sum()
        hp.barrier()
        hp.full_tensor(weight)


@pytest.mark.ranks(2, backends=("torch",))
def test_resizing_embeddings_is_refused_before_anything_changes():
    import torch
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, **sizes)), torch.arange(9)[None]
    expected = model(ids).logits
    hp.fully_shard(model).resize_token_embeddings(10)
    for size in (5, 12):
        with pytest.raises(RuntimeError, match="before it is sharded"):
            model.resize_token_embeddings(size, mean_resizing=False)
    assert model.config.vocab_size == 10
    close(model(ids).logits, expected)


@pytest.mark.ranks(3)
def test_an_index_from_the_shape_is_one_into_the_whole():
    twins = Twins()
    for weight in (twins.plain.b.up.weight, twins.sharded.b.up.weight):
        with no_grad():
            weight[weight.shape[0] // 2 : -1 + weight.shape[0]] = 3.0
    twins.check_weights()
