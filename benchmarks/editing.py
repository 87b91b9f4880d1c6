"""Real weights: what a draft gains where a model edits a text, and how its weights fit in 12 bits.

The model is SmolLM2-135M-Instruct, and its replies are greedy.
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

import fuseline
from fuseline.compiler.backends.cuda.strips import GROUP, LosslessStrips
from fuseline.compiler.ir.dtype import DType

from .llm.contenders import seconds
from .llm.models import SMOLLM2, model_for
from .table import line, machine, markdown

PROSE = (
    "The ferry leaves the harbour at seven each morning, and calls at three islands before noon. "
    "Passengers with bicycles should board from the lower deck, where the crew will help them. "
    "In winter the last island is served only on Mondays and Fridays, because the sea is often "
    "too rough for a landing. Tickets are sold on board, and children under twelve travel free."
)
CODE = """def summarise(data):
    total = 0
    largest = data[0]
    for value in data:
        total += value
        if value > largest:
            largest = value
    return {"count": len(data), "mean": total / len(data), "largest": largest}
"""
TASKS = {
    "correct the spelling": "Correct the spelling in this text, and change nothing else:\n\n"
    + PROSE.replace("morning", "mornng").replace("because", "becuase").replace("sold", "soled"),
    "rename a variable": f"Rename `data` to `numbers` in this function:\n\n```python\n{CODE}```",
    "answer a question": "Why is the sky blue?",
}
NEW_TOKENS, ROUNDS = 96, 5


def escapes(model: Any) -> str:
    weights = [x.weight for x in model.modules() if isinstance(x, torch.nn.Linear)]
    formats = [LosslessStrips("", DType.BFLOAT16, *x.shape) for x in weights]
    counts = [format.escapes(x[None]) for format, x in zip(formats, weights, strict=True)]
    fitting = sum(int((n > 1).sum()) <= x.capacity for n, x in zip(counts, formats, strict=True))
    each = torch.cat([x.flatten() for x in counts])
    return (
        f"{fitting} of {len(weights)} matrices fit in 12 bits. One weight in "
        f"{GROUP / each.double().mean():,.0f} is outside its window, and one group's row in "
        f"{1 / (each > 1).double().mean():,.0f} has several."
    )


def rows(model: Any, device: str) -> Iterator[list[str]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    plain, drafting = (
        fuseline.llm.compile(model, max_length=512, device=device, draft=x)
        for x in (None, "lookup")
    )
    for task, request in TASKS.items():
        messages = [{"role": "user", "content": request}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        expected = plain.generate(ids, NEW_TOKENS)
        if drafting.generate(ids, NEW_TOKENS).tolist() != expected.tolist():
            raise ValueError(f"the draft changed the reply to '{task}'")
        count, (checks, _, accepted) = expected.shape[1] - len(ids), drafting.speculation
        times = [  # The prompt is in the cache.
            [seconds(partial(x.generate, ids, NEW_TOKENS), device) for x in (plain, drafting)]
            for _ in range(ROUNDS)
        ]
        figures = accepted / max(checks, 1), count / (count - accepted)
        each = (statistics.median(x) / count * 1e3 for x in zip(*times, strict=True))
        yield [task, str(count), *(f"{x:.2f}" for x in (*figures, *each))]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.editing", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    device = parser.parse_args().device
    model = model_for("cpu", torch.bfloat16)
    print(line(machine(device)), escapes(model), sep="\n\n", end="\n\n")
    headings = ["task", "tokens", "accepted a check", "tokens a step", "ms a token", "with lookup"]
    print(markdown([headings, *rows(model, device)]))


if __name__ == "__main__":
    main()
