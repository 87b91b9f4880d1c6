"""`fuseline serve` over HTTP, beside `generate`: python -m benchmarks.serving

The model has a published shape and random weights, and its tokenizer is made up, so nothing is
downloaded. The clients are bare sockets, which leave the cores to the server.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

import fuseline

from .llm.models import SHAPES, USUAL, shaped

END = "<|end|>"
TEMPLATE = "{% for x in messages %}{{ x.content }}{% endfor %}"  # so a letter is a token
PERSON = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "maximum": 99}}
PERSON["age"] |= {"minimum": 0}
ITEM = {
    "type": "object",
    "properties": PERSON,
    "required": [*PERSON],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 1000}
SHORT = 32  # tokens of an ordinary prompt


class Sizes(NamedTuple):
    clients: int = 16
    tokens: int = 512
    long_prompt: int = 4096
    rounds: int = 5


class Stream(NamedTuple):
    text: str
    times: list[float]  # at which text came

    def token_ms(self, tokens: int) -> float:
        return 1e3 * (self.times[-1] - self.times[0]) / (tokens - 1)


def made_up_tokenizer(size: int) -> Any:
    """Bytes, an end token, and words of which some have the punctuation of JSON."""
    rng, words = (
        random.Random(0),
        dict.fromkeys(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())),
    )
    while len(words) < size - 1:
        letters = string.ascii_lowercase if rng.random() < 0.95 else 'ab01"",:{}[]Ġ'
        words["Ġ" * rng.randint(0, 1) + "".join(rng.choices(letters, k=rng.randint(2, 9)))] = None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=TEMPLATE
    )


def prompt(seed: int, length: int = SHORT) -> str:
    return "".join(random.Random(seed).choices(string.ascii_letters, k=length))


@contextmanager
def serving(path: Path, device: str) -> Iterator[int]:
    command = sys.executable, "-m", "fuseline", "serve", path, "--name=model", "--port=0"
    with subprocess.Popen(
        [*command, "--device", device], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                if found := re.search(r":(\d+)/v1", line):
                    yield int(found[1])
                    return
                print(line, end="", file=sys.stderr)
            raise RuntimeError("The server did not start.")
        finally:
            server.terminate()


async def ask(
    port: int, text: str, tokens: int, begun: asyncio.Event | None = None, **settings: Any
) -> Stream:
    request = {"model": "model", "messages": [{"role": "user", "content": text}], "temperature": 0}
    request |= {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(request | settings)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    data, times = bytearray(), []
    while block := await reader.read(1 << 16):
        data += block
        if b'"content"' in block:
            times.append(time.perf_counter())
            if begun:
                begun.set()
    writer.close()
    events = [json.loads(x) for x in re.findall(rb"^data: (\{.*)$", data, re.MULTILINE)]
    if not events or (events[-1].get("usage") or {}).get("completion_tokens") != tokens:
        raise ValueError(f"The reply has not {tokens} tokens: {data[-400:]!r}")
    return Stream("".join(x["choices"][0]["delta"].get("content", "") for x in events[:-1]), times)


async def http_round(port: int, sizes: Sizes, due: list[str], number: int) -> dict[str, float]:
    tokens, found = sizes.tokens, {}

    async def together(count: int) -> list[Stream]:
        streams = await asyncio.gather(*(ask(port, prompt(n), tokens) for n in range(count)))
        if [x.text for x in streams] != due[:count]:
            raise ValueError(f"With {count} clients, a reply is not the one that it is alone.")
        return streams

    for name, count in (("one", 1), ("many", sizes.clients)):
        start = time.perf_counter()
        streams = await together(count)
        found[f"{name}_tokens_per_s"] = count * tokens / (time.perf_counter() - start)
        found.setdefault("http_ms", streams[0].token_ms(tokens))
    format = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    held = await ask(port, prompt(0), tokens, response_format=format)
    if not held.text.startswith('[{"name": "'):
        raise ValueError("The reply does not follow its schema.")
    found["schema_ms"] = held.token_ms(tokens)

    begun = [asyncio.Event() for _ in range(sizes.clients - 1)]
    others = asyncio.gather(*(ask(port, prompt(n), tokens, x) for n, x in enumerate(begun)))
    for each in begun:
        await each.wait()
    start = time.perf_counter()
    (end, *_) = (await ask(port, prompt(sizes.clients + number, sizes.long_prompt), 1)).times
    pauses = [(a, b) for x in await others for a, b in pairwise(x.times) if a < end and b > start]
    found["long_prompt_ms"] = 1e3 * (end - start)
    found["longest_wait_ms"] = 1e3 * max((b - a for a, b in pauses), default=float("nan"))
    return found


def generate_ms(lm: Any, ids: list[int], sizes: Sizes) -> float:
    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        lm.generate(ids, tokens, eos_token_id=[])
        return time.perf_counter() - start

    seconds(sizes.tokens)
    spans = [seconds(sizes.tokens) - seconds(1) for _ in range(sizes.rounds)]
    return 1e3 * statistics.median(spans) / (sizes.tokens - 1)


def measure(model: Any, device: str, sizes: Sizes) -> dict[str, float]:
    """Medians of the rounds after a first one, but for the longest wait, which is their worst."""
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.get_output_embeddings().weight.detach()[tokenizer.eos_token_id] = 0  # so none ends early
    length = sizes.long_prompt + sizes.tokens
    lm = fuseline.llm.compile(model, length, sizes.clients, device, tokenizer=tokenizer)
    direct = generate_ms(lm, tokenizer.encode(prompt(0)), sizes)
    due = [lm.generate(prompt(n), sizes.tokens) for n in range(sizes.clients)]
    with tempfile.TemporaryDirectory() as folder:
        lm.save(path := Path(folder, "model.fuse"))
        del lm
        with serving(path, device) as port:
            _, *rounds = (
                asyncio.run(http_round(port, sizes, due, n)) for n in range(sizes.rounds + 1)
            )
    found = {name: statistics.median(x[name] for x in rounds) for name in rounds[0]}
    return found | {
        "generate_ms": direct,
        "longest_wait_ms": max(x["longest_wait_ms"] for x in rounds),
    }


def described(x: dict[str, float], sizes: Sizes) -> str:
    def token(name: str) -> str:
        return f"{x[name]:.3f} ms, {x[name] / x['generate_ms'] - 1:+.1%}"

    one, many = x["one_tokens_per_s"], x["many_tokens_per_s"]
    return (
        f"a token of generate: {x['generate_ms']:.3f} ms\n"
        f"over HTTP: {token('http_ms')}\n"
        f"under a JSON schema: {token('schema_ms')}\n"
        f"{sizes.clients} clients: {many:,.0f} tokens/s, {many / one:.2f} times one's {one:,.0f}\n"
        f"a prompt of {sizes.long_prompt:,} tokens: {x['long_prompt_ms']:.1f} ms, in which another "
        f"stream waits at most {x['longest_wait_ms']:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", choices=SHAPES, default=USUAL)
    for name, default in Sizes._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    options = parser.parse_args()
    sizes = Sizes(*(getattr(options, x) for x in Sizes._fields))
    place = options.device if options.device.startswith("cuda") else "cpu"
    print(
        described(
            measure(shaped(options.shape, place, torch.bfloat16), options.device, sizes), sizes
        )
    )


if __name__ == "__main__":
    main()
