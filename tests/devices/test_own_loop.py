"""What users do in a loop of their own, on the simulated device. The harness fails a test that leaves a race."""

import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, LlamaConfig
from tests import simulator

torch = pytest.importorskip("torch")
nn = torch.nn

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FLAVOURS = ("simulated", "simulated-cuda")
on_two_devices = pytest.mark.ranks(2, backends=("torch",), links=FLAVOURS)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 63), nn.GELU(), nn.Linear(63, 1))


def llama():
    torch.manual_seed(0)
    return Llama(LlamaConfig(**SMALL))


def by_layer(model, library=hp, **options):
    for module in (*model.model.layers, model):
        library.fully_shard(module, **options)
    return model


def rows():
    """The same on all ranks, so that the mean of their gradients is one process's."""
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(1))


def tokens():
    return torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(1))


def mean_square(model, inputs):
    return model(inputs).square().mean()


def train(model, inputs, loss_of=mean_square, clips=False):
    """Three losses, and the report of the third step."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []

    def step():
        loss = loss_of(model, inputs)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    report = simulator.measure(step, warm_ups=2)
    assert not report.faults, report
    return [loss.item() for loss in losses], report


def assert_same(losses, expected):
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-6)


@on_two_devices
def test_a_model_and_its_inputs_may_both_be_left_on_the_host(device):
    model = hp.fully_shard(mlp())
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    assert_same(train(model, rows())[0], train(mlp(), rows())[0])


@on_two_devices
def test_a_model_that_was_moved_first_is_clipped_and_never_syncs(device):
    losses, report = train(hp.fully_shard(mlp().to(device)), rows().to(device), clips=True)
    assert_same(losses, train(mlp(), rows(), clips=True)[0])
    assert not report.syncs, report


@pytest.mark.ranks(2, backends=("torch",), links=FLAVOURS[1:], joined=False)
@pytest.mark.parametrize("sets_device", [True, False])
def test_each_rank_ends_up_on_its_own_device(device, sets_device):
    if sets_device:
        torch.cuda.set_device(hp.get_rank())
    model = hp.fully_shard(mlp().to(device))
    assert {parameter.device.index for parameter in model.parameters()} == {hp.get_rank()}
    assert_same(train(model, rows().to(device))[0], train(mlp(), rows())[0])


@on_two_devices
def test_offloading_syncs_no_more_often_than_fsdp2(device):
    from torch.distributed import fsdp

    losses, ours = train(by_layer(llama(), offload_policy=hp.CPUOffloadPolicy()), tokens().to(device))
    assert_same(losses, train(llama(), tokens())[0])
    model, ids = by_layer(llama(), fsdp, offload_policy=fsdp.CPUOffloadPolicy()), tokens().to(device)
    theirs = simulator.measure(lambda: [mean_square(model, ids).backward(), model.zero_grad()])
    assert ours.syncs.total() <= theirs.syncs.total(), (ours.syncs, theirs.syncs)


@on_two_devices
def test_torchs_loss_scaler_skips_a_step_on_all_ranks(device):
    model, inputs = hp.fully_shard(mlp()), rows().to(device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.amp.GradScaler(device)
    losses, first_scale = [], scaler.get_scale()
    for overflows in (True, False, False, False):
        loss = mean_square(model, inputs)
        scaler.scale(loss * (torch.inf if overflows and hp.get_rank() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert scaler.get_scale() == first_scale / 2
    assert_same(losses[1:], train(mlp(), rows())[0])


@on_two_devices
def test_a_checkpoint_resumes_a_fused_optimizer(device, tmp_path):
    def start():
        model = hp.fully_shard(mlp())
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def step(model, optimizer):
        loss = mean_square(model, rows().to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    first, second = start(), start()
    step(*first)
    hp.save_checkpoint(tmp_path / "saved", *first)
    hp.load_checkpoint(tmp_path / "saved", *second)
    assert [step(*second), step(*second)] == [step(*first), step(*first)]
    third = start()
    hp.load_full_state_dict(third[0], hp.full_state_dict(first[0]))
    assert step(*third) == step(*first)


@on_two_devices
def test_a_pipeline_gives_each_stage_its_gradient(device):
    torch.manual_seed(0)
    whole, x, rank = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(device), rows().to(device), hp.get_rank()
    (expected,) = torch.autograd.grad(nn.functional.mse_loss(whole(x), x), whole[rank].weight)
    schedule = hp.Schedule1F1B(hp.PipelineStage(whole[rank], rank, 2), 4, loss_fn=nn.functional.mse_loss)

    def step():
        whole.zero_grad()
        return schedule.step(target=x) if rank else schedule.step(x)

    report = simulator.measure(step)
    assert not report.faults and report.syncs.total() <= 4, report  # the host reads each message's header
    torch.testing.assert_close(whole[rank].weight.grad.cpu(), expected.cpu())


@pytest.mark.ranks(2, backends=("torch",), links=FLAVOURS[1:])
def test_a_hugging_face_model(device):
    import transformers

    def build():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))

    def loss_of(model, ids):
        return model(ids, labels=ids).loss

    losses, _ = train(by_layer(build()), tokens().to(device), loss_of, clips=True)
    assert_same(losses, train(build(), tokens(), loss_of, clips=True)[0])
