"""Conversations that are written without rendering come out as if they had been rendered."""

import json
import random

import msgspec
import pytest
from test_chat_templates import CALL, CASES, RESULT, TEMPLATES, TOOLS, our_spans, same_day, tokenizer_for, turn  # noqa: F401

from streampack.core.records import BadRecord
from streampack.objectives import Chat
from streampack.objectives.chat import objective, scribe
from streampack.objectives.chat.template import Template
from streampack.objectives.chat.watch import Watcher
from streampack.tokenize import load_tokenizer

AWKWARD = [
    "é",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    "{0}",
    "%s",
    "<",
    "&",
    "0",
    "<think>",
    "</think>",
    "<tool_response>",
    "/think",
]


def conversation(draw):
    def text():
        odd = "".join(draw.choices(AWKWARD, k=draw.randint(0, 3)))
        return draw.choice([odd, f"Some {odd} text", *["Words.", 'A "quoted"\nline & é', "long " * 60 + "end"] * 3])

    def call():
        values = [text(), 0, 3, -2.5e-7, True, None, [1, text()], {"inner": text()}, []]
        arguments = {key: draw.choice(values) for key in draw.sample(["city", "n", text()], draw.randint(0, 2))}
        return {**CALL, "function": {"name": "zWeather", "arguments": draw.choice([arguments, json.dumps(arguments)])}}

    def answer():
        before, inside, after = draw.choices(["", "\n", "\n\n", " "], k=3)
        inline = f"{draw.choice(['<think>', '', text() + '<think>'])}{before}{text()}{inside}</think>{after}{text()}"
        return draw.choice([text(), text(), inline])

    messages = [turn("system", text())] * draw.randint(0, 1)
    has_tools = draw.random() < 0.6
    for _ in range(draw.randint(1, 2)):
        messages.append(turn("user", text()))
        if has_tools and draw.random() < 0.7:
            messages.append(turn("assistant", draw.choice(["", None, text()]), tool_calls=[call()]))
            messages.append({**RESULT, "content": text(), "tool_call_id": draw.choice([CALL["id"], "other1234"])})
        messages.append(turn("assistant", answer(), **draw.choice([{}, {}, {"weight": 0}, {"reasoning": text()}])))
    tool = {"type": "function", "function": {**TOOLS[0]["function"], "description": text()}}
    return {"messages": messages, "tools": [tool] if has_tools else None}


def documents_of(tokenizer, records):
    objective._compiled.cache_clear()
    found = []
    for record in records:
        try:
            document = Chat().document(record, "text", tokenizer)
        except BadRecord as error:
            found.append(str(error))
        else:
            assert len(document) == len(bytes(document))  # which decides where buffers are cut
            found.append(bytes(document) and msgspec.msgpack.decode(bytes(document)))
    return found


# Later versions of a template differ from the first by a line or two.
@pytest.mark.parametrize("name", [name for name in TEMPLATES if "_v" not in name and "training" not in name])
def test_real_templates_write_the_same_either_way(name, monkeypatch):
    tokenizer = load_tokenizer(tokenizer_for(TEMPLATES[name].read_text("utf-8")))
    draw = random.Random(name)
    records = [conversation(draw) for _ in range(16)]
    quick = documents_of(tokenizer, records * 2)  # some shapes get a skeleton only when they come again
    monkeypatch.setattr(Watcher, "watch", lambda *_: None)
    assert quick == documents_of(tokenizer, records) * 2


USUAL = "qwen2_5 qwen3 qwen3_6 qwen3_coder llama3_1 glm4moe glm5_1 gptoss gemma4 nemotron_3_nano".split()


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize("case", ["plain", "inline reasoning", "tools", "calls"])
def test_usual_templates_render_once_for_all_conversations_of_a_shape(name, case, monkeypatch):
    theirs = tokenizer_for(TEMPLATES[name].read_text("utf-8"))
    ours = load_tokenizer(theirs)
    for _ in range(2):
        our_spans(ours, CASES[case])
    other = json.loads(json.dumps(CASES[case]).replace("One", 'Other \\"é\\" text').replace("Oslo", "Bergen"))
    monkeypatch.setattr(Template, "render", None)
    ids, _ = our_spans(ours, other)
    expected = theirs.apply_chat_template(other["messages"], tools=other.get("tools"), tokenize=False)
    assert theirs.decode(ids).startswith(expected)


