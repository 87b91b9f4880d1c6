"""A language model written by hand, so that the token loop is tested apart from the compiler."""

from pathlib import Path

from fuseline.format.flat import FlatProgram
from fuseline.native.device import resolve_device
from tests.runtime.programs import port, ref

MAX_LENGTH, CHUNK, VOCABULARY, CHOICES, PAD = 200, 48, 64, 53, 1
PREFILLED, DECODED, WIDTH, COUNTERS = range(4)
SETS_FLAG, MUTE = VOCABULARY - 1, VOCABULARY - 2
KERNELS = ["prefill", "decode", "greedy", "sample", "configure"]
DIALECTS = {
    "cpu": {},
    "cuda": {"FOR_CUDA": 1, "ENTRY": "__global__", "DEVICE": "__device__"},
    "metal": {"FOR_METAL": 1},
}


def reply(prompt, count, shift=0):
    """What the model generates when nothing stops it."""
    tokens = list(prompt)
    for _ in range(count):
        value = 0
        for token in tokens:
            value = (value * 31 + token + 1) % 1000003
        tokens.append(COUNTERS + (value + shift) % CHOICES)
    return tokens[len(prompt) :]


def flat(device, max_batch=4, max_length=MAX_LENGTH, end_tokens=()):
    found = resolve_device(device)
    sizes = {"MAX_LENGTH": max_length, "VOCABULARY": VOCABULARY, "CHOICES": CHOICES}
    macros = sizes | {"DEVICE": ""} | DIALECTS[found.target]
    source = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    source += Path(__file__).with_suffix(".cpp").read_text()
    source = source.replace("GLOBAL ", "device " if found.target == "metal" else "")
    words = {"cache": max_length, "logits": VOCABULARY, "token": 1, "position": 1}
    words |= {"log": max_length, "settings": 2}
    states = [
        {"name": name, "bytes": 4 * max_batch * size, "blob": None, "visible": name == "log"}
        for name, size in words.items()
    ]
    variant = {
        "target": found.target,
        "arch": found.arch,
        "modules": [{"source": 0, "binary": None}],
        "kernels": [{"module": 0, "entry": name} for name in KERNELS],
        "weights": [],
        "states": states,
        "methods": methods(max_batch, len(states)),
        "generation": {
            "max_length": max_length,
            "max_batch": max_batch,
            "chunk": CHUNK,
            "vocabulary": VOCABULARY,
            "end_tokens": list(end_tokens),
            "pad_token": PAD,
        },
    }
    return FlatProgram({"variants": [variant]}, [memoryview(source.encode())])


def methods(max_batch, state_count):
    def symbol(name, most, axis):
        source = {"input": 0, "axis": axis, "scale": 1, "offset": 0}
        return {"name": name, "min": 1, "max": most} | source

    def method(name, inputs=(), symbols=(), tasks=1, width=0):
        buffers = [ref("state", index, "rw") for index in range(state_count)]
        buffers += [ref("flag", 0, "w")]
        buffers += [ref("input", i) if i < len(inputs) else ref("state") for i in range(3)]
        kernel = KERNELS.index(name.removesuffix("_batch"))
        step = {"kind": "kernel", "label": name, "kernel": kernel, "buffers": buffers}
        step |= {"scalars": [width], "grid": [tasks, 1, 1], "block": [1, 1, 1]}
        step |= {"scratch": 0, "dependent": False}
        parts = {"inputs": list(inputs), "outputs": [], "symbols": list(symbols), "requires": []}
        return {"name": name, "arena_bytes": 0, "steps": [step], "call": None} | parts

    batch, symbols = (["B"], [symbol("B", max_batch, 0)]) if max_batch > 1 else (1, [])
    chunk = [port("ids", [batch, ["T"]], "int32")]
    chunk += [port(name, [batch], "int32") for name in ("start", "count")]
    by_rows = ["greedy", "sample", *(["decode_batch"] if max_batch > 1 else [])]
    scalars = [{"name": "B", "min": 1, "max": max_batch}] if symbols else []
    return [
        method("prefill", chunk, [*symbols, symbol("T", CHUNK, 1)], batch, ["T"]),
        method("decode"),
        method("configure", [port("settings", [3]), port("seed", [1], "int64")]),
        *(method(name, [], scalars, batch) for name in by_rows),
    ]
