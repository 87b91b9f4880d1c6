"""What is timed. Making a contender compiles and checks it, and each method measures a row."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import fuseline

from ..contenders import Figures
from .models import (
    CHECKED_STEPS,
    ON_HOST,
    OTHER_SIZES,
    USUAL,
    Reference,
    cache_bytes,
    model_for,
    text,
    weight_bytes,
)

ROUNDS = 5
TIMED_TOKENS = {"cuda": 128, "cpu": 32}
ENDLESS: dict[str, Any] = {"eos_token_id": []}


def seconds(call: Callable[[], Any], device: str) -> float:
    """On the host's clock, from an idle device to an idle device."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def release_memory() -> None:
    """The contenders share one device."""
    gc.collect()
    torch.cuda.empty_cache()


class Decoder:
    device: str
    figures: Figures
    cache_bytes: int
    unread_bytes = 0  # of an embedding that is not tied
    is_dense = True  # whether a token reads all else, and a cache in every layer

    def prefill(self, ids: torch.Tensor) -> None:
        """Empty the cache, read a prompt and choose the next token."""
        raise NotImplementedError

    def decode(self, count: int) -> None:
        raise NotImplementedError

    def describe(self) -> Figures:
        return self.figures

    def token(self, position: int, rows: int = 1) -> Figures:
        """The mean time of a step in a run that has `position` in its middle."""
        count, samples = TIMED_TOKENS[self.device], []
        for _ in range(1 + ROUNDS):  # The first warms caches and clocks.
            self.prefill(text(position - count // 2, rows))
            samples.append(seconds(lambda: self.decode(count), self.device) / count)
        median = statistics.median(samples[1:])
        read = self.figures["weight_bytes"] - self.unread_bytes + rows * position * self.cache_bytes
        rate = {"GB/s": read / median / 1e9} if self.is_dense else {}
        return {"ms": median * 1e3, "tokens/s": rows / median, **rate}


class Fuseline(Decoder):
    def __init__(
        self,
        device: str,
        dtype: torch.dtype,
        positions: list[int],
        max_length: int,
        shape: str = USUAL,
        **options: Any,
    ) -> None:
        model = model_for(device, dtype, shape)
        reference = Reference(model, positions, options.get("quantize"))
        if options.get("quantize"):
            del model
            model = model_for(device, dtype, shape)
        model = model.cpu() if shape == ON_HOST else model
        release_memory()
        self.is_dense = shape not in OTHER_SIZES
        if not model.config.tie_word_embeddings:
            self.unread_bytes = weight_bytes(model.get_input_embeddings())
        self.vocabulary = range(model.config.vocab_size)
        self.device, self.cache_bytes = device, cache_bytes(model)

        options["calibrate"] = False  # as the reference is rounded; the kernels are the same
        start = time.perf_counter()
        self.lm = fuseline.llm.compile(model, max_length=max_length, device=device, **options)
        self.lm.generate(text(8), 2, **ENDLESS)
        self.figures = {"compile_s": time.perf_counter() - start}
        self.needed_bytes = self.lm.report.weight_bytes + max_length * self.cache_bytes
        del model
        release_memory()

        for name in ("dispatches", "weight_bytes", "arena_bytes"):
            self.figures[name] = getattr(self.lm.report, name)
        for position, ids in reference.texts.items():
            self.figures[f"error at {position}"] = reference.check(position, self.last_logits(ids))
        self.check_choice(text(positions[0]), torch.finfo(dtype).eps)

    def last_logits(self, ids: torch.Tensor) -> torch.Tensor:
        self.lm.reset()
        ends = range(ids.shape[1] - CHECKED_STEPS, ids.shape[1] + 1)
        return torch.cat([torch.as_tensor(self.lm._logits(ids[:, :end])) for end in ends])

    def check_choice(self, prompt: torch.Tensor, rounding: float) -> None:
        """What is timed is `generate`, so it must choose by the logits that were checked."""
        self.lm.reset()
        ids = self.lm.generate(prompt, CHECKED_STEPS + 1, **ENDLESS)
        logits = self.last_logits(ids[:, :-1]).cpu()
        best, chosen = logits.amax(1), logits.gather(1, ids[0, prompt.shape[1] :, None])[:, 0]
        if not (best - chosen <= rounding * best.abs()).all():
            raise ValueError(f"wrong tokens: logits {chosen.tolist()}, not {best.tolist()}")

    def prefill(self, ids: torch.Tensor) -> None:
        self.lm.reset()
        self.ids = self.lm.generate(ids, 1, **ENDLESS)

    def decode(self, count: int) -> None:
        self.lm.generate(self.ids, count, **ENDLESS)

    def first_token(self, length: int) -> Figures:
        prompt, samples = text(length), []
        for _ in range(4 * ROUNDS):
            self.lm.reset()
            samples.append(seconds(lambda: self.lm.generate(prompt, 1, **ENDLESS), self.device))
        return {"ms": statistics.median(samples) * 1e3}

    def among(self, tokens: range, position: int, count: int, **options: Any) -> Iterator[int]:
        """A prompt and a reply of these tokens alone. The reply has begun."""
        others = [x for x in self.vocabulary if x not in tokens]
        prompt = text(position - count // 2, tokens=tokens)
        reply = self.lm.stream(prompt, count + 1, suppress_tokens=others, **ENDLESS, **options)
        next(reply)
        return reply

    def unforeseeable_token(self, position: int) -> Figures:
        """The prompt has most pairs of its tokens, and the reply is noise: a draft's worst case."""
        count, samples = TIMED_TOKENS[self.device], []
        for seed in range(1 + ROUNDS):
            reply = self.among(range(100, 120), position, count, temperature=50.0, seed=seed)
            start = time.perf_counter()
            list(reply)
            samples.append((time.perf_counter() - start) / count)
        return {"ms": statistics.median(samples[1:]) * 1e3, **self.lm.speculation._asdict()}

    def checking_step(self, position: int) -> Figures:
        """By the number of drafted tokens. All are right, and a reply's end makes them fewer."""
        samples = defaultdict(list)
        for count in range(40, 56):
            reply = self.among(range(100, 101), position, count)
            proposed, start = 0, time.perf_counter()
            for _ in reply:
                taken, now = time.perf_counter() - start, self.lm.speculation.proposed
                samples[now - proposed].append(taken)
                proposed, start = now, time.perf_counter()
        return {f"ms for {n}": statistics.median(samples[n]) * 1e3 for n in (7, 15)}

    def cold_compile(self) -> Figures:
        return {"s": self.figures["compile_s"]}

    def save(self, path: Path, length: int) -> tuple[list[list[int]], int]:
        """The reply that the file must give to a prompt, and the bytes of weights and cache."""
        self.lm.save(path)
        self.lm.reset()
        return self.lm.generate(text(length), 8, **ENDLESS).tolist(), self.needed_bytes


class Loader:
    """A process that has a CUDA context and nothing else, until it loads a saved file."""

    def __init__(self) -> None:
        torch.cuda.mem_get_info()

    def describe(self) -> Figures:
        return {}

    def load(self, path: Path, length: int, reply: list[list[int]], needed_bytes: int) -> Figures:
        """Free memory is the whole device's, so no other process may be at work."""
        prompt = text(length)
        free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
        lm = fuseline.llm.load(path, device="cuda")
        loaded = time.perf_counter()
        if lm.generate(prompt, 8, **ENDLESS).tolist() != reply:
            raise ValueError("wrong tokens from the saved file")
        replied, used = time.perf_counter(), free - torch.cuda.mem_get_info()[0]
        return {
            "s": loaded - start,
            "s with a first reply": replied - start,
            "GB": used / 1e9,
            "GB of weights and cache": needed_bytes / 1e9,
            "% over": (used / needed_bytes - 1) * 100,
        }


class Transformers(Decoder):
    """A bare greedy loop, which spares it the cost of its `generate` and never waits for a token.

    With `max_length` a step goes through torch.compile, on a static cache of that size.
    """

    def __init__(
        self, device: str, dtype: torch.dtype, positions: list[int], max_length: int | None = None
    ) -> None:
        import transformers

        self.model = model_for(device, dtype)
        reference = Reference(self.model, positions)
        release_memory()
        self.device, self.cache_bytes = device, cache_bytes(self.model)
        self.figures = {"weight_bytes": weight_bytes(self.model)}
        self.step, self.static = self.forward, None
        if max_length:
            import torch._inductor.config as inductor

            inductor.coordinate_descent_tuning = True
            self.static = transformers.StaticCache(self.model.config, max_cache_len=max_length)
            self.step = torch.compile(self.forward, mode="reduce-overhead", fullgraph=True)

        start = time.perf_counter()
        self.prefill(text(8))
        self.decode(3)  # torch.compile records its CUDA graph on the second call
        self.figures["compile_s"] = time.perf_counter() - start
        for position, ids in reference.texts.items():
            self.figures[f"error at {position}"] = reference.check(position, self.last_logits(ids))

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.model(ids, past_key_values=self.cache, logits_to_keep=1).logits
        return logits[0], logits.argmax(-1)

    def last_logits(self, ids: torch.Tensor) -> torch.Tensor:
        self.prefill(ids[:, :-CHECKED_STEPS])
        logits = [self.logits.cpu()]
        for token in ids[0, -CHECKED_STEPS:].tolist():
            logits.append(self.step(torch.tensor([[token]], device=self.device))[0].cpu())
        return torch.cat(logits)

    def prefill(self, ids: torch.Tensor) -> None:
        import transformers

        if self.static is None:
            self.cache = transformers.DynamicCache(config=self.model.config)
        else:
            self.cache = self.static
            self.cache.reset()
        self.logits, self.next = self.forward(ids.to(self.device))

    def decode(self, count: int) -> None:
        for _ in range(count):
            self.next = self.step(self.next)[1].clone()  # A graph overwrites its outputs.
