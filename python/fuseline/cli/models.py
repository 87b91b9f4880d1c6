"""What MODEL means on the command line: a .pt2, a .fuse, or a Hugging Face name or folder."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

from fuseline.cli.files import Array, Given, in_order
from fuseline.errors import FuselineError, suggestion
from fuseline.format.flat import Json
from fuseline.format.sizes import evaluate
from fuseline.program import Program
from fuseline.runtime.pairs import as_complex

_TOKENS = 128  # in the example of a text model that is given none
_MAX_BATCH, _MAX_LENGTH = 8, 512  # of a text model, unless flags say otherwise
_MASK = "attention_mask"


class SizeFlags(NamedTuple):
    max_batch: int | None = None
    max_length: int | None = None


@dataclass
class Source:
    """A model that is not compiled yet, with an example."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any = None

    def tensors(self) -> list[Array]:
        import torch
        from torch.utils._pytree import tree_leaves

        from fuseline.runtime.transfer import as_result

        leaves = tree_leaves((self.args, self.kwargs))
        return [as_result(x, (None,)) for x in leaves if isinstance(x, torch.Tensor)]


def open_source(name: str, given: Given, flags: SizeFlags) -> Source:
    if name.endswith(".fuse"):
        raise FuselineError(
            f"'{name}' is compiled already. This needs the .pt2 or the model itself."
        )
    if name.endswith(".pt2"):
        if any(flags):
            raise FuselineError("a .pt2 has its shapes: pass dynamic_shapes to export.")
        return _exported(name, given)
    if Path(name).is_file() or name.endswith((".onnx", ".pt", ".pth", ".bin")):
        raise FuselineError(f"a model's file must be a .pt2 or a .fuse, and '{name}' is neither.")
    return _with_dynamic_sizes(_pretrained(name, given, flags), flags)


def _exported(path: str, given: Given) -> Source:
    import torch
    from torch.utils._pytree import tree_map_only

    from fuseline.compiler.frontend.example_tensors import tensor_of
    from fuseline.compiler.frontend.export import already_exported

    program = already_exported(path)
    assert program is not None
    if program.example_inputs is None:
        raise FuselineError(f"'{path}' was saved without its example inputs.")
    example = program.example_inputs
    if given:
        names = set(program.graph_signature.user_inputs)
        nodes: dict[str, Any] = {
            x.name: x.meta.get("val") for x in program.graph.nodes if x.name in names
        }
        types = {name: str(x.dtype)[6:] for name, x in nodes.items() if isinstance(x, torch.Tensor)}
        tensors = iter(in_order(given, types))
        labels = iter(types)

        def fitting(_example: torch.Tensor) -> Any:
            name, x = next(labels), tensor_of(next(tensors))
            due = nodes[name].shape
            if len(due) != x.ndim or any(
                isinstance(a, int) and a != b for a, b in zip(due, x.shape, strict=True)
            ):
                raise FuselineError(
                    f"input '{name}' was exported as {list(due)}, not {list(x.shape)}."
                )
            return x

        example = tree_map_only(torch.Tensor, fitting, example)
    return Source(program, *example)


