"""The module that `accelerate` returns, and what stands behind its `forward`."""

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.compiler.frontend.python_state.dry_run import default_generators
from fuseline.dropin import weights
from fuseline.dropin.axes import Bounds
from fuseline.dropin.calls import Binder, Call, UnsupportedCallError
from fuseline.dropin.changes import Watch, configs_of
from fuseline.dropin.decoders import mark_missing_cache
from fuseline.dropin.language_models import Capacity, LanguageModels
from fuseline.dropin.programs import Programs
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.program import Program
from fuseline.runtime.language_model import LanguageModel

_ATTRIBUTE = "_accelerator"
_HOST = torch.device("cpu")
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_in_pytorch = ContextVar["Accelerator | None"]("in_pytorch", default=None)


class _PartHook:
    """On every submodule. No program calls one, so PyTorch is about to run it."""

    def __init__(self, accelerator: "Accelerator | None" = None) -> None:
        self._accelerator = accelerator

    def __call__(self, part: nn.Module, _args: Any) -> None:
        if self._accelerator and not _in_pytorch.get():
            self._accelerator.fall_back("a submodule is called outside the module's forward")

    def __reduce__(self) -> tuple[Any, ...]:
        return _PartHook, ()  # A copy of a part does not belong to the module.


class Accelerator:
    def __init__(
        self, module: nn.Module, home: torch.device, bounds: Bounds, options: Mapping[str, Any]
    ) -> None:
        self.module, self.bounds, self.options = module, bounds, dict(options)
        self.home = home  # where the weights are, as far as the caller knows
        self.kind: type[nn.Module] = type(module).__bases__[1]
        self._own_forward = vars(module).pop("forward", None)
        self._forward = self._own_forward or self.kind.forward.__get__(module)
        self._binder = Binder(inspect.signature(self._forward))
        self._programs, self._lock = Programs(bounds), threading.RLock()
        self._language_models = LanguageModels(bounds.max_length)
        self._watch: Watch | None = None
        self._stays_home = False  # whether PyTorch computes with the weights on a GPU
        self._causes: set[str] = set()
        hook = _PartHook(self)
        for part in [*module.modules()][1:]:
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(hook)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._get_tracing_state() or torch._C._get_dispatch_mode(_FAKE_MODE):
            raise FuselineError("an accelerated module cannot be traced. Use the original model.")
        if self.is_in_pytorch:
            return self._forward(*args, **kwargs)
        try:
            call = self._binder.bind(args, kwargs)
            program = self._program_for(call)
        except UnsupportedCallError as error:
            cause = str(error)
        else:
            result = program(*call.args, **call.kwargs)
            mark_missing_cache(result, vars(self.module).get("config"), call.kwargs)
            return result
        with self.in_pytorch(cause):
            return self._forward(*args, **kwargs)

    @property
    def is_in_pytorch(self) -> bool:
        return _in_pytorch.get() is self

    @contextmanager
    def in_pytorch(self, cause: str) -> Iterator[None]:
        """PyTorch runs all of the module meanwhile, for this one cause."""
        self.fall_back(cause)
        token = _in_pytorch.set(self)
        try:
            yield
        finally:
            _in_pytorch.reset(token)

    @contextmanager
    def language_model(self, need: Capacity) -> Iterator[LanguageModel]:
        """It has the present weights, and is the caller's alone meanwhile."""
        module, models = self.module, self._language_models
        with models.turn:
            with self._lock, torch.inference_mode(False), torch.no_grad():
                self._check(Call((), {}), self._current_watch())
                if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
                    raise UnsupportedCallError(
                        "forward has a hook or a wrapper, which a token loop cannot call"
                    )
                if (lm := models.find(need)) is None:
                    lm = models.compile(module, self.plain, need, self._compile_options)
                    self._rest()
            yield lm

    def _program_for(self, call: Call) -> Program:
        if (watch := self._watch) is None or not watch.holds():
            with self._lock:
                watch = self._current_watch()
        self._check(call, watch)
        if program := self._programs.find(call):
            return program
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._current_watch()
            return self._programs.search(call) or self._compile(call)

    def _current_watch(self) -> Watch:
        if self._watch is None or not self._watch.holds():
            self._drop_programs()
            self._watch = Watch(self.module)
        return self._watch

    def _drop_programs(self) -> None:
        self._programs.clear()
        self._language_models.clear()

    def _check(self, call: Call, watch: Watch) -> None:
        if watch.training is not None:
            subject = f"'{watch.training}'" if watch.training else "the module"
            raise FuselineError(
                f"{subject} is in training mode, and Fuseline is for inference.\n"
                "Call .eval(), or train the original model."
            )
        if torch.is_grad_enabled() and (
            any(x.requires_grad for x in call.tensors) or watch.needs_gradients()
        ):
            raise FuselineError(
                "an input or a weight requires a gradient, and Fuseline computes none.\n"
                "Call the module under torch.no_grad(), or use the original model."
            )
        if watch.hooked:
            raise UnsupportedCallError(f"{watch.hooked} has a hook, which a program cannot call")
        if call.kwargs.get("use_cache") is True:
            raise UnsupportedCallError("a program of forward keeps no cache")
        if torch.is_autocast_enabled(self.home.type):
            raise UnsupportedCallError("autocast is on, where accelerate takes a dtype")

    def _compile(self, call: Call) -> Program:
        program = self._programs.compile(self.plain, call, self.home, self._compile_options)
        self._rest()
        return program

    @property
    def _compile_options(self) -> dict[str, Any]:
        own = "metal" if self.home.type == "mps" else self.home
        return self.options | {"device": self.options.get("device") or own}

    def _rest(self) -> None:
        if not self._stays_home:
            self._move(weights.in_file)  # anew, as a compile has read the old one into memory

    def _move(self, moved: Callable[[list[Tensor]], list[Tensor]]) -> None:
        """Their values stay, and so do the programs."""
        with self._lock, torch.inference_mode(False):
            self._current_watch()
            own = [x for x in weights.tensors_of(self.module) if weights.is_tracked(x)]
            for x, value in zip(own, moved(own), strict=True):
                x.data = value
            self._watch = Watch(self.module)

    def fall_back(self, cause: str) -> None:
        """Makes ready for PyTorch to compute with the module, if it may."""
        if cause in self._causes:
            return
        is_a_step = "keeps no cache" in cause or cause.endswith("Cache")
        hint = " generate and fuseline.llm.compile keep their own." if is_a_step else ""
        if self.options.get("fallback") == "error":
            raise FuselineError(f'{cause}.\nWith fallback="torch" PyTorch runs the call.{hint}')
        warnings.warn(f"PyTorch runs this call: {cause}.{hint}", FuselineWarning, stacklevel=1)
        with self._lock:
            if self.home != _HOST and not self._stays_home:
                self._move(lambda own: weights.on_device(own, self.home))
                self._stays_home = True
            self._causes.add(cause)

    def apply(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        """`to`, `half` and their kin. One that changes nothing costs no compile."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            module, tensors = self.module, weights.tensors_of(self.module)
            types = {x.dtype for x in tensors} or {torch.float32}
            pairs = [(x := torch.empty(0, dtype=y, device=self.home), convert(x)) for y in types]
            if all((a.dtype, a.device) == (b.dtype, b.device) for a, b in pairs):
                return
            if (home := pairs[0][1].device).type == "meta":
                raise FuselineError("an accelerated module cannot move to the meta device.")
            self._drop_programs()
            self._move(lambda own: weights.on_device(own, self.home))
            self.kind._apply(module, convert, recurse)
            for part in module.modules():
                for name, new in part._buffers.items():
                    if new is not None and weights.is_ordinary(new) and not weights.is_tracked(new):
                        part._buffers[name] = weights.tracked(new, new)
            if home != self.home:
                self.options.pop("device", None)
            self.home, self._watch, self._stays_home = home, None, False
            self._causes.clear()

    def plain(self, device: torch.device | None = None) -> nn.Module:
        """A model of the original class with the present weights, which it may share.

        It has the module's own generators, so that its program follows their seeds.
        """

        def replaced(tensors: list[Tensor]) -> list[Tensor]:
            values = zip(tensors, weights.on_device(tensors, device or self.home), strict=True)
            return [nn.Parameter(y, False) if isinstance(x, nn.Parameter) else y for x, y in values]

        with self._lock, torch.inference_mode(False):
            state = {name: x for name, x in vars(self.module).items() if name != _ATTRIBUTE}
            state.pop("forward", None)  # a caller's wrapper, around ours
            state |= {"forward": self._own_forward} if self._own_forward else {}
            return _copied(self.module, state, self.kind, replaced, (), torch.Generator)


def _copied(
    model: nn.Module,
    state: Mapping[str, Any],
    kind: type[nn.Module],
    replaced: Callable[[list[Tensor]], list[Tensor]],
    shared: Sequence[object],
    *shared_types: type,
) -> nn.Module:
    """As a `kind`, with other tensors. The user's hooks are not copied, nor is what is shared."""
    twin, tensors = object.__new__(kind), weights.tensors_of(model)
    hooks = (x for part in model.modules() for x in (part._forward_hooks, part._forward_pre_hooks))
    kept = [*tensors, *shared]
    kept += [x for each in hooks for x in each.values() if not _belongs_to(x, model)]
    memo: dict[int, Any] = {id(x): x for x in kept} | {id(model): twin}
    tensors = [*filter(weights.is_ordinary, tensors)]
    memo |= zip(map(id, tensors), replaced(tensors), strict=True)
    try:
        copied = copy.deepcopy(state, seen := dict(memo))
        originals = seen.get(id(seen), ())  # which deepcopy keeps alive, however deep they are
        if found := {id(x): x for x in originals if isinstance(x, shared_types)}:
            copied = copy.deepcopy(state, memo | found)
        vars(twin).update(copied)
    except Exception as error:
        raise FuselineError(
            f"accelerate needs a copy of the model, which failed: {error}"
        ) from error
    for part in twin.modules():
        for key in [key for key, x in part._forward_pre_hooks.items() if isinstance(x, _PartHook)]:
            del part._forward_pre_hooks[key]
    return twin


def _belongs_to(hook: Any, model: nn.Module) -> bool:
    owner = getattr(hook, "__self__", None)
    return owner is not None and any(owner is x for x in model.modules())


class Accelerated:
    """Comes before the model's class among the bases."""

    _accelerator: Accelerator

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # as in a slice of an nn.Sequential

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._accelerator.apply(fn, recurse)
        return self

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        own = self._accelerator
        return accelerated, (own.plain(_HOST), own.bounds, own.options, own.home)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        own = self._accelerator
        model = own.plain(_HOST)
        memo |= {id(x): x for x in weights.tensors_of(model)}  # `accelerated` copies them
        return accelerated(copy.deepcopy(model, memo), own.bounds, own.options, own.home)


@functools.cache
def _subclass(kind: type[nn.Module]) -> type[nn.Module]:
    """It has the name of the model's class, by which libraries check and save a model."""

    @functools.wraps(kind.forward)
    def forward(self: Accelerated, /, *args: Any, **kwargs: Any) -> Any:
        return self._accelerator.forward(args, kwargs)

    members = {"forward": forward, "__module__": kind.__module__, "__doc__": kind.__doc__}
    members["__qualname__"] = kind.__qualname__
    if isinstance(getattr(kind, "device", None), property):
        members["device"] = property(lambda self: self._accelerator.home)
    bases: tuple[type, ...] = Accelerated, kind
    if any(x.__module__ == "transformers.generation.utils" for x in kind.__mro__):
        from fuseline.dropin import generation

        bases += (generation.Generating,)
        members |= generation.members_for(kind)
    make: Any = type(kind)
    subclass: type[nn.Module] = make(kind.__name__, bases, members)
    return subclass


def accelerated(
    model: nn.Module, bounds: Bounds, options: Mapping[str, Any], home: torch.device | None = None
) -> nn.Module:
    if isinstance(model, Accelerated):
        home, model = model._accelerator.home, model._accelerator.plain(_HOST)
    if inner := [path for path, x in model.named_modules() if isinstance(x, Accelerated)]:
        raise FuselineError(f"'{inner[0]}' is accelerated already. Give accelerate plain modules.")
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if x.is_meta or nn.parameter.is_lazy(x):
            raise FuselineError(f"'{name}' has no values yet. Load or initialise the model first.")
        home = home or x.device

    def replaced(tensors: list[Tensor]) -> list[Tensor]:
        return [*map(weights.tracked, tensors, weights.in_file(tensors))]

    kind: type = type(model)
    with torch.inference_mode(False):
        shared = *configs_of(model), *default_generators()
        module = _copied(model, vars(model), _subclass(kind), replaced, shared)
    vars(module)[_ATTRIBUTE] = Accelerator(module, home or _HOST, bounds, options)
    return module
