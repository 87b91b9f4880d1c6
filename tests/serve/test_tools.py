"""The ways in which templates write tool calls: found, enforced and read back."""

import json
import random
from types import SimpleNamespace

import pytest

from fuseline import FuselineError
from fuseline.runtime.text.detokenizer import Detokenizer, Scanner
from fuseline.runtime.text.grammar import regex_rule
from fuseline.serve.chat import Chat
from fuseline.serve.protocol import ChatRequest, Function
from fuseline.serve.tools import CallFormat
from tests.serve import tiny
from tests.serve.test_codec import wander
from tests.serve.tiny import codec_of, template, user

ARGUMENTS = "{{ c.function.arguments | tojson }}"
TEMPLATES = {
    "tagged": tiny.TAGGED,
    "listed": template(
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}', "[CALLS] [", ", ", "]"
    ),
    "named": template("[CALLS]{{ c.function.name }}[ARGS]" + ARGUMENTS),
    "parameters": template(
        "<call>\n<function={{ c.function.name }}>\n"
        "{% for k, x in c.function.arguments.items() %}<parameter={{ k }}>\n"
        "{{ x | tojson if x is mapping or x is sequence and x is not string else x }}"
        "\n</parameter>\n{% endfor %}</function>\n</call>",
        between="\n",
    ),
    "pairs": template(
        "<call>{{ c.function.name }}{% for k, x in c.function.arguments.items() %}"
        "<key>{{ k }}</key><value>{{ x if x is string else x | tojson }}</value>{% endfor %}</call>"
    ),
    "bare": template(
        "{{ raise_exception('Only one.') if loop.index > 1 }}"
        '{"name": "{{ c.function.name }}", "parameters": ' + ARGUMENTS + "}"
    ),
}
DAYS = {
    "properties": {"days": {"enum": [1, 2]}},
    "required": ["days"],
    "additionalProperties": False,
}
FUNCTIONS = [Function(name="get"), Function(name="get_weather", parameters=DAYS)]
CALLS = [{"name": "get", "arguments": "{}"}]
CALLS += [{"name": "get_weather", "arguments": json.dumps({"days": n})} for n in (1, 2)]


@pytest.fixture(params=TEMPLATES)
def codec(request):
    return codec_of(tiny.byte_level(), TEMPLATES[request.param])


def read(format, text, functions=FUNCTIONS):
    (reader,) = format.readers(functions, 1)
    words = "".join(reader.add(x, is_last=False) for x in text) + reader.add("", is_last=True)
    return words, *reader.calls()


def allows(codec, grammar, text):
    return codec.grammars.matcher(grammar).is_complete_after(codec.tokenizer.encode(text))


def written(codec, words, calls):
    """As a model that was trained with the template writes it."""
    calls = [{"name": x["name"], "arguments": json.loads(x["arguments"])} for x in calls]
    calls = [{"id": "call00000", "function": x} for x in calls]
    messages = [*user("Hi"), {"role": "assistant", "content": words, "tool_calls": calls}]
    text = codec.template.render(messages, {"add_generation_prompt": False})
    return text.partition("assistant\n")[2].removesuffix("<|end|>\n")


def test_a_required_call_is_one_of_the_tools(codec):
    format, rng = CallFormat.of(codec), random.Random(0)
    for parallel in (False, True):
        grammar = format.grammar(FUNCTIONS, None, required=True, parallel=parallel)
        replies = [
            read(format, wander(codec, grammar, rng, format.token_bytes, 4000)) for _ in range(40)
        ]
        assert all(words == "" and is_whole for words, _, is_whole in replies)
        assert {str(x) for _, calls, _ in replies for x in calls} == {*map(str, CALLS)}
        assert any(len(x[1]) > 1 for x in replies) == (parallel and format.between is not None)


def test_a_reply_may_speak_or_call(codec):
    format = CallFormat.of(codec)
    grammar = format.grammar(FUNCTIONS, None, required=False, parallel=True)
    calls, words = (CALLS[:2], "Let me <see> [it].") if format.marker else (CALLS[1:2], "")
    for spoken, called in [(words, calls), ("", calls), ('Say {"name": "Bo"} or <c', []), ("", [])]:
        text = written(codec, spoken, called)
        assert allows(codec, grammar, text)
        assert read(format, text) == (spoken, called, bool(called))
        assert allows(codec, format.grammar_without_calls(), text) == (not called)
    for wrong in ({"name": "put", "arguments": "{}"}, {**CALLS[1], "arguments": '{"days": 9}'}):
        assert not allows(codec, grammar, written(codec, words, [wrong]))
    cut = written(codec, "", CALLS[1:2]).partition("ays")[0]
    begun = "{" if format.tags else '{"d'
    assert read(format, cut) == ("", [{"name": "get_weather", "arguments": begun}], False)


@pytest.mark.parametrize("codec", [x for x in TEMPLATES if x != "bare"], indirect=True)
def test_an_answer_may_spell_the_marker(codec):
    format = CallFormat.of(codec)
    text = f'"use {format.before}zz{format.middle}"'
    (reader,) = format.readers(FUNCTIONS, 1, has_words=False)
    assert (reader.add(text, is_last=True), reader.calls()) == (text, ([], False))
    grammar = format.grammar(FUNCTIONS, regex_rule("(?s).+"), required=False, parallel=False)
    assert allows(codec, grammar, "a") and allows(codec, grammar, written(codec, "", CALLS[:1]))
    assert not allows(codec, grammar, format.marker + "a")


