"""Running a model's Python on inputs that have no values, to compare what two calls compute.

A tensor that depends on an input or a weight is a fake, with a fingerprint of how it was computed.
Any other is real, and its values are its fingerprint. So a table is the same whether a call builds
or finds it.
"""

import hashlib
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.frontend.python_state.unknown import ValueNeeded, require_known
from fuseline.compiler.frontend.torch_patches import builtins_of_export, patched

SEED = "the seed of PyTorch's random numbers"
UNLIKELY_SEED = 0x5EED_F05E_11BE
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SHAPED_LIKE = re.compile(r"new_|\w+_like")  # these take no values from their operand
_SYMBOL = re.compile(r"\bz?uf?\d+\b")  # of a number that comes from the data


def storage_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata if x.layout is torch.strided else id(x)


def is_random(op: Any) -> bool:
    """Attention has the tag for its dropout, which inference does without."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and "attention" not in str(
        op
    )


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


@contextmanager
def keeping_seeds() -> Iterator[None]:
    states = [(x, x.get_state()) for x in default_generators()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _is_view(op: OpOverload) -> bool:
    return any(x.alias_info for x in op._schema.returns)


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    parameters = op._schema.arguments if isinstance(op, OpOverload) else []
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    names = (x.name for x in parameters if x.alias_info and x.alias_info.is_write)
    return [x for x in tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]


class DryRun(TorchDispatchMode):
    """No tensor that was there before a call is changed by it: a write only marks its memory."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would pass over `torch.cond` here, and in eager ever after."""
        return True

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights = set(map(storage_of, weights))  # whose values may be replaced later
        self._timeless: set[int] = set()  # the storages that come from those and constants alone
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        self._numbers: dict[Hashable, int] = {}
        self._sums: dict[int, tuple[int, ...]] = {}
        self._unique = itertools.count()
        self._alive: list[Any] = []  # so that no address serves twice
        self._twins: dict[int, int] = {}  # the fake storage of a real one that was written
        self._sources: dict[int, int] = {}  # the real storage of a fake one
        self._contents: dict[int, Hashable] = {}  # of each storage that is no constant
        self._symbols: dict[str, str] = {}
        self.forget()

    def forget(self) -> None:
        """Goes back to before the first call."""
        self._twins.clear()
        self._contents.clear()
        self._timeless.clear()

    @contextmanager
    def call(self, *, watches_seed: bool) -> Iterator[None]:
        """What earlier calls left is unlike anything that this one computes."""
        self._contents |= {
            key: next(self._unique) for key in self._contents.keys() - self._timeless
        }
        self._symbols = {name: name for name in self._symbols}
        self._own_symbols, self._draws = itertools.count(), itertools.count()
        self._made: set[int] = set()
        self.read: set[int] = set()
        self.written: set[int] = set()
        self._watches_seed = watches_seed
        with (
            patched(torch.compiler, "_is_compiling_flag", True),
            patched(torch.compiler, "_is_exporting_flag", True),
            builtins_of_export(),
            torch.inference_mode(False),
            torch.no_grad(),
            self,
        ):
            yield

    @contextmanager
    def own_seed(self) -> Iterator[None]:
        """Any seed that the model sets then differs from the one that it found."""
        with keeping_seeds():
            for generator in default_generators():
                generator.manual_seed(UNLIKELY_SEED)
            yield

    def variable(self, like: Tensor, name: Hashable) -> Tensor:
        with _disable_current_modes(), self._fakes:
            x = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        self._alive.append(x)
        self._contents[storage_of(x)] = ("variable", name)
        return x

    def _key(self, x: Tensor) -> int:
        return self._twins.get(storage_of(x), storage_of(x))

    def real_storage(self, x: Tensor) -> int:
        return self._sources.get(storage_of(x), storage_of(x))

    def _has_values(self, x: Any) -> bool:
        if not isinstance(x, Tensor):
            return not isinstance(x, _SYMBOLIC)
        known = self._key(x) not in self._contents and storage_of(x) not in self._weights
        return known and not isinstance(x, FakeTensor)

    def is_constant(self, x: Any) -> bool:
        """Whether it is the same at every call."""
        if not isinstance(x, Tensor):
            return self._has_values(x)
        return self._key(x) in self._timeless or self._key(x) not in self._contents

    def same_constant(self, a: Tensor, b: Tensor) -> bool:
        constant = self.is_constant(a) and self.is_constant(b)
        return constant and self.fingerprint(a) == self.fingerprint(b)

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def _text(self, x: Any) -> str:
        def symbol(found: re.Match[str]) -> str:
            if found[0] not in self._symbols:
                self._symbols[found[0]] = f"#{next(self._own_symbols)}"
            return self._symbols[found[0]]

        return _SYMBOL.sub(symbol, repr(x))

    def fingerprint(self, x: Any) -> Hashable:
        """Of a tensor, or of a structure of them. Dicts are equal in any order."""
        require_known([x])
        if isinstance(x, Tensor):
            return self._number(self._describe(x))
        if isinstance(x, dict):
            return frozenset((key, self.fingerprint(item)) for key, item in dict.items(x))
        if isinstance(x, tuple | list):
            return tuple(map(self.fingerprint, x))
        leaves = tree_leaves(x)
        if len(leaves) != 1 or leaves[0] is not x:
            return self.fingerprint(leaves)
        return str(getattr(x, "code", type(x))) if callable(x) else self._text(x)

    def _describe(self, x: Tensor) -> Hashable:
        key = self._key(x)
        if x.layout is not torch.strided:
            return self._contents.get(key, key)
        if key in self._contents or key in self._weights or isinstance(x, FakeTensor):
            view = self._text((x.dtype, x.shape, x.stride(), x.storage_offset()))
            return self._contents.get(key, key), view
        with _disable_current_modes():
            data = x.detach().resolve_conj().resolve_neg().cpu().reshape(-1).contiguous()
            raw: Any = data.view(torch.uint8).numpy() if data.numel() else b""
        return x.dtype, x.shape, hashlib.sha1(raw, usedforsecurity=False).digest()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves, written = tree_leaves((args, kwargs)), _written(func, args, kwargs)
        given = {storage_of(x) for x in leaves if isinstance(x, Tensor)}
        self.read |= given
        is_pure = isinstance(func, OpOverload) and func.namespace in ("aten", "prims")
        is_pure = is_pure and not is_random(func)
        if is_pure and _SHAPED_LIKE.match(func.__name__) and isinstance(args[0].numel(), int):
            like = torch.zeros((), dtype=args[0].dtype, device=args[0].device)
            args = (like.expand(args[0].shape), *args[1:])
            leaves = tree_leaves((args, kwargs))
        own = all(storage_of(x) in self._made for x in written)
        if is_pure and own and all(map(self._has_values, leaves)):
            result = func(*args, **kwargs)
            if "empty" in func.__name__:
                result.zero_()
            made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
            self._made |= set(map(storage_of, made)) - (set() if "lift" in func.__name__ else given)
            self._alive.append(made)
            return result
        timeless = is_pure and own and all(map(self.is_constant, leaves))
        result = self._on_fakes(func, args, kwargs, written)
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if timeless:
            self._timeless.update(map(self._key, made))
            self._made |= set(map(storage_of, made)) - given if not _is_view(func) else set()
        else:
            self._timeless.difference_update(map(self._key, written))
        return result

    def _on_fakes(self, func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        operands = self.fingerprint((args, kwargs))
        if is_random(func):
            seeds = (x.initial_seed() for x in default_generators())
            if self._watches_seed and any(seed != UNLIKELY_SEED for seed in seeds):
                raise ValueNeeded(SEED)
            operands = operands, next(self._draws)

        def twin(x: Tensor) -> Tensor:
            if isinstance(x, FakeTensor):
                return x
            fake = self._fakes.from_tensor(x, static_shapes=True)
            self._sources[storage_of(fake)] = storage_of(x)
            return fake

        fakes = tree_map_only(Tensor, twin, (args, kwargs))
        with self._fakes:
            result = func(*fakes[0], **fakes[1])
        self._alive.append((args, kwargs, fakes, result))
        self._twins |= {storage_of(x): storage_of(twin(x)) for x in written}
        self.written |= set(map(self.real_storage, written))
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        new = [x for x in results if self._key(x) not in self._contents]
        if func is torch.ops.aten.add.Tensor and not kwargs:  # any order of a sum will do
            terms = (self._sums.get(n, (n,)) for n in map(self._number, operands[0]))  # type: ignore[index]
            operands = tuple(sorted(itertools.chain(*terms)))
        for n, x in enumerate([*written, *new]):
            self._contents[self._key(x)] = ("result", self._number((func, operands, n)))
        if func is torch.ops.aten.add.Tensor and not kwargs:
            self._sums[self._number(self.fingerprint(result))] = operands  # type: ignore[assignment]
        for x in tree_leaves(result):
            if isinstance(x, _SYMBOLIC):
                self._symbols[repr(x)] = f"result {self._number((func, operands))}"
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result
