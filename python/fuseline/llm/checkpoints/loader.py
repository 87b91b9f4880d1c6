"""Building a transformers model from a checkpoint's tensors, one quantised matrix at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from torch import Tensor, nn
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from fuseline.compiler.frontend.quantized_weights import attach
from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.act_order import SortedLinear
from fuseline.llm.checkpoints.matrices import Matrix, check_finite, combine
from fuseline.progress import track

Read = Callable[[], Matrix]

_STACKS = (
    [(conversion.MergeModulelist, 0)],
    [(conversion.MergeModulelist, 0), (conversion.Concatenate, 1)],
)


def listing(name: str) -> list[str]:
    if (folder := Path(name)).is_dir():
        return [x.name for x in folder.iterdir()]
    try:
        return hub.list_repo_files(name)
    except Exception:  # The caller has a better account of a repo that cannot be reached.
        return []


def some_of(names: Collection[str]) -> str:
    first = ", ".join(f"'{x}'" for x in sorted(names)[:3])
    return first + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def load_complete(kind: Any, name: Any, **options: Any) -> tuple[Any, set[str]]:
    """`from_pretrained`, which alone would make up what is missing. Also gives unused keys.

    It would also fetch kernels from the hub, which cannot be compiled.
    """
    model, report = kind.from_pretrained(
        name, output_loading_info=True, ignore_mismatched_sizes=True, use_kernels=False, **options
    )
    if mismatched := report["mismatched_keys"]:
        key, found, expected = min(mismatched)
        raise FuselineError(f"'{key}': expected the shape {list(expected)}, got {list(found)}.")
    if missing := report["missing_keys"]:
        raise FuselineError(f"it lacks {some_of(missing)}.")
    return model, set(report["unexpected_keys"])


def _stack(projections: list[list[Read]]) -> Matrix:
    """Each projection's experts as a stack, and those side by side, as gate and up are."""
    stacks = []
    for experts in projections:
        matrices = [read() for read in experts]
        if any(x.order is not None for x in matrices):
            raise FuselineError("experts in act-order (desc_act, actorder) are not supported.")
        stacks.append(combine([x.weight for x in matrices], torch.stack))
    return Matrix(combine(stacks, partial(torch.cat, dim=1)))


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


class Loader:
    """transformers renames, casts and ties the tensors, with a stand-in for each matrix."""

    def __init__(self, kind: Any, config: Any, dtype: torch.dtype) -> None:
        self._kind, self._config, self._dtype = kind, config, dtype
        with torch.device("meta"):
            self._skeleton = kind._from_config(config, dtype=dtype)
        self.expected: dict[str, Tensor] = self._skeleton.state_dict()
        rules = get_model_conversion_mapping(self._skeleton)
        self._renamings = [x for x in rules if isinstance(x, conversion.WeightRenaming)]
        self._converters = [x for x in rules if isinstance(x, conversion.WeightConverter)]

    def _rename(self, key: str) -> tuple[str, str | None]:
        prefix = self._skeleton.base_model_prefix
        rules = self._renamings, self._converters
        name, pattern = conversion.rename_source_key(key, *rules, prefix, self.expected)
        return (
            (key, None) if name not in self.expected and key in self.expected else (name, pattern)
        )

    def name_of(self, key: str) -> str:
        """What the model calls the checkpoint's tensor."""
        return self._rename(key)[0]

    def module_of(self, key: str) -> nn.Module | None:
        name = self.name_of(key)
        return _owner(self._skeleton, name)[0] if name in self.expected else None

    def _by_parameter(self, matrices: Mapping[str, Read]) -> dict[str, Read]:
        found: dict[str, Read] = {}
        parts = defaultdict[str, dict[str, list[Read]]](lambda: defaultdict(list))
        for key in sorted(matrices, key=conversion.dot_natural_key):
            name, pattern = self._rename(key)
            if pattern is None:
                found[name] = matrices[key]
            else:
                parts[name][pattern].append(matrices[key])
        for name, by_pattern in parts.items():
            rule = next(x for x in self._converters if by_pattern.keys() <= set(x.source_patterns))
            if [(type(x), getattr(x, "dim", None)) for x in rule.operations] not in _STACKS:
                raise FuselineError(f"transformers rearranges '{name}', which is quantised.")
            projections = [by_pattern[x] for x in rule.source_patterns if x in by_pattern]
            found[name] = partial(_stack, projections)
        return found

    def load(self, plain: Mapping[str, Tensor], matrices: Mapping[str, Read]) -> Any:
        reads = self._by_parameter(matrices)
        if mixed := reads.keys() & {self.name_of(x) for x in plain}:
            raise FuselineError(f"only a part of {some_of(mixed)} is quantised.")
        nothing = torch.zeros((), dtype=self._dtype)
        stand_ins = {x: nothing.expand(self.expected.get(x, nothing).shape) for x in reads}
        options = {"config": self._config, "dtype": self._dtype}
        model, unused = load_complete(
            self._kind, None, state_dict={**plain, **stand_ins}, **options
        )
        if unused:
            raise FuselineError(f"{type(model).__name__} has no place for {some_of(unused)}.")

        parameters = dict(model.named_parameters(remove_duplicate=False))
        orders: dict[bytes, Tensor] = {}
        for name in track([x for x in reads if x in self.expected], "Reading weights"):
            tied = [x for x, y in parameters.items() if y is parameters[name] and x not in reads]
            try:
                _place(model, [name, *tied], reads[name](), orders)
            except FuselineError as error:
                raise FuselineError(f"'{name}': {error}") from error
        return model


def _place(model: nn.Module, names: list[str], matrix: Matrix, orders: dict[bytes, Tensor]) -> None:
    owners = [_owner(model, x) for x in names]
    module, attribute = owners[0]
    stand_in = getattr(module, attribute)
    transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    expected, found = (stand_in.mT if transposed else stand_in).shape, matrix.weight.codes.shape
    if found != expected:
        raise FuselineError(f"expected the shape {list(expected)}, got {list(found)}.")
    check_finite(matrix.weight)
    attach(owners, matrix.weight, stand_in.dtype, transposed)
    if matrix.order is None:
        return
    order = orders.setdefault(matrix.order.numpy().tobytes(), matrix.order)
    for name, (module, _) in zip(names, owners, strict=True):
        if not isinstance(module, nn.Linear | Conv1D):
            raise FuselineError(f"act-order is not supported in {type(module).__name__}.")
        model.set_submodule(name.rpartition(".")[0], SortedLinear(module, order, transposed))
