"""The trainer on the simulated device, layout by layout, against one process on the CPU."""

import contextlib
import io
from types import SimpleNamespace

import pytest

import hyper_parallel as hp
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer import Trainer, load_config
from tests import simulator
from tests.harness.links import device_of

SMALL = (
    "model.hidden_size=32 model.intermediate_size=64 data.max_seq_len=16 train.global_batch_size=4 train.max_steps=8"
)
MOE = "model.name=moe model.num_experts=4"
BF16 = "train.mixed_precision.enabled=true"
TP, CP, EP = (f"train.accelerator.{axis}=2" for axis in ("tp", "cp", "ep"))
PP = "train.accelerator.pp=2 train.micro_batch_size=1"
RECOMPUTE = "train.gradient_checkpointing.activation_checkpoint"
LAYOUTS = {
    "fsdp": (2, ""),
    "one": (1, ""),
    "hsdp": (4, "train.accelerator.dp_replicate=2"),
    "bf16": (2, f"{BF16} train.mixed_precision.reduce_dtype=bfloat16"),
    "fp16": (2, f"{BF16} train.mixed_precision.param_dtype=float16"),
    "tp": (2, TP),
    "tp_bf16": (2, f"{BF16} {TP}"),
    "cp_ring": (2, CP),
    "cp_ulysses": (2, f"{CP} train.accelerator.cp_mode=ulysses"),
    "cp_gather": (2, f"{BF16} {CP} train.accelerator.cp_mode=gather"),
    "moe": (2, MOE),
    "ep": (2, f"{MOE} {EP}"),
    "ep_chunks": (2, f"{MOE} {EP} train.accelerator.ep_chunks=2 model.router_bias_update_rate=0.01"),
    "pp": (2, PP),
    "zero_bubble": (2, f"{PP} train.accelerator.pp_schedule=zero_bubble"),
    "pp_moe": (2, f"{MOE} {PP}"),
    "pp_fsdp": (4, f"{PP} model.tie_word_embeddings=true"),
    "pp_tp": (4, f"{PP} {TP}"),
    "pp_tp_no_sp": (4, f"{PP} {TP} train.accelerator.sequence_parallel=false"),
    "pp_cp": (4, f"{PP} {CP}"),
    "pp_ep": (4, f"{MOE} {PP} {EP}"),
    "swap": (2, f"{RECOMPUTE}=full train.gradient_checkpointing.swap_inputs=true model.hidden_dropout=0.1"),
    "selective": (2, f"{BF16} {RECOMPUTE}=selective model.sliding_window=8"),
    "moe_recompute": (2, f"{MOE} {EP} {RECOMPUTE}=full"),
}
# Where CUDA has kernels of its own: attention, grouped matmul and AdamW.
CUDA_LAYOUTS = {
    **{name: LAYOUTS[name] for name in ("bf16", "cp_ring", "selective", "pp_tp")},
    "cp_ring_bf16": (2, f"{BF16} {CP}"),
    "ep_bf16": (2, f"{BF16} {MOE} {EP}"),
}
CASES = [
    pytest.param("torch", size, link, settings, id=f"{name}-{link}")
    for link, layouts in (("simulated", LAYOUTS), ("simulated-cuda", CUDA_LAYOUTS))
    for name, (size, settings) in layouts.items()
]
STEPS = 4


def new_trainer(settings, device, folder):
    words = f"{SMALL} {settings} train.device={device} train.checkpoint.output_dir={folder}".split()
    return Trainer(load_config("demo", [f"--{word}" for word in words]))


def losses_on_the_cpu(settings, folder):
    trainer = new_trainer(settings, "cpu", folder)
    return [trainer.step()["loss"] for _ in range(STEPS)]


def train_and_resume(settings, device, folder):
    hp.destroy_process_group()  # an earlier test may have opened this world's host transport
    world, seen = current_world(), SimpleNamespace()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = new_trainer(settings, device, folder)
        seen.losses = [trainer.step()["loss"] for _ in range(STEPS - 2)]
        seen.opened_host_transport = world._transport is not None
        seen.losses += [row["loss"] for row in trainer.run(STEPS - 1)]  # it ends with a checkpoint
        simulator.finish()
        before = world.bytes_sent.total()
        seen.step = simulator.measure(lambda: seen.losses.append(trainer.step()["loss"]), warm_ups=0)
        seen.claimed = world.bytes_sent.total() - before
        seen.resumed = new_trainer(settings, device, folder).step()["loss"]
    simulator.finish()
    return seen


@pytest.fixture(scope="module")
def expected_losses(pool, tmp_path_factory):
    known = {}

    def of(settings):
        model = " ".join(word for word in settings.split() if word.startswith(("model.", "train.mixed_precision.")))
        if model not in known:
            (known[model],) = pool.shared("torch", 1).run(losses_on_the_cpu, model, tmp_path_factory.mktemp("cpu"))
        return known[model]

    return of


@pytest.mark.parametrize(("backend", "size", "link", "settings"), CASES)
def test_a_layout_trains_as_one_cpu_does(pool, expected_losses, tmp_path, backend, size, link, settings):
    ranks = pool.shared(backend, size, link).run(train_and_resume, settings, device_of(link, None), tmp_path)
    for rank in ranks:
        assert rank.losses == pytest.approx(expected_losses(settings), abs=2e-2 if BF16 in settings else 1e-4)
        assert rank.resumed == rank.losses[-1]
        assert not rank.step.faults and not rank.step.warnings
        assert not rank.opened_host_transport
        assert rank.claimed == rank.step.wire.total(), rank.step.wire
