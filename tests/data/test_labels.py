"""What is learned of a chat, under small templates of known shapes and under all that trl ships."""

import importlib.util
import json
import random
import re
from pathlib import Path

import pytest

from hyper_parallel.cli.generate import _until
from hyper_parallel.data.chat import ChatTemplate
from hyper_parallel.data.documents import Chat
from hyper_parallel.data.tokenizer import Tokenizer, load_tokenizer
from hyper_parallel.errors import UsageError
from tests.trainer.vocabularies import CHATML, write_tokenizer

SHIPPED = sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
SPECIAL = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def turns(body, prompt=PROMPT):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{prompt}"


PLAIN = turns("<{{ m.role }}>{{ m.content }}" + CALLS + "<end>\n")


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, content="", name="weather", **more):
    function = {"name": name, "arguments": arguments}
    return answer(content, tool_calls=[{"type": "function", "id": "abcdefghi", "function": function}], **more)


def result(content):
    return {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": content}


def template_of(source):
    tokenizer = Tokenizer()
    tokenizer.special = SPECIAL
    return ChatTemplate(source, tokenizer)


def learned(source, messages, tools=None, **options):
    template = template_of(source) if isinstance(source, str) else source
    text, spans = template.with_answers(Chat(messages, tools, "row 1", options))
    return [text[start:stop] for start, stop in spans]


TWO = [user("ask"), answer("one", thinking="why"), user("more"), answer("two", reasoning="because")]
CALLING = [user("ask"), call({"k": 1}, name="f"), result("r"), answer("one"), user("more"), answer("two")]
THINK = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content and loop.last }}"
SHAPES = {
    "white space after the end": (PLAIN, TWO, ["one<end>", "two<end>"]),
    "only the last turn reasons": (
        turns("<{{ m.role }}>" + THINK + "{{ m.content }}<end>"),
        TWO,
        ["one<end>", "<think>because</think>two<end>"],
    ),
    "the prompt opens the reasoning": (
        turns("<{{ m.role }}>" + THINK + "{{ m.content }}<end>", PROMPT.replace("t>", "t><think>")),
        [user("ask"), answer("<table>"), *TWO[2:]],
        ["<table><end>", "because</think>two<end>"],
    ),
    "no prompt, so the model writes its header": (
        turns("<{{ m.role }}>{{ m.content }}<end>", ""),
        TWO,
        ["<assistant>one<end>", "<assistant>two<end>"],
    ),
    "a prompt at all times": (
        turns("<|start|>{{ m.role }}:{{ m.content }}<end>", "<|start|>assistant:"),
        TWO,
        ["one<end>", "two<end>"],
    ),
    "the last turn is left open": (
        turns("<{{ m.role }}>{{ m.content }}{{ '<end>\n' if add_generation_prompt or not loop.last }}"),
        TWO,
        ["one<end>", "two<end>"],
    ),
    "the next header ends a turn": (
        turns("<{{ m.role }}>{{ m.content }}" + CALLS),
        CALLING,
        ['f{"k": 1}<tool>', "one<user>", "two<user>"],
    ),
    "the chat has an end of its own": (
        PLAIN + "{{ eos_token if not add_generation_prompt }}",
        TWO,
        ["one<end>", "two<end>"],
    ),
    "tools and the system prompt move to the last question": (
        "{% for m in messages[1:] %}{{ '<tools>' + messages[0].content + '<end>' if loop.revindex < 3 and m.role == "
        "'user' }}<{{ m.role }}>{{ m.content }}" + CALLS + "<end>{% endfor %}" + PROMPT,
        [{"role": "system", "content": "rules"}, *CALLING],
        ['f{"k": 1}<end>', "one<end>", "two<end>"],
    ),
    "a later system message moves above a greeting": (
        "{% for m in messages if m.role == 'system' %}{{ m.content }};{% endfor %}"
        + turns("{{ {'user': '<user>' + m.content + '<assistant>', 'assistant': m.content + '<end>'}[m.role] }}", ""),
        [{"role": "system", "content": "a"}, answer("hi"), {"role": "system", "content": "rules"}, *TWO[:2]],
        ["hi<end>", "one<end>"],
    ),
    "numbered turns": (
        turns(
            "<{{ m.role }}> {{ loop.index }}:{{ m.content }}<end>",
            PROMPT.replace("t>", "t> {{ messages | length + 1 }}:"),
        ),
        TWO * 6,
        ["one<end>", "two<end>"] * 6,
    ),
    "no markers": (
        turns("{{ m.role }}: {{ m.content }}" + CALLS + "{{ '\n\n' }}", PROMPT.replace("<assistant>", "assistant:")),
        CALLING,
        [' f{"k": 1}\n\n', " one\n\n", " two\n\n"],
    ),
    "an end that answers have too": (
        turns("<{{ m.role }}>{{ m.content | trim }};"),
        [user("a; b"), answer(" c; d; "), user(";"), answer(";")],
        ["c; d;;", ";;"],
    ),
    "the template acts on a question's last word": (
        turns("<{{ m.role }}>{{ m.content }}{{ '/quick' if m.role == 'user' and not m.content.endswith('/quick') }};"),
        [user("a/quick"), answer("one"), user("b"), answer("two"), user("/quick"), answer("three")],
        ["one;", "two;", "three;"],
    ),
    "results inside the assistant's turn": (
        turns(
            "{% if m.role == 'tool' %}<result>{{ m.content }}</result>{% else %}"
            "{{ '<' + m.role + '>' if loop.first or loop.previtem.role != 'tool' }}{{ m.content }}"
            + CALLS
            + "{{ '<end>' if loop.last or not m.tool_calls }}{% endif %}",
            PROMPT.replace("prompt", "prompt and messages[-1].role != 'tool'"),
        ),
        CALLING,
        ['f{"k": 1}<result>', "one<end>", "two<end>"],
    ),
    "results inside the assistant's message": (
        turns(
            "<{{ m.role }}>" + CALLS + "{{ '<result>' if m.tool_calls }}{{ m.tool_responses }}{{ m.content }}"
        ).replace("{{ m.content }}", "{{ m.content }}{{ '<end>' if m.content }}"),
        [user("ask"), call({"k": 1}, "one", "f", tool_responses=[{"response": "r"}])],
        ['f{"k": 1}<result>', "one<end>"],
    ),
    "only the chat has an end": (
        turns("{{ m.role }}:{{ m.content }}{{ '\n' }}", "{{ 'assistant:' if add_generation_prompt else eos_token }}"),
        TWO,
        ["one\n", "two\n<EOS>"],
    ),
    "content parts": (
        turns("<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}<end>"),
        TWO,
        ["one<end>", "two<end>"],
    ),
    "answers first and in a row": (
        PLAIN,
        [answer("hi"), user(""), answer("one"), answer(""), answer("two", weight=0), answer("three", weight=1)],
        ["hi<end>", "one<end>", "<end>", "three<end>"],
    ),
    "arguments as a string": (PLAIN, [user("ask"), call('{"k":"é"}', None, "f")], ['f{"k": "é"}<end>']),
    "a template that takes arguments only so": (
        PLAIN.replace("| tojson", "+ ''"),
        [user("ask"), call({"k": "é"}, name="f")],
        ['f{"k": "é"}<end>'],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_what_follows_the_prompt_is_learned_through_the_end_of_the_turn(shape):
    source, messages, expected = SHAPES[shape]
    assert learned(source, messages) == expected


def test_no_text_can_pass_for_the_template():
    draw, template = random.Random(0), template_of(PLAIN)
    words = ["<end>", "\n", "<assistant>", "<user>", "a", " ", "90817263", "00000001"]
    for _ in range(200):
        roles = draw.choices(["user", "assistant", "tool", "system"], k=draw.randrange(1, 8))
        messages = [{"role": role, "content": "".join(draw.choices(words, k=draw.randrange(6)))} for role in roles]
        expected, at = [], 0
        for message in messages:
            start = at + len(message["role"]) + 2
            at = start + len(message["content"]) + len("<end>\n")
            expected += [(start, at - 1)] * (message["role"] == "assistant")
        assert template.with_answers(Chat(messages, None, "row"))[1] == expected, messages


def test_the_work_grows_with_the_length_and_not_its_square():
    class Counted(str):
        shown = 0

        def __str__(self):
            Counted.shown += 1
            return super().__str__()

    messages = [user("ask"), *[call({"k": 1}), result("r")] * 100, *[user("more"), answer("one")] * 100]
    assert len(learned(PLAIN, [{**message, "role": Counted(message["role"])} for message in messages])) == 200
    assert len(messages) < Counted.shown < 8 * len(messages)


def test_options_reach_the_template_and_its_prompt():
    quick = "{{ '<no_thought>' if quick and m.role == 'assistant' }}"
    source = turns("<{{ m.role }}>" + quick + "{{ m.content }}<end>", PROMPT.replace("t>", "t>{{ '<no_thought>' }}"))
    chat = Chat(TWO, None, "row", {"quick": True})
    assert template_of(source).render(chat).count("<no_thought>") == 2
    assert learned(source, TWO, quick=True) == ["one<end>", "two<end>"]


def test_what_is_dropped_is_counted():
    source = turns("{% if m.role != 'tool' %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<end>{% endif %}")
    template = template_of(source)
    learned(template, [user("ask"), answer(" fine "), user("ask"), call({"k": "v"}, weight=0, thinking="why")])
    assert template.notes() == []
    for messages in (TWO, CALLING, [user("ask"), answer("<think>why</think>so")], TWO):
        learned(template, messages)
    assert [
        re.search(r"leaves out (.*), first at row 1, (message \d)", note).groups() for note in template.notes()
    ] == [
        ("the reasoning of 4 answer(s)", "message 2"),
        ("a tool call, or its arguments, in 1 answer(s)", "message 2"),
        ("1 message(s) other than answers", "message 3"),
        ("some or all of the text of 1 answer(s)", "message 2"),
    ]
    learned(template := template_of(SHAPES["no markers"][0]), CALLING)
    assert len(template.notes()) == 1 and "cannot learn to stop" in template.notes()[0]


def test_a_chat_gets_no_start_or_end_token_twice():
    template = template_of("{{ bos_token }}" + turns("{{ m.content }}{{ eos_token if m.role == 'assistant' }}", ""))
    chat = Chat([user("<BOS>ask"), answer("so<EOS>\n")], None, "row")
    assert template.with_answers(chat) == ("<BOS>askso<EOS>", [(8, 15)])
    assert template.render_as_given(chat) == "<BOS><BOS>askso<EOS>\n<EOS>"


def test_only_a_marker_of_one_token_is_a_stop_token(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path), "")
    found = [ChatTemplate(CHATML.replace("</s>", end), tokenizer) for end in ("</s>", "<s>", "<end>", ";", "")]
    assert [template.turn_ends() for template in found] == [[1], [0], [], [], [0]]
    assert [template.stop_texts() for template in found[2:4]] == [["<end>"], []]
    assert ChatTemplate(CHATML, Tokenizer()).turn_ends() == []
    assert "".join(_until(["<end>"], "a<e<en<end>b")) == "a<e<en" and "".join(_until(["<end>"], "a<en")) == "a<en"


def test_bad_templates_and_an_old_jinja_are_refused(monkeypatch):
    for source, problem in [
        (None, "Chats need a template"),
        ("{% if %}", "not valid Jinja at line 1"),
        ("{{ raise_exception('No.') }}", "row 1: the chat template failed. No."),
        ("{{ messages.append(1) }}", "unsafe"),
        (PLAIN, "arguments as JSON, not 'k=1'"),
    ]:
        with pytest.raises(UsageError, match=problem):
            learned(template_of(source), [user("ask"), call("k=1")])
    monkeypatch.setattr("jinja2.__version__", "3.1.5")
    with pytest.raises(UsageError, match=r"3\.1\.6 or later"):
        template_of(PLAIN)


# Words that start with Say must be learned wherever they are printed, and those that start with Hear must not.
CHATS = [
    [{"role": "system", "content": "Hear0"}, user("Hear1"), answer("Say1")],
    [user("Hear1"), answer("Say1", reasoning="Say2"), user("Hear2"), answer("Say3", thinking="Say4")],
    [user("Hear1"), answer("<think>\nSay1\n</think>\n\nSay2"), user("Hear2"), answer("<think>Say3</think>Say4")],
    [user("Hear1"), call({"city": "Say1"}, "Say2"), result("Hear2"), answer("Say3"), user("Hear3"), answer("Say4")],
    [user("Hear1"), call({"city": "Say1"}, thinking="Say2"), result("Hear2"), call({"city": "Say3"})],
]


def undated(path):
    return path.read_text(encoding="utf-8").replace("strftime_now(", "'{}'.format(")


def their_rendering(source, messages, tools, **options):
    from transformers.utils.chat_template_utils import render_jinja_template

    (text,), spans = render_jinja_template([messages], tools, chat_template=source, **SPECIAL, **options)
    return text, spans and spans[0]


@pytest.mark.parametrize("path", [path for path in SHIPPED if "_training" not in path.stem], ids=lambda path: path.stem)
def test_a_real_template(path):
    source = undated(path)
    template, rendered = template_of(source), 0
    for messages in CHATS:
        tools = TOOLS if "tool_calls" in json.dumps(messages) else None
        before, chat = template._counts.total(), Chat(messages, tools, "row")
        try:
            text, spans = template.with_answers(chat)
        except UsageError:
            with pytest.raises(Exception, match=r"."):
                their_rendering(source, messages, tools)
            continue
        rendered += 1
        for word in re.finditer(r"(Say|Hear)\d", text):
            assert any(a <= word.start() and word.end() <= b for a, b in spans) == (word[1] == "Say"), (word[0], text)
        is_whole = all(word in text for word in re.findall(r"(?:Say|Hear)\d", json.dumps(messages)))
        assert is_whole == (template._counts.total() == before), text
        assert text[: spans[-1][1]].endswith(tuple(template.stop_texts()))
        prompt = template.render(chat._replace(messages=messages[:-1]), prompts=True)
        assert not text.startswith(prompt) or spans[-1][0] == len(prompt)
        if re.search(r"_v\d", path.stem):  # a revision of one that is compared
            continue
        try:
            theirs, _ = their_rendering(source, messages, tools)
        except Exception:  # it needs another form of content or arguments
            continue
        if "Hear1" in theirs:
            assert template.render(chat) == theirs and text.removeprefix(theirs) in ("", *template.stop_texts())
    assert rendered >= 2


# One of each family: compiling them is what takes the time.
TAGGED = list({re.match(r"[a-z]+", path.stem)[0]: path for path in SHIPPED if "_training" in path.stem}.values())


@pytest.mark.parametrize("path", TAGGED, ids=lambda path: path.stem)
def test_a_real_template_with_generation_tags(path):
    """The tags may also cover some of the prompt, and what follows the end of a turn."""
    source, messages = undated(path), [user("Hear1"), answer("Say1"), user("Hear2"), answer("Say2")]
    if "Hear1" not in their_rendering(source, [user("Hear1")], None)[0]:
        messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    theirs, tagged = their_rendering(source, messages, None, return_assistant_tokens_mask=True)
    template = template_of(source)
    text, spans = template.with_answers(Chat(messages, None, "row"))
    ours, wanted = ({at for span in each for at in range(*span) if text[at].strip()} for each in (spans, tagged))
    assert text.startswith(theirs) and text[len(theirs) :] in ("", *template.stop_texts())
    # Where the prompt opens the reasoning, the model must close it.
    assert "".join(text[at] for at in sorted(ours - wanted) if at < len(theirs)) in ("", "</think>", "</think>" * 2)
    for index, (start, _), before in zip((1, 3), spans, (0, spans[0][1])):
        prompt = "".join(template.render(Chat(messages[:index], None, "row"), prompts=True).split())
        assert "".join(text[at] for at in range(before, start) if at in wanted) in prompt
    assert "".join(text[at] for at in sorted(wanted) if at >= spans[1][1]) in ("", "<EOS>")
