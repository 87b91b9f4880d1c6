"""From the arguments of `generate` to what the runtime takes, which checks their ranges."""

import json
import math
import operator
import secrets
import sys
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError
from fuseline.format.flat import Json

Rows = list[list[int]]
# The prompts, max_new_tokens, temperature, top_k, top_p, seed, other settings as JSON, and padding.
Request = tuple[Rows, int, float, int, float, int, str, Rows]

# transformers' other ways to narrow the choice in sampling. The runtime refuses them.
FILTERS = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_GREEDY: Json = {"temperature": 0.0, "top_k": 0, "top_p": 1.0}
_SAMPLING: Json = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # as in transformers
_DEFAULT_NEW_TOKENS = 64


class Batch:
    """Token ids as they were given, and each row's prompt apart from its padding."""

    def __init__(self, input_ids: Any, attention_mask: Any, pad_token: int | None = None) -> None:
        """Without a mask, `pad_token` is the padding."""
        ids = _matrix(input_ids, "input_ids")
        if ids.size and ids.dtype.kind not in "iu":
            raise FuselineError(
                f"input_ids must be integers, not {ids.dtype}.\nPass the ids from a tokenizer."
            )
        self.ids: NDArray[np.int64] = ids.astype(np.int64, copy=False)
        kept = np.ones(ids.shape, bool) if pad_token is None else ids != pad_token
        kept[~kept.any(1)] = True  # such as a prompt of one start token, which also pads
        kept = kept if attention_mask is None else _kept(ids, attention_mask)
        rows = list(zip(self.ids, kept, strict=True))
        self.prompts: Rows = [row[keep].tolist() for row, keep in rows]
        self.padding: Rows = [row[~keep].tolist() for row, keep in rows]
        self._torch_device = input_ids.device if _is_tensor(input_ids) else None

    def in_kind(self, result: NDArray[Any]) -> Any:
        """A tensor on the device of the ids, if they were a tensor."""
        if self._torch_device is None:
            return result
        return sys.modules["torch"].from_numpy(result).to(self._torch_device)


def distinct_pad_token(generation: Json, eos_token_id: Any, settings: dict[str, Any]) -> int | None:
    """The pad token, unless it is an end token too. transformers then infers a mask from it."""
    pads = as_json((generation.get("config", {}) | settings).get("pad_token_id"))
    ends = generation["end_tokens"] if eos_token_id is None else as_json(eos_token_id)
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
    top_k, top_p = _integer(config.pop("top_k"), "top_k"), _number(config.pop("top_p"), "top_p")
    if do_sample and temperature == 0:
        raise FuselineError("do_sample=True needs a temperature above 0.\nPass one, or drop it.")
    if max_new_tokens is None:
        max_new_tokens = _default_length(generation, batch)
    if isinstance(seed, int) and 1 << 63 <= seed < 1 << 64:
        seed -= 1 << 64  # PyTorch's seeds are unsigned.
    return (
        batch.prompts,
        _integer(max_new_tokens, "max_new_tokens"),
        temperature if do_sample or do_sample is None else 0,
        top_k,
        top_p,
        secrets.randbits(63) if seed is None else _integer(seed, "seed"),
        json.dumps({name: as_json(x) for name, x in config.items()}),
        batch.padding,
    )


def as_json(value: Any) -> Any:
    """A setting as plain data. What JSON cannot hold becomes its text, for an error to quote."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | range):
        return [as_json(x) for x in value]
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, int | str | None) else repr(value)


def _default_length(generation: Json, batch: Batch) -> int:
    """The checkpoint's length of a reply, as far as the cache has room for it."""
    defaults, width = generation.get("defaults", {}), batch.ids.shape[1]
    if "max_new_tokens" in defaults:
        length: int = defaults["max_new_tokens"]
    elif "max_length" in defaults:
        if (length := defaults["max_length"] - width) < 1:
            raise FuselineError(
                f"input_ids has {width} tokens, and the model's generation_config sets max_length "
                f"to {defaults['max_length']}.\nPass max_new_tokens."
            )
    else:
        return _DEFAULT_NEW_TOKENS
    room: int = generation["max_length"] - max(map(len, batch.prompts), default=0)
    return min(length, max(room, 1))


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _matrix(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value.numpy(force=True) if _is_tensor(value) else value)
    except ValueError:
        raise FuselineError(
            f"The rows of {name} differ in length.\nPad them, and pass an attention_mask."
        ) from None
    except (TypeError, RuntimeError) as error:
        raise FuselineError(f"{name} cannot be read as integers: {error}") from None
    if array.ndim not in (1, 2):
        given = f"the shape {list(array.shape)}" if array.ndim else f"a {type(value).__name__}"
        raise FuselineError(f"{name} must be integers, [length] or [batch, length]; got {given}.")
    return np.atleast_2d(array)


def _kept(ids: NDArray[Any], attention_mask: Any) -> NDArray[np.bool_]:
    mask = _matrix(attention_mask, "attention_mask")
    if mask.shape != ids.shape:
        raise FuselineError(
            f"attention_mask has the shape {list(mask.shape)}, and input_ids has "
            f"{list(ids.shape)}. They must be the same."
        )
    kept: NDArray[np.bool_] = mask == 1
    if not (kept | (mask == 0)).all():
        raise FuselineError("attention_mask must be 1 for a token and 0 for padding, nothing else.")
    return kept


def _integer(value: Any, name: str) -> int:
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
