"""A lookup gives the row of `pad_token_id` no gradient, as in transformers."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from tests.tensor_parallel.compare import assert_near, sgd_step

SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
TABLE = "model.embed_tokens.weight"


@pytest.mark.ranks(2)
def test_the_row_of_padding_gets_no_gradient_in_any_layout(platform, device):
    mesh, ids = hp.init_device_mesh(device, (2,)), platform.memory.from_numpy(np.array([[7, 1, 7, 9]]), device)

    def gradient(pad, spread=lambda model: model):
        model = spread(hp.materialize(models.Llama(models.LlamaConfig(**SIZES, pad_token_id=pad)), device=device))
        return sgd_step(model, lambda: platform.ops.cross_entropy(model(ids), ids), 0)[1][TABLE]

    def split(model):
        return hp.parallelize_module(model, mesh, models.tensor_parallel_plan(model, loss_parallel=False))

    expected = gradient(None)
    assert expected[7].any()
    expected[7] = 0
    for found in (gradient(7), gradient(-4, split), gradient(7, lambda model: hp.fully_shard(model, mesh=mesh))):
        assert not found[7].any()
        assert_near(found, expected, "the embedding's gradient")
    with pytest.raises(ValueError, match="pad_token_id 11 is outside"):
        gradient(11)
