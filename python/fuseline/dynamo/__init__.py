"""`torch.compile(model, backend="fuseline")`.

AOTAutograd makes each of Dynamo's graphs functional, and restores its effects on inputs. What
is left is compiled at its first call, when there are real tensors to take bounds and weights from.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.export import Dim
from torch.fx import GraphModule

from fuseline import api
from fuseline.compiler.frontend.size_one import Axis
from fuseline.compiler.frontend.torch_patches import causal_masks_in_dynamo
from fuseline.dynamo.results import Results
from fuseline.errors import FuselineError, FuselineWarning

_OPTIONS = ("freeze", "fallback", "quantize", "tune")
_MOST_PROGRAMS = 32  # of one graph: its bounds, Python numbers and frozen weights may differ
_LEAST_BOUND = 16

causal_masks_in_dynamo()


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    del mode  # Inductor's, and all of them mean the same here
    given = dict(options or {})
    if unknown := given.keys() - set(_OPTIONS):
        raise FuselineError(f"the backend has no option {min(unknown)!r}. It has {_OPTIONS}.")
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples):
        message = "Fuseline computes no gradients. Call the model under torch.no_grad()."
        warnings.warn(message, FuselineWarning, stacklevel=1)

    def lazily(graph: GraphModule, _examples: Any) -> Any:
        return make_boxed_func(_Compiled(graph, **given))

    with torch.no_grad():
        compiled: Callable[..., Any] = aot_autograd(fw_compiler=lazily)(module, examples)
    return compiled


@dataclass
class _Entry:
    run: Callable[[Sequence[Any]], list[Any]]
    # With their versions and memory, so that no other tensor can get their ids or addresses.
    weights: list[tuple[torch.Tensor, int, torch.UntypedStorage]]


class _Compiled:
    def __init__(self, module: GraphModule, *, freeze: bool = False, **options: Any) -> None:
        self._module, self._options = module, options
        given = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        self._frozen = sorted(weights) if freeze else []
        self._tensors = [n for n, x in enumerate(given) if isinstance(x, torch.Tensor)]
        dynamic = {
            (n, axis): size.node.expr
            for n in self._tensors
            for axis, size in enumerate(given[n].shape)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        self._dynamic, axis_of = list(dynamic), {expr: axis for axis, expr in dynamic.items()}
        self._exact: set[Axis] = set()  # dynamic to Dynamo, but not to export
        # The common base that AOTAutograd makes of aliased inputs has a shape that nothing guards.
        self._unguarded = [
            n for n in self._tensors if n not in weights and n not in dict(self._dynamic)
        ]
        numbers = {n: x for n, x in enumerate(given) if not isinstance(x, torch.Tensor)}
        found = {n: axis_of.get(x.node.expr) for n, x in numbers.items() if hasattr(x, "node")}
        self._sizes = {n: axis for n, axis in found.items() if axis}
        self._numbers = [n for n in numbers if n not in self._sizes]
        self._results = Results(module)
        self._entries: OrderedDict[Any, _Entry] = OrderedDict()

    def __call__(self, *args: Any) -> list[Any]:
        key = self._key(args)
        if (entry := self._entries.pop(key, None)) is None:
            entry, key = self._new_entry(args), self._key(args)
        self._entries[key] = entry
        if len(self._entries) > _MOST_PROGRAMS:
            self._entries.popitem(last=False)
        return entry.run(args)

    def _key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        sizes = ((x, args[x[0]].shape[x[1]]) for x in self._dynamic)
        bounds = (-size if axis in self._exact else _bound(size) for axis, size in sizes)
        weights = (args[n] for n in self._frozen)
        versions = (
            (id(x), x.data_ptr(), x.stride(), x.is_inference() or x._version) for x in weights
        )
        shapes = (args[n].shape for n in self._unguarded)
        return (*bounds, *shapes, *(args[n] for n in self._numbers), *versions)

    def _new_entry(self, args: Sequence[Any]) -> _Entry:
        self._thaw(args)
        try:
            run = self._compile(args)
        except FuselineError as error:
            if self._options.get("fallback") == "error":
                raise
            warnings.warn(f"PyTorch will run a whole graph: {error}", FuselineWarning, stacklevel=1)
            return _Entry(lambda args: list(self._module(*args)), [])
        weights = (args[n] for n in self._frozen)
        return _Entry(run, [(x, x._version, x.untyped_storage()) for x in weights])

    def _thaw(self, args: Sequence[Any]) -> None:
        """Leave out of the frozen weights what changes unseen, and buffers that have changed."""
        if any(args[n].is_inference() for n in self._frozen):
            message = "weights made under inference_mode cannot be frozen: changes go untracked."
            warnings.warn(message, FuselineWarning, stacklevel=1)
        weights = (each for entry in self._entries.values() for each in entry.weights)
        seen = {id(x): (version, storage.data_ptr()) for x, version, storage in weights}

        def stays(x: torch.Tensor) -> bool:
            if x.is_inference():
                return False
            now = x._version, x.untyped_storage().data_ptr()
            return isinstance(x, torch.nn.Parameter) or seen.get(id(x), now) == now

        self._frozen = [n for n in self._frozen if stays(args[n])]

    def _compile(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        inputs = [n for n in self._tensors if n not in self._frozen]

        def forward(tensors: list[torch.Tensor]) -> Any:
            full = dict(enumerate(args)) | dict(zip(inputs, tensors, strict=True))
            full |= {n: full[source].shape[axis] for n, (source, axis) in self._sizes.items()}
            interpreter = torch.fx.Interpreter(self._module, garbage_collect_values=False)
            interpreter.run(*full.values())
            return [interpreter.env[node] for node in self._results.computed]

        dims: dict[int, dict[int, Any]] = {n: {} for n in self._tensors}
        for n, axis in set(self._dynamic) - self._exact:
            dims[n][axis] = Dim.AUTO(max=_bound(args[n].shape[axis]))
        places = [x.device for x in (*args, *self._results.examples) if isinstance(x, torch.Tensor)]
        device = next((str(x) for x in places if x.type != "cpu"), "cpu")
        program = api.compile(
            forward,
            ([args[n].detach() for n in inputs],),
            device="metal" if device.startswith("mps") else device,
            dynamic_shapes=([dims[n] for n in inputs],) if self._dynamic else None,
            calibrate=False,  # Frozen weights are constants, and not the model's own.
            **self._options,
        )
        shapes = {n: port.shape for n, port in zip(inputs, program.inputs, strict=True)}
        self._exact |= {
            (n, d) for n, d in self._dynamic if n not in shapes or isinstance(shapes[n][d], int)
        }
        return lambda args: self._results.finish(program([args[n] for n in inputs]))


def _bound(size: int) -> int:
    """Memory is planned for the next power of 4, so growing sizes compile a few times at most."""
    bound = _LEAST_BOUND
    while bound < size:
        bound *= 4
    return bound
