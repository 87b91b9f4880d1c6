"""Prompts as a caller gives them: padded, and in a tensor, an array or a list."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError

Rows = list[list[int]]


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
        self.kept, self.width = kept, ids.shape[1]
        rows = list(zip(self.ids, kept, strict=True))
        self.prompts: Rows = [row[keep].tolist() for row, keep in rows]
        self.padding: Rows = [row[~keep].tolist() for row, keep in rows]


def in_kind(result: NDArray[Any], like: Any) -> Any:
    """A tensor on the device of `like`, if that is a tensor."""
    return sys.modules["torch"].from_numpy(result).to(like.device) if is_tensor(like) else result


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _matrix(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value.numpy(force=True) if is_tensor(value) else value)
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
