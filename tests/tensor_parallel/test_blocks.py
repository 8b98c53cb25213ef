"""The first call of each kind of block is compared with its unsplit self, and random ops in it draw apart."""

import copy
import time
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import ColwiseParallel, Replicate, RowwiseParallel, Shard
from tests import simulator
from tests.tensor_parallel import native
from tests.tensor_parallel.compare import (
    assert_near,
    assert_replicas_are_bit_equal,
    assert_trains_alike,
    parameters,
    randomize,
    sgd_step,
    to_numpy,
)
from tests.tensor_parallel.test_styles import draw, line

WIDTH, HEADS = 8, 4
PLAIN = {"**.up": ColwiseParallel(), "**.down": RowwiseParallel()}


def block(device, between, inner=WIDTH, outer=WIDTH, **members):
    layers = {"up": native.linear(WIDTH, inner), "down": native.linear(outer, WIDTH)}
    net = native.module(lambda self, x: self.down(between(self, self.up(x))), **layers, **members)
    return native.placed(randomize(net), device)


def gate_of_halves(self, x):
    ops = hp.get_platform().ops
    return ops.swiglu(*ops.split(x, [x.shape[-1] // 2] * 2, x.ndim - 1))


def attention(shape_of):
    """From one projection that goes head by head, with a query, a key and a value of width 2 for each."""

    def between(self, x):
        ops = hp.get_platform().ops
        heads = ops.transpose(x.reshape(shape_of(self, x)), 1, 2)
        query, key, value = ops.split(heads, [heads.shape[3] // 3] * 3, 3)
        mixed = ops.matmul(ops.softmax(ops.matmul(query, key, True), -1), value)
        return ops.transpose(mixed, 1, 2).reshape((*x.shape[:2], -1))

    return between


FREE_HEADS = attention(lambda self, x: (*x.shape[:2], -1, 6))
FREE_TOKENS = attention(lambda self, x: (x.shape[0], -1, self.heads, 3 * self.size))
FREE_SIZE = attention(lambda self, x: (*x.shape[:2], self.heads, -1))
NOTHING_FREE = attention(lambda self, x: (*x.shape[:2], self.heads, 3 * self.size))


def attending(device, between):
    return block(device, between, 3 * WIDTH, heads=HEADS, size=2)


def losses(device, *nets):
    return [lambda step, net=net: (net(draw(device, step, 2, 6, WIDTH)) ** 2).mean() for net in nets]


@pytest.mark.ranks(2, links=("default", "simulated"))
def test_a_block_that_takes_its_features_for_all_is_refused_whatever_its_values(platform, device):
    mesh, zeros = line(device), platform.memory.zeros((2, 6, WIDTH), "float32", device)
    gain = platform.modules.new_parameter(draw(device, 0, 1))
    for cause, net in [
        ("fused projection", block(device, gate_of_halves, 2 * WIDTH)),
        ("fused projection", block(device, lambda self, x: gate_of_halves(self, x) * self.gain, 16, gain=gain)),
        ("softmax over the features", block(device, lambda self, x: platform.ops.softmax(x, -1))),
        ("other values reach 'down'.* fixed head count", attending(device, FREE_TOKENS)),
        ("other values reach 'down'.* fixed head count", attending(device, FREE_SIZE)),
        ("runs unsplit, but fails.* fixed head count", attending(device, NOTHING_FREE)),
    ]:
        for parameter in parameters(net).values():
            platform.memory.write(parameter, platform.memory.alias(parameter) * 0)
        model = hp.parallelize_module(native.module(lambda self, x: self.mlp(x), mlp=net), mesh, PLAIN)
        for _ in range(2):
            with pytest.raises(ValueError, match=rf"'mlp' \(Net\).*{cause}"):
                model(zeros)
    hp.parallelize_module(block(device, gate_of_halves, 2 * WIDTH), mesh, PLAIN, check=False)(zeros)

    def mixing_tokens(self, x):
        heads = platform.ops.transpose(x.reshape((*x.shape[:2], 2, -1)), 1, 2)
        mixed = platform.ops.matmul(platform.ops.softmax(platform.ops.matmul(heads, heads, True), -1), heads)
        return platform.ops.transpose(mixed, 1, 2).reshape(x.shape)

    model = hp.parallelize_module(block(device, mixing_tokens), mesh, PLAIN)
    model(zeros[:, :1])  # one token attends to itself alone, however its heads are cut
    with pytest.raises(ValueError, match="fixed head count"):
        model(zeros)

    net = block(device, gate_of_halves, 2 * WIDTH)  # no plan has seen this block as a whole
    hp.parallelize_module(net.up, mesh, ColwiseParallel())
    hp.parallelize_module(net.down, mesh, RowwiseParallel())
    with pytest.raises(ValueError, match="fused projection"):
        net(zeros)

    model = hp.parallelize_module(block(device, lambda self, x: x), mesh, PLAIN)
    model(zeros)
    adapter = native.placed(native.linear(WIDTH, WIDTH), device)
    model.up = native.module(lambda self, x: self.base(x) + self.adapter(x), base=model.up, adapter=adapter)
    with pytest.raises(ValueError, match=r"'up\.adapter\.weight'.* came after the plan"):
        model(zeros)

    gather = hp.PrepareModuleOutput(output_layouts=Shard(-1), desired_output_layouts=Replicate())
    net = native.module(lambda self, x: gate_of_halves(self, self.up(x)), up=native.linear(WIDTH, 12))
    with pytest.raises(ValueError, match="fused projection"):
        hp.parallelize_module(native.placed(net, device), mesh, {"up": ColwiseParallel(), "": gather})(zeros)


@pytest.mark.ranks(2, 3, links=("default", "simulated"))
def test_a_block_whose_output_or_side_output_is_a_rank_s_own_is_refused(platform, device):
    mesh, x, ops = line(device), draw(device, 0, 2, 6, WIDTH), platform.ops

    def run(finish, **options):
        def forward(self, x, notes):
            hidden = self.up(x)
            output = self.down(drop(hidden) if self.drops else hidden)
            return output if (result := finish(self, hidden, output, notes)) is None else result

        layers = {key: native.linear(WIDTH, WIDTH) for key in ("up", "down", "head")}
        net = native.module(forward, drops=options.pop("drops", False), **layers)
        net.register_buffer("level", platform.memory.zeros((), "float32", "cpu"))
        plan = {**PLAIN, "head": ColwiseParallel(output_layouts=Replicate())}
        return hp.parallelize_module(native.placed(randomize(net), device), mesh, plan, **options)(x, {"losses": []})

    def keep(self, hidden, output, notes):
        self.aux = (hidden * hidden).mean()

    for name, finish in [
        ("its output differs", lambda self, h, y, notes: y + (h * h).mean()),
        ("its output differs", lambda self, h, y, notes: y + 1e-4 * (h * h).mean()),
        ("its output differs", lambda self, h, y, notes: y / h.shape[-1]),
        (r"its output at \[1\]", lambda self, h, y, notes: (y, h[..., -1])),
        (r"its output at \['scores'\]", lambda self, h, y, notes: {"y": y, "scores": ops.softmax(h, -1)}),
        ("the input of 'head'", lambda self, h, y, notes: self.head(y * (h * h).mean())),
        ("its attribute 'aux'", keep),
        ("its attribute 'level'", lambda self, h, y, notes: platform.memory.write(self.level, (h * h).mean())),
        (r"its argument 1 at \['losses'\]\[0\]", lambda self, h, y, notes: notes["losses"].append(h.sum())),
    ]:
        with pytest.raises(ValueError, match=f"{name}.* features of 'up'"):
            run(finish)
    with pytest.raises(ValueError, match="its attribute 'aux'"):
        run(lambda self, *rest: keep(self, *rest) if self.training else None, drops=True)
    with pytest.warns(UserWarning, match="its attribute 'logged'"):
        run(lambda self, h, y, notes: setattr(self, "logged", float(to_numpy((h * h).mean()))))

    def right(self, h, y, notes):
        self.features, self.started = ops.transpose(h * h, 1, 2).reshape((-1, 6)), time.perf_counter()
        notes["losses"].append(platform.differentiable_all_reduce(h.sum(), mesh.get_group()))
        return y, h, (y * y).mean()

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run(right)
        run(right, drops=True)
        run(lambda self, h, y, notes: (drop(h), drop(y)))
        run(keep, check=False)


@pytest.mark.ranks(1, 2)
def test_right_blocks_train_as_in_one_process(platform, device, size):
    mesh = line(device)

    def renamed(net):
        net.qkv = net.up
        return net

    def normed(mesh):
        def between(self, x):
            squares = platform.ops.sum(x * x, -1, keepdim=True)
            return x / ((platform.differentiable_all_reduce(squares, mesh.get_group()) if mesh else squares) + 1)

        return block(device, between)

    pairs = [
        (normed(None), hp.parallelize_module(normed(mesh), mesh, PLAIN)),
        (attending(device, FREE_HEADS), renamed(attending(device, FREE_HEADS))),
    ]
    hp.parallelize_module(pairs[1][1], mesh, {"qkv": ColwiseParallel(), "down": RowwiseParallel()})
    for between in (FREE_TOKENS, FREE_SIZE, NOTHING_FREE):  # their head count is divided, after the plan or before it
        after, before = hp.parallelize_module(attending(device, between), mesh, PLAIN), attending(device, between)
        after.heads = before.heads = HEADS // size
        hp.parallelize_module(before, mesh, {"up": ColwiseParallel(heads=HEADS), "down": RowwiseParallel()})
        pairs += [(attending(device, between), after), (attending(device, between), before)]
    for reference, model in pairs:
        assert_trains_alike(reference, model, *losses(device, reference, model))


@pytest.mark.ranks(4, links=("default", "simulated"))
def test_deferred_sharded_and_recomputed_blocks_are_compared_once_and_keep_no_trace(platform, device):
    mesh, calls = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp")), []

    def forward(self, x, cache):
        calls.append(None)
        self.count += 1
        cache.append(x)
        return x + self.down(self.between(self, self.up(x)))

    def both(self, x):
        cache = []
        x = self.layers[1](self.layers[0](x, cache), cache)
        assert len(cache) == 2
        return x

    def build(between, inner):
        layers = [native.module(forward, up=native.linear(WIDTH, inner), down=native.linear(WIDTH, WIDTH))]
        layers.append(copy.deepcopy(layers[0]))
        for number, layer in enumerate(layers):
            layer.number, layer.count, layer.between = number, 0, between
        return native.module(both, layers=hp.nn.LayerList(layers))

    def filled(net):
        return hp.materialize(net, device=device, init=lambda name, shape: to_numpy(draw("cpu", len(name), *shape)) / 3)

    def spread(between, inner):
        with hp.init_empty_weights():
            net = build(between, inner)
        plan = {"**.up": ColwiseParallel(input_layouts=Shard(1)), "**.down": RowwiseParallel(output_layouts=Shard(1))}
        plan[""] = [
            hp.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
            hp.PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate()),
        ]
        hp.parallelize_module(net, mesh["tp"], plan)
        hp.checkpoint_wrapper(net.layers[0])
        for module in (*[layer.up for layer in net.layers], *net.layers, net):
            hp.fully_shard(module, mesh=mesh["dp"])
        return filled(net)

    model, hooked, x = spread(FREE_HEADS, 3 * WIDTH), [], draw(device, 0, 2, 5, WIDTH)
    with hp.init_empty_weights():
        reference = build(FREE_HEADS, 3 * WIDTH)
    _, expected = sgd_step(filled(reference), lambda: (reference(x) ** 2).mean(), 0)
    model.layers[0].down.register_forward_hook(lambda *_: hooked.append(None))
    state, leaves = platform.device.rng_state(), parameters(model)
    calls.clear()

    def loss():
        output = model(x)
        assert (len(calls), len(hooked), [layer.count for layer in model.layers]) == (2 + 2, 1, [1, 1])
        return (output**2).mean()

    _, grads = platform.autograd.value_and_grad(loss, list(leaves.values()))
    assert platform.device.rng_state() == state
    for (name, leaf), grad in zip(leaves.items(), grads):
        assert_near(to_numpy(hp.full_grad(leaf, grad)), expected[name], name)
    with pytest.raises(ValueError, match=r"'layers\.0'.*fused projection"):
        spread(gate_of_halves, 2 * WIDTH)(x)


def drop(x):
    if native.is_torch():
        return native.nn().functional.dropout(x, 0.5)
    from mindspore import ops

    return ops.dropout(x, 0.5)


def noise(x):
    if native.is_torch():
        return x * x.new_empty(x.shape).uniform_().round()
    from mindspore import ops

    return x * ops.rand(x.shape).round()


def masks_of(tensor, mesh):
    own = hp.get_platform().memory.alias(tensor)
    return to_numpy(hp.DTensor.from_local(own.reshape((1, -1)), mesh, [Shard(0)]).full_tensor()) == 0


@pytest.mark.ranks(2, links=("default", "simulated"))
@pytest.mark.parametrize("random", [drop, noise])
def test_random_ops_draw_apart_inside_a_region_and_alike_outside(platform, device, random):
    mesh, seen, x = line(device), {}, draw(device, 0, 2, 12, WIDTH)

    def forward(self, x):
        inner = seen["inside"] = random(self.up(x))
        outer = seen["outside"] = random(self.down(inner))
        return outer * self.gain

    def build(forward=forward):
        layers = {"up": native.linear(WIDTH, WIDTH), "down": native.linear(WIDTH, WIDTH)}
        net = native.module(forward, gain=platform.modules.new_parameter(draw(device, 0, WIDTH)), **layers)
        return hp.parallelize_module(native.placed(randomize(net), device), mesh, PLAIN)

    def loss(model):
        value = (model(x) ** 2).mean()
        seen["first"] = seen["inside"], seen["outside"]  # a recompute overwrites those
        return value

    for model in (build(), hp.checkpoint_wrapper(build())):
        platform.device.manual_seed(3)
        steps = []
        for _ in range(3):
            sgd_step(model, lambda net=model: loss(net), 0.1)
            inside, outside = (masks_of(seen[key], mesh) for key in ("inside", "outside"))
            assert all(map(np.array_equal, (inside, outside), [masks_of(each, mesh) for each in seen["first"]]))
            assert 0.25 < (inside[0] != inside[1]).mean() < 0.75 and (outside[0] == outside[1]).all()
            steps += [inside.tobytes(), outside.tobytes()]
        assert len(set(steps)) == 6
        assert_replicas_are_bit_equal(model)
        if native.is_torch() and device != "cpu":
            assert not simulator.measure(lambda net=model: loss(net).backward()).syncs

    def by_token(self, x):
        inner = self.up(x)
        seen["inside"] = inner * random(x[..., :1] * 0 + 1)
        return self.down(seen["inside"])

    def beside(self, x):
        inner, seen["outside"] = self.up(x), random(x)
        return self.down(inner) + seen["outside"]

    for shared, key in ((by_token, "inside"), (beside, "outside")):
        build(shared)(x)
        first, second = masks_of(seen[key], mesh)
        assert first.any() and (first == second).all()

    def by_hand(self, x):
        inner = self.up(x)
        own = self.generator.integers(2, size=tuple(inner.shape)).astype("f")
        return self.down(inner * platform.memory.from_numpy(own, device))

    model, twin = build(by_hand), np.random.default_rng(hp.get_rank())
    model.generator = copy.deepcopy(twin)
    model(x)  # a generator for each rank, which only the real call moves on
    twin.integers(2, size=(2, 12, WIDTH // 2))
    assert model.generator.random() == twin.random()

    def mixed(self, x):
        inner, outer = random(self.up(x)), random(x)
        return self.down(inner) + outer

    with pytest.raises(ValueError, match="After 'up', this Net draws random numbers"):
        build(mixed)(x)
    with pytest.raises(ValueError, match="fused projection"):
        hp.parallelize_module(block(device, lambda self, x: random(gate_of_halves(self, x)), 16), mesh, PLAIN)(x)


@pytest.mark.ranks(2, backends=("torch",))
def test_torch_s_checkpoint_repeats_the_masks_wherever_it_starts_and_ends(device):
    import torch
    from torch.utils.checkpoint import checkpoint

    def forward(self, x):
        steps = [self.up, drop, torch.tanh, drop, self.down, drop, torch.tanh]

        def run(first, last, x):
            for step in steps[first:last]:
                x = step(x)
            return x

        first, last = self.span
        return run(last, None, checkpoint(run, first, last, run(0, first, x), use_reentrant=False))

    results, x = [], draw(device, 0, 2, 6, WIDTH)
    for span in ((0, 0), (0, 7), (0, 3), (2, 7), (1, 4)):
        layers = [native.module(forward, up=native.linear(8, 8), down=native.linear(8, 8), span=span) for _ in range(2)]
        model = hp.parallelize_module(randomize(torch.nn.Sequential(*layers)).to(device), line(device), PLAIN)
        torch.manual_seed(0)
        results.append([sgd_step(model, lambda net=model: net(x).sum(), 0.1)[1] for _ in range(2)][-1])
        for name, grad in results[0].items():
            assert_near(results[-1][name], grad, f"{name} with a checkpoint of {span}")


@pytest.mark.ranks(2, backends=("torch",))
def test_transformers_models_work_or_are_refused(device):
    import torch
    import transformers

    def build(kind, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, **sizes, **settings)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    def plan(columns, rows):
        return {f"**.{key}": ColwiseParallel() for key in columns} | {f"**.{key}": RowwiseParallel() for key in rows}

    mesh, ids = line(device), torch.arange(3, 19).reshape(2, 8)
    opt = build("opt", ffn_dim=32, word_embed_proj_dim=32), plan(["[qkv]_proj", "fc1"], ["out_proj", "fc2"])
    for cause, (model, styles) in [
        ("OPTAttention.*fixed head count", copy.deepcopy(opt)),
        ("Phi3Attention.*fused projection", (build("phi3"), plan(["qkv_proj"], ["o_proj"]))),
        ("Phi3MLP.*fused projection", (build("phi3").bfloat16(), plan(["gate_up_proj"], ["down_proj"]))),
    ]:
        with pytest.raises(ValueError, match=cause):
            hp.parallelize_module(model, mesh, styles)(ids)

    llama = plan(["[qkv]_proj", "gate_proj", "up_proj"], ["o_proj", "down_proj"])
    for model, styles in [
        opt,
        (build("gpt_neox"), plan(["query_key_value", "dense_h_to_4h"], ["dense", "dense_4h_to_h"])),
        (build("llama", num_key_value_heads=1, attention_dropout=0.5), llama),
    ]:
        expected = model.generate(ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits
        for module in model.modules():
            if type(module).__name__ == "OPTAttention":
                module.num_heads //= 2
        hp.parallelize_module(model, mesh, styles)
        found = model.generate(ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits
        torch.testing.assert_close(found, expected)

    seen = []
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.autocast(device, torch.bfloat16):
        model.train()(ids.repeat(8, 1), labels=ids.repeat(8, 1)).loss.backward()
    first, second = masks_of(seen[0][:, 0], mesh)  # the first token has a single score to drop
    assert len(seen) == 1 and np.any(first != second)


@pytest.mark.ranks(2, backends=("torch",))
def test_a_plan_works_in_inference_mode_and_the_model_may_train_afterwards(device):
    import torch

    reference, model, x = attending(device, FREE_HEADS), attending(device, FREE_HEADS), draw(device, 0, 2, 6, WIDTH)
    with torch.inference_mode():
        for net in (model, attending(device, FREE_HEADS)):
            assert_near(to_numpy(hp.parallelize_module(net, line(device), PLAIN)(x)), to_numpy(reference(x)), "output")
    assert_trains_alike(reference, model, *losses(device, reference, model))
