"""Operators that stand for ATen's recurrent layers while a model is traced.

PyTorch would find the shapes of its own by running every step, which is slow and fixes the length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NAMES = "lstm", "gru", "rnn_tanh", "rnn_relu"

_library = torch.library.Library("fuseline", "FRAGMENT")


def _results(x: Tensor, first: Tensor | list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    *_, both_ways, batch_first = options
    states = first if isinstance(first, list) else [first]
    steps_first = x.transpose(0, 1) if batch_first else x
    y = x.new_empty((*steps_first.shape[:2], (1 + both_ways) * states[0].shape[2]))
    return y.transpose(0, 1) if batch_first else y, *(h.new_empty(h.shape) for h in states)


def _define(name: str) -> tuple[Any, Any]:
    own = getattr(torch.ops.aten, name).input
    _library.define(name + str(own._schema).removeprefix(f"aten::{name}.input"))
    _library.impl(name, own, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fuseline::{name}", _results, lib=_library)
    return getattr(torch.ops.fuseline, name).default, own


ATEN_OPERATORS = dict(map(_define, NAMES))


def diverted(name: str) -> Callable[..., Any]:
    """For `torch._VF`, through which the modules call. A packed sequence stays with ATen."""

    def call(*args: Any) -> Any:
        is_plain = isinstance(args[3], bool) and not torch.is_autocast_enabled(args[0].device.type)
        return getattr(torch.ops.fuseline if is_plain else torch, name)(*args)

    return call
