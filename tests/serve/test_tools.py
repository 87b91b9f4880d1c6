"""The ways in which templates write tool calls: found, enforced and read back."""

import json
import random

import pytest

from fuseline.serve.protocol import Function
from fuseline.serve.tools import CallFormat, CallReader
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


def read(format, text):
    reader = CallReader(format)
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
    for wrong in ({"name": "put", "arguments": "{}"}, {**CALLS[1], "arguments": '{"days": 9}'}):
        assert not allows(codec, grammar, written(codec, words, [wrong]))
    cut = written(codec, "", CALLS[1:2]).partition("ays")[0]
    assert read(format, cut) == ("", [{"name": "get_weather", "arguments": '{"d'}], False)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        template("<{{ c.function.name }}>{% for k in c.function.arguments %}<{{ k }}>{% endfor %}"),
    ],
)
def test_a_template_with_no_calls_in_json(source):
    assert CallFormat.of(codec_of(tiny.byte_level(), source)) is None
