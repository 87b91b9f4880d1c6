"""The graph as a plugin sees it. The rest of `ir/` is private."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch

from fuseline.compiler.ir import graph as ir
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.weight import fixed_value
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.constants import constant, dtype_of, is_known, torch_dtype, weight_of
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.registry import Result, UnsupportedError
from fuseline.errors import FuselineError
from fuseline.plugins.decorators import label_of
from fuseline.plugins.tracing import traced
from fuseline.plugins.validation import input_names

BUILT_IN_KERNELS: tuple[type, ...] = Matmul, Conv, Attention


@dataclass(frozen=True)
class Custom(ir.Template):
    """A plugin's kernel, until a backend is chosen for it."""

    kernel: Any = field(compare=False)
    identity: tuple[type, str]  # by its text, an attribute of 0.0 differs from one of -0.0

    @property
    def operand_names(self) -> tuple[str, ...]:
        return tuple(input_names(self.identity[0]))


@lru_cache(maxsize=64)
def _exports(_kernel: type, _attributes: str) -> dict[Any, Any]:
    return {}


def reference_of(kernel: Any, inputs: Sequence[ir.Value]) -> ir.Value:
    """Raises UnsupportedError if it does not compile."""
    return traced(kernel.reference, inputs, _exports(kernel.__class__, repr(vars(kernel))))


@dataclass(frozen=True, repr=False)
class Node:
    """A tensor, and the operation that computes it."""

    _value: ir.Value

    @property
    def shape(self) -> tuple[Any, ...]:
        """A dynamic size is an object with `+`, `-`, `*`, `//` and `%`, and with no order."""
        return self._value.shape

    @property
    def bounds(self) -> tuple[int, ...]:
        """The largest shape."""
        return tuple(map(ix.upper, self._value.shape))

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self._value.dtype)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(map(Node, self._value.inputs))

    @property
    def kernel(self) -> Any:
        """The kernel that it is, with its attributes, or None."""
        op = self._value.op
        return op.kernel if isinstance(op, Custom) else op if type(op) in BUILT_IN_KERNELS else None

    @property
    def data(self) -> torch.Tensor | None:
        """A copy of its contents, if they are known when compiling."""
        if not is_known(self._value):
            return None
        return fixed_value(weight_of(self._value), "to be what a plugin has read").clone()

    @property
    def operator(self) -> str:
        """The model's operator that it comes from. One may give several nodes."""
        return self._value.origin.operator

    @property
    def module(self) -> str:
        return self._value.origin.module

    def __repr__(self) -> str:
        return f"<{self._value} from {self._value.origin}>"


class Graph:
    """One method of a program. Its nodes are whatever its results depend on."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    @property
    def nodes(self) -> list[Node]:
        """Each after its inputs."""
        return [*map(Node, self._graph.nodes())]

    @property
    def inputs(self) -> list[Node]:
        return [*map(Node, self._graph.inputs)]

    @property
    def outputs(self) -> list[Node]:
        return [*map(Node, self._graph.outputs)]

    def constant(self, data: torch.Tensor) -> Node:
        with _refusing("the constant"):
            return Node(constant(data.detach().cpu().clone()))

    def call(self, function: Callable[..., torch.Tensor] | Any, *inputs: Node) -> Node:
        """A new node: the result of a function of tensors, or of a kernel with its attributes."""
        if not all(isinstance(x, Node) for x in inputs):
            raise FuselineError("graph.call takes nodes. Put other arguments in a lambda.")
        values = [x._value for x in inputs]
        with ir.originating(values[0].origin if values else ir.Origin()), _refusing(function):
            is_kernel = label_of(type(function)) is not None
            return Node(node_of(function, values) if is_kernel else traced(function, values))

    def rewrite(self, change: Callable[[Node], Node | None]) -> Graph:
        """Visit each node after its inputs. What `change` returns, if anything, takes its place."""

        def visit(value: ir.Value) -> ir.Value | None:
            new = change(Node(value))
            if not isinstance(new, Node | None):
                raise FuselineError(f"a node cannot be replaced by a {type(new).__name__}.")
            if new and (new.shape, new._value.dtype) != (value.shape, value.dtype):
                raise FuselineError(f"{Node(value)} cannot be replaced by a {new._value}.")
            return new._value if new else None

        self._graph.transform(visit)
        return self


@contextmanager
def _refusing(subject: object) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise FuselineError(
            f"cannot use {getattr(subject, '__name__', subject)}: {error}."
        ) from None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Whatever goes wrong in a plugin's code names the plugin, and keeps its traceback."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        kind = "" if isinstance(error, FuselineError) else f"{type(error).__name__}: "
        raise FuselineError(f"'{name}' failed. {kind}{error}") from error


def node_of(kernel: Any, inputs: list[ir.Value], due: Result | None = None) -> ir.Value:
    """`due` is the result of what it replaces. If the kernel declines, this raises why."""
    views, name = [*map(Node, inputs)], type(kernel).__name__
    found = [due] if due else []
    with blaming(name):
        reason = getattr(kernel, "check", lambda *_: None)(*views)
        if not isinstance(reason, str | None):
            raise FuselineError(f"check() must return None or a reason, not {reason!r}.")
        if reason:
            raise UnsupportedError(reason)
        if hasattr(kernel, "infer"):
            shape, dtype = kernel.infer(*views)
            found.append(Result(tuple(shape), dtype_of(dtype)))
        try:
            result = reference_of(kernel, inputs)
            found.append(Result(result.shape, result.dtype))
        except UnsupportedError as error:
            if not found:
                raise UnsupportedError(f"it needs an infer(), because {error}") from error
    if len(set(found)) > 1:
        results = ", ".join(f"{x.dtype}{list(x.shape)}" for x in found)
        raise UnsupportedError(f"what is due, inferred and in its reference differ: {results}")
    custom = Custom(kernel, (type(kernel), repr(vars(kernel))))
    op = kernel if isinstance(kernel, ir.Template) else custom
    return ir.Value(op, tuple(inputs), found[0].shape, found[0].dtype)
