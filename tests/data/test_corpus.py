"""From files to samples: packing, holding out, mixing, the cache and the `data` command."""

import itertools
import json
import random
import re
import stat
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hyper_parallel.data.samples import IGNORED
from hyper_parallel.data.summary import concerns, summary
from hyper_parallel.errors import UsageError
from hyper_parallel.trainer import Config
from hyper_parallel.trainer.checks import corpus_of
from tests.trainer.runs import TEMPLATE, chat, command
from tests.trainer.vocabularies import PROSE, write_tokenizer


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes files by name, and loads the corpus. The first file is the default `train_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    (tmp_path / "t.jinja").write_text(TEMPLATE)

    def load(files, model=None, **data):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = {"train_path": next(iter(files), None), "chat_template_path": "t.jinja", **data}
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


@pytest.mark.parametrize("kind", ["byte_level", "spaces"])
def test_streaming_gives_the_tokens_of_the_whole_text(load, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("hyper_parallel.data.documents.PIECE", 500)
    tokenizer, texts = write_tokenizer(tmp_path / "t", kind), [PROSE.strip(), " ".join(PROSE[:5000].split())]
    files = {"a.txt": texts[0], "b.jsonl": jsonl({"text": texts[1]})}
    corpus = load(files, {"tokenizer_path": "t"}, train_path=list(files))
    assert ids_of(corpus.training) == [token for text in texts for token in (*tokenizer.encode(text).ids, 1)]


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


def documents_of(samples):
    """For each sample, its documents, with the learned bytes in upper case."""
    return [
        ["".join(chr(t).upper() if t >= 0 else chr(~t) for t in run) for run in samples.runs(index)]
        for index in range(len(samples))
    ]


CHATS = jsonl(chat("q", "aa"), chat("qq", "b"), chat("q", "cccc"), chat("q" * 9, "d" * 9), chat("q" * 30, "e"))
FITTING = ["<q><AA.", "<qq><B.", "<q><CCCC."]


def test_chats_stay_whole_and_text_is_concatenated(load):
    files = {"a.jsonl": jsonl({"text": "text " * 4}) + CHATS}
    samples = documents_of(load(files, max_seq_len=15).training)
    assert samples[:2] == [["TEXT TEXT TEXT T"], ["TEXT\n"]]
    assert sorted(itertools.chain(*samples[2:])) == sorted([*FITTING, "<qqqqqqqqq><DDDD"]) and len(samples) == 5
    alone = documents_of(load(files, max_seq_len=15, packing="none", too_long="drop").training)
    assert alone == [["TEXT TEXT TEXT T"], ["TEXT\n"], *([each] for each in FITTING)]
    joined = load(files, max_seq_len=15, packing="concatenate").training
    assert bytes(labels_of(joined)).decode() == "ext text text text\naa.b.cccc.ddddddddd.e." and not joined.is_packed


def test_what_is_lost_is_counted_aloud(load):
    files = {"a.jsonl": CHATS + jsonl({"input_ids": [1, 2, 3], "labels": [-100] * 3})}
    too_long, empty = concerns(corpus := load(files, max_seq_len=15))
    assert re.search("15 in data.train_path 'a.jsonl': 2. .* 1 are cut and 1 dropped.* loses 8 .* needs 34", too_long)
    assert re.search("no token to learn .*: 1", empty)
    assert summary(corpus) == [
        "Training data: 1 file (a.jsonl), 6 documents, 83 tokens",
        "  3 samples of 15 tokens (packing: whole), 40.0% labelled, 22.2% padding",
    ]
    assert "0 are cut and 2 dropped, which loses 12" in concerns(load(files, max_seq_len=15, too_long="drop"))[0]
    with pytest.raises(UsageError, match=r"no chat whose answer fits in 3 tokens.* needs 34"):
        load(files, max_seq_len=3)


def test_every_label_is_trained_on_or_held_out_once(load, monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.packing._WINDOW", 7)
    monkeypatch.setattr("hyper_parallel.data.documents.PIECE", 5)
    monkeypatch.setattr("hyper_parallel.data.encoding._BATCH_CHARACTERS", 256)
    draw = random.Random(0)
    for _ in range(60):
        length, packing = draw.randint(14, 30), draw.choice(["auto", "whole", "none", "concatenate"])
        texts = ["#" + "".join(draw.choices("tuvw", k=draw.randint(9, 70))) for _ in range(draw.randint(0, 6))]
        answers = ["".join(draw.choices("abc", k=draw.randint(1, 6))) for _ in range(draw.randint(9, 30))]
        rows = [{"text": text} for text in texts] + [chat("q" * draw.randint(1, 4), answer) for answer in answers]
        draw.shuffle(rows)
        corpus = load({"a.jsonl": jsonl(*rows)}, max_seq_len=length, packing=packing, eval_ratio=draw.choice([0, 0.3]))
        parts = [part for part in (corpus.training, corpus.held_out) if part]
        learned = "".join(bytes(labels_of(part)).decode() for part in parts).replace("#", "")
        assert sorted(learned) == sorted("".join([*(t[1:] + "\n" for t in texts), *(a + "." for a in answers)]))
        for part in parts:
            for index, tally in enumerate(part.tallies(np.arange(len(part))).tolist()):
                sizes = [len(run) - 1 for run in part.runs(index)]
                assert tally == [(part[index][1] >= 0).sum(), sum(sizes), sum(n * (n + 1) // 2 for n in sizes)]
            chats = [each for sample in documents_of(part) for each in sample if "." in each or "q" in each]
            assert packing == "concatenate" or all(re.fullmatch(r"<q+><[ABC]+\.", each) for each in chats)


def test_rows_of_ids_give_the_samples_of_their_chats(load):
    chats = load({"a.jsonl": CHATS}, max_seq_len=40).training
    runs = [
        run
        for index in range(5)
        for run in load({"a.jsonl": CHATS}, max_seq_len=40, packing="none").training.runs(index)
    ]
    rows = [{"input_ids": np.maximum(r, ~r).tolist(), "labels": np.where(r < 0, -100, r).tolist()} for r in runs]
    assert documents_of(load({"b.jsonl": jsonl(*rows)}, max_seq_len=40).training) == documents_of(chats)
    with pytest.raises(UsageError, match=r"b\.jsonl, line 2 has token 999"):
        load({"b.jsonl": jsonl({"input_ids": [1, 2]}, {"input_ids": [1, 999]})})


def test_no_text_gets_its_start_or_end_token_twice(load, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "t")
    rows = jsonl(*({"text": text} for text in ("The", "<s>The", "The</s>", "<s>The</s>\n")))
    assert ids_of(load({"a.jsonl": rows}, {"tokenizer_path": "t"}).training) == [*tokenizer.encode("The").ids, 1] * 4


def test_sources_are_mixed_by_weight(load):
    files = {"a.txt": "a" * 99, "b.jsonl": jsonl(*(chat("q", f"b{number}") for number in range(10)))}
    mix = [{"path": "a.txt", "weight": 1}, {"path": ["b.jsonl"], "weight": 3}]
    corpus = load(files, train_path=mix, max_seq_len=10, eval_path=None)
    drawn = [documents_of(corpus.training)[index][0] for index in corpus.training.chosen(np.arange(40), 0)]
    assert sorted(each for each in drawn if "B" in each) == sorted([f"<q><B{number}." for number in range(10)] * 3)
    assert "for 75.0% of the samples: 1 file (b.jsonl)" in summary(corpus)[2]
    assert corpus.fingerprint != load(files, train_path=mix[::-1], max_seq_len=10).fingerprint
    held_out = documents_of(load(files, train_path=mix, max_seq_len=10, eval_ratio=0.1).held_out)
    assert held_out == [["A" * 10 + "\n"], ["<q><B9."]]


def test_a_file_that_is_held_out_whole_and_a_weight_that_cannot_be_met_are_named(load):
    files = {"a.jsonl": jsonl(chat("q", "a")) * 9, "b.jsonl": jsonl(chat("q", "b")), "c.txt": "c"}
    assert "holds out all of 'b.jsonl'" in concerns(load(files, train_path=["a.jsonl", "b.jsonl"], eval_ratio=0.1))[0]
    assert not concerns(load(files, train_path=["b.jsonl", "a.jsonl"], eval_ratio=0.1))
    mix = [{"path": "a.jsonl", "weight": 99}, {"path": "c.txt", "weight": 1}]
    assert "gets 50.0% of the samples and not its weight's 99.0%" in concerns(load(files, train_path=mix))[0]


def test_a_template_may_be_kept_in_json(load):
    files = {"a.jsonl": CHATS, "t.json": json.dumps({"chat_template": TEMPLATE})}
    assert load(files, chat_template_path="t.json").fingerprint == load(files).fingerprint


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"eval_path": "./a.txt"}, "does not hold it out"),
        ({"eval_ratio": 0.99}, "leaves none of 4 tokens"),
        ({"train_path": "chat.jsonl", "eval_ratio": 0.1}, "leaves none of 6 tokens"),
        ({"train_path": [{"path": "a.txt", "weight": 1}] * 2, "eval_ratio": 0.5}, "in two sources of the mix"),
        ({"chat_template_path": "chat.jsonl"}, "JSON with no single 'chat_template'"),
        ({"train_path": "mute.jsonl"}, "is all prompts"),
        ({"cache_dir": "a.txt/cache"}, "Choose another data.cache_dir"),
        ({"cache_dir": "s3://bucket"}, "data.cache_dir"),
    ],
)
def test_mistakes_are_named(load, data, message):
    mute = jsonl({"input_ids": [1, 2], "labels": [-100, -100]})
    with pytest.raises(UsageError, match=message):
        load({"a.txt": "abc", "chat.jsonl": jsonl(chat("q", "a")), "mute.jsonl": mute}, **data)


@pytest.mark.parametrize("is_large", [False, True])
def test_the_cache_is_private_and_no_damage_to_it_goes_unseen(load, tmp_path, monkeypatch, is_large):
    monkeypatch.setattr("hyper_parallel.data.cache._LARGE", 0 if is_large else 1 << 30)
    options = {"train_path": "a.jsonl", "cache_dir": "cache", "max_seq_len": 40}
    expected = documents_of(load({"a.jsonl": CHATS}, **options).training)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache").iterdir()} == {0o600}
    for path in sorted((tmp_path / "cache").glob("*.tokens")):
        content = path.read_bytes()
        for place in {*range(0, len(content), 97), *range(len(content) - 12, len(content))}:
            load({}, **options)
            (other := tmp_path / "other").write_bytes(
                content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
            )
            other.replace(path)
            assert documents_of(load({}, **options).training) == expected and path.read_bytes() == content


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["concatenate", "whole"])
def test_memory_does_not_grow_with_the_corpus(load, tmp_path, monkeypatch, packing):
    monkeypatch.setattr("hyper_parallel.data.packing._WINDOW", 1000)
    (tmp_path / "large.txt").write_text(PROSE * (40_000_000 // len(PROSE)), encoding="utf-8")
    tracemalloc.start()
    try:
        samples = load({}, train_path="large.txt", packing=packing, max_seq_len=2048).training
        assert samples.total().labelled >= 39_000_000 and tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
    assert list(tmp_path.glob("home/hyper_parallel/*.tokens"))


def test_the_command_shows_what_is_learned_and_what_does_not_fit(load, tmp_path, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    load({"a.jsonl": CHATS + jsonl(chat("[b]", "\x1b[2Jé"))})
    (tmp_path / "run.yaml").write_text("data: {train_path: a.jsonl, chat_template_path: t.jinja, max_seq_len: 15}")
    with pytest.warns(UserWarning, match="1 are cut and 1 dropped"):
        shown = command("data", "run.yaml", "--samples=9")
    for words in ("<q><[[aa.]]", "<qqqqqqqqq><[[dddd]]", r"<[b]><[[\x1b[2Jé.]]", "6 documents", "longest has 35"):
        assert words in shown
    fitting, _, longer = shown.partition("Documents by")[2].partition("data.max_seq_len 15")
    assert [sum(map(int, re.findall(r"to \d+ +(\d+)", part))) for part in (fitting, longer)] == [4, 2]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "<q><\x1b[30;42maa.\x1b[0m" in command("data", "run.yaml", "--data.max_seq_len=200", "--full")
