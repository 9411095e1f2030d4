"""The skeleton of plain conversations changes nothing, and no template is guessed at."""

import json
import random
from collections import Counter
from unittest import mock

import pytest
from test_chat_templates import CALL, CASES, TEMPLATES, TOOLS, our_spans, same_day, tokenizer_for, turn  # noqa: F401

from streampack.core.records import BadRecord
from streampack.objectives import Chat
from streampack.objectives.chat import objective
from streampack.objectives.chat.template import Template
from streampack.objectives.chat.writer import Writer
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

    def answer():
        before, inside, after = draw.choices(["", "\n", "\n\n", " "], k=3)
        inline = f"{draw.choice(['<think>', '', text() + '<think>'])}{before}{text()}{inside}</think>{after}{text()}"
        return draw.choice([text(), text(), inline])

    messages = [turn("system", text())] * draw.randint(0, 1)
    for _ in range(draw.randint(1, 2)):
        messages += [turn("user", text()), turn("assistant", answer(), **draw.choice([{}, {}, {"weight": 0}]))]
    return {"messages": messages}


def flagged_ids_of(tokenizer, records):
    objective._compiled.cache_clear()
    found = []
    for record in records:
        try:
            document = Chat().document(record, "text", tokenizer)
        except BadRecord as error:
            found.append(str(error))
        else:
            found.append(document and Chat().encode([document], tokenizer, None, Counter()).ids.tolist())
    return found


# Later versions of a template differ from the first by a line or two.
@pytest.mark.parametrize("name", [name for name in TEMPLATES if "_v" not in name and "training" not in name])
def test_real_templates_write_the_same_either_way(name, monkeypatch):
    tokenizer = load_tokenizer(tokenizer_for(TEMPLATES[name].read_text("utf-8")))
    draw = random.Random(name)
    records = [conversation(draw) for _ in range(16)]
    quick = flagged_ids_of(tokenizer, records)
    monkeypatch.setattr(Writer, "_by_skeleton", lambda *_: None)
    assert quick == flagged_ids_of(tokenizer, records)


USUAL = "qwen2_5 qwen3 qwen3_6 qwen3_coder llama3_1 glm4moe glm5_1 gptoss gemma4 nemotron_3_nano".split()


@pytest.mark.parametrize("name", USUAL)
def test_usual_templates_render_a_plain_conversation_once(name):
    theirs = tokenizer_for(TEMPLATES[name].read_text("utf-8"))
    ours = load_tokenizer(theirs)
    our_spans(ours, CASES["plain"])
    other = json.loads(json.dumps(CASES["plain"]).replace("One", 'Other \\"é\\" text'))
    with mock.patch.object(Template, "render", autospec=True, side_effect=Template.render) as render:
        ids, _ = our_spans(ours, other)
    assert render.call_count == 1
    assert theirs.decode(ids).startswith(theirs.apply_chat_template(other["messages"], tokenize=False))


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


REWRITING_TEMPLATE = """
{%- for m in messages %}{{ '<|' + m.role + '|>' }}
{%- if m.role == 'ROLE' %}REWRITING{% else %}{{ m.content }}{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""
ESCAPING = [
    "{{ m.content | e }}",
    "{{ m.content | forceescape }}",
    "{{ ('' | safe) + m.content }}",
    "{% autoescape true %}{{ m.content }}{% endautoescape %}",
    "{% filter escape %}{{ m.content }}{% endfilter %}",
    "{{ m.content | replace('&', '&amp;') }}",
    "{{ m.content | tojson }}",
]
BUILDING_A_DICT = [
    "{{ {'text': m.content} | tojson }}",
    "{{ dict(text=m.content) | tojson(indent=1) }}",
    "{{ {m.content: 1} | tojson }}",
    "{{ {'text': m.content}.text }}",
    "{{ m.content }}{{ {m.content: 1, 'Plain': 2} | length }}",
    "{{ m.content }}{{ {m.content: 1}.get('Plain', 0) }}",
]
TEXTS = ["Words", "Plain", "R&D < 3 > 2", 'A "quote"', "It's", "two\nlines", "back\\slash", "é", " spaced ", "More"]


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("rewriting", ESCAPING + BUILDING_A_DICT)
def test_a_template_that_escapes_or_builds_a_dict_is_followed_or_refused(rewriting, role):
    theirs = tokenizer_for(REWRITING_TEMPLATE.replace("REWRITING", rewriting).replace("ROLE", role))
    ours = load_tokenizer(theirs)
    refused = set()
    for text in TEXTS:
        messages = [turn("user", text), turn("assistant", text)]
        try:
            ids, spans = our_spans(ours, {"messages": messages})
        except BadRecord as error:
            assert "rewrites" in str(error)
            refused.add(text)
            continue
        expected = theirs.apply_chat_template(messages, tokenize=False)
        assert ids == theirs.encode(expected, add_special_tokens=False)
        assert [theirs.decode(ids[start:stop]) for start, stop in spans] == [expected.partition("<|assistant|>")[2]]
    assert refused.isdisjoint({"Words", "More"})


@pytest.mark.parametrize(
    "rewriting",
    [
        "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}",
        "{{ dict(f.arguments, name=f.name) }}",
        "{{ f.name }}{{ f.arguments | tojson | e }}",
        "{{ f.name }}{% autoescape true %}{{ f.arguments.city }} city{% endautoescape %}",
    ],
)
def test_a_template_that_escapes_a_call_or_builds_a_dict_of_it_is_followed(rewriting):
    calls = "{{ m.content }}{% for call in m.tool_calls %}{% set f = call.function %}" + rewriting + "{% endfor %}"
    tools = "{% for tool in tools or [] %}{{ {'tool': tool.function} | tojson | e }}{% endfor %}"
    theirs = tokenizer_for(tools + REWRITING_TEMPLATE.replace("REWRITING", calls).replace("ROLE", "assistant"))
    ours = load_tokenizer(theirs)
    for text in TEXTS:
        call = {**CALL, "function": {"name": "zWeather", "arguments": {"city": text}}}
        tool = {"type": "function", "function": {**TOOLS[0]["function"], "description": text}}
        messages = [turn("user", "Where?"), turn("assistant", "", tool_calls=[call])]
        ids, spans = our_spans(ours, {"messages": messages, "tools": [tool]})
        expected = theirs.apply_chat_template(messages, tools=[tool], tokenize=False)
        assert ids == theirs.encode(expected, add_special_tokens=False)
        assert [theirs.decode(ids[start:stop]) for start, stop in spans] == [expected.partition("<|assistant|>")[2]]


def test_a_template_that_takes_only_parts_may_trim_them():
    parts = "{% for part in m.content %}{{ part.text | trim }}{% endfor %}"
    theirs = tokenizer_for(REWRITING_TEMPLATE.replace("REWRITING", parts).replace("{{ m.content }}", parts))
    messages = [turn("user", " Why? "), turn("assistant", " So. ")]
    ids, _ = our_spans(load_tokenizer(theirs), {"messages": messages})
    as_parts = [turn(one["role"], [{"type": "text", "text": one["content"]}]) for one in messages]
    assert theirs.decode(ids) == theirs.apply_chat_template(as_parts, tokenize=False)
