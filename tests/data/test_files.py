import hashlib
import http.server
import json
import threading
import urllib.parse
from pathlib import Path

import pytest

from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.files import find_files, passed_over
from hyper_parallel.data.formats import read_documents
from hyper_parallel.errors import UsageError
from tests.data.test_formats import ROWS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TRAIN, EVAL = "data.train_path", "data.eval_path"
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/a-*}
  - {split: test, path: [data/b-*]}
- config_name: fr
  data_dir: fr
- config_name: sft
  data_files:
  - {split: train_sft, path: "**/a-0.jsonl"}
  - {split: train_gen, path: data/a-1.jsonl}
  - {split: test_sft, path: data/b-0.jsonl}
---
# A data set
"""
CARDED = "data/a-0.jsonl data/a-1.jsonl data/b-0.jsonl fr/train.jsonl fr/dev.jsonl"


def content_of(name):
    return "text\na" if ".csv" in name else json.dumps({"text": name})


def write(names, folder="d"):
    for name in names.split():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(content_of(name))


def found(paths, key=TRAIN, find=find_files):
    return " ".join(path.as_posix().removeprefix("d/") for path in find(paths, key, DataConfig()))


def documents(paths, key=TRAIN):
    return [each for path in find_files(paths, key, DataConfig()) for each in read_documents(path, DataConfig(), key)]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A hub on loopback with one data set, so that no test here can reach another. It notes what is downloaded."""
    from huggingface_hub import constants

    files = {"README.md": CARD, ".gitattributes": "*", **{name: content_of(name) for name in CARDED.split()}}
    commit, downloaded = "c" * 40, []
    digest = lambda text: hashlib.sha1(text.encode()).hexdigest()  # noqa: E731
    tree = [{"type": "file", "path": name, "size": len(text), "oid": digest(text)} for name, text in files.items()]
    pages = {f"/datasets/us/chats/resolve/{commit}/{name}": text for name, text in files.items()}
    pages[f"/api/datasets/us/chats/tree/{commit}"] = json.dumps(tree)
    for end in "", "/revision/main", "/revision/v1":
        pages[f"/api/datasets/us/chats{end}"] = json.dumps({"id": "us/chats", "sha": commit})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(path := urllib.parse.unquote(self.path.partition("?")[0]))
            self.send_response(404 if page is None else 200)
            for name, value in {
                "X-Repo-Commit": commit,
                "ETag": digest(page or ""),
                "Content-Length": len(page or ""),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET" and page is not None:
                downloaded.extend(path.split(f"/resolve/{commit}/")[1:])
                self.wfile.write(page.encode())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The library reads its environment once, when it is imported.
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield downloaded
        server.shutdown()


@pytest.mark.parametrize(
    ("train", "held_out", "others"),
    [
        ("train.jsonl", "test.jsonl", "README.md LICENSE.txt dataset_info.json NOTES.md"),
        ("Train.csv", "Dev.csv", "test.csv all.csv"),
        ("chats.jsonl", "chats_test.jsonl.gz", "stats.json .hidden.jsonl a.png a.md5 cache-0123456789abcdef.arrow"),
        ("myTrainSet.json", "heldOutData.json", ""),
        ("train.jsonl.00 train.jsonl.01", "valid.jsonl.aa", "train.jsonl.bak"),
        ("train/a.jsonl train/test_of_time.jsonl", "val/a.jsonl", "test/a.jsonl"),
        ("en/train/0.parquet fr/train/0.parquet", "en/validation/0.parquet", "paper.md"),
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", "data/extra-00000-of-00001.parquet"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("corpus_train.txt", "corpus_val.txt", ""),
        ("train_books.txt", "test_books.txt", ""),
        ("book.txt", "test.txt", "readme.txt"),
    ],
)
def test_a_folder_gives_each_key_its_split(train, held_out, others):
    write(f"{train} {held_out} {others}")
    assert (found("d"), found("d", EVAL)) == (train, held_out)
    assert set(found("d", find=passed_over).split()) == {*held_out.split(), *others.split()} - {".hidden.jsonl"}


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl b.txt e/c.md",
        "blood-test.txt dev/setup.md testing-tips.md",
        "how-to-train.md other.md",
        "constraint.jsonl contest.jsonl devices.jsonl latest.jsonl",
        "extra.jsonl train.jsonl",
        "citation.jsonl license_questions.jsonl",
        "a-00000-of-00001.jsonl b-00000-of-00001.jsonl",
    ],
)
def test_other_names_are_no_splits(names):
    write(names)
    assert found("d") == names


def test_lists_globs_and_variables(monkeypatch):
    write("train.jsonl test.jsonl README.md e/c.md [1].txt")
    assert (
        found(["d/e/**/*.md", "d/[1].txt", "d/e", "d/README.md", "d/test.jsonl"])
        == "e/c.md [1].txt README.md test.jsonl"
    )
    assert (found("d/*.jsonl"), found("d/*", EVAL), found("d/te*")) == ("train.jsonl", "test.jsonl", "test.jsonl")
    assert found("d:test") == "test.jsonl" and found("d/e", EVAL) == "e/c.md"
    monkeypatch.setenv("CORPUS", "d")
    assert found(["$CORPUS/test.jsonl", "${CORPUS}:train"]) == "test.jsonl train.jsonl"


