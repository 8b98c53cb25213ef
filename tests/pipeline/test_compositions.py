"""A pipelined Llama with the other features, against one process."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, LlamaConfig
from hyper_parallel.models.llama_plan import context_parallel_plan, tensor_parallel_plan
from hyper_parallel.platform.common.collectives import even_ranges
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.runtime.process_group import current_world
from tests.pipeline import toy

CONFIG = LlamaConfig(
    vocab_size=toy.VOCAB,
    hidden_size=8,
    intermediate_size=7,
    num_hidden_layers=3,
    num_attention_heads=2,
    tie_word_embeddings=True,
    initializer_range=0.3,
)
LENGTH = 5


def named(*modules):
    return {name: p for each in modules for name, p in named_parameters(hp.get_platform().modules, each)}


def llama(device, prepare=None, **options):
    with hp.init_empty_weights():
        model = Llama(CONFIG, **options)
    if prepare:
        prepare(model)
    hp.materialize(model, device=device)
    return model


def pipelined(mesh, name, prepare=None, loss_fn=toy.summed_loss, seed=0):
    count, stages = mesh.size() * (2 if name == "interleaved" else 1), []
    for index in range(mesh.get_local_rank(), count, mesh.size()):
        first, last = index == 0, index == count - 1
        layers = even_ranges(CONFIG.num_hidden_layers, count)[index]
        part = llama(mesh.device_type, prepare, seed=seed, layers=layers, first=first, last=last)
        tied = {"embedding": "model.embed_tokens.weight"} if first or last else None
        stages.append(hp.PipelineStage(part, index, count, group=mesh, tied_weights=tied))
    return toy.SCHEDULES[name](stages, 2, loss_fn, scale_grads=False)


def sharder(mesh, **options):
    def shard(model):
        for module in (*model.model.layers, model):
            hp.fully_shard(module, mesh=mesh, **options)
        model.set_gradient_divide_factor(1)

    return shard


def assert_trains_alike(schedule, mesh, own=lambda tokens: tokens, summing=None, tolerance=1e-4, **kwargs):
    """Three clipped steps. `own` picks this rank's tokens, and the ranks of `summing` share the loss."""
    device, memory = mesh.device_type, hp.get_platform().memory
    whole = llama(device)
    parameters, reference = named(*(stage.submod for stage in schedule.stages)), named(whole)
    for step in range(3):
        ids, labels = toy.tokens(step, 4, LENGTH, device, ignored=0.3)
        value, expected = toy.one_process([whole], lambda: toy.summed_loss(whole(ids), labels))  # noqa: B023
        schedule.step(own(ids), target=own(labels), return_outputs=False, **kwargs)
        if (loss := schedule.loss) is not None:
            loss = summing.get_group().all_reduce([memory.contiguous(loss)], "summing")()[0] if summing else loss
            assert float(loss) == pytest.approx(value, rel=tolerance)
        grads = schedule.take_gradients()
        for (name, parameter), grad in zip(parameters.items(), grads, strict=True):
            wanted = toy.array(expected[id(reference[name])])
            found = toy.array(hp.full_grad(parameter, grad))
            np.testing.assert_allclose(found, wanted, atol=10 * tolerance * np.abs(wanted).max(), err_msg=name)
        norm = hp.clip_grad_norm_(parameters.values(), 1.0, grads=grads, pp_mesh=mesh)
        wanted = hp.clip_grad_norm_(reference.values(), 1.0, grads=list(expected.values()))
        assert float(norm) == pytest.approx(float(wanted), rel=10 * tolerance) and float(norm) > 1
        toy.descend(parameters.values(), grads)
        toy.descend(reference.values(), expected.values())
    tied = parameters.get("model.embed_tokens.weight")
    own_copy = memory.zeros((toy.VOCAB, 8), "float32", device) if tied is None else hp.full_tensor(tied)
    (copies,) = mesh.get_group().all_gather([own_copy], [(mesh.size(), toy.VOCAB, 8)], "comparing")()
    assert np.array_equal(toy.array(copies)[0], toy.array(copies)[-1])


@pytest.mark.ranks(3, links=("stand-in",))
def test_a_tied_embedding_stays_equal_and_counts_once(device):
    mesh = hp.init_device_mesh(device, (3,))
    assert_trains_alike(pipelined(mesh, "1f1b"), mesh)


