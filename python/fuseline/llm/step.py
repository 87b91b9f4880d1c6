"""One step of an unmodified model, whose layers keep their caches and states with us."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Reading:
    """What a trial has found of how a model runs."""

    max_length: int
    renumbers: bool = False  # whether it counts positions by itself, by `arange` or `cumsum`
    embeds: bool = False  # whether embeddings can stand in for ids
    blocks: bool = False  # whether the tokens of a picture all see each other
    parts: int = 1  # of a given token: its embedding, and what is added after each first layer
    grids: bool = False  # whether a position has a time, a row and a column


class Scoring(NamedTuple):
    """As `fuseline::cached_attention` takes them."""

    scale: float
    cap: float | None
    bias: Tensor | None
    window: int | None
    chunk: int | None
    sinks: Tensor | None


class Step:
    """Tokens `[1, T]` of any texts and positions, which meet only in these methods.

    The operators in `compiler/ops` say what each computes.
    """

    def __init__(self, reading: Reading, ids: Tensor, positions: Tensor) -> None:
        self.reading, self.ids, self.positions = reading, ids, positions
        self.layers = 0  # that keep something, so far
        self.has_source = False
        self.has_counted = False  # whether the model has numbered the tokens

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        raise NotImplementedError

    def recall(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Cross-attention."""
        raise NotImplementedError

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        *,
        unit: bool = False,
    ) -> Tensor:
        raise NotImplementedError

    def embedded(self, own: Tensor, part: int) -> Tensor:
        """With that part of what is given, in the places of negative ids."""
        return own

    def offsets(self) -> Tensor:
        """`[3, 1, T]`: from each position to its time, row and column."""
        raise NotImplementedError

    def last(self, hidden: Tensor) -> Tensor:
        """The tokens whose logits are wanted."""
        return hidden

    def is_long(self, switch: int) -> Tensor:
        """For each token, whether its whole text is longer than that."""
        raise NotImplementedError

    def is_reply(self) -> Tensor:
        """For each token, whether it has just been generated."""
        return torch.zeros_like(self.ids, dtype=torch.bool)

    def is_length(self, size: object) -> bool:
        """Whether that is the number of its tokens."""
        own: Any = self.ids.shape[1]
        if isinstance(own, torch.SymInt):
            return isinstance(size, torch.SymInt) and size.node.expr == own.node.expr
        return isinstance(size, int) and size == own

    def logits(self, model: Any, encoded: Any = None) -> Tensor:
        """`model` must be `adapted`. `encoded` is its encoder's result, if it has one."""
        ids = self.ids.clamp(min=0) if self.reading.embeds else self.ids
        self.has_source = encoded is not None
        if self.has_source:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": encoded}
        else:
            inputs = {"input_ids": ids}
            positions = self.positions + self.offsets() if self.reading.grids else self.positions
            inputs |= {"position_ids": positions} if takes(model, "position_ids") else {}
        token = _current.set(self)
        try:
            with _Renumbering(self) if self.reading.renumbers else nullcontext():
                logits: Tensor = model(**inputs, use_cache=False).logits
        finally:
            _current.reset(token)
        if not self.layers:
            raise FuselineError(OWN_LAYERS)
        return logits[0]


OWN_LAYERS = (
    "it mixes tokens with code of its own, such as attention with ALiBi: it uses neither "
    "transformers' attention interface nor its functions for Mamba 2 and the delta rule."
)
_current: ContextVar[Step | None] = ContextVar("step", default=None)


def current_step() -> Step | None:
    return _current.get()


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


class _Renumbering(TorchFunctionMode):
    """A model with no cache takes its tokens to be at 0, 1, 2 and so on."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        step, kwargs = self._step, kwargs or {}
        if func is torch.arange and args and step.is_length(args[-1]) and args[:-1] in ((), (0,)):
            step.has_counted = True
            return step.positions[0].to(kwargs.get("dtype") or torch.int64)
        if func in (torch.cumsum, Tensor.cumsum) and self._counts_tokens(*args, **kwargs):
            step.has_counted = True
            return step.positions.long() + 1
        return func(*args, **kwargs)

    def _counts_tokens(self, x: Tensor, dim: int = 0, **_: Any) -> bool:
        """As a model does that numbers the tokens which are not padding."""
        is_row = x.ndim == 2 and dim in (1, -1) and self._step.is_length(x.shape[1])
        return is_row and not x.is_floating_point() and not self._step.layers


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """An attribute of its own, which may hide its class's."""
    own = vars(owner)
    with ExitStack() as stack:
        if name in own:
            stack.callback(own.__setitem__, name, own[name])
        else:
            stack.callback(own.pop, name)
        own[name] = value
        yield


def layers_of(model: Any) -> list[Any]:
    lists = (x for x in model.get_decoder().modules() if isinstance(x, nn.ModuleList) and x)
    stacks = (x for x in lists if not isinstance(x, parametrize.ParametrizationList))
    return [*next(stacks, ())]


def source_files(model: Any) -> list[Any]:
    """The Python modules that define its parts."""
    names = dict.fromkeys(type(part).__module__ for part in model.modules())
    return [sys.modules[name] for name in names if name in sys.modules]