# Each writes something that depends on a text `c`, or on the arguments `a`, in a way that a blank would hide.
PRYING = [
    "c | length",
    "c | length > 3",
    "c[0] == 'b'",
    "c[:1] == 'b'",
    "c == 'ab'",
    "c in ['ab', 'b']",
    "c in 'abab'",
    "c < 'b'",
    "'a' < c < 'b'",
    "c is lower",
    "c is eq 'ab'",
    "'b' in c",
    "'xb' in 'x' + c",
    "'b' in c | string",
    "'b' in '' ~ m",
    "c.startswith('b')",
    "c.endswith(('a', 'b'))",
    "c.startswith('<think>a')",
    "c.endswith('k>b')",
    "c.startswith('</think>', 8)",
    "c.find('</think>')",
    "'a<' in c",
    "'>a<' in c",
    "c == '<think>a</think>b'",
    "c.split('</think>')[0] | length",
    "'ab' in c.replace('</think>', '')",
    "c.count('a')",
    "c.find('b')",
    "c.split() | length",
    "c.split('b') | length",
    "c.strip('a') == ''",
    "c | trim == ''",
    "c.lstrip('\\n') ~ '|' ~ c.rstrip() ~ '|'",
    "(' ' + c).lstrip(' ') ~ '|'",
    "c.isdigit()",
    "c | int",
    "c | wordcount",
    "c | first == 'a'",
    "c | list | length",
    "c | replace('a', '') | length > 0",
    "{'ab': 1}.get(c, 0)",
    "{'ab': 1}[c] is defined",
    "'ab' in {c: 1}",
    "'ab' in m.values()",
    "messages | selectattr('content', 'eq', 'ab') | list | length",
    "messages | map(attribute='content') | unique | list | length",
    "(('' | safe) + c) | length",
    "'&amp;' in ('' | safe) + c",
    "'%.1s' % c == 'a'",
    "'{:.1}'.format(c) == 'a'",
    "'b' in c | tojson",
    "c == messages[0].content",
    "a | length",
    "'ab' in a",
    "'ab' in a.keys()",
    "a.ab is defined",
    "a['ab'] is defined",
    "a.get('ab') is none",
    "a | list | first == 'ab'",
    "a | dictsort | first | first",
    "a | dictsort(by='value') | first | first",
    "a.values() | first == 2",
    "a.values() | first is integer",
    "a.values() | select('number') | sum",
    "(a.values() | first) * 2 == 4",
    "a.values() | first | string | length",
]
PRYING_TEMPLATE = """
{%- for m in messages %}
{%- set c = m.content %}
{%- set a = m.tool_calls[0].function.arguments if m.tool_calls else {'none': 1} %}
{{- '<|' + m.role + '|>' }}{{ c }}
{%- for call in m.tool_calls or [] %}{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{% endfor %}
{%- endfor %}
{%- if m.role == 'assistant' %}{{ PRYING }}{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""
ANSWERS = ["a", "b", "ab", "ba", "a b", "12", "abab a", " ", "a&", "A", "\na", " a", "a "]
ANSWERS += ["<think>a</think>b", "<think>ba</think>ab", "<think>c</think>c"]
ARGUMENTS = [{"ab": 2}, {"b": 2.5}, {"b": 17}, {"ab": "a", "b": "c"}, {"ab": "c", "b": "a"}, {"b": "a", "ab": "c"}]


@pytest.mark.parametrize("expression", PRYING)
def test_a_template_that_looks_into_a_text_is_not_guessed_at(expression):
    theirs = tokenizer_for(PRYING_TEMPLATE.replace("PRYING", expression))
    ours = load_tokenizer(theirs)
    answers = [turn("assistant", answer) for answer in ANSWERS]
    for arguments in ARGUMENTS:
        call = {**CALL, "function": {"name": "f", "arguments": arguments}}
        answers += [turn("assistant", answer, tool_calls=[call]) for answer in ("ab", "b")]
    for answer in answers:
        messages = [turn("user", "a"), answer]
        try:
            ids, _ = our_spans(ours, {"messages": messages})
        except BadRecord as error:  # our marks around the question changed what it wrote
            assert "depends on its content" in str(error) and "messages" in expression
        else:
            assert theirs.decode(ids) == theirs.apply_chat_template(messages, tokenize=False)


def test_a_record_fares_the_same_whatever_came_before_it():
    """The slow way cannot find a name that the template has escaped, and a skeleton needs no search."""
    template = PRYING_TEMPLATE.replace("PRYING", "''").replace("call.function.name", "call.function.name | tojson")
    walk = "{% for tool in tools or [] %}{{ tool.function.name }}{{ tool.function.parameters.type }}{% endfor %}"
    tokenizer = load_tokenizer(tokenizer_for(walk + template))
    call = {**CALL, "function": {"name": 'say "hi"', "arguments": {}}}
    record = {"messages": [turn("user", "a"), turn("assistant", "b", tool_calls=[call])], "tools": TOOLS}
    first, second, third = documents_of(tokenizer, [record] * 3)
    assert first == second == third


def test_skeletons_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(scribe, "_KEPT_SKELETONS", 8)
    tokenizer = load_tokenizer(tokenizer_for(TEMPLATES["gptoss"].read_text("utf-8")))
    records = []
    for number in range(20):
        tool = {"type": "function", "function": {**TOOLS[0]["function"], "description": f"Tool {number}"}}
        records += [{**CASES["calls"], "tools": [tool]}] * 2
    documents = documents_of(tokenizer, records)
    assert all(f"Tool {number // 2}\\n" in str(runs) for number, runs in enumerate(documents))
    own = Chat()._scribe(tokenizer)
    assert len(own._others) + len(own._seen_once) <= 9
