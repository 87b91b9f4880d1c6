"""From the arguments of `generate` to what the runtime takes, which checks their ranges."""

import json
import math
import operator
import secrets
from collections.abc import Mapping
from numbers import Real
from typing import Any

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.batch import Batch, Rows

# The prompts, max_new_tokens, temperature, top_k, top_p, seed, other settings as JSON, and padding.
Request = tuple[Rows, int, float, int, float, int, str, Rows]

# transformers' other ways to narrow the choice in sampling. The runtime applies only the first.
FILTERS = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_GREEDY: Json = {"temperature": 0.0, "top_k": 0, "top_p": 1.0}
_SAMPLING: Json = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # as in transformers
_DEFAULT_NEW_TOKENS = 64


def distinct_pad_token(generation: Json, ends: Any, settings: dict[str, Any]) -> int | None:
    """The pad token, unless it is an end token too. transformers then infers a mask from it."""
    pads = as_json((generation.get("config", {}) | settings).get("pad_token_id"))
    pad = next(iter(pads), None) if isinstance(pads, list) else pads
    is_end = pad in ends if isinstance(ends, list) else pad == ends
    return pad if isinstance(pad, int) and not is_end else None


def read_request(
    generation: Json,
    batch: Batch,
    max_new_tokens: Any,
    do_sample: Any,
    seed: Any,
    settings: dict[str, Any],
    **given: Any,
) -> Request:
    """In `settings`, None turns one off. In `given`, it stands for the default."""
    defaults = generation.get("defaults", {})
    if do_sample not in (None, False, True):
        raise FuselineError(f"do_sample must be True, False or None, not {do_sample!r}.")
    if do_sample:
        sampling = {name: x for name, x in defaults.items() if name in (*_SAMPLING, *FILTERS)}
        config = _SAMPLING | sampling
    else:
        config = dict(_GREEDY)
    config |= {name: x for name, x in given.items() if x is not None} | settings
    temperature = _number(config.pop("temperature"), "temperature")
    top_k, top_p = as_integer(config.pop("top_k"), "top_k"), _number(config.pop("top_p"), "top_p")
    if do_sample and temperature == 0:
        raise FuselineError("do_sample=True needs a temperature above 0.\nPass one, or drop it.")
    bans_repeats = as_json((generation.get("config", {}) | config).get("no_repeat_ngram_size"))
    if bans_repeats and (batch.kept[:, 1:] < batch.kept[:, :-1]).any():
        raise FuselineError(
            "no_repeat_ngram_size counts padding as text, so it must be on the left.\n"
            "Pad on the left, or pass no_repeat_ngram_size=None."
        )
    if (total := config.pop("max_length", None)) is not None:
        defaults = {"max_length": as_integer(total, "max_length")}
    if max_new_tokens is None:
        max_new_tokens = _default_length(generation, defaults, batch)
    if isinstance(seed, int) and 1 << 63 <= seed < 1 << 64:
        seed -= 1 << 64  # PyTorch's seeds are unsigned.
    return (
        batch.prompts,
        as_integer(max_new_tokens, "max_new_tokens"),
        temperature if do_sample or do_sample is None else 0,
        top_k,
        top_p,
        secrets.randbits(63) if seed is None else as_integer(seed, "seed"),
        json.dumps({name: as_json(x) for name, x in config.items()}),
        batch.padding,
    )


def as_json(value: Any) -> Any:
    """A setting as plain data. What JSON cannot hold becomes its text, for an error to quote."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | range):
        return [as_json(x) for x in value]
    if isinstance(value, Mapping):
        return {str(as_json(key)): as_json(x) for key, x in value.items()}
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, int | str | None) else repr(value)


def _default_length(generation: Json, defaults: Json, batch: Batch) -> int:
    """The checkpoint's length of a reply, as far as the cache has room for it."""
    width = 0 if "languages" in generation.get("source", ()) else batch.width
    if "max_new_tokens" in defaults:
        length: int = defaults["max_new_tokens"]
    elif "max_length" in defaults:
        if (length := defaults["max_length"] - width) < 1:
            raise FuselineError(
                f"input_ids has {width} tokens, and the model's generation_config sets max_length "
                f"to {defaults['max_length']}.\nPass max_new_tokens."
            )
    else:
        length = _DEFAULT_NEW_TOKENS
    room: int = generation["max_length"] - int(batch.kept.sum(1).max(initial=0))
    return min(length, max(room, 1))


def as_integer(value: Any, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise FuselineError(f"{name} must be an integer, not {value!r}.") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise FuselineError(f"{name} must fit in 64 bits, and {number} does not.")
    return number


def _number(value: Any, name: str) -> float:
    if not isinstance(value, Real):
        raise FuselineError(f"{name} must be a number, not {value!r}.")
    return float(value)
