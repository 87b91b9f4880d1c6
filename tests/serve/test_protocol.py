"""The official client against a real server, with transformers as the oracle."""

import json
import re

import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serve.servers import NAME
from tests.serve.test_text import CITY
from tests.serve.tiny import END, MAX_LENGTH, user

pytestmark = pytest.mark.xdist_group("serve")
HI, CHAT, COMPLETIONS = user("Hi"), "/v1/chat/completions", "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def test_a_chat_whole_and_streamed(server, tiny):
    due, prompt = tiny.text(HI, 30), len(tiny.ids(HI))
    body = {"model": NAME, "messages": HI, "temperature": 0, "max_completion_tokens": 30}
    whole = ChatCompletion.model_validate_json(server.http.post(CHAT, json=body).text, strict=True)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (due, "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (prompt, prompt + 30)

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    response = server.http.post(CHAT, json=body)
    *events, done, _ = response.content.split(b"\n\n")
    assert done == b"data: [DONE]" and response.headers["content-type"].startswith("text/event-")
    *chunks, last = (ChatCompletionChunk.model_validate_json(x[6:], strict=True) for x in events)
    deltas = [x.choices[0].delta for x in chunks]
    assert deltas[0].role == "assistant" and "".join(x.content or "" for x in deltas) == due
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {x.id for x in chunks} == {last.id} != {whole.id}
    assert last.choices == [] and last.usage.completion_tokens == 30
    assert last.usage.prompt_tokens_details.cached_tokens == prompt - 1


def test_messages_of_each_form(server, tiny):
    parts = [{"type": "text", "text": x} for x in ("One", "two")]
    earlier = server.chat(HI).choices[0].message
    given = [{"role": "developer", "content": "Be brief."}, earlier.model_dump(), *user(parts)]
    meant = [
        {"role": "system", "content": "Be brief."},
        earlier.model_dump(exclude_none=True),
        *user("One\ntwo"),
    ]
    assert server.chat(given, user="me", n=None).choices[0].message.content == tiny.text(meant, 12)


def test_completions(server, tiny):
    prompts = ["The quick", "A system"]
    due = [tiny.text(x, 16) for x in prompts]
    body = {"model": NAME, "prompt": prompts, "temperature": 0, "n": 2}
    found = Completion.model_validate_json(
        server.http.post(COMPLETIONS, json=body).text, strict=True
    )
    assert [(x.index, x.text) for x in found.choices] == [*enumerate(x for x in due for _ in "12")]
    assert found.usage.prompt_tokens == sum(len(tiny.ids(x)) for x in prompts)
    assert server.complete(tiny.ids(prompts[0])).choices[0].text == due[0]
    streamed = ["", ""]
    for chunk in server.complete([*map(tiny.ids, prompts)], stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == due


def test_endings(server, tiny):
    whole = tiny.text(HI, 30)
    choice = server.chat(HI, max_tokens=30, stop=whole[15:19]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (
        whole.partition(whole[15:19])[0],
        "stop",
    )
    ended = server.chat(HI, logit_bias={END: 100})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    endless = server.chat(HI, max_tokens=None, logit_bias={END: -100})
    assert endless.usage.total_tokens == MAX_LENGTH


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 3},
        {"temperature": 0.3},
        {"seed": 2},
    ],
    ids=str,
)
def test_sampling_settings_reach_the_model(server, tiny, settings):
    usual = {"temperature": 1, "seed": 1, "logit_bias": {END: -100}}
    found = server.complete("The", max_tokens=60, extra_body=usual | settings).choices[0].text
    assert found == tiny.lm.generate("The", 60, **usual | settings)
    assert found != tiny.lm.generate("The", 60, **usual)


def test_a_request_samples_by_default(server, tiny):
    first, second = server.complete("The", temperature=None, seed=4, n=2).choices
    assert first.text == tiny.lm.generate("The", 16, temperature=1, seed=4) != second.text
    assert server.complete("The", temperature=1, top_p=0).choices[0].text == tiny.text("The", 16)


