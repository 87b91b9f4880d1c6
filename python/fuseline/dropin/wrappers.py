"""sentence-transformers' modules hold a tokenizer and a model card, around a transformers model."""

from collections.abc import Iterator

from torch import nn


def wrapped_models(model: nn.Module) -> list[nn.Module]:
    """Those that are to be accelerated in its place, if it is such a wrapper."""
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return [*_outermost(model)] if "sentence_transformers" in packages else []


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    from transformers import PreTrainedModel

    for part in module.children():
        yield from [part] if isinstance(part, PreTrainedModel) else _outermost(part)
