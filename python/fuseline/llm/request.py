"""From the arguments of `generate` to what the runtime takes, which checks their ranges."""

import operator
import secrets
import sys
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError

# max_new_tokens, temperature, top_k, top_p, seed and the end tokens.
Options = tuple[int, float, int, float, int, list[int] | None]


class Batch:
    """Token ids as they were given, and each row's prompt without its padding."""

    def __init__(self, input_ids: Any, attention_mask: Any) -> None:
        ids = _matrix(input_ids, "input_ids")
        if ids.size and ids.dtype.kind not in "iu":
            raise FuselineError(
                f"input_ids must be integers, not {ids.dtype}.\nPass the ids from a tokenizer."
            )
        self.ids: NDArray[np.int64] = ids.astype(np.int64, copy=False)
        self.prompts: list[list[int]] = (
            self.ids.tolist() if attention_mask is None else _unpadded(self.ids, attention_mask)
        )
        self._torch_device = input_ids.device if _is_tensor(input_ids) else None

    def in_kind(self, result: NDArray[Any]) -> Any:
        """A tensor on the device of the ids, if they were a tensor."""
        if self._torch_device is None:
            return result
        return sys.modules["torch"].from_numpy(result).to(self._torch_device)


def read_options(
    max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any, eos_token_id: Any
) -> Options:
    if isinstance(seed, int) and 1 << 63 <= seed < 1 << 64:
        seed -= 1 << 64  # PyTorch's seeds are unsigned.
    end_tokens = None
    if eos_token_id is not None:
        given = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
        tokens = given if isinstance(given, list | tuple | set) else [given]
        end_tokens = [_integer(token, "eos_token_id") for token in tokens]
    return (
        _integer(max_new_tokens, "max_new_tokens"),
        _number(temperature, "temperature"),
        _integer(top_k, "top_k"),
        _number(top_p, "top_p"),
        secrets.randbits(63) if seed is None else _integer(seed, "seed"),
        end_tokens,
    )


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


def _unpadded(ids: NDArray[np.int64], attention_mask: Any) -> list[list[int]]:
    mask = _matrix(attention_mask, "attention_mask")
    if mask.shape != ids.shape:
        raise FuselineError(
            f"attention_mask has the shape {list(mask.shape)}, and input_ids has "
            f"{list(ids.shape)}. They must be the same."
        )
    kept = mask == 1
    if not (kept | (mask == 0)).all():
        raise FuselineError("attention_mask must be 1 for a token and 0 for padding, nothing else.")
    return [row[keep].tolist() for row, keep in zip(ids, kept, strict=True)]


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