def test_log_probabilities(server, tiny):
    prompt, tokens = tiny.ids(HI), tiny.tokens(HI, 12)
    with torch.no_grad():
        logits = tiny.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    due = logits.log_softmax(-1).topk(3).values
    whole = server.chat(HI, logprobs=True, top_logprobs=3).choices[0]
    entries = whole.logprobs.content
    found = torch.tensor([[y.logprob for y in x.top_logprobs] for x in entries])
    torch.testing.assert_close(found, due, atol=1e-4, rtol=0)
    assert [x.logprob for x in entries] == pytest.approx(due[:, 0].tolist(), abs=1e-4)
    spelled = bytes(y for x in entries for y in x.bytes).decode(errors="replace")
    assert spelled == tiny.tokenizer.decode(tokens)
    chunks = (x.choices[0].logprobs for x in server.chat(HI, logprobs=True, stream=True))
    assert [y.bytes for x in chunks if x for y in x.content] == [x.bytes for x in entries]

    old = server.complete(prompt, max_tokens=12, logprobs=1).choices[0].logprobs
    assert old.token_logprobs == pytest.approx(due[:, 0].tolist(), abs=1e-4)
    assert old.top_logprobs == [{x: y} for x, y in zip(old.tokens, old.token_logprobs, strict=True)]
    held = server.complete("a", logprobs=0, extra_body={"regex": "[A-Z]{3}"}).choices[0]
    assert (held.logprobs.tokens, held.logprobs.text_offset) == ([*held.text], [0, 1, 2])


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_end_with_the_text(server, tiny, stream):
    table = tiny.lm._codec.tokenizer.bytes
    tokens = [table[x] for x in tiny.tokens(HI, 30)]
    decoded = [b"".join(tokens[:n]).decode(errors="replace") for n in range(31)]
    whole = decoded[-1]
    plain = [n for n in range(3, 28) if all(x.isascii() and x for x in tokens[n : n + 2])]
    stops = {n: b"".join(tokens[n : n + 2]).decode() for n in plain}
    cases = [(n, x) for n, x in stops.items() if whole.index(x) == len(decoded[n])]
    within = [(n + 1, x[1:]) for n, x in cases if len(tokens[n]) > 1 and whole.count(x[1:]) == 1]
    assert cases and within
    for count, stop in [*cases, *within, (30, cases[0][1] + "never")]:
        given = {"max_tokens": 30, "stop": stop, "stream": stream}
        found = server.chat(HI, logprobs=True, **given)
        parts = [x.choices[0].logprobs for x in (found if stream else [found])]
        assert [bytes(y.bytes) for x in parts if x for y in x.content] == tokens[:count]
        found = server.complete(tiny.ids(HI), logprobs=0, **given)
        parts = [x.choices[0].logprobs for x in (found if stream else [found])]
        offsets = [y for x in parts for y in x.text_offset]
        assert len(offsets) == count
        assert all(offsets[n] == len(decoded[n]) for n in plain if n < count)


def test_response_formats(server):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    for choice in server.chat(
        HI, max_tokens=99, temperature=1, n=3, response_format=format
    ).choices:
        assert [*json.loads(choice.message.content)] == ["city"] and choice.finish_reason == "stop"
    assert (
        server.chat(HI, response_format={"type": "json_object"}).choices[0].message.content[0]
        == "{"
    )
    found = server.chat(HI, extra_body={"regex": r"\d\d:\d\d"}).choices[0].message.content
    assert re.fullmatch(r"\d\d:\d\d", found)


def test_tool_calls(server, tiny):
    named = {"type": "function", "function": {"name": "weather"}}
    given = {"tools": TOOLS, "tool_choice": named, "max_tokens": 200}
    choice = server.chat(HI, **given).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather" and [*json.loads(call.function.arguments)] == ["city"]
    with server.client.chat.completions.stream(
        model=NAME, messages=HI, temperature=0, **given
    ) as x:
        (streamed,) = x.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    assert server.chat(HI, **given | {"max_tokens": 5}).choices[0].finish_reason == "length"

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    function = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    meant = [
        *HI,
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
        result,
    ]
    history = [*HI, choice.message, result]
    assert server.chat(history).choices[0].message.content == tiny.text(meant, 12)
    for tool_choice, shown in [("auto", TOOLS), ("none", None)]:
        usage = server.chat(history, tools=TOOLS, tool_choice=tool_choice).usage
        assert usage.prompt_tokens == len(tiny.ids(meant, tools=shown))
    spoken = server.chat(HI, tools=TOOLS).choices[0].message
    assert spoken.content and spoken.tool_calls is None


def test_no_call_is_written_as_text(server, tiny, monkeypatch):
    monkeypatch.setattr("fuseline.serve.tools.CallFormat.marker", property(lambda _: "QQQ"))
    given = {"logit_bias": {tiny.ids("Q")[0]: 100}}
    assert server.chat(HI, **given).choices[0].message.content == "Q" * 12
    held = server.chat(HI, tools=TOOLS, tool_choice="none", **given).choices[0].message.content
    assert held.startswith("QQ") and "QQQ" not in held


