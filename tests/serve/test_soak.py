"""2,000 mixed requests from 32 clients, some of which leave, or send rubbish."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest

from tests.serve.servers import as_command, wait_until
from tests.serve.test_guards import LONG
from tests.serve.test_protocol import CHAT, COMPLETIONS, TOOLS, schema
from tests.serve.test_text import CITY
from tests.serve.tiny import CORPUS, SLOTS, user

REQUESTS, CLIENTS, WAITING = 2000, 32, 16
MOST_GROWTH = 8 << 20  # bytes, over the last three quarters
SETTINGS = [
    {},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.1, "frequency_penalty": 1, "presence_penalty": 0.5},
    {"logprobs": True, "top_logprobs": 3, "logit_bias": {"70": 3}},
    {"stop": ["e", " t"], "temperature": 1, "n": 3},
    {"regex": "[a-f]{9}-[0-9]{4}"},
    {"tools": TOOLS, "tool_choice": "required", "max_tokens": 90},
    schema(CITY) | {"temperature": 1},
]
RUBBISH = b"{", b"[]", b'{"model": "tiny", "messages": [3]}', b'{"model": "tiny", "n": 1e9}'


def reply_to(server, request, stream):
    """Each choice's text, calls and reason."""
    found = server.chat(request["messages"], stream=stream, extra_body=request)
    choices = [["", [], None] for _ in range(request.get("n", 1))]
    for choice in (y for x in found for y in x.choices) if stream else found.choices:
        own, message = choices[choice.index], choice.delta if stream else choice.message
        own[0] += message.content or ""
        own[1] += [x.function.arguments for x in message.tool_calls or ()]
        own[2] = choice.finish_reason
    return choices


@pytest.mark.exhaustive
def test_soak(tiny):
    rng, words = random.Random(0), " ".join(CORPUS * 2)
    requests = [
        {"messages": user(words[rng.randrange(3) : rng.randrange(9, 600)]), "seed": n}
        | {"max_tokens": rng.randint(1, 80)}
        | SETTINGS[n % len(SETTINGS)]
        for n in range(96)
    ]
    with as_command(tiny.file, "--max-waiting", str(WAITING)) as server:
        alone = [reply_to(server, x, stream=False) for x in requests]

        def act(seed):
            rng = random.Random(seed)
            kind = rng.choices(
                ["whole", "streamed", "left", "rubbish", "flood"], [30, 40, 18, 10, 2]
            )[0]
            if kind == "left":
                data = json.dumps(LONG | {"model": "tiny", "stream": rng.random() < 0.7}).encode()
                with server.send(COMPLETIONS, data[: rng.choice([9, None, None])], len(data)):
                    time.sleep(rng.random() / 20)
                return [kind]
            outcomes = [kind]
            while not is_answered(kind, random.Random(f"{seed}")):
                outcomes.append("retried")
                time.sleep(rng.random() / 5)
            return outcomes

        def is_answered(kind, rng):
            """A full server reads no body, so even a bad one may get 429."""
            if kind == "rubbish":
                status = server.http.post(CHAT, content=rng.choice(RUBBISH)).status_code
                assert status in (400, 429)
                return status == 400
            try:
                if kind == "flood":
                    with pytest.raises(openai.BadRequestError):
                        server.complete(**LONG, n=128)
                    with suppress(openai.RateLimitError):
                        server.complete(**LONG, n=SLOTS + WAITING)
                else:
                    n = rng.randrange(len(requests))
                    assert reply_to(server, requests[n], kind == "streamed") == alone[n]
            except openai.RateLimitError:
                return False
            return True

        process, counts, memory, files = psutil.Process(server.process.pid), Counter(), [], []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for start in range(0, REQUESTS, REQUESTS // 4):
                counts.update(
                    y for x in pool.map(act, range(start, start + REQUESTS // 4)) for y in x
                )
                wait_until(
                    lambda: (
                        not any(
                            server.metric(f"fuseline_{x}") for x in ("jobs", "running", "waiting")
                        )
                    )
                )
                memory.append(process.memory_info().rss)
                files.append(process.num_fds() - len(process.net_connections()))
        print(f"{dict(counts)}; MiB: {[round(x / 2**20, 1) for x in memory]}; files: {files}")
        assert memory[-1] - memory[0] < MOST_GROWTH and files[-1] <= files[0] + CLIENTS
        assert server.metric("fuseline_requests_total", status="500") == 0
        assert server.metric("fuseline_requests_total", status="429") > 0
        assert len(server.complete(**LONG, n=SLOTS + WAITING).choices) == SLOTS + WAITING
    assert "Traceback" not in server.log
