"""The `dtype` option: running a float32 model in float16 or bfloat16."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fuseline.compiler.frontend.containers import map_in_place
from fuseline.compiler.frontend.export import with_signature_of
from fuseline.compiler.frontend.python_state.finder import current_state
from fuseline.compiler.frontend.python_state.snapshot import Snapshot
from fuseline.compiler.frontend.pytree_nodes import register_among
from fuseline.compiler.frontend.quantized_weights import Dequantized
from fuseline.compiler.frontend.type_promotion import (
    TypePromotion,
    cast_floats,
    saturate,
    saturated,
)
from fuseline.errors import FuselineError


def check_paths(kept: Sequence[str], modules: Sequence[str]) -> None:
    if missing := [path for path in kept if path not in modules]:
        raise FuselineError(f"keep_float32 names {missing}, but the model has no such module.")


def kept_by_the_model(module: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """The paths of the modules and tensors that transformers would load in float32."""
    lists = ["_keep_in_fp32_modules_strict"]
    lists += ["_keep_in_fp32_modules"] if dtype is torch.float16 else []
    for prefix, part in module.named_modules():
        if globs := [x for name in lists for x in getattr(part, name, None) or ()]:
            pattern = re.compile("|".join(globs).replace("*", ".*"))
            named = (part.named_modules(), part.named_parameters(), part.named_buffers())
            paths = (path for each in named for path, _ in each if pattern.search(path))
            yield from (f"{prefix}.{path}".removeprefix(".") for path in paths)


def _kept_modules(module: nn.Module, paths: Sequence[str]) -> list[nn.Module]:
    modules = dict(module.named_modules(remove_duplicate=False))
    outermost = (p for p in paths if not any(p.startswith(f"{other}.") for other in paths))
    return list(dict.fromkeys(modules[path] for path in outermost if path in modules))


def _copy(module: nn.Module, dtype: torch.dtype, kept_paths: Sequence[str]) -> nn.Module:
    """With narrow parameters, and the same buffers."""
    kept = {id(p) for part in _kept_modules(module, kept_paths) for p in part.parameters()}
    kept |= {id(p) for name, p in module.named_parameters() if name in kept_paths}
    norms = (x for x in module.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm))
    kept |= {id(p) for norm in norms for p in norm.parameters()}  # they fold into wider constants
    # A copy of a view would lose its tie to a weight, and a computed tensor cannot be copied.
    reached = Snapshot([module])
    memo: dict[int, Any] = {id(x): x for _, x in (*reached.tensors, *reached.arrays)}
    memo |= {id(x): x for x in reached.generators}
    for name, p in module.named_parameters():
        if nn.parameter.is_lazy(p):
            raise FuselineError(f"'{name}' is not initialised. Call the model once first.")
        if p.is_floating_point() and id(p) not in kept:
            memo[id(p)] = nn.Parameter(saturated(p.detach(), dtype), requires_grad=False)
        elif p.is_floating_point() and p.itemsize < 4:
            memo[id(p)] = nn.Parameter(p.detach().float(), requires_grad=False)
        else:
            memo[id(p)] = p
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:
        raise FuselineError(f"dtype needs a copy of the model, which failed: {error}") from error


class MixedPrecision:
    """A copy of a model, whose methods compute in `dtype` once they are wrapped."""

    def __init__(
        self,
        module: nn.Module,
        dtype: torch.dtype,
        keep_float32: Sequence[str],
        results: torch.dtype | None = None,
    ) -> None:
        """Float results come back as `results`, or as they were."""
        check_paths(keep_float32, [x for x, _ in module.named_modules(remove_duplicate=False)])
        self._kept = [*keep_float32, *kept_by_the_model(module, dtype)]
        self.module = _copy(module, dtype, self._kept)
        wide = {x for part in _kept_modules(self.module, self._kept) for x in part.modules()}
        for part in (x for x in self.module.modules() if isinstance(x, Dequantized)):
            part.dtype = torch.float32 if part in wide else dtype
        self._dtype, self._results = dtype, results
        self._own_type = next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
        self._meeting = TypePromotion(dtype)
        self._arguments = WeakIdKeyDictionary()  # as narrowed: as given, and the version then

    def _widened(self, x: Tensor) -> Tensor:
        given, version = self._arguments.get(x, (x, None))
        source: Tensor = given if version is not None and x._version == version else x
        return source.to(torch.float32, copy=True) if x.dtype is self._dtype else x

    @contextmanager
    def _running(self) -> Iterator[None]:
        module, dtype, meeting = self.module, self._dtype, self._meeting
        kept = (x for name, x in module.named_buffers() if name in self._kept)
        meeting.keep_wide((*current_state.get(), *module.parameters(), *kept))
        meeting.declare_buffers(module.buffers())
        # What a kept module returns stays float32 until a product with narrow weights takes it.
        hooks = [
            part.register_forward_pre_hook(
                lambda _, *inputs: tree_map_only(Tensor, self._widened, inputs), with_kwargs=True
            )
            for part in _kept_modules(module, self._kept)
        ]
        # A recurrent layer checks its input's type itself, before any operator could.
        hooks += [
            part.register_forward_pre_hook(lambda _, x: cast_floats(x, [torch.float32], dtype))
            for part in module.modules()
            if isinstance(part, nn.RNNBase) and next(part.parameters()).dtype is dtype
        ]
        try:
            with meeting if dtype.itemsize < 4 else nullcontext():
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def wrap(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        """`inner` is the copy, or one of its methods."""
        dtype = self._dtype

        def forward(*args: Any, **kwargs: Any) -> Any:
            floats: list[Tensor] = []
            cast: dict[Tensor, Tensor] = {}

            def narrow(x: Any) -> Any:
                if not (isinstance(x, Tensor) and x.is_floating_point()):
                    return x
                floats.append(x)
                if x.dtype is not dtype:
                    cast[y := saturate(x, dtype)] = x
                    self._arguments[y] = x, y._version
                return x if x.dtype is dtype else y

            given = map_in_place(narrow, (args, kwargs))
            with self._running():
                result = inner(*given[0], **given[1])
            register_among(result)
            for y, x in cast.items():
                if y._version != self._arguments[y][1]:
                    x.copy_(y)
            wide = self._results or (floats[0].dtype if floats else self._own_type) or torch.float32
            back = {
                x: x.to(wide)
                for x in tree_leaves(result)
                if isinstance(x, Tensor) and x.dtype is dtype
            }
            result = tree_map_only(Tensor, lambda x: back.get(x, x), result)

            def widen(x: Any) -> Any:
                """What the model has left in the caller's lists and dicts."""
                if not isinstance(x, Tensor) or x.dtype is not dtype or any(x is y for y in floats):
                    return x
                return cast[x] if x in cast else back[x] if x in back else x.to(wide)

            map_in_place(widen, given)
            return result

        return with_signature_of(inner, forward)  # type: ignore[no-any-return]