@pytest.mark.parametrize(
    ("names", "path", "key", "message"),
    [
        ("README.md a.xlsx", "d", TRAIN, "file of data, only README.md, a.xlsx"),
        ("README.md", "d/*", TRAIN, "matches only README.md"),
        ("test.jsonl", "d", TRAIN, "no train split, but test. .* add ':test'"),
        ("train.jsonl", "d", EVAL, "no validation or test split"),
        ("train.jsonl", "d:dev", TRAIN, "no split 'dev', but train"),
        ("train.jsonl", "d:en:train", TRAIN, "no config 'en'"),
        ("train_a-00000-of-00001.arrow train_b-00000-of-00001.arrow", "d", TRAIN, "splits train_a, train_b. Choose"),
        ("a.txt", "d/*.text", TRAIN, "matches no file"),
        ("a.txt", "d/b", TRAIN, "'d/b' does not exist. Paths are relative to [^ ]*$"),
        ("a.txt", "e/a.txt", TRAIN, "'e/a.txt' does not exist. Paths are relative to [^ ]*$"),
        ("a.txt", "e/a", TRAIN, "'e/a' does not exist. .* Nor did the hub"),
        ("a.txt", "hf://datasets/chats", TRAIN, "must be hf://datasets/OWNER/NAME"),
        ("a.txt", "/dev/null", TRAIN, "a pipe or a device"),
        ("a.txt", "s3://bucket/a.txt", TRAIN, "s3://bucket/a.txt"),
        ("a.txt", "$NEVER_SET/a.txt", TRAIN, "NEVER_SET, which is not set"),
    ],
)
def test_mistakes_are_named(names, path, key, message):
    write(names)
    with pytest.raises(UsageError, match=message):
        found(path, key)


@pytest.mark.parametrize(
    ("names", "taken", "warning"),
    [
        ("train.csv train.jsonl train.jsonl.gz", "train.jsonl", "the same data in another format"),
        ("a-00001-of-00002.jsonl", "a-00001-of-00002.jsonl", "only 1 of the 2 files"),
        ("notes.txt chats.zip", "notes.txt", "and not chats.zip"),
        ("notes.txt prices.tsv", "notes.txt", "prices.tsv, for want of known columns"),
    ],
)
def test_a_doubtful_folder_is_warned_of(names, taken, warning):
    write(names)
    with pytest.warns(UserWarning, match=warning):
        assert found("d") == taken


@pytest.mark.parametrize("name", ["d", "us/chats", "hf://datasets/us/chats@v1"])
def test_a_card_declares_configs_and_splits(name):
    write(CARDED)
    Path("d/README.md").write_text(CARD)
    for end, key, expected in [
        ("", TRAIN, "data/a-0.jsonl data/a-1.jsonl"),
        ("", EVAL, "data/b-0.jsonl"),
        (":test", TRAIN, "data/b-0.jsonl"),
        (":fr", TRAIN, "fr/train.jsonl"),
        (":fr", EVAL, "fr/dev.jsonl"),
        (":sft:train_sft", TRAIN, "data/a-0.jsonl"),
        (":sft", EVAL, "data/b-0.jsonl"),
    ]:
        assert [piece.text for piece in documents(name + end, key)] == expected.split()
    with pytest.raises(UsageError, match="has the splits train_sft, train_gen"):
        found(f"{name}:sft")


def test_several_configs_need_a_choice():
    write(CARDED)
    Path("d/README.md").write_text(CARD.replace("default", "en"))
    with pytest.raises(UsageError, match="has the configs en, fr, sft"):
        found("d")


def test_the_hub_gives_one_split_which_then_needs_no_network(hub, monkeypatch):
    first = found("us/chats")
    assert sorted(hub) == [".gitattributes", "README.md", "data/a-0.jsonl", "data/a-1.jsonl"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert found("us/chats") == first
    with pytest.raises(UsageError, match="Nor did the hub"):
        found("us/chats", EVAL)


def test_folders_that_datasets_saved():
    import datasets

    columns = {name: [row.get(name) for row in ROWS] for name in ROWS[0]}
    chats = datasets.Dataset.from_dict(columns, on_mixed_types="use_json")
    expected = [(row["messages"], row["tools"]) for row in ROWS]
    chats.save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"n": 1})  # leaves its cache beside the shards
    assert list(Path("one").glob("cache-*.arrow")) and [chat[:2] for chat in documents("one")] == expected
    datasets.DatasetDict(train=chats.select([0, 1]), test=chats.select([2]), unsupervised=chats).save_to_disk("all")
    assert [chat[:2] for chat in documents("all")] == expected[:2]
    assert [chat[:2] for chat in documents("all", EVAL) + documents("all/test")] == expected[2:] * 2
    chats.to_parquet("repository/data/train-00000-of-00001.parquet")
    assert [chat[:2] for chat in documents("repository")] == expected
    Path("one/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match="lacks data-00001-of-00002"):
        found("one")
