import gzip
import json
import random
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hyper_parallel.data.corpus import IGNORED, Samples
from hyper_parallel.data.documents import pieces
from hyper_parallel.data.loader import sample_at
from hyper_parallel.errors import UsageError
from hyper_parallel.trainer import Config
from hyper_parallel.trainer.checks import corpus_of
from tests.trainer.vocabularies import CHATML, PROSE, write_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Grüße? yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "More"},
    {"role": "assistant", "content": " Nö "},
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes files by name, and loads the corpus. The first file is the default `train_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def load(files, model=None, **data):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = {"train_path": next(iter(files), None), **data}
        return corpus_of(Config().with_values({"model": {"vocab_size": 320, **(model or {})}, "data": data}))

    return load


def labels_of(samples):
    labels = np.concatenate([samples[index][1] for index in range(len(samples))])
    return labels[labels != IGNORED].tolist()


def ids_of(samples):
    return [samples[0][0][0], *labels_of(samples)]


def text_of(corpus):
    return bytes(ids_of(corpus.training)).decode()


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def test_each_token_is_a_label_once_unless_it_is_masked():
    draw = np.random.default_rng(0)
    for _ in range(200):
        tokens, length = draw.integers(0, 256, draw.integers(2, 40)), int(draw.integers(1, 12))
        learned = draw.random(len(tokens)) < 0.7
        samples = Samples(np.where(learned, tokens, ~tokens).astype(np.int16), length)
        ids, labels = map(np.stack, zip(*(samples[i] for i in range(len(samples) + 1))))
        np.testing.assert_array_equal(ids.ravel()[: len(tokens) - 1], tokens[:-1])
        np.testing.assert_array_equal(np.flatnonzero(labels != IGNORED), np.flatnonzero(learned[1:]))
        assert labels_of(samples) == tokens[1:][learned[1:]].tolist()
        assert (labels != IGNORED).sum(1).tolist() == [samples.labelled(i) for i in range(len(samples) + 1)]


def test_each_epoch_is_another_shuffle():
    for count in (*range(1, 40), 257, 1000):
        first, second, reseeded = (
            [sample_at(start + i, count, seed) for i in range(count)] for start, seed in [(0, 1), (count, 1), (0, 2)]
        )
        assert sorted(first) == sorted(second) == list(range(count))
        assert count < 8 or second != first != reseeded
    assert abs(np.corrcoef(first, range(1000))[0, 1]) < 0.1 and abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.1
    assert 0 <= sample_at(5, 10**15, 0) < 10**15


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encoding_line_ends_and_blank_lines_change_no_token(load, encoding, line_end):
    rows = "\n" + jsonl({"text": "né"}) + " \n\n" + jsonl({"text": ""}, {"text": "b\u2028c", "id": 1})
    for name, text in {"a.txt": "\nné\nb\u2028c\n\n", "a.jsonl": rows}.items():
        content = text.replace("\n", line_end).encode(encoding)
        assert (
            text_of(load({name: content})) == text_of(load({f"{name}.gz": gzip.compress(content)})) == "né\nb\u2028c\n"
        )


def test_folders_globs_and_lists(load):
    files = {"d/b.txt": "b", "d/a.jsonl": jsonl({"text": "a"}), "d/e/c.md": "c", "d/.x.txt": "x", "d/y.png": b"\0"}
    assert text_of(load(files, train_path="d")) == "a\nb\nc\n"
    assert text_of(load({"[1].txt": "one"}, train_path=["d/**/*.md", "[1].txt", "d"])) == "c\none\na\nb\n"
    assert text_of(load({"rows": jsonl({"body": "a"})}, format="jsonl", text_field="body")) == "a\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'{"text": "a"', "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b'["a"]', "is not a JSON object"),
        (b'{"body": "a"}', "has neither 'text' nor 'messages', but ['body']"),
        (b'{"text": null}', "must be a string, not null"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"text": "\xe9"}', "not valid UTF-8"),
        (b'{"messages": "hi"}', "must be a list of"),
        (b'{"messages": [{"from": "human", "value": "hi"}]}', "must be a list of"),
        (b'{"messages": [{"role": "user", "content": "hi"}]}', "nothing to learn"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_with_its_file_and_line(load, row, message):
    with pytest.raises(UsageError, match=re.escape(message)) as caught:
        load({"rows.jsonl": b'{"text": "\\ud83d\\ude00 fine"}\r\n\r\n' * 3000 + row})
    assert re.search(r"rows\.jsonl.* line 6001\b", str(caught.value))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train_path": "*.text"}, "matches no file"),
        ({"train_path": "pictures"}, "has no .txt"),
        ({"train_path": "pictures/a.png"}, "NUL bytes"),
        ({"train_path": "cut.txt.gz"}, "cannot be read"),
        ({"train_path": "/dev/null"}, "a pipe or a device"),
        ({"eval_path": "./a.txt"}, "does not hold it out"),
        ({"eval_ratio": 0.99}, "leaves none of 4 tokens"),
        ({"cache_dir": "a.txt/cache"}, "Choose another data.cache_dir"),
        ({"train_path": "chat.jsonl"}, "Chats need a template"),
        ({"train_path": "chat.jsonl", "chat_template_path": "bad.jinja"}, "not valid Jinja at line 2"),
        ({"train_path": "chat.jsonl", "chat_template_path": "strict.jinja"}, "line 1: the chat template failed. No!"),
        ({"train_path": "chat.jsonl", "chat_template_path": "nosy.jinja"}, "unsafe"),
        ({"train_path": "chat.jsonl", "chat_template_path": "a.txt"}, "does not show where message 3 lies"),
    ],
)
def test_mistakes_are_named(load, data, message):
    files = {"a.txt": "abc", "pictures/a.png": b"\0", "cut.txt.gz": gzip.compress(b"abc")[:-9]}
    templates = {"bad": "\n{% for %}", "strict": "{{ raise_exception('No!') }}", "nosy": "{{ messages.pop() }}"}
    files |= {"chat.jsonl": jsonl({"messages": CHAT})} | {f"{name}.jinja": text for name, text in templates.items()}
    with pytest.raises(UsageError, match=message):
        load(files, **data)


def test_a_row_may_span_blocks_up_to_the_limit(load, monkeypatch):
    files = {"a.jsonl": jsonl({"text": "a"}, {"text": "b" * 300_000})}
    assert text_of(load(files)) == f"a\n{'b' * 300_000}\n"
    monkeypatch.setattr("hyper_parallel.data.formats.MOST_ROW_CHARACTERS", 100_000)
    with pytest.raises(UsageError, match="line 2 is over the limit"):
        load(files)


def test_pieces_join_to_the_document(monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.documents.PIECE", 7)
    draw = random.Random(0)
    for _ in range(300):
        blocks = ["".join(draw.choices("ab \n", k=draw.randrange(20))) for _ in range(draw.randrange(5))]
        found = list(pieces(blocks))
        assert "".join(piece.text for piece in found) == "".join(blocks).strip()
        assert [(bool(p.before), p.is_last) for p in found] == [(i > 0, p is found[-1]) for i, p in enumerate(found)]
        assert all(0 < len(piece.text) <= 7 for piece in found)


@pytest.mark.parametrize("kind", ["byte_level", "spaces"])
def test_streaming_gives_the_tokens_of_the_whole_text(load, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("hyper_parallel.data.documents.PIECE", 500)
    tokenizer, texts = write_tokenizer(tmp_path / "t", kind), [PROSE.strip(), " ".join(PROSE[:5000].split())]
    files = {"a.txt": texts[0], "b.jsonl": jsonl({"text": texts[1]})}
    corpus = load(files, {"tokenizer_path": "t"}, train_path=list(files))
    assert ids_of(corpus.training) == [token for text in texts for token in (*tokenizer.encode(text).ids, 1)]


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (CHATML, "yes</s>\n Nö </s>\n"),
        (
            CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}"),
            "yes</s>\nNö</s>\n",
        ),
        (  # the system prompt moves to the last question
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.revindex < 3 }}"
            "{{ m.content }}]{% else %}{{ m.content }};{% endif %}{% endfor %}",
            "yes; Nö ;",
        ),
        (  # only the last answer has room for thoughts
            "{% for m in messages %}{{ m.role }}:{{ '<think/>' if loop.last }}{{ m.content }};{% endfor %}",
            "yes; Nö ;",
        ),
    ],
    ids=["plain", "trimmed", "moving", "thinking"],
)
def test_only_the_answers_of_a_chat_are_learned(load, template, learned):
    corpus = load({"a.jsonl": jsonl({"messages": CHAT}) * 2, "t.jinja": template}, chat_template_path="t.jinja")
    assert bytes(labels_of(corpus.training)).decode() == learned * 2


def test_a_chat_has_the_tokens_that_transformers_gives_it(load, tmp_path):
    import transformers

    write_tokenizer(tmp_path / "t")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "t")
    expected = theirs.apply_chat_template(CHAT, return_dict=False)
    corpus = load({"a.jsonl": jsonl({"messages": CHAT})}, {"tokenizer_path": "t"}, max_seq_len=len(expected) - 1)
    assert corpus.training[0][0].tolist() == expected[:-1]
    assert theirs.decode(labels_of(corpus.training)) == "yes</s>\n Nö </s>\n"


def test_a_share_is_held_out_with_no_label_in_both(load):
    corpus = load({"a.txt": "abcdefghi"}, eval_ratio=0.3, max_seq_len=2)
    assert (bytes(labels_of(corpus.training)), bytes(labels_of(corpus.held_out))) == (b"bcdefg", b"hi\n")


def test_the_cache_is_written_once_and_follows_its_inputs(load, tmp_path):
    def cache_files():
        return {path: path.stat().st_ino for path in (tmp_path / "cache").glob("*.tokens")}

    options = {"train_path": "a.jsonl", "cache_dir": "cache"}
    plain = load({"a.jsonl": jsonl({"text": "one", "other": "two"})})
    with ThreadPoolExecutor(4) as threads:
        corpora = list(threads.map(lambda _: load({}, **options), range(4)))
    assert {(text_of(corpus), corpus.fingerprint) for corpus in corpora} == {("one\n", plain.fingerprint)}
    (path,) = first = cache_files()
    assert text_of(load({}, max_seq_len=2, **options)) == "one\n" and cache_files() == first
    path.write_bytes(path.read_bytes()[2:])
    path.with_suffix(".killed.partial").touch()
    assert text_of(load({}, **options)) == "one\n"
    assert text_of(load({}, text_field="other", **options)) == "two\n"
    assert text_of(load({"a.jsonl": jsonl({"text": "three"})}, **options)) == "three\n"
    write_tokenizer(tmp_path / "t")
    assert ids_of(load({}, {"tokenizer_path": "t"}, **options).training)[0] == 0
    with pytest.raises(UsageError):
        load({"a.jsonl": "{"}, **options)
    assert len(cache_files()) == 4 and not list(tmp_path.glob("cache/*.partial")) and not (tmp_path / "home").exists()


def test_memory_does_not_grow_with_the_corpus(load, tmp_path):
    (tmp_path / "large.txt").write_text(PROSE * (40_000_000 // len(PROSE)), encoding="utf-8")
    tracemalloc.start()
    try:
        samples = load({}, train_path="large.txt").training
        assert samples.labelled(sample_at(0, len(samples), 0)) and tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert len(samples) > 300_000 and list(tmp_path.glob("home/hyper_parallel/*.tokens"))