def _pretrained(name: str, given: Given, flags: SizeFlags) -> Source:
    try:
        import transformers
    except ImportError:
        raise FuselineError(
            f"'{name}' is no .pt2 or .fuse, and a model's name needs fuseline[llm]."
        ) from None
    import torch

    from fuseline.compiler.frontend.example_tensors import tensor_of
    from fuseline.llm.pretrained import load_as

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        own = getattr(
            transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel
        )
        if getattr(config, "quantization_config", None):
            model = load_as(own, name, config, torch.float32).eval()
        else:
            model = own.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, use_kernels=False
            ).eval()
    except (OSError, ValueError, ImportError, FuselineError) as error:
        raise FuselineError(f"cannot load the model '{name}': {error}") from None
    each = inspect.signature(model.forward).parameters.values()
    parameters = [x.name for x in each if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if not given:
        example = {model.main_input_name: (x := _example(model, flags))}
        if model.main_input_name == "input_ids" and _MASK in parameters:
            example[_MASK] = torch.ones_like(x)
        return Source(model, (), example)
    for key in given:
        if isinstance(key, str) and key not in parameters:
            raise FuselineError(f"the model has no input '{key}'.{suggestion(key, parameters)}")
    if len(given) > len(parameters):
        raise FuselineError(f"the model has {len(parameters)} inputs, and got {len(given)}.")
    unnamed = [x for x in dict.fromkeys([model.main_input_name, *parameters]) if x not in given]
    kwargs = {unnamed[key] if isinstance(key, int) else key: x for key, x in given.items()}
    types = {key: "float32" if x.dtype.kind == "f" else x.dtype.name for key, x in kwargs.items()}
    in_order({**kwargs}, types)
    return Source(model, (), {key: tensor_of(x) for key, x in kwargs.items()})


def _with_dynamic_sizes(source: Source, flags: SizeFlags) -> Source:
    """A text model has them in any case, and another only for a flag that is given."""
    from fuseline.dropin.axes import Bounds, dynamic_axes, dynamic_shapes

    names, tensors = [*source.kwargs], [*source.kwargs.values()]
    is_text = source.model.main_input_name == "input_ids"
    bounds = Bounds(flags.max_batch or _MAX_BATCH, flags.max_length or _max_length(source.model))
    axes = [x for x in dynamic_axes(tensors, bounds) if is_text or getattr(flags, x.option)]
    for x in axes:
        if x.is_certain and x.size > x.bound and getattr(flags, x.option):
            raise FuselineError(
                f"input '{names[x.tensor]}' has the size {x.size} on axis {x.axis}, and "
                f"--{x.option.replace('_', '-')} is {x.bound}."
            )
    if flags.max_length and not any(x.option == "max_length" for x in axes):
        raise FuselineError(f"--max-length is for sequences, and '{names[0]}' is none.")
    return replace(source, dynamic_shapes=dynamic_shapes(tensors, axes)) if axes else source


def _max_length(model: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return min(_MAX_LENGTH, positions) if positions > 0 else _MAX_LENGTH


def _example(model: Any, flags: SizeFlags) -> Any:
    import torch

    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids" and not getattr(config, "is_encoder_decoder", False):
        length = min(_TOKENS, getattr(config, "max_position_embeddings", 2 * _TOKENS) // 2)
        length = min(length, flags.max_length or length)
        return torch.randint(
            0, config.get_text_config().vocab_size, (1, length), generator=generator
        )
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        sides = side if isinstance(side, list | tuple) else (side, side)
        return torch.randn(1, getattr(config, "num_channels", 3), *sides, generator=generator)
    raise FuselineError(f"give the example inputs of {type(model).__name__} as files.")


def inputs_of(program: Program, given: Given) -> list[Array]:
    """Those given or, with none, random floats and zeros at the largest sizes.

    An attention mask that is left out hides nothing.
    """
    method = program.methods.default()._header
    types = {port["name"]: port["dtype"] for port in method["inputs"]}
    if given and _MASK in types and _MASK not in given and len(given) == len(types) - 1:
        others = in_order(given, {name: x for name, x in types.items() if name != _MASK})
        given = {**given, _MASK: np.ones(others[0].shape, types[_MASK])}
    if given:
        return in_order(given, types)
    largest, random = {x["name"]: x["max"] for x in method["symbols"]}, np.random.default_rng(0)
    shapes = ([evaluate(size, largest) for size in port["shape"]] for port in method["inputs"])
    return [
        np.ones(shape, kind)
        if name == _MASK
        else np.asarray(random.standard_normal(shape) * ("float" in kind)).astype(kind)
        for shape, (name, kind) in zip(shapes, types.items(), strict=True)
    ]


def call_of(program: Program, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that the program was compiled with, around these tensors."""

    def build(tree: Json) -> Any:
        match tree:
            case {"tensor": n}:
                return as_complex(tensors[n]) if n in call.get("complex_inputs", ()) else tensors[n]
            case {"dict": items}:
                return {key: build(x) for key, x in items}
            case {"fields": items}:
                return SimpleNamespace(**{key: build(x) for key, x in items})
            case {"tuple": items} | {"list": items}:
                return [*map(build, items)]
        return float(tree["float"]) if "float" in tree else tree["value"]

    call = program.methods.default()._header["call"]
    return [*map(build, call["args"])], {name: build(x) for name, x in call["kwargs"].items()}


def arrays_in(result: Any, path: tuple[object, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Each with its path. A named tuple has its fields in `_fields`, or else as attributes."""
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from arrays_in(part, (*path, key))
    elif isinstance(result, tuple | list):
        fields = getattr(result, "_fields", None) or getattr(result, "__dict__", None)
        for key, part in zip(fields or range(len(result)), result, strict=True):
            yield from arrays_in(part, (*path, key))
    elif hasattr(result, "shape"):
        yield path, result