def test_models_health_and_metrics(server):
    assert [x.id for x in server.client.models.list()] == [server.client.models.retrieve(NAME).id]
    assert server.http.get("/health").json() == {"status": "ok"}
    names = "prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count"
    before = [server.metric(f"fuseline_{x}") for x in names]
    usage = server.chat(HI).usage
    grown = [server.metric(f"fuseline_{x}") - y for x, y in zip(names, before, strict=True)]
    assert grown == [usage.prompt_tokens, 12, 1] and server.metric("fuseline_slots") == 4
    assert server.metric("fuseline_requests_total", path=CHAT, status="200") > 0
    for call in (
        lambda: server.chat(HI, model="gpt"),
        lambda: server.client.models.retrieve("gpt"),
    ):
        with pytest.raises(openai.NotFoundError, match=f"has '{NAME}'") as caught:
            call()
        assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match=CHAT):
        server.client.embeddings.create(model=NAME, input="a")


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}
    }


PICTURE = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])
BAD_CALL = {"id": "a", "type": "function", "function": {"name": "a", "arguments": "{"}}
REFUSALS = [
    ({"messages": None}, "messages", "required"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role", "'user'"),
    ({"messages": user(None)}, "messages[0].content", "required"),
    ({"messages": user([{"type": "text", "text": 3}])}, "messages[0].content[0].text", "string"),
    ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0]", "input_audio"),
    ({"messages": PICTURE}, "messages", "takes no pictures"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].tool_call_id", "together"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]},
        "messages[0].tool_calls",
        "JSON",
    ),
    ({"messages": user("é" * 2000)}, None, "at most 1024 tokens"),
    ({"max_tokens": MAX_LENGTH}, None, "at most 1024 tokens"),
    ({"max_tokens": 0}, "max_tokens", "greater than"),
    ({"temperature": "1"}, "temperature", "number"),
    ({"temperature": 3}, "temperature", "less than"),
    ({"temprature": 1}, "temprature", "not supported"),
    ({"reasoning_effort": "low"}, "reasoning_effort", "not supported"),
    ({"modalities": ["audio"]}, "modalities[0]", "'text'"),
    ({"n": 129}, "n", "128"),
    ({"stop": ["a"] * 33}, "stop", "32"),
    ({"top_logprobs": 2}, "top_logprobs", "needs 'logprobs'"),
    ({"logit_bias": {"99999": 1}}, None, "99999"),
    ({"tool_choice": "required"}, "tool_choice", "no 'tools'"),
    ({"tools": TOOLS * 2}, "tools", "same name"),
    ({"tools": TOOLS * 2000}, "tools", "256 KiB"),
    (schema({"description": "a" * (256 << 10)}), None, "256 KiB"),
    (schema({"type": "array", "uniqueItems": True}), None, "uniqueItems"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "together"),
]


@pytest.mark.parametrize(("changes", "param", "message"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_refusals(server, changes, param, message):
    response = server.http.post(CHAT, json={"model": NAME, "messages": HI} | changes)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert message in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"[]", b"{", b"\xff", b"[" * 10**5),
        *(
            b'{"model": "tiny", "prompt": %b}' % x
            for x in (
                b'"\\ud800"',
                b'""',
                b"[]",
                b"[[]]",
                b"[9999]",
                b'[1, "a"]',
                b'"a", "echo": true',
            )
        ),
        b'{"model": "tiny", "prompt": "a", "top_p": NaN}',
    ],
    ids=lambda x: repr(x[-24:]),
)
def test_bad_bodies(server, body):
    response = server.http.post(COMPLETIONS, content=body)
    assert response.status_code == 400 and response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (schema({"type": "object"}) | {"stop": ","}, "could cut a reply short"),
        (schema({"enum": [1234567890123456789]}), "too large to be enforced"),
        ({"extra_body": {"chat_template_kwargs": {"continue_final_message": True}}}, "continue_"),
    ],
)
def test_what_could_not_be_honoured_is_refused(server, settings, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.chat(HI, **settings)


def test_the_choices_of_neighbouring_seeds_differ(server):
    replies = [server.chat(HI, seed=seed, n=2, temperature=2) for seed in (0, 1)]
    assert len({y.message.content for x in replies for y in x.choices}) == 4


def test_the_bounds_of_64_bits_are_taken(server):
    bounded = {
        "type": "integer",
        "minimum": 2**62 + 1,
        "maximum": 2**63 - 1,
        "examples": [2**62 + 1],
    }
    reply = server.chat(HI, max_tokens=30, **schema(bounded))
    assert 2**62 < int(reply.choices[0].message.content) < 2**63
