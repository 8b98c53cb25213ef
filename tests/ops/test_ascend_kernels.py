"""Ascend's kernels cannot run here, but our calls to them can be checked against MindSpore's real signatures."""

import inspect

import numpy as np
import pytest

from tests.contract.test_ops import CUBE, SOME_BLIND, K, Q, V


@pytest.mark.ranks(1, backends=("mindspore",))
def test_calls_fit_the_real_signatures(platform):
    from mindspore import ops

    from hyper_parallel.platform.mindspore import ops_attention, ops_layers

    calls = {}

    def recorder(name):
        signature = inspect.signature(getattr(ops, name))

        def record(*args, **kwargs):
            calls[name] = signature.bind(*args, **kwargs).arguments
            return args[0]

        return record

    q, k, v, x = (platform.memory.from_numpy(a.astype(np.float16), "cpu") for a in (Q, K, V, CUBE))
    with pytest.MonkeyPatch.context() as patch:
        for module in (ops_layers, ops_attention):
            patch.setattr(module, "on_npu", lambda tensor: True)
        for name in ("rms_norm", "swiglu", "flash_attention_score"):
            patch.setattr(ops, name, recorder(name))
        layers = platform.ops
        layers.rms_norm(x, x[0, 0], 0.5)
        layers.swiglu(x, x)
        layers.attention(q, k, v, platform.memory.from_numpy(SOME_BLIND, "cpu"), causal=True)

    assert calls["rms_norm"]["epsilon"] == 0.5 and calls["swiglu"]["input"].shape == (2, 3, 8)
    attention = calls["flash_attention_score"]
    assert (attention["head_num"], attention["input_layout"], attention["scalar_value"]) == (4, "BNSD", 6**-0.5)
    hidden = ~(SOME_BLIND & np.tri(5, dtype=bool))  # Ascend's mask is True where a query may not look
    np.testing.assert_array_equal(platform.memory.to_numpy(attention["attn_mask"]), hidden)
