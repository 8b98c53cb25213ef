import pytest

from tests.huggingface.support import VARIANTS, reference, reference_logits


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The folder and the logits of each variant. The Qwens come in many files."""
    root, found = tmp_path_factory.mktemp("pretrained"), {}
    for variant in VARIANTS:
        model = reference(variant)
        model.save_pretrained(root / variant, max_shard_size="20KB" if variant.startswith("qwen") else "1GB")
        found[variant] = root / variant, reference_logits(model)
    assert len(list(root.glob("qwen2/*.safetensors"))) > 2
    return found
