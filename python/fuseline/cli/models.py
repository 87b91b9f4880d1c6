"""What MODEL means on the command line: a .pt2, a .fuse, or a Hugging Face name or folder."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

from fuseline.cli.files import Array, Given, in_order
from fuseline.errors import FuselineError, suggestion
from fuseline.format.flat import Json
from fuseline.format.sizes import evaluate
from fuseline.program import Program

_TOKENS = 128  # in the example of a text model that is given none


@dataclass
class Source:
    """A model that is not compiled yet, with an example."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Array]:
        import torch
        from torch.utils._pytree import tree_leaves

        from fuseline.runtime.transfer import as_result

        leaves = tree_leaves((self.args, self.kwargs))
        return [as_result(x, (None,)) for x in leaves if isinstance(x, torch.Tensor)]


def open_source(name: str, given: Given) -> Source:
    if name.endswith(".fuse"):
        raise FuselineError(
            f"'{name}' is compiled already. This needs the .pt2 or the model itself."
        )
    if name.endswith(".pt2"):
        return _exported(name, given)
    if Path(name).is_file() or name.endswith((".onnx", ".pt", ".pth", ".bin")):
        raise FuselineError(f"a model's file must be a .pt2 or a .fuse, and '{name}' is neither.")
    return _pretrained(name, given)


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


def _pretrained(name: str, given: Given) -> Source:
    try:
        import transformers
    except ImportError:
        raise FuselineError(
            f"'{name}' is no .pt2 or .fuse, and a model's name needs fuseline[llm]."
        ) from None
    import torch

    from fuseline.compiler.frontend.example_tensors import tensor_of

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        own = getattr(
            transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel
        )
        model = own.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
    except (OSError, ValueError, ImportError) as error:
        raise FuselineError(f"cannot load the model '{name}': {error}") from None
    if not given:
        return Source(model, (), {model.main_input_name: _example(model)})
    each = inspect.signature(model.forward).parameters.values()
    parameters = [x.name for x in each if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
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


def _example(model: Any) -> Any:
    import torch

    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids" and not getattr(config, "is_encoder_decoder", False):
        length = min(_TOKENS, getattr(config, "max_position_embeddings", 2 * _TOKENS) // 2)
        return torch.randint(
            0, config.get_text_config().vocab_size, (1, length), generator=generator
        )
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        sides = side if isinstance(side, list | tuple) else (side, side)
        return torch.randn(1, getattr(config, "num_channels", 3), *sides, generator=generator)
    raise FuselineError(f"give the example inputs of {type(model).__name__} as files.")


def inputs_of(program: Program, given: Given) -> list[Array]:
    """Those given or, with none, random floats and zeros at the largest sizes."""
    method = program.methods.default()._header
    if given:
        return in_order(given, {port["name"]: port["dtype"] for port in method["inputs"]})
    largest, random = {x["name"]: x["max"] for x in method["symbols"]}, np.random.default_rng(0)
    shapes = ([evaluate(size, largest) for size in port["shape"]] for port in method["inputs"])
    return [
        np.asarray(random.standard_normal(shape) * ("float" in port["dtype"])).astype(port["dtype"])
        for shape, port in zip(shapes, method["inputs"], strict=True)
    ]


def call_of(program: Program, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that the program was compiled with, around these tensors."""

    def build(tree: Json) -> Any:
        match tree:
            case {"tensor": n}:
                return tensors[n]
            case {"dict": items}:
                return {key: build(x) for key, x in items}
            case {"fields": items}:
                return SimpleNamespace(**{key: build(x) for key, x in items})
            case {"tuple": items} | {"list": items}:
                return [*map(build, items)]
        return float(tree["float"]) if "float" in tree else tree["value"]

    call = program.methods.default()._header["call"]
    return [*map(build, call["args"])], {name: build(x) for name, x in call["kwargs"].items()}


def arrays_in(result: Any) -> Iterator[Any]:
    if isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from arrays_in(part)
    elif hasattr(result, "shape"):
        yield result
