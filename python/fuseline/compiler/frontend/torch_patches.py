"""All that Fuseline changes in PyTorch, for the time of a trace, and why.

tests/test_torch_patches.py shows each fault without its patch, so it fails where a new PyTorch has
mended or moved what is patched.
"""

import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from traceback import StackSummary
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch._export import non_strict_utils
from torch._subclasses import fake_tensor
from torch.export import _trace
from torch.fx.proxy import TracerBase

from fuseline.compiler.frontend import recurrent_operators
from fuseline.errors import FuselineError

TORCH = str(Path(torch.__file__).parent) + "/"
NOT_THE_MODEL = (TORCH, str(Path(__file__).parents[2]) + "/")
_GENERATED = ("<string>", "<eval_with_key>")

# Tracing swaps a model's weights for fakes, and patches classes. So compiles take turns.
compile_lock = threading.RLock()
os.register_at_fork(after_in_child=compile_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    with compile_lock:
        own, old = name in vars(owner), vars(owner).get(name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            if own:
                setattr(owner, name, old)
            else:
                delattr(owner, name)


def silenced(logger: str) -> AbstractContextManager[None]:
    """PyTorch logs some errors with their tracebacks before it raises them."""
    return patched(logging.getLogger(logger), "disabled", True)


def lstm_states() -> AbstractContextManager[None]:
    """Torch 2.11 traces an LSTM's last states with an axis too many."""
    plain: Any = decompositions.one_layer_lstm

    def layer(x: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        y, last = plain(x, first, *args, **kwargs)
        return y, tuple(new.reshape(old.shape) for new, old in zip(last, first, strict=True))

    return patched(decompositions, "one_layer_lstm", layer)


@contextmanager
def recurrent_layers() -> Iterator[None]:
    """Export runs every step of a recurrent layer, and so fixes its length."""
    with ExitStack() as stack:
        for name in recurrent_operators.NAMES:
            stack.enter_context(patched(torch._VF, name, recurrent_operators.diverted(name)))
        yield


def source_lines() -> AbstractContextManager[None]:
    """Export keeps only the frames that are named `forward`, and a function's may have any name."""

    def innermost(_tracer: Any, stack: StackSummary) -> StackSummary:
        within = itertools.takewhile(lambda x: x.filename != torch.export.__file__, reversed(stack))
        own = (x for x in within if not x.filename.startswith((*NOT_THE_MODEL, *_GENERATED)))
        return StackSummary.from_list(list(itertools.islice(own, 1)))

    return patched(TracerBase, "_filter_traceback_frames", innermost)


def data_assignment() -> AbstractContextManager[None]:
    """Export drops `x.data = y` without a word."""
    plain = vars(torch._C.TensorBase)["data"]

    def assign(x: Tensor, value: Tensor) -> None:
        if fake_tensor.is_fake(value):
            raise FuselineError(
                "export cannot follow `x.data = y`. Write `x.copy_(y)`, or `x = y`."
            )
        plain.__set__(x, value)

    return patched(Tensor, "data", property(plain.__get__, assign))


def real_arithmetic() -> AbstractContextManager[None]:
    """Export really runs `self.count += 1` on a tensor that is no buffer, and so changes it."""
    plain = fake_tensor.should_allow_numbers_as_tensors

    def may_run(op: Any) -> bool:
        in_dispatch = sys._getframe(1).f_code.co_name == "_dispatch_impl"
        return plain(op) and not (in_dispatch and op._schema.is_mutable)

    return patched(fake_tensor, "should_allow_numbers_as_tensors", may_run)


def builtins_of_export() -> AbstractContextManager[None]:
    """Export lets `max` and `min` take a tensor that has no values. A dry run must do the same."""
    return non_strict_utils._override_builtin_ops()


def own_attributes() -> AbstractContextManager[None]:
    """Export leaves copies of a module's lists and dicts in it, and so loses others' writes."""
    return patched(_trace, "_detect_attribute_assignment", nullcontext)


def layout_question(
    method: str, answer: Callable[[Tensor, Any, FrameType], Any]
) -> AbstractContextManager[None]:
    """Export shows nothing of `x.stride()`, `x.is_contiguous()` or an idle `x.contiguous()`.

    Where code outside torch asks, `answer` gets the tensor, PyTorch's answer and that frame.
    """
    plain = getattr(Tensor, method)

    def asking(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        y, caller = plain(x, *args, **kwargs), sys._getframe(1)
        ours = caller.f_code.co_filename.startswith(NOT_THE_MODEL)
        return y if ours or not fake_tensor.is_fake(x) else answer(x, y, caller)

    return patched(Tensor, method, asking)


@contextmanager
def for_export() -> Iterator[None]:
    with ExitStack() as stack:
        for patch in (lstm_states, source_lines, data_assignment, real_arithmetic, own_attributes):
            stack.enter_context(patch())
        yield


@contextmanager
def size_conditions() -> Iterator[list[torch.SymBool]]:
    """Collects the conditions on sizes that code outside torch asks for the truth of.

    Export decides `size == 1` without a guard, so its program does not show that branch.
    """
    conditions: list[torch.SymBool] = []
    plain: Callable[[torch.SymBool], bool] = torch.SymBool.__bool__

    def watched(self: torch.SymBool) -> bool:
        frame = sys._getframe(1)
        frame = frame.f_back or frame if frame.f_code.co_name == "__bool__" else frame
        if not frame.f_code.co_filename.startswith(TORCH):
            conditions.append(self)
        return plain(self)

    with patched(torch.SymBool, "__bool__", watched):
        yield conditions
