import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import random
import re
import tracemalloc
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from hyper_parallel.data.config import DataConfig
from hyper_parallel.data.documents import Chat, Piece, pieces
from hyper_parallel.data.formats import read_documents
from hyper_parallel.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


PLAIN = [said("user", 'Grüße, "you"\n\n007'), said("assistant", "NA")]
CALLING = [said("user", "Rain?"), said("assistant", "", tool_calls=[call("weather", city="Oslo", days=2)])]
ROWS = [
    {"messages": PLAIN, "tools": None, "chat_template_kwargs": {"enable_thinking": False}},
    {
        "messages": [*CALLING, said("tool", "wet", name="weather"), said("assistant", "Yes", weight=0, thinking="Hm")],
        "tools": [tool("weather", city="string", days="integer")],
    },
    {
        "messages": [PLAIN[0], said("assistant", "", tool_calls=[call("wait", days=0.5, at="2025-03-01"), call("go")])],
        "tools": [tool("wait", days="number", at="string"), tool("go")],
        "chat_template_kwargs": {"effort": "low"},
    },
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def as_strings(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    cell = lambda value: value if value is None or isinstance(value, str) else json.dumps(value)  # noqa: E731
    return [{name: cell(row.get(name)) for name in names} for row in rows]


def table(rows, **options):
    rows = as_strings(rows)
    writer = csv.DictWriter(file := io.StringIO(), rows[0], **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


def typed(rows):
    return pyarrow.json.read_json(io.BytesIO(jsonl(rows)))


def parquet(content, **options):
    pq.write_table(content, file := io.BytesIO(), **options)
    return file.getvalue()


def arrow(content, new=pa.ipc.new_stream, **options):
    with new(file := io.BytesIO(), content.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(content)
    return file.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


WRITERS = {
    "a.jsonl": jsonl,
    "a.jsonl.00": jsonl,
    "a.txt": jsonl,
    "no_suffix": lambda rows: json.dumps(rows).encode(),
    "a.json": lambda rows: json.dumps(rows, indent=2).encode("utf-16"),
    "spread.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "a.JSONL.gz": lambda rows: gzip.compress(jsonl(rows)),
    "a.jsonl.zst": lambda rows: zstd(jsonl(rows[:1])) + zstd(jsonl(rows[1:])),
    "a.json.xz": lambda rows: lzma.compress(json.dumps(rows).encode()),
    "a.csv": table,
    "a.csv.bz2": lambda rows: bz2.compress(table(rows, delimiter=";")),
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
    "a.parquet": lambda rows: parquet(typed(rows), row_group_size=2),
    "misnamed.json": lambda rows: parquet(typed(rows)),
    "strings.parquet": lambda rows: parquet(pa.Table.from_pylist(as_strings(rows))),
    "a.arrow": lambda rows: arrow(typed(rows)),
    "a.arrow.zst": lambda rows: zstd(arrow(typed(rows))),
    "a.feather": lambda rows: arrow(typed(rows), pa.ipc.new_file, compression="lz4"),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The documents in a file with this content, as plain values. A list of rows is written as JSONL."""
    monkeypatch.chdir(tmp_path)

    def plain(document):
        if isinstance(document, Chat):
            return document.messages, document.tools, document.options
        if isinstance(document, Piece):
            return document.text
        return document.ids.tolist(), None if document.learned is None else document.learned.tolist()

    def read(content, name="a.jsonl", **settings):
        content = jsonl(content) if isinstance(content, list) else content
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(map(plain, read_documents(Path(name), DataConfig(**settings), "data.train_path")))

    return read


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_documents(read, name):
    write = WRITERS[name]
    expected = [(row["messages"], row["tools"], row.get("chat_template_kwargs", {})) for row in ROWS]
    # As JSON, so that 2 is not 2.0.
    assert json.dumps(read(write(ROWS), name), sort_keys=True) == json.dumps(expected, sort_keys=True)
    texts = ["007", "NA", 'a, "b";\tc\n\nd', "null"]
    assert read(write([{"id": 1, "text": text} for text in texts]), name) == texts
    ids = [{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [7], "labels": [7]}]
    assert read(write(ids), name) == [([5, 6], [False, True]), ([7], None)]


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [said("System", "S"), said("USER", "Q\n\nI"), said(" Assistant", "A", name=None, tool_calls=[])]},
        {"conversations": [{"from": "human", "value": "Q\n\nI"}, {"from": "GPT", "value": "A"}], "system": "S"},
        {
            "messages": [
                {"from": who, "value": what} for who, what in [("system", "S"), ("human", "Q\n\nI"), ("gpt", "A")]
            ]
        },
        {"messages": {"role": ["system", "user", "assistant"], "content": ["S", "Q\n\nI", "A"]}},
        {"instruction": "Q", "input": "I", "output": "A", "system": "S"},
        {"Instruction": "Q\n\nI", " input": "", "OUTPUT": "A", "System Prompt": "S"},
        {"instruction": "Q", "context": "I", "response": "A", "system": "S", "category": "open"},
        {"prompt": "Q\n\nI", "completion": "A", "system": "S"},
        {"prompt": [said("system", "S"), said("user", "Q\n\nI")], "completion": [said("assistant", "A")]},
        {"prompt": [said("system", "S"), said("user", "Q\n\nI")], "completion": "A"},
        {
            "messages": [
                said(role, [{"type": "text", "text": text} for text in texts])
                for role, texts in [("system", "S"), ("user", "Q\n\nI"), ("assistant", "A")]
            ]
        },
    ],
    ids=lambda row: ",".join(row),
)
def test_each_shape_gives_the_chat_that_messages_would(read, row, name):
    expected = [said("system", "S"), said("user", "Q\n\nI"), said("assistant", "A")]
    assert read(WRITERS[name]([row]), name) == [(expected, None, {})]


def test_only_the_completion_is_learned(read):
    earlier = [*PLAIN, said("user", "And?")]
    expected = [PLAIN[0], {**PLAIN[1], "weight": 0}, earlier[2], said("assistant", "B")]
    assert read([{"prompt": earlier, "completion": expected[3:]}])[0][0] == expected
    pair = {"prompt": earlier, "chosen": earlier + expected[3:], "rejected": "C"}
    assert read([pair], completion_field="chosen")[0][0] == expected
    row = {"question": "[{'a': 1}]", "answer": 4, "text": "other"}
    chat = read([row], prompt_field="question", completion_field="answer")[0][0]
    assert chat == [said("user", "[{'a': 1}]"), said("assistant", "4")]


def test_tools_and_history_as_llama_factory_writes_them(read):
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALLING[1]["tool_calls"][0]["function"]))]
    turns += [("observation", "wet"), ("gpt", "Yes")]
    row = {"conversations": [{"from": who, "value": what} for who, what in turns], "tools": json.dumps([tool("go")])}
    assert read([row]) == [([*CALLING, said("tool", "wet"), said("assistant", "Yes")], [tool("go")], {})]
    row = {"instruction": "Q", "output": "A", "history": [[turn["content"] for turn in PLAIN]]}
    assert read([row])[0][0] == [*PLAIN, said("user", "Q"), said("assistant", "A")]


def test_a_null_argument_stays_unless_a_table_put_it_there(read):
    chat = lambda **arguments: [PLAIN[0], said("assistant", "", tool_calls=[call("f", **arguments)])]  # noqa: E731
    exported = {"messages": chat(a=None, b=None), "tools": [tool("f", a="string")]}
    exported["tools"][0]["function"]["parameters"]["properties"]["b"] = None
    exported["messages"][1]["content"] = None
    assert read([exported]) == [(chat(a=None), [tool("f", a="string")], {})]
    cells = pa.array([[json.dumps(message) for message in chat(a=None)]], pa.list_(pa.string()))
    for column in cells, cells.cast(pa.list_(pa.json_())):
        assert read(parquet(pa.table({"messages": column})), "a.parquet")[0][0] == chat(a=None)


def test_own_roles_thoughts_and_results(read):
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "A"}]
    row = {"messages": [said("Customer", "Q"), said("tool", {"type": "dog"}), said("agent", parts)]}
    expected = [said("user", "Q"), said("tool", '{"type": "dog"}'), said("assistant", "A", thinking="Hm")]
    assert read([row], roles={"customer": "user", "Agent": "assistant"})[0][0] == expected


def test_a_row_of_two_shapes_keeps_its_released_meaning_and_says_so(read):
    rows = [{"instruction": "Q", "output": "A", "text": "Q A"}] * 2
    with pytest.warns(UserWarning, match="line 1 is read as text, but fits alpaca too") as warned:
        assert read(rows) == ["Q A"] * 2
    assert len(warned) == 1
    assert read(rows, row_shape="text") == ["Q A"] * 2 and read(rows, text_field="output") == ["A"] * 2
    assert read(rows, row_shape="alpaca")[0][0] == [said("user", "Q"), said("assistant", "A")]
    assert read([{"messages": PLAIN, "text": "T", "chosen": PLAIN, "rejected": PLAIN}]) == [(PLAIN, None, {})]
    with pytest.warns(UserWarning, match="'system' beside its messages"):
        assert read([{"messages": PLAIN, "system": "S"}]) == [(PLAIN, None, {})]


def test_an_empty_answer_and_an_unread_context_are_warned_of(read):
    with pytest.warns(UserWarning, match="has 'context', which is not read"):
        assert len(read([{"prompt": "Q", "context": "C", "completion": "A"}])) == 1
    with pytest.warns(UserWarning, match="line 3 has an empty answer"):
        assert len(read("prompt,completion\nQ,A\nQ,\n", "a.csv")) == 2


def test_token_rows_lose_their_padding_and_keep_their_masks(read):
    draw = random.Random(0)
    for _ in range(100):
        documents = [[(draw.randrange(9), draw.random() < 0.7) for _ in range(draw.randint(1, 4))] for _ in range(2)]
        left, right = [0] * draw.randrange(3), [0] * draw.randrange(3)
        tokens = [token for document in documents for token in document]
        name = draw.choice(["labels", "completion_mask", "assistant_masks"])
        row = {
            "input_ids": [token for token, _ in tokens],
            "attention_mask": [1] * len(tokens),
            name: [(token if counts else -100) if name == "labels" else int(counts) for token, counts in tokens],
            "position_ids": [position for document in documents for position in range(len(document))],
        }
        row = {key: left + values + right for key, values in row.items()}
        if draw.random() < 0.5:
            row |= {"position_ids": None, "seq_lengths": list(map(len, documents))}
        columns = [tuple(map(list, zip(*document))) for document in documents]
        assert read([row]) == [(ids, None if all(learned) else learned) for ids, learned in columns]


BAD_ROWS = [
    (b'{"text": "a"', "is not valid JSON"),
    (b'{"text": "a\n{"text": "b"}', "is not valid JSON: Invalid control character at column 12"),
    (b"{'text': 'a'}", "is not valid JSON"),
    (b"[" * 100_000, "too deeply nested"),
    (b'[{"text": "a"},', "never ends"),
    (b'["a"]', "is not a JSON object"),
    (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
    (b'{"text": "\xe9"}', "not valid UTF-8"),
    ({"body": "a"}, "has neither 'text' nor 'messages', but ['body']"),
    ({"version": 1, "data": [{"messages": PLAIN}]}, "has its rows inside 'data'"),
    ({"text": {"0": "a", "1": "b"}}, 'orient="records"'),
    ({"text": None}, "must be a string, not null"),
    ({"messages": "hi"}, "must be a list of"),
    ({"messages": str(PLAIN)}, "not as Python prints it"),
    ({"prompt": str(PLAIN), "completion": "A"}, "not as Python prints it"),
    ({"messages": PLAIN[:1]}, "nothing to learn"),
    ({"prompt": PLAIN, "completion": PLAIN[:1]}, "nothing to learn"),
    ({"messages": [said("assistent", "A")]}, "It has the unknown role 'assistent'"),
    ({"messages": [{"content": "A"}]}, "has no role"),
    ({"messages": [said("assistant", None)]}, "has no content"),
    ({"messages": [said("assistant", "A", weight=0.5)]}, "must be 0 or 1"),
    ({"messages": [said("assistant", "", tool_calls="go()")]}, "must have calls like"),
    ({"messages": [said("user", [{"type": "image_url", "image_url": {}}])]}, "part of the type 'image_url'"),
    ({"messages": PLAIN, "tools": "[{"}, "'tools' must be a list"),
    ({"messages": PLAIN, "chat_template_kwargs": [1]}, "must be an object"),
    ({"conversations": PLAIN, "image": "a.png"}, "has 'image'"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pair"),
    ({"conversations": PLAIN, "chosen": "A", "rejected": "B"}, "preference pair"),
    ({"prompt": "Q", "completion": "A", "label": False}, "an answer to avoid"),
    ({"instruction": "Q", "output": None}, "'output' must be a string"),
    ({"input_ids": [1, 2], "labels": [2, -100]}, "do not shift them"),
    ({"input_ids": [1, 2], "labels": 1}, "'labels' must be a list of whole numbers"),
    ({"input_ids": [1, 2], "completion_mask": [1]}, "but 1 'completion_mask'"),
    ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "only 0 and 1"),
    ({"input_ids": [1, -2]}, "-2, which is no token"),
    *(({"input_ids": ids}, "list of whole numbers") for ids in ([1.5], [[1]], [1, None], ["1"], [1 << 70], None)),
]


@pytest.mark.parametrize(("row", "message"), BAD_ROWS, ids=lambda value: str(value)[:30])
def test_a_bad_row_is_named_with_its_file_and_line(read, row, message):
    good = b'{"text": "\\ud83d\\ude00' + b" fine" * 500 + b'"}\r\n\r\n'
    with pytest.raises(UsageError, match=re.escape(message)) as caught:
        read(good * 30 + (row if isinstance(row, bytes) else jsonl([row])))
    assert re.search(r"a\.jsonl.* line 61\b", str(caught.value))


@pytest.mark.parametrize(
    ("name", "place"), [("a.json", "line 602"), ("a.csv", "line 402"), ("a.parquet", "row 201"), ("a.arrow", "row 201")]
)
def test_each_format_tells_where_a_row_is(read, name, place):
    rows = [{"text": "a\nb"}] * 200 + [{"text": None}]
    content = table(rows[:-1]) + b"a,b" if name == "a.csv" else WRITERS[name](rows)
    with pytest.raises(UsageError, match=f"{name}, {place}\\b"):
        read(content, name)


def test_json_is_read_alike_wherever_its_blocks_end(read, monkeypatch):
    draw = random.Random(0)
    for _ in range(150):
        monkeypatch.setattr("hyper_parallel.data.text._BLOCK", draw.randint(1, 40))
        texts = ["".join(["x", *draw.choices('[]{},"\\\né😀', k=draw.randrange(30)), "x"]) for _ in range(4)]
        rows = [{"n": [-1.5e-9, float("-inf"), None, True], "text": text} for text in texts]
        content = json.dumps(rows, indent=draw.choice([None, 1]), ensure_ascii=draw.random() < 0.5)
        assert read(content, "a.json") == texts
        with pytest.raises(UsageError):
            read(content[: draw.randrange(1, len(content))], "a.json")
        broken = content.replace(json.dumps(texts[3], ensure_ascii=content.isascii()), "?")
        with pytest.raises(json.JSONDecodeError) as theirs:
            json.loads(broken)
        with pytest.raises(UsageError, match=f"column {theirs.value.colno}\\."):
            read(broken, "a.json")


def test_a_row_may_span_blocks_up_to_the_limit(read, monkeypatch):
    rows = [{"text": "a"}, {"text": "b" * 400_000}]
    assert "".join(read(rows)) == "".join(read(table(rows), "a.csv")) == "a" + "b" * 400_000
    monkeypatch.setattr("hyper_parallel.data.json_rows.MOST_ROW_CHARACTERS", 100_000)
    with pytest.raises(UsageError, match="line 2 is over the limit"):
        read(rows)


CELLS = 'prompt,completion\n007,"a, ""b""\n\nc"\nNA,1.50\n'
SAVED = {
    "semicolons": 'prompt;completion\n007;"a, ""b""\n\nc"\nNA;1.50\n',
    "declared": 'sep=:\nprompt:completion\n007:"a, ""b""\n\nc"\nNA:1.50',
    "marked": codecs.BOM_UTF8 + CELLS.replace("\n", "\r\n").encode(),
    "UTF-16": CELLS.encode("utf-16"),
    "title": "Our chats,\nMade in May\n,\n" + CELLS,
    "title like a column": "Messages\n\n" + CELLS,
    "fenced": f"```csv\n{CELLS}```\n",
    "empty rows": "\n" + CELLS.replace("\nNA", "\n,\n \n\nNA") + ",\n",
    "header": CELLS.replace("prompt,completion", " Prompt ,COMPLETION,"),
    "spaced": 'prompt, completion\n007, "a, ""b""\n\nc"\nNA, 1.50\n',
    "index": ',prompt,completion\n0,007,"a, ""b""\n\nc"\n1,NA,1.50\n',
    "joined": CELLS.replace("\nNA", "\n\ufeffprompt,completion\nNA"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it(read, content):
    expected = [["007", 'a, "b"\n\nc'], ["NA", "1.50"]]
    assert [[turn["content"] for turn in chat] for chat, *_ in read(content, "a.csv")] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"open\n2,"b"\n', "line 2 has a quote that is not closed"),
        ("a.csv", "text\nHello, you\n", "line 2 has 2 cells, but the header has 1"),
        ("a.csv", "text,id\nbroken\nline,1\n", "line 2 has 1 cells"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "body;kind\na;text\nb;code\n", "but ['body', 'kind']"),
        ("a.txt", "q\ta\n1\t2\n3\t4\n", "is a table whose header"),
        ("a.txt", "Export\n\nq;a\n1;2\n3;4\n5;6", "is a table whose header"),
        ("a.jsonl", '```json\n{"text": "a"}\n```', "'```json' starts no row"),
        ("a.dat", '1,"Hello, you",spam\n2,b,ham\n3,c,ham\n', "is a table whose header"),
        *(
            (name, "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "a Git LFS pointer")
            for name in ("a.txt", "a.jsonl.gz", "a.parquet", "a.csv")
        ),
        ("a.txt", "/annex/objects/SHA256E-s9--ab.txt\n", "a git-annex pointer"),
        ("a.txt", "\n<!DOCTYPE html>\n<title>404</title>", "a web page"),
        ("a.txt", "<rows>\n<row>a</row>\n<row>b</row>\n</rows>", "is XML"),
        ("a.txt", "- prompt: Q\n  completion: A\n", "is YAML"),
        ("a.yaml", "- prompt: Q\n  completion: A\n", "is YAML"),
        ("a.jsonl.dvc", "outs:\n- md5: ab", "a DVC pointer"),
        ("a.txt", "{\\rtf1 Hello}", "is RTF"),
        ("a.txt", "%PDF-1.4\n", "a PDF"),
        ("a.xlsx", "PK\x03\x04", "an Office document"),
        ("a.txt", "a\x01b\x02" * 9, "control characters"),
        ("a.png", b"\x89PNG\0", "NUL bytes"),
        ("a.txt", "{'text': 'a'}\n", "not valid JSON"),
        ("a.txt", "[1, 2, 3]", "not a JSON object"),
        ("a.txt", '["a", "b"]\n["c", "d"]\n', "not a JSON object"),
        ("xab", 'cut"}\n{"text": "a"}\n{"text": "b"}\n{"te', "line 1 is not valid JSON"),
        ("a.ipynb", '{\n "cells": []\n}', "but ['cells']"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.parquet", parquet(pa.table({"body": ["a"]})), "but ['body']"),
        ("a.arrow", arrow(pa.table({"text": ["a" * 99]}))[:-40], "not a whole Arrow file"),
        ("a.arrow", arrow(pa.table([["a"], ["b"]], ["text", "text"])), "two columns named 'text'"),
        ("a.arrow", b"", "cannot be read"),
        ("a.txt.gz", gzip.compress(b"abc", mtime=0)[:-9], "cannot be read"),
        ("a.txt.zst", zstd(bytes(range(32, 127)))[:-9], "cannot be read"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_not_prose_is_never_learned_as_prose(read, name, content, message):
    with pytest.raises(UsageError, match=re.escape(message)) as caught:
        read(content, name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "Yes, we can\nNo, we won't\nWell, who knows\nOh, you",
        "text, images and sound\nare media",
        "Text\nA chapter on it.",
        "[1] A note.\n[2] Another.",
        '["Quoted"](a link) starts this',
        "{braces} are fine",
        "\tOne paragraph.\n\tAnother.\n\tA third.\n\tMore.",
        "| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |",
        "PAR1 is a receptor.",
        "<s>A line.</s>\n<s>Another.</s>",
        "import os\n\nprint({'a': 1})",
    ],
)
def test_prose_that_resembles_a_format_stays_prose(read, text):
    assert read(text, "a.txt") == read(text, "a") == [text.strip()]


def test_the_format_can_be_set(read):
    assert read('{"text": "a"}', format="text") == ['{"text": "a"}']
    assert read("text\na", "a.txt", format="csv") == read('{"body": "a"}', "b", format="jsonl", text_field="body")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encoding_line_ends_and_blank_lines_change_nothing(read, encoding, line_end):
    rows = '\n{"text": "né\\nb\u2028c"}\n \n\n\ufeff{"text": ""}\n'
    for name, text in {"a.txt": "\nné\nb\u2028c\n\n", "a.jsonl": rows, "a.csv": 'text\n"né\nb\u2028c"\n\n'}.items():
        content = text.replace("\n", line_end).encode(encoding)
        for packed in content, gzip.compress(content), zstd(content):
            assert read(packed, name) == ["né\nb\u2028c"]


def test_pieces_join_to_the_document(monkeypatch):
    monkeypatch.setattr("hyper_parallel.data.documents.PIECE", 7)
    draw = random.Random(0)
    for _ in range(300):
        blocks = ["".join(draw.choices("ab \n", k=draw.randrange(20))) for _ in range(draw.randrange(5))]
        found = list(pieces(blocks))
        assert "".join(piece.text for piece in found) == "".join(blocks).strip()
        assert [(bool(p.before), p.is_last) for p in found] == [(i > 0, p is found[-1]) for i, p in enumerate(found)]
        assert all(0 < len(piece.text) <= 7 for piece in found)


def test_any_row_gives_documents_or_a_usage_error(read):
    draw = random.Random(0)
    keys = ["messages", "conversations", "prompt", "completion", "instruction", "output", "tools", "history", "system"]
    keys += ["input_ids", "labels", "seq_lengths", "role", "content", "tool_calls", "function", "weight", "type"]

    def value(depth):
        if depth and draw.random() < 0.6:
            items = {draw.choice(keys): value(depth - 1) for _ in range(draw.randrange(4))}
            return draw.choice([items, list(items.values()), [said("assistant", "A") | items]])
        return draw.choice([None, 0, 1, 0.5, True, "", "user", "[]", "{}", "3", [1, 2], PLAIN, [tool("f")]])

    outcomes = set()
    for _ in range(600):
        try:
            with warnings.catch_warnings(record=True):
                warnings.simplefilter("always")
                outcomes.add(len(read([{key: value(3) for key in draw.sample(keys[:12], 3)}])))
        except UsageError:
            outcomes.add("refused")
    assert {1, "refused"} <= outcomes


@pytest.mark.parametrize("name", ["no_suffix", "a.jsonl.zst", "a.csv", "a.parquet", "a.arrow"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    draw = random.Random(0)
    rows = [{"text": draw.randbytes(2000).hex()} for _ in range(1500)]
    columnar = {
        "a.parquet": lambda content: parquet(
            content, use_dictionary=False, write_batch_size=16, data_page_size=1 << 16
        ),
        "a.arrow": arrow,
    }
    path = tmp_path / name
    path.write_bytes(columnar[name](pa.Table.from_pylist(rows)) if name in columnar else WRITERS[name](rows))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [pa.total_allocated_bytes() - before for _ in read_documents(path, DataConfig(), "data.train_path")]
        assert len(held) == len(rows) and max(held) + tracemalloc.get_traced_memory()[1] < 4_500_000
    finally:
        tracemalloc.stop()


def test_own_roles_and_files_of_markup_are_read_with_a_warning(tmp_path):
    (chats := tmp_path / "a.jsonl").write_bytes(jsonl([{"messages": [said("Narrator", "Once"), PLAIN[1]]}] * 2))
    (page := tmp_path / "a.html").write_text("<html><p>Hi</p></html>")
    with pytest.warns(UserWarning, match="line 1 has the unknown role 'Narrator'") as warned:
        assert [chat.messages[0]["role"] for chat in read_documents(chats, DataConfig(), "")] == ["Narrator"] * 2
    assert len(warned) == 1
    with pytest.warns(UserWarning, match="html files are learned as they are written"):
        assert [piece.text for piece in read_documents(page, DataConfig(), "")] == [page.read_text()]


@pytest.mark.parametrize(
    ("row", "settings", "doubt"),
    [
        ({"text": "a", "chat": PLAIN}, {"messages_field": "chats"}, "no row read from 'chats'"),
        ({"messages": PLAIN, "body": "a"}, {"text_field": "body"}, "no row read from 'body'"),
        ({"instruction": "Q", "response": "A"}, {"completion_field": "anwser"}, "from 'prompt' and 'anwser'"),
        ({"prompt": "", "completion": "A"}, {}, "has an empty 'prompt'"),
        ({"messages": [*PLAIN, PLAIN[0]], "completion": "A"}, {}, "'completion' after its last question"),
    ],
)
def test_a_key_that_was_meant_but_is_not_read_gets_a_warning(tmp_path, row, settings, doubt):
    (path := tmp_path / "a.jsonl").write_bytes(jsonl([row]))
    with pytest.warns(UserWarning, match=doubt):
        list(read_documents(path, DataConfig(**settings), ""))
    path.write_bytes(jsonl([{"prompt": "Q", "response": "other"}]))
    with pytest.raises(UsageError, match="has neither"):
        list(read_documents(path, DataConfig(completion_field="anwser"), ""))
