"""All that Fuseline changes in PyTorch, for the time of a trace, and why.

tests/test_torch_patches.py shows each fault without its patch, so it fails where a new PyTorch has
mended or moved what is patched.
"""

import builtins
import contextlib
import functools
import gc
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from traceback import StackSummary
from types import FrameType
from typing import Any

import torch
from torch import Tensor, _meta_registrations
from torch._decomp import decompositions
from torch._export import non_strict_utils
from torch._export.passes import replace_set_grad_with_hop_pass as set_grad_pass
from torch._library.fake_impl import FakeImplCtx
from torch._library.opaque_object import is_opaque_type
from torch._subclasses import fake_tensor
from torch.export import _trace
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor, recording, sym_node, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, ShapeEnv
from torch.fx.proxy import TracerBase
from torch.nn.modules import transformer

from fuseline.compiler.frontend import autocast, recurrent_operators, symbolic_factories
from fuseline.compiler.frontend.trace_cache import TraceCache
from fuseline.errors import FuselineError

TORCH = str(Path(torch.__file__).parent) + "/"
NOT_THE_MODEL = (TORCH, str(Path(__file__).parents[2]) + "/")
NOT_A_LINE = (*NOT_THE_MODEL, "<string>", "<eval_with_key>", contextlib.__file__)
VALUE_READERS = "item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"
_COLLECT_EVERY = 30_000  # allocations

