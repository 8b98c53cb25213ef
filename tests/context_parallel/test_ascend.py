"""What MindSpore's flash attention is handed, on the stand-in for Ascend."""

from unittest import mock

import pytest

import hyper_parallel as hp
from hyper_parallel.nn import AttentionCore, AttentionMask
from tests.contract.support import leaf, noise
from tests.tensor_parallel.test_styles import line


@pytest.mark.ranks(2, backends=("mindspore",), links=("simulated",))
def test_causal_attention_and_windows_get_a_sparse_mode_and_never_wait(platform, device):
    from mindspore.ops.auto_generate import FlashAttentionScore

    from tests.harness import stand_in_device

    weight = leaf(platform, noise(0, shape=(1, 2, 24, 16)).astype("float16"), device)
    kernel, calls = FlashAttentionScore.__call__, []

    def spy(op, query, key, value, real_shift=None, drop_mask=None, padding_mask=None, attn_mask=None, *rest):
        calls.append((op.sparse_mode, attn_mask if attn_mask is None else attn_mask.shape))
        return kernel(op, query, key, value, real_shift, drop_mask, padding_mask, attn_mask, *rest)

    def step(core, **rules):
        def loss():
            own = hp.shard_sequence(weight, line(device), 2, balanced=True)
            return platform.ops.sum(core(own, own, own, AttentionMask(**rules)))

        for _ in range(2):  # the first asks for the other rank's length
            calls.clear()
            stand_in_device.syncs.clear()
            platform.autograd.value_and_grad(loss, [weight])
        assert not stand_in_device.syncs
        return sorted(calls)

    ring = hp.parallelize_module(AttentionCore(), line(device), hp.ContextParallel("ring", balanced_inputs=True))
    triangle = (2048, 2048)
    with mock.patch.object(FlashAttentionScore, "__call__", spy):
        assert step(AttentionCore()) == [(2, triangle)]
        assert step(AttentionCore(), causal=False) == [(0, None)]
        assert step(AttentionCore(), window=5) == [(4, triangle)]
        assert step(ring) == [(0, None)] * 3 + [(2, triangle)] * 2
