"""A model's tests for infinities and NaNs, as in `if not torch.isfinite(x).all()`.

A trace has no values to branch on. It takes the side on which all are finite, and asserts that.
"""

import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fuseline.compiler.frontend.arguments import origin_of
from fuseline.errors import FuselineWarning

_FAILURE = "the model met an infinity or a NaN, and branches on that"
_TESTS = {"isfinite": True, "isinf": False, "isnan": False, "isposinf": False, "isneginf": False}
_LOGIC: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("all", "any"), bool),
    **dict.fromkeys(("invert", "logical_not", "bitwise_not"), operator.not_),
    **dict.fromkeys(("or", "logical_or", "bitwise_or"), operator.or_),
    **dict.fromkeys(("and", "logical_and", "bitwise_and"), operator.and_),
}


class AssumingFinite(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._answers = WeakIdKeyDictionary()  # what each element is, if all values are finite

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
        tensors = [x for x in args if isinstance(x, Tensor)]
        known = [self._answers[x] for x in tensors if x in self._answers]
        if name in ("bool", "item") and func is not Tensor.bool and known and is_fake(args[0]):
            holds = args[0] if known[0] else ~args[0]
            torch._assert_async(holds, _FAILURE)
            return known[0]
        result = func(*args, **(kwargs or {}))
        if name in _TESTS:
            self._answers[result] = _TESTS[name]
        elif name in _LOGIC and known and len(known) == len(args):
            self._answers[result] = _LOGIC[name](*known)
        return result


def warn_of_assumptions(programs: Iterable[ExportedProgram]) -> None:
    nodes = (x for program in programs for x in program.graph.nodes)
    checks = (x for x in nodes if any(isinstance(y, str) and y == _FAILURE for y in x.args))
    if lines := sorted({origin_of(x).source for x in checks}):
        message = (
            f"the model tests for infinities or NaNs at {', '.join(lines)}. The program takes the "
            "branch for finite values, and fails an assertion on others."
        )
        warnings.warn(message, FuselineWarning, stacklevel=1)