# Tracing swaps a model's weights for fakes, and patches classes. So compiles take turns.
compile_lock = threading.RLock()
os.register_at_fork(after_in_child=compile_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def compile_turn() -> Iterator[None]:
    """A compile makes millions of objects that live on, so Python collects less often meanwhile.

    The caller's autocast is off, or it would change what the compiler itself computes.
    """
    with compile_lock, autocast.entered(autocast.current(), enabled=False):
        before = gc.get_threshold()
        gc.set_threshold(before[0] and max(before[0], _COLLECT_EVERY))
        try:
            yield
        finally:
            gc.set_threshold(*before)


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


def is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def causal_masks() -> AbstractContextManager[None]:
    """`nn.Transformer`'s stacks read a mask to see if it is causal. To apply it gives the same."""
    return patched(transformer, "_detect_is_causal_mask", is_said_to_be_causal)


def causal_masks_in_dynamo() -> None:
    """There that breaks the graph. This one lasts, as Dynamo traces before it calls a backend."""
    torch.compiler.substitute_in_graph(transformer._detect_is_causal_mask)(is_said_to_be_causal)


class _InnermostLine:
    """In place of a whole traceback."""

    @classmethod
    def extract(cls) -> "_InnermostLine":
        return cls()

    def summary(self) -> StackSummary:
        frame: Any = sys._getframe(1)
        while frame and (name := frame.f_code.co_filename) != torch.export.__file__:
            if not name.startswith(NOT_A_LINE):
                return StackSummary.from_list([(name, frame.f_lineno, frame.f_code.co_name, "")])
            frame = frame.f_back
        return StackSummary()


@contextmanager
def source_lines() -> Iterator[None]:
    """Export keeps only the frames that are named `forward`, and a function's may have any name."""
    with (
        patched(torch.fx.proxy, "CapturedTraceback", _InnermostLine),
        patched(TracerBase, "_filter_traceback_frames", lambda _, frames: frames),
    ):
        yield


def guard_lines() -> AbstractContextManager[None]:
    """A guard notes the user's line only under Dynamo."""
    plain = ShapeEnv._get_sloc

    def located(environment: ShapeEnv, *args: Any, **kwargs: Any) -> Any:
        lines = [f"{Path(x.filename).name}:{x.lineno}" for x in _InnermostLine().summary()]
        return replace(plain(environment, *args, **kwargs), maybe_user_loc="".join(lines) or None)

    return patched(ShapeEnv, "_get_sloc", located)


def unproved_guards() -> AbstractContextManager[None]:
    """Export refuses a guard that it cannot prove for all of a `Dim`, even one that always holds.

    The guards stay in its shape environment, and whoever uses this has to check them.
    """

    def tie_sizes(*, fake_mode: Any, equalities_inputs: Any, **_: Any) -> None:
        environment = fake_mode.shape_env
        tracked = environment.tracked_fakes
        try:
            environment.produce_guards(
                [x.fake for x in tracked],
                [x.source for x in tracked],
                input_contexts=[x.symbolic_context for x in tracked],
                equalities_inputs=equalities_inputs,
                ignore_static=False,
            )
        except ConstraintViolationError as error:
            if not str(error).startswith("Constraints violated"):  # the example is at fault
                raise
        environment.frozen = True

    return patched(_trace, "produce_guards_and_solve_constraints", tie_sizes)


@contextmanager
def quiet_failures() -> Iterator[None]:
    """Export prints the graph so far, and logs tracebacks, before it raises an error."""
    with ExitStack() as stack:
        for module in (_trace, fake_tensor, symbolic_shapes, recording):
            stack.enter_context(silenced(module.__name__))
        stack.enter_context(patched(_trace, "print", lambda *_, **__: None))
        yield


def repeated_operators() -> AbstractContextManager[None]:
    """Export works out every result anew, in each layer."""
    return patched(proxy_tensor, "proxy_call", TraceCache(proxy_tensor.proxy_call))


def idle_no_grad() -> AbstractContextManager[None]:
    """Export splits and joins the whole graph for each `no_grad` within our own."""
    plain = set_grad_pass.replace_set_grad_with_hop_pass

    def without(module: GraphModule, signature: Any) -> Any:
        switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        if not torch.is_grad_enabled() and not any(x.args[0] or x.users for x in switches):
            for node in switches:
                module.graph.erase_node(node)
        return plain(module, signature)

    return patched(set_grad_pass, "replace_set_grad_with_hop_pass", without)


def unwritten_code() -> AbstractContextManager[None]:
    """Export writes the graph out as Python after each of its passes, and nothing runs that."""
    return _use_lazy_graph_module(True)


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


def validated_distributions() -> AbstractContextManager[None]:
    """`torch.distributions` branches on whether its parameters are valid. That is an assertion."""
    plain = torch._is_all_true

    def asserted(valid: Tensor) -> Any:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if not (fake_tensor.is_fake(valid) and asker.startswith("torch.distributions.")):
            return plain(valid)
        torch._assert_async(valid.all(), "a distribution's parameter or value is not valid")
        return True

    return patched(torch, "_is_all_true", asserted)


def real_arithmetic() -> AbstractContextManager[None]:
    """Export really runs `self.count += 1` on a tensor that is no buffer, and so changes it."""
    plain = fake_tensor.should_allow_numbers_as_tensors

    def may_run(op: Any) -> bool:
        in_dispatch = sys._getframe(1).f_code.co_name == "_dispatch_impl"
        return plain(op) and not (in_dispatch and op._schema.is_mutable)

    return patched(fake_tensor, "should_allow_numbers_as_tensors", may_run)


def symbolic_len() -> AbstractContextManager[None]:
    """`len(x)` has to be an int, and so fixes a dynamic size. All of Python is slower for this."""
    plain = builtins.len

    def length(x: Any) -> Any:
        is_traced = type(x) is fake_tensor.FakeTensor and x.ndim
        if is_traced and not sys._getframe(1).f_code.co_filename.startswith(NOT_THE_MODEL):
            return x.shape[0]
        return plain(x)

    return patched(builtins, "len", length)


def symbolic_sqrt() -> AbstractContextManager[None]:
    """`math.sqrt(n)` has to have a float, and so fixes a dynamic size."""
    plain = math.sqrt

    def root(x: Any) -> Any:
        is_traced = isinstance(x, torch.SymInt | torch.SymFloat)
        return torch.sym_sqrt(torch.sym_float(x)) if is_traced else plain(x)

    return patched(math, "sqrt", root)


@contextmanager
def symbolic_lengths() -> Iterator[None]:
    """`linspace`, `one_hot` and the windows take a plain int, and so fix a dynamic size."""
    with ExitStack() as stack:
        for ours, (owner, position, name) in symbolic_factories.FACTORIES.items():
            function = symbolic_factories.diverted(
                ours, getattr(owner, ours.__name__), position, name
            )
            stack.enter_context(patched(owner, ours.__name__, function))
        yield


def single_frames() -> AbstractContextManager[None]:
    """A Fourier transform fails to resize its result if a dynamic size turns out to be 1."""
    plain: Any = _meta_registrations._exec_fft

    def transform(out: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(out, *args, **kwargs)
        except RuntimeError as error:
            if "modify sizes" not in str(error):
                raise
        fresh = plain(out.new_empty(0), *args, **kwargs)
        return out.as_strided_(fresh.shape, fresh.stride())

    return patched(_meta_registrations, "_exec_fft", transform)


def idle_casts() -> AbstractContextManager[None]:
    """`module.to(dtype)` in a `forward` fails on fake weights, even if they have that type."""
    plain: Any = torch.nn.Module.to

    def to(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0] if len(args) == 1 and not kwargs else None
        tensors = *module.parameters(), *module.buffers()
        is_idle = isinstance(dtype, torch.dtype) and all(x.dtype is dtype for x in tensors)
        return module if is_idle else plain(module, *args, **kwargs)

    return patched(torch.nn.Module, "to", to)


@contextmanager
def decided_comparisons() -> Iterator[None]:
    """A comparison of sizes is no bool, so that `is_causal=n > 1` fails. This makes it a branch."""

    def deciding(plain: Callable[..., Any]) -> Callable[..., Any]:
        def compare(a: Any, b: Any) -> Any:
            truth = plain(a, b)
            is_known = isinstance(truth, torch.SymBool) and truth.node.has_hint()
            ours = sys._getframe(1).f_code.co_filename.startswith(NOT_THE_MODEL)
            return bool(truth) if is_known and not ours else truth

        return compare

    with ExitStack() as stack:
        for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
            stack.enter_context(patched(torch.SymInt, name, deciding(getattr(torch.SymInt, name))))
        yield


def symbolic_max_pool() -> AbstractContextManager[None]:
    """`max_pool1d` fixes every dynamic size of its input, unless it is asked for the indices."""
    plain = torch.max_pool1d

    def pool(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if any(isinstance(size, torch.SymInt) for size in x.shape):
            return torch.max_pool1d_with_indices(x, *args, **kwargs)[0]
        return plain(x, *args, **kwargs)

    return patched(torch, "max_pool1d", pool)


def without_generator(op: Any) -> Any:
    """The overload that takes none, where that is another one: `randn` for `randn.generator`."""
    words = [x for x in op._overloadname.split("_") if x != "generator"]
    plain = getattr(op.overloadpacket, "_".join(words) or "default", op)
    return plain if op.namespace == "aten" else op


def symbolic_draws() -> AbstractContextManager[None]:
    """`torch.randn(x.shape, generator=g)` fails on a dynamic size. In 2.11, so do gamma draws."""
    plain, aten = fake_tensor.FakeTensorMode.dispatch, torch.ops.aten

    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten._standard_gamma.default, aten._sample_dirichlet.default):
            func, args, kwargs = aten.empty_like.default, args[:1], {}
        if kwargs and "generator" in kwargs and without_generator(func) is not func:
            func = without_generator(func)
            kwargs = {name: x for name, x in kwargs.items() if name != "generator"}
        return plain(mode, func, types, args, kwargs or {})

    return patched(fake_tensor.FakeTensorMode, "dispatch", dispatch)


class NamedGenerator(torch.Generator):
    """Stands among a node's arguments for the one that it draws from."""

    original: torch.Generator

    def __repr__(self) -> str:
        return "None"  # in a graph's code


def generator_arguments() -> AbstractContextManager[None]:
    """In PyTorch 2.11, a graph cannot hold a `torch.Generator`."""
    plain = TracerBase.create_arg

    def create_arg(tracer: TracerBase, x: Any) -> Any:
        if not isinstance(x, torch.Generator) or is_opaque_type(torch.Generator):
            return plain(tracer, x)
        named = NamedGenerator()
        named.original = getattr(x, "original", x)
        return named

    return patched(TracerBase, "create_arg", create_arg)


def counts_from_zero() -> AbstractContextManager[None]:
    """torchvision's `nms` tells export that it keeps at least two boxes, and export asserts so."""
    return patched(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size)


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


def value_reader(method: str, note: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Export shows nothing of `x.item()` and its kin, if `x` is a real tensor."""
    plain = getattr(Tensor, method)

    @functools.wraps(plain)  # A torch function mode goes by its name.
    def reading(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and type(x) in (Tensor, torch.nn.Parameter):
            note(x)
        return plain(x, *args, **kwargs)

    return patched(Tensor, method, reading)


@contextmanager
def for_export() -> Iterator[None]:
    with ExitStack() as stack:
        for patch in (lstm_states, source_lines, data_assignment, real_arithmetic, own_attributes):
            stack.enter_context(patch())
        for patch in (validated_distributions, guard_lines, symbolic_max_pool, symbolic_draws):
            stack.enter_context(patch())
        for patch in (symbolic_lengths, idle_casts, generator_arguments, counts_from_zero):
            stack.enter_context(patch())
        for patch in (repeated_operators, idle_no_grad, unwritten_code):  # these only save time
            stack.enter_context(patch())
        yield


@contextmanager
def size_conditions() -> Iterator[list[torch.SymBool]]:
    """Collects the conditions on sizes that code outside torch asks for the truth of.

    Export decides `size == 1` without a guard, so its program does not show that branch.
    """
    conditions: list[torch.SymBool] = []

    def watching(method: str) -> AbstractContextManager[None]:
        plain = getattr(torch.SymBool, method)

        def watched(self: torch.SymBool) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and _passes_a_question_on(frame):
                frame = frame.f_back
            if not frame.f_code.co_filename.startswith(TORCH):
                conditions.append(self)
            return plain(self)

        return patched(torch.SymBool, method, watched)

    with (
        watching("__bool__"),
        watching("__int__"),
        patched(Tensor, "is_same_size", lambda x, other: x.shape == other.shape),
    ):
        yield conditions


def _passes_a_question_on(frame: FrameType) -> bool:
    """As PyTorch does in `if n`, `(n == 1) * 5` and `max(tensors, key=len)`."""
    code = frame.f_code
    return code.co_filename == sym_node.__file__ or code.co_name in ("__bool__", "_tensor_min_max")
