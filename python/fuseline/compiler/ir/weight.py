"""Tensors that are known when compiling. Each is a recipe, and is computed only when it is needed.

Weights are equal if their recipes are. So one that several methods make alike is stored once, and
two of the model's that happen to have the same values stay apart.
"""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_CACHED = "key", "_hash", "leaves", "operands"
_KEPT_BYTES = 256 << 20  # of recent results, which a check or a sibling may need again
_WORTH_A_GPU = 1 << 20  # weights

Function = TypeVar("Function", bound=Callable[..., Any])
_exact: set[Callable[..., Any]] = set()
_rounding: set[Callable[..., Any]] = set()


def on_any_device(function: Function) -> Function:
    """Marks a transform whose result has the same bits on a GPU, where it is far quicker."""
    _exact.add(function)
    return function


def on_calibrated_weights(function: Function) -> Function:
    """Marks a transform that rounds. After its arguments it gets the calibrated weight, if any."""
    _rounding.add(function)
    return function


class Recipe:
    @cached_property
    def key(self) -> Any:
        raise NotImplementedError

    @cached_property
    def leaves(self) -> frozenset[Weight]:
        """The sources and literals that it is made from."""
        raise NotImplementedError

    @property
    def sources(self) -> set[Source]:
        return {x for x in self.leaves if isinstance(x, Source)}

    @cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, type(self)) and self.key == other.key)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in _CACHED}


class Weight(Recipe):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    @cached_property
    def leaves(self) -> frozenset[Weight]:
        return frozenset([self])


class Source(Weight):
    """A tensor of the model's `state_dict`, which may get other values."""

    def __init__(self, name: str, like: Tensor) -> None:
        super().__init__(like.shape, like.dtype)
        self.name = name

    @cached_property
    def key(self) -> Any:
        return self.name


class Literal(Weight):
    """Any other tensor."""

    def __init__(self, data: Tensor) -> None:
        super().__init__(data.shape, data.dtype)
        self.data = data

    @cached_property
    def key(self) -> Any:
        return self.shape, self.dtype, digest(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Literal, (self.data.cpu().clone(),)  # a view would bring all of its storage


class Transform(Recipe):
    """A function at the top of a module, which gets a tensor for each weight among `args`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    @cached_property
    def operands(self) -> list[Weight]:
        return [x for x in tree_leaves(self.args) if isinstance(x, Weight)]

    @cached_property
    def leaves(self) -> frozenset[Weight]:
        return frozenset[Weight]().union(*(x.leaves for x in self.operands))

    @cached_property
    def key(self) -> Any:
        # By their text, 0.0 differs from -0.0 and 1 from True.
        plain = tree_map(lambda x: ... if isinstance(x, Weight) else x, self.args)
        return self.function, repr(plain), *self.operands

    def result(self, shape: Sequence[int], dtype: torch.dtype, part: int | None = None) -> Weight:
        """What it returns, or one part of that."""
        return Derived(shape, dtype, self, part)


class Derived(Weight):
    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, transform: Transform, part: int | None
    ) -> None:
        super().__init__(shape, dtype)
        self.transform, self.part = transform, part

    @cached_property
    def leaves(self) -> frozenset[Weight]:
        return self.transform.leaves

    @cached_property
    def key(self) -> Any:
        return self.transform, self.part


def digest(data: Tensor) -> bytes:
    dense = data.detach().to_dense().cpu().resolve_conj().resolve_neg().reshape(-1)
    return hashlib.sha256(dense.contiguous().view(torch.uint8).numpy().data).digest()


@dataclass(frozen=True)
class Assumption:
    """What the compiler found when it looked at values. A true outcome is one that it relies on."""

    subject: str
    outcome: Any


@dataclass
class Weights:
    """The values of a module's sources, and all that the compiler has assumed of them."""

    values: Mapping[Source, Tensor]
    gpu: str | None = None  # the program's, which then packs weights that are on the host
    calibrated: Weights | None = None
    assumptions: dict[Transform, Assumption] = field(default_factory=dict)
    _recent: OrderedDict[Transform, Any] = field(default_factory=OrderedDict)
    _bytes: int = 0

    def evaluate(self, weight: Weight) -> Tensor:
        """On `gpu` or with its sources. It may share their memory, and must not be written."""
        if isinstance(weight, Source):
            return self.values[weight]
        if isinstance(weight, Literal):
            return weight.data
        assert isinstance(weight, Derived)
        result = self.apply(weight.transform)
        data: Tensor = result if weight.part is None else result[weight.part]
        assert (data.shape, data.dtype) == (weight.shape, weight.dtype), weight.transform.function
        return data

    def apply(self, transform: Transform) -> Any:
        if transform in self._recent:
            return self._recent[transform]
        args = tree_map_only(Weight, self.evaluate, transform.args)
        if self.calibrated and transform.function in _rounding:
            args = *args, self.calibrated.evaluate(transform.args[0])
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        is_heavy = transform.function in _exact and sum(map(Tensor.numel, tensors)) >= _WORTH_A_GPU
        spare = self.gpu if self.gpu and is_heavy else "cpu"
        device = next((x.device for x in tensors if x.is_cuda), torch.device(spare))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            result = transform.function(*tree_map_only(Tensor, lambda x: x.to(device), args))
        self._remember(transform, result)
        return result

    def _remember(self, transform: Transform, result: Any) -> None:
        self._recent[transform] = result
        self._bytes += _size(result)
        while self._bytes > _KEPT_BYTES and len(self._recent) > 1:
            self._bytes -= _size(self._recent.popitem(last=False)[1])


def _size(result: Any) -> int:
    tensors = (x for x in tree_leaves(result) if isinstance(x, Tensor))
    return sum(x.numel() * x.itemsize for x in tensors)


_current: ContextVar[Weights] = ContextVar("weights")


@contextmanager
def compiling(weights: Weights) -> Iterator[None]:
    token = _current.set(weights)
    try:
        yield
    finally:
        _current.reset(token)


def current_weights() -> Weights:
    return _current.get(None) or Weights({})


def assume(subject: str, test: Callable[..., Any], *args: Any) -> Any:
    """Look at values now. A true outcome binds new weights; a cached compile needs the same."""
    weights, transform = current_weights(), Transform(test, *args)
    known = weights.assumptions.get(transform)
    outcome = known.outcome if known else weights.apply(transform)
    if transform.sources:
        weights.assumptions[transform] = Assumption(subject, outcome)
    return outcome


def fixed_value(weight: Weight, subject: str) -> Tensor:
    """Its values, on the CPU. New weights must then leave them as they are."""
    if weight.sources:
        assume(subject, digest, weight)
    return current_weights().evaluate(weight).cpu()