@pytest.mark.parametrize(
    ("text", "only_at_start", "due"),
    [
        ("a<a call>b c", False, "a<a call>b c"),
        ("a b<a call>", False, "a"),
        ("a<a", False, "a<a"),
        ("<a call>b c", True, "<a call>b c"),
        ("a<a call>", True, "a<a"),
    ],
)
def test_a_stop_string_does_not_cut_a_call(text, only_at_start, due):
    table, calls = (
        [bytes([n]) for n in range(256)],
        Scanner(["<a call>"], only_at_start=only_at_start),
    )
    assert "".join(Detokenizer(table, " ", exempt=calls).stream(text.encode())) == due


def test_many_references_and_a_text_that_looks_like_a_number():
    format = CallFormat.of(codec_of(tiny.byte_level(), TEMPLATES["pairs"]))
    properties = {f"p{n}": NOTE["properties"]["points"] for n in range(60)}
    functions = [note(NOTE | {"properties": properties | {"text": {"type": ["string", "number"]}}})]
    _, (call,), _ = read(
        format, "<call>note<key>text</key><value>12e4567</value></call>", functions
    )
    assert call["arguments"] == '{"text": "12e4567"}'


NOTE = {
    "$defs": {"unit": {"enum": ["C", "1"]}, "point": {"type": "object", "required": ["x"]}},
    "properties": {
        "text": {"type": "string"},
        "unit": {"$ref": "#/$defs/unit"},
        "place": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"type": ["number", "boolean"], "maximum": 9},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
    },
    "required": ["text"],
}


@pytest.mark.parametrize("form", ["parameters", "pairs"])
def test_values_in_tags_keep_their_types(form):
    codec, functions = codec_of(tiny.byte_level(), TEMPLATES[form]), [note(NOTE)]
    format = CallFormat.of(codec)
    grammar = format.grammar(functions, None, required=False, parallel=True)

    def called(arguments):
        calls = [{"name": "note", "arguments": json.dumps(arguments, ensure_ascii=False)}] * 2
        return calls, written(codec, "", calls)

    for right in (
        {"text": '"é"\n<b>\n', "unit": "1", "place": "12", "size": 1.5},
        {"text": "true", "place": None, "size": True, "points": [{"x": "</value>"}]},
        {"text": "", "size": 3},
    ):
        calls, text = called(right)
        assert allows(codec, grammar, text) and read(format, text, functions) == ("", calls, True)
    for wrong in ({"unit": "F"}, {"size": 10}, {"size": "big"}, {"points": [{}]}, {"other": 1}):
        assert not allows(codec, grammar, called({"text": "a"} | wrong)[1])
    assert not allows(codec, grammar, called({"unit": "C"})[1])


def test_references_in_tags_lead_into_the_whole_schema():
    codec = codec_of(tiny.byte_level(), TEMPLATES["pairs"])
    properties = {
        "a": {"type": "array", "items": {"$ref": "#"}},
        "b": {"anyOf": [{"type": "number"}]},
        "c": {"$ref": "#/properties/b/anyOf/0"},
    }
    functions = [note({"type": "object", "properties": properties, "required": ["a"]})]
    format = CallFormat.of(codec)
    grammar = format.grammar(functions, None, required=True, parallel=False)
    call = "<call>note<key>a</key><value>{}</value><key>c</key><value>1e999</value></call>".format
    assert allows(codec, grammar, call('[{"a": []}]')) and not allows(codec, grammar, call("[[]]"))
    assert read(format, call("[]"), functions)[1][0]["arguments"] == '{"a": [], "c": 1e999}'


def note(parameters):
    return Function(name="note", parameters=parameters, strict=True)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"properties": {"a": {"type": "string", "maxLength": 3}}}, "'maxLength' cannot be"),
        ({"properties": {"a": {"anyOf": [{}, {"type": "integer", "maximum": 5}]}}}, "'maximum'"),
        ({"anyOf": [DAYS]}, "without 'anyOf'"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "too large"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "no valid schema"),
        ({"properties": {"a": {"enum": []}}}, "no value"),
        ({"properties": 3}, "no valid schema"),
        ({"required": [3]}, "no valid schema"),
    ],
)
def test_parameters_that_tags_cannot_hold(parameters, cause):
    format = CallFormat.of(codec_of(tiny.byte_level(), TEMPLATES["parameters"]))
    with pytest.raises(FuselineError, match=cause):
        format.grammar([note(parameters)], None, required=True, parallel=False)


def test_a_template_that_asks_for_calls_and_does_not_write_them():
    asked = '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    codec = codec_of(tiny.byte_level(), asked + template(""))
    chat = Chat(SimpleNamespace(_codec=codec), None)
    calls = [{"id": "a", "type": "function", "function": x} for x in CALLS[:2]]
    messages = [*user("Hi"), {"role": "assistant", "content": "Wait.", "tool_calls": calls}]
    ids, _ = chat._prompt(ChatRequest.of({"model": "a", "messages": messages}))
    due = "Wait." + "".join(
        f'\n<tool_call>\n{{"name": "{x["name"]}", "arguments": {x["arguments"]}}}\n</tool_call>'
        for x in CALLS[:2]
    )
    assert f"assistant\n{due}\nassistant" in "".join(codec.decode(ids))
    format = CallFormat.of(codec)
    assert allows(codec, format.grammar(FUNCTIONS, None, required=False, parallel=True), due)
    assert read(format, due) == ("Wait.\n", CALLS[:2], True)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        template("<{{ c.function.name }}>{% for k in c.function.arguments %}<{{ k }}>{% endfor %}"),
        template(""),
        TEMPLATES["pairs"].replace("x | tojson", "x"),
        TEMPLATES["pairs"].replace("<value>", "<value {{ x is string }}>"),
    ],
)
def test_a_template_whose_calls_cannot_be_served(source):
    assert CallFormat.of(codec_of(tiny.byte_level(), source)) is None
