"""Each mode against attention on the whole sequence."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.context_parallel.style import MODES
from hyper_parallel.context_parallel.tokens import Arrangement
from hyper_parallel.nn import AttentionCore, AttentionMask, attention_plan
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import assert_near, to_numpy
from tests.tensor_parallel.test_styles import draw, line


def assert_attends_alike(reference, core, mesh, balanced=False, length=11, dim=2, kv_heads=2, whole=(), own=()):
    platform, device = hp.get_platform(), mesh.device_type
    shapes = [(2, heads, length, width) for heads, width in ((6, 4), (kv_heads, 4), (kv_heads, 3), (6, 3))]
    *wholes, weights = (platform.ops.transpose(draw(device, i, *shape), dim, 2) for i, shape in enumerate(shapes))

    def cut(tensor):
        return hp.shard_sequence(tensor, mesh, dim, balanced=balanced)

    def run(module, inputs, weights, others):
        leaves, outputs = [platform.modules.new_parameter(platform.memory.copy(x)) for x in inputs], []

        def loss():
            outputs.append(module(*leaves, *others))
            return (outputs[0] * weights).sum()

        grads = platform.autograd.value_and_grad(loss, leaves)[1]
        return [platform.memory.alias(outputs[0]), *grads]

    expected, actual = run(reference, wholes, weights, whole), run(core, map(cut, wholes), cut(weights), own)
    for name, part, value in zip(
        ("output", "query's gradient", "key's gradient", "value's gradient"), actual, expected
    ):
        assert_near(to_numpy(hp.gather_sequence(part, mesh, dim, balanced=balanced)), to_numpy(value), name, floor=1e-6)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("mode", MODES)
def test_every_mask_gives_the_result_of_one_process(platform, device, mode):
    mesh = line(device)
    documents = np.array([[0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2], [0] * 9 + [1] * 2])
    padding = np.array([[True] * 4 + [False] * 7, [False] * 8 + [True] * 3])  # the first queries see nothing
    tokens = {"document_ids": documents, "padding": padding}
    cases = [
        ({}, []),
        ({"causal": False}, []),
        ({"window": 3}, []),
        ({"causal": False, "window": 2}, ["padding"]),
        ({}, ["document_ids"]),
        ({"window": 6}, ["document_ids", "padding"]),
    ]
    for number, (rules, names) in enumerate(cases):
        for balanced in (False, True):
            core = hp.parallelize_module(AttentionCore(), mesh, hp.ContextParallel(mode, balanced_inputs=balanced))
            whole = {name: platform.memory.from_numpy(tokens[name], device) for name in names}
            own = {name: hp.shard_sequence(tensor, mesh, balanced=balanced) for name, tensor in whole.items()}
            masks = {"whole": [AttentionMask(**rules, **whole)], "own": [AttentionMask(**rules, **own)]}
            with mock.patch.object(attention_plan, "TILE", 3) if balanced else contextlib.nullcontext():
                assert_attends_alike(AttentionCore(), core, mesh, balanced, kv_heads=(2, 3, 6)[number % 3], **masks)
    assert_attends_alike(AttentionCore(), core, mesh, True, length=max(2, mesh.size()))


@pytest.mark.ranks(1, 3, links=("default", "simulated-cuda"))
@pytest.mark.parametrize("mode", MODES)
def test_document_lengths_give_what_document_ids_do(platform, device, mode):
    mesh, lengths = line(device), [[3, 5, 1], [9]]
    ids = platform.memory.from_numpy(np.array([[0, 0, 0, 1, 1, 1, 1, 1, 2, 3, 3], [0] * 9 + [1] * 2]), device)
    for balanced, rules in (False, {}), (True, {"window": 3}), (True, {"causal": False}):
        core = hp.parallelize_module(AttentionCore(), mesh, hp.ContextParallel(mode, balanced_inputs=balanced))
        dense, packed = AttentionMask(**rules, document_ids=ids), AttentionMask(**rules, document_lengths=lengths)
        with mock.patch.object(attention_plan, "TILE", 3):
            assert_attends_alike(AttentionCore(), core, mesh, balanced, whole=[dense], own=[packed])
    np.testing.assert_array_equal(*(to_numpy(mask.dense(11, device)) for mask in (dense, packed)))
    for wrong in [[3]], [[3, 9], []], [[0], [1]]:
        with pytest.raises(ValueError, match="document_lengths needs a list for each of the 2 rows"):
            assert_attends_alike(AttentionCore(), core, mesh, True, own=[AttentionMask(document_lengths=wrong)])


def own_core(window=None, causal=True, scale=None, dim=2, after=lambda output: output):
    def forward(self, query, key, value, mask=None):
        platform = hp.get_platform()
        query, key, value = (platform.ops.transpose(tensor, dim, 2) for tensor in (query, key, value))
        if mask is None:
            mask = AttentionMask(window=window).dense(key.shape[2], platform.memory.device_of(key))
        return platform.ops.transpose(after(platform.ops.attention(query, key, value, mask, causal, scale)), dim, 2)

    return native.module(forward)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", MODES)
def test_a_user_s_own_core_keeps_its_rules_or_is_refused(platform, device, mode):
    mesh = line(device)

    def check(told=None, masks=(), **rules):
        dim = rules.get("dim", 2)
        core = hp.parallelize_module(own_core(**rules), mesh, hp.ContextParallel(mode, sequence_dim=dim, **told or {}))
        assert_attends_alike(own_core(**rules), core, mesh, dim=dim, whole=masks, own=masks)

    def refused(message, unless=""):
        return contextlib.nullcontext() if mode == unless else pytest.raises(ValueError, match=message)

    check()
    check(causal=False, dim=1)
    check({"window": 4, "scale": 0.3}, window=4, scale=0.3)
    with refused("would drop its mask", unless="ulysses"):
        check(window=4)
    with refused("Only mode 'ulysses' takes one", unless="ulysses"):
        check(masks=[draw(device, 9, 2, 1, 11, 11) > 0])
    with refused("constant mask over all 11 tokens"):
        check(masks=[draw(device, 9, 1, 1, 1, 1) > -9])
    dropout = native.dropout(0.3) if native.is_torch() else native.dropout(0.3).set_train()
    with refused("dropout"):
        check(after=dropout)
    with refused("dropout|Only mode 'ulysses'"):
        check(after=dropout, masks=[draw(device, 9, 2, 1, 11, 11) > 0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
def test_what_ordinary_inputs_do_not_show_is_refused_too(platform, device, mode):
    mesh, x = line(device), draw(device, 0, 1, 2, 4, 4)

    def capped(self, query, key, value):
        scores = ((query @ key.swapaxes(2, 3)) / 2).clamp(-20, 20).exp()
        return scores / scores.sum(-1).unsqueeze(-1) @ value

    def run(core):
        return hp.parallelize_module(core, mesh, hp.ContextParallel(mode))(x, x, x)

    with contextlib.nullcontext() if mode == "ulysses" else pytest.raises(ValueError, match="caps or clamps"):
        run(native.module(capped))
    for core in (own_core(causal=False, dim=1), own_core(after=lambda output: output - output.mean(1).unsqueeze(1))):
        with pytest.raises(ValueError, match="Check sequence_dim" if mode == "ulysses" else "plain attention"):
            run(core)


@pytest.mark.ranks(2)
def test_misuse_is_refused_by_name(platform, device):
    mesh = line(device)
    query = draw(device, 0, 1, 3, 4, 2)

    def core(*args, **options):
        return hp.parallelize_module(AttentionCore(), mesh, hp.ContextParallel(*args, **options))

    whole = AttentionMask(document_ids=platform.memory.zeros((1, 8), "int64", device))
    uneven = draw(device, 0, 1, 3, 2 + 4 * hp.get_rank(), 2)
    for error, message, action in [
        (ValueError, "not 'rings'", lambda: core("rings")),
        (ValueError, "3 query heads .* do not divide among 2", lambda: core(heads=3)),
        (ValueError, "3 query heads .* do not divide among 2", lambda: core()(query, query, query)),
        (ValueError, "Cut it with shard_sequence", lambda: core("ring")(query, query, query, whole)),
        (ValueError, "hold .2, 6. tokens", lambda: core("ring", balanced_inputs=True)(uneven, uneven, uneven)),
        (ValueError, "key-value cache", lambda: core("ring")(query[:, :, :1], query, query)),
        (ValueError, "too short", lambda: hp.shard_sequence(query, mesh, 0)),
        (TypeError, "has parameters", lambda: hp.parallelize_module(native.linear(2, 2), mesh, hp.ContextParallel())),
        (ValueError, "already has", lambda: hp.parallelize_module(core(), mesh, hp.ContextParallel())),
    ]:
        with pytest.raises(error, match=message):
            action()


@pytest.mark.ranks(1, 2, 4)
def test_what_ring_attention_keeps_falls_with_the_group_size(platform, device):
    mesh, sizes = line(device), []
    core = hp.parallelize_module(AttentionCore(), mesh, hp.ContextParallel("ring"))
    leaf = platform.modules.new_parameter(hp.shard_sequence(draw(device, 0, 1, 2, 64, 4), mesh, 2))

    def loss():
        with platform.autograd.swap_saved(lambda tensor: sizes.append(np.prod(tensor.shape))):
            output = core(leaf, leaf, leaf)
        return output.sum()

    platform.autograd.value_and_grad(loss, [leaf])
    # Queries, keys, values, the output and one number a query; MindSpore also saves the inputs of `cat`.
    assert 2 * 64 * (4 * 4 + 1) <= sum(sizes) * mesh.size() <= 2 * 64 * (6 * 4 + 1)


def test_arrangements_hold_each_token_once_and_balance_causal_work():
    random = np.random.default_rng(0)
    for _ in range(300):
        size = int(random.integers(1, 9))
        length = int(random.integers(size, 70))
        for balanced in (False, True):
            held = Arrangement.of(length, size, balanced)
            assert sorted(held.order) == list(range(length)) and all(held.slots)
        even = Arrangement.of(2 * size * length, size, True)
        assert len({int(even.positions(index).sum()) for index in range(size)}) == 1
