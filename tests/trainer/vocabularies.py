"""Small tokenizers of the two common kinds."""

import json
from pydoc_data.topics import topics

PROSE = topics["execmodel"] + topics["specialnames"]
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def write_tokenizer(folder, kind="byte_level"):
    """Both put <s> before a text. "spaces" also marks its start, as Llama 2's does."""
    import tokenizers as t

    tokenizer, alphabet = t.Tokenizer(t.models.BPE()), []
    if kind == "byte_level":
        tokenizer.pre_tokenizer, tokenizer.decoder = t.pre_tokenizers.ByteLevel(False), t.decoders.ByteLevel()
        alphabet = t.pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.normalizer = t.normalizers.Sequence([t.normalizers.Prepend("▁"), t.normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = t.pre_tokenizers.Split(t.Regex("\n|▁*[^▁\n]+"), "isolated")
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator([PROSE[:9000]], t.trainers.BpeTrainer(vocab_size=320, **options))
    tokenizer.post_processor = t.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(5)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer
