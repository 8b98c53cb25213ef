"""Token ids against AutoTokenizer's, before and after export."""

import json
import os
import subprocess
import sys

import pytest
import tokenizers

from hyper_parallel.data.chat import ChatTemplate
from hyper_parallel.data.documents import Chat
from hyper_parallel.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_of
from hyper_parallel.errors import UsageError
from hyper_parallel.models.config import ModelConfig
from tests.trainer.vocabularies import CHATML, write_tokenizer

TEXTS = ["<s>a</s>a a", " a<think> 1234 A name<extra>", "é\n\n<pad>a"]
DECLARED = {"added_tokens_decoder": {"320": {"content": "<think>", "special": False, "normalized": False}}}
CHAT = [{"role": "user", "content": "What is a name?"}, {"role": "assistant", "content": " A name"}]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    import transformers  # noqa: F401 (once it is imported, it is asked in this process)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


def theirs(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def write(folder, kind="byte_level", family=None, **settings):
    write_tokenizer(folder, kind)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    if family:
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return folder


def older(folder):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text('{"<extra>": 320}')
    return folder


FOLDERS = {
    "as it is written": write,
    "declared in the config": lambda at: write(at, **DECLARED),
    "a new special token": lambda at: write(at, pad_token="<pad>"),
    "special tokens as text": lambda at: write(at, split_special_tokens=True),
    "rebuilt by its class": lambda at: write(at, "spaces", "llama", tokenizer_class="LlamaTokenizer", legacy=False),
    "kept by its family": lambda at: write(at, "spaces", "mistral", tokenizer_class="LlamaTokenizer", legacy=False),
    "rebuilt by its family": lambda at: write(at, family="qwen2"),
    "vocab.json": lambda at: older(write(at, tokenizer_class="GPT2Tokenizer", bos_token="<s>", add_bos_token=True)),
}


def assert_same_ids(ours, reference):
    assert [ids.tolist() for ids in ours.encode(TEXTS)] == reference(TEXTS, add_special_tokens=False).input_ids
    assert ours.start + ours.encode(["a"])[0].tolist() == reference("a").input_ids


def written(folder, files, family):
    for name, content in {**files, "config.json": json.dumps({"model_type": family}).encode()}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("name", FOLDERS)
def test_the_ids_are_those_of_transformers_before_and_after_export(name, tmp_path):
    folder = FOLDERS[name](tmp_path / "t")
    ours, reference = load_tokenizer(str(folder), ""), theirs(folder)
    assert_same_ids(ours, reference)
    assert (ours.end, ours.size, ours.special) == (
        [reference.eos_token_id],
        len(reference),
        reference.special_tokens_map,
    )
    for family in ("llama", "mistral", "qwen3"):
        exported = theirs(written(tmp_path / family, ours.files({"model_type": family}), family))
        assert_same_ids(ours, exported)
        assert (exported.chat_template, exported.eos_token) == (CHATML, "</s>")


def test_other_ids_have_another_digest(tmp_path):
    digests = {load_tokenizer(str(make(tmp_path / str(n))), "").digest for n, make in enumerate(FOLDERS.values())}
    assert len(digests) == len(FOLDERS)


def test_a_family_that_overrules_the_files_is_warned_of():
    with pytest.warns(UserWarning, match="beside a qwen2 model"):
        Tokenizer().files({"model_type": "qwen2"})


def test_older_runs_keep_the_ids_of_the_file_also_after_export(tmp_path):
    folder = FOLDERS["rebuilt by its class"](tmp_path / "t")
    ours, file = load_tokenizer(str(folder), "", as_written=True), write_tokenizer(tmp_path / "file", "spaces")
    expected = [file.encode(text, add_special_tokens=False).ids for text in TEXTS]
    assert [ids.tolist() for ids in ours.encode(TEXTS)] == expected
    assert expected != theirs(folder)(TEXTS, add_special_tokens=False).input_ids
    assert_same_ids(ours, theirs(written(tmp_path / "out", ours.files({"model_type": "llama"}), "llama")))


def test_transformers_is_asked_once_and_in_another_process(tmp_path):
    code = (
        "import sys; from hyper_parallel.data.tokenizer import load_tokenizer;"
        "print(load_tokenizer(sys.argv[1], '').encode(['<think>'])[0], {'torch', 'transformers'} & sys.modules.keys())"
    )
    folder = write(tmp_path / "t", **DECLARED)
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "[320] set()\n"
    (kept,) = tmp_path.glob("home/hyper_parallel/tokenizers/*")
    before, content = os.stat(kept).st_ino, kept.read_bytes()
    assert load_tokenizer(str(folder), "").size == 321 and os.stat(kept).st_ino == before
    kept.write_bytes(content.replace(b"<think>", b"<thank>"))
    assert load_tokenizer(str(folder), "").encode(["<think>"])[0].tolist() == [320] and kept.read_bytes() == content


def test_bytes_do_not_stand_in_for_a_tokenizer_that_cannot_be_read(tmp_path):
    model = ModelConfig(weights_path=str(tmp_path))
    for name in "tiktoken.model", "qwen.tiktoken", "sentencepiece.bpe.model", "tokenizer_config.json":
        assert tokenizer_of(model).digest == "bytes"
        (tmp_path / name).write_text("{}")
        with pytest.raises(UsageError, match=rf"\({name}\) that cannot be read.*model.tokenizer_path"):
            tokenizer_of(model)
        assert tokenizer_of(model, as_written=True).digest == "bytes"
        (tmp_path / name).unlink()


def test_a_tokenizer_with_code_is_not_run(tmp_path):
    folder = write(tmp_path / "t", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.warns(UserWarning, match="applied as it is written"):
        assert load_tokenizer(str(folder), "").end == [1]
    with pytest.raises(UsageError, match="AutoTokenizer cannot read it"):
        load_tokenizer(str(older(folder)), "")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("in_files", [False, True])
def test_chats_with_tools_get_the_template_for_them(tmp_path, in_files):
    sources = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML}
    folder = write(tmp_path / "t", chat_template=[{"name": name, "template": text} for name, text in sources.items()])
    if in_files:
        files = {"chat_template.jinja": CHATML, "additional_chat_templates/tool_use.jinja": "a\r\n" + CHATML}
        written(folder, {name: text.encode() for name, text in files.items()}, "llama")
    ours = load_tokenizer(str(folder), "")
    out, template = written(tmp_path / "out", ours.files({}), "llama"), ChatTemplate(ours.chat_template, ours)
    for tools in (None, [{"name": "é"}]):
        found = template.render(Chat(CHAT, tools, "row"))
        assert {theirs(at).apply_chat_template(CHAT, tools, tokenize=False) for at in (folder, out)} == {found}
        assert found.startswith("<s>") == (tools is None)


def test_a_header_that_swallows_white_space_is_no_part_of_the_answer(tmp_path):
    header = {"320": {"content": "<A>", "special": True, "normalized": False, "rstrip": True}}
    ((ids, ranges),) = load_tokenizer(str(write(tmp_path / "t", added_tokens_decoder=header)), "").locate(["a<A>\n a"])
    assert ids[1] == 320 and ranges.tolist() == [[0, 1], [1, 4], [6, 7]]
