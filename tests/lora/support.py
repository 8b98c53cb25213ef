import numpy as np

from tests.huggingface.support import reference_logits


def peft_logits(adapter):
    import peft
    import transformers

    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    return reference_logits(peft.PeftModel.from_pretrained(model, adapter))


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