@pytest.mark.ranks(2)
def test_copies_start_equal_and_their_gradients_add_up_over_calls(platform, device):
    modules = toy.parts(2, device)
    stage = toy.own_stages(modules, device, tied_weights={"words": ["embed", "head"][hp.get_rank()]})
    reference = toy.parts(2, device)
    reference[1].head = reference[0].embed
    ids, labels = toy.tokens(0, 4, 3, device)
    _, expected = toy.one_process(reference, lambda: toy.mean_loss(toy.chain(reference, ids), labels) * 3)
    for _ in range(3):
        hp.Schedule1F1B(stage, 2, toy.mean_loss).step(ids, target=labels)
    for twin, grad in zip(toy.trainable(reference[hp.get_rank()]), stage[0].take_gradients(), strict=True):
        toy.assert_close(grad, expected[id(twin)])


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("name", "recompute"), [("1f1b", "off"), ("interleaved", "selective"), ("zero_bubble", "full")]
)
def test_with_fully_shard_and_recompute(platform, device, name, recompute):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))
    schedule = pipelined(
        mesh["pp"], name, lambda model: sharder(mesh["dp"])(hp.apply_activation_checkpointing(model, recompute))
    )
    rows = 2 * mesh.get_local_rank("dp")
    assert_trains_alike(schedule, mesh["pp"], lambda tokens: platform.ops.narrow(tokens, 0, rows, 2), mesh["dp"])


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("name", "sequence_parallel"), [("1f1b", False), ("zero_bubble", True)])
def test_with_tensor_parallel(device, name, sequence_parallel):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "tp"))
    schedule = pipelined(
        mesh["pp"],
        name,
        lambda m: hp.parallelize_module(m, mesh["tp"], tensor_parallel_plan(m, sequence_parallel=sequence_parallel)),
        lambda logits, labels: hp.vocab_parallel_cross_entropy(logits, labels, mesh["tp"], reduction="sum"),
    )
    assert_trains_alike(schedule, mesh["pp"], position_ids=toy.tensor(np.arange(LENGTH), device))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("name", "mode"), [("zero_bubble", "ring"), ("interleaved", "ulysses")])
def test_with_context_parallel(device, name, mode):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "cp"))

    def prepare(model):
        hp.parallelize_module(model, mesh["cp"], context_parallel_plan(model, mode))
        sharder(mesh["cp"])(model)

    schedule = pipelined(mesh["pp"], name, prepare)
    assert_trains_alike(schedule, mesh["pp"], lambda tokens: hp.shard_sequence(tokens, mesh["cp"]), mesh["cp"])


@pytest.mark.ranks(4)
def test_a_step_gathers_once_and_reduces_once(device):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))
    stages, sent = pipelined(mesh["pp"], "1f1b", sharder(mesh["dp"])).stages, current_world().bytes_sent
    shards = sum(toy.array(parameter).nbytes for parameter in stages[0].parameters())
    ids, labels = toy.tokens(0, 4, LENGTH, device)
    before = sent["dp"]
    hp.ScheduleZeroBubble(stages, 4, toy.summed_loss).step(ids, target=labels)
    assert 2 * shards <= sent["dp"] - before < 2.5 * shards


@pytest.mark.ranks(1, 2)
def test_with_mixed_precision_and_one_rank_a_stage(device):
    mesh = hp.init_device_mesh(device, (hp.get_world_size(), 1), mesh_dim_names=("pp", "dp"))
    policy = hp.MixedPrecisionPolicy("float16", "float32")
    assert_trains_alike(
        pipelined(mesh["pp"], "zero_bubble", sharder(mesh["dp"], mp_policy=policy)), mesh["pp"], tolerance=5e-3
    )


@pytest.mark.ranks(2)
def test_main_grad_of_a_tied_weight_holds_the_sum(device):
    mesh = hp.init_device_mesh(device, (2, 1), mesh_dim_names=("pp", "dp"))
    policy = hp.MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=True)
    schedule, whole = pipelined(mesh["pp"], "1f1b", sharder(mesh["dp"], mp_policy=policy)), llama(device)
    ids, labels = toy.tokens(0, 4, LENGTH, device)
    _, expected = toy.one_process([whole], lambda: toy.summed_loss(whole(ids), labels) * 2)
    for _ in range(2):
        schedule.step(ids, target=labels)
    parameters = named(schedule.stages[0].submod)
    mains = [hp.get_platform().memory.copy(parameter.main_grad) for parameter in parameters.values()]
    for name, main, grad in zip(parameters, mains, schedule.take_gradients(), strict=True):
        toy.assert_close(main, expected[id(named(whole)[name])], 2e-4)
        toy.assert_close(grad, main)


@pytest.mark.ranks(4)
def test_a_checkpoint_loads_at_another_pp(device, tmp_path):
    expected, ids_and_labels = named(llama(device, seed=7)), toy.tokens(0, 4, LENGTH, device)
    for turn, (pp, name) in enumerate([(2, "interleaved"), (4, "1f1b"), (1, "1f1b"), (2, "1f1b")]):
        mesh = hp.init_device_mesh(device, (pp, 4 // pp), mesh_dim_names=("pp", "dp"))
        schedule = pipelined(mesh["pp"], name, sharder(mesh["dp"]), seed=0 if turn else 7)
        parts = [stage.submod for stage in schedule.stages]
        if turn:
            hp.load_checkpoint(tmp_path / str(turn - 1), parts)
        schedule.eval(ids_and_labels[0])
        for key, parameter in named(*parts).items():
            assert np.array_equal(toy.array(hp.full_tensor(parameter)), toy.array(expected[key])), key
        hp.save_checkpoint(tmp_path / str(turn), parts)
