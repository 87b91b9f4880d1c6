"""Export cannot match `dynamic_shapes` to keywords that go into `**kwargs`, so we declare each."""

from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any


def _rest(signature: Signature) -> str | None:
    each = signature.parameters.values()
    return next((x.name for x in each if x.kind is x.VAR_KEYWORD), None)


def declaring(signature: Signature, keywords: Iterable[str]) -> Signature:
    if _rest(signature) is None:
        return signature
    *named, _ = signature.parameters.values()
    extra = (name for name in keywords if all(name != x.name for x in named))
    try:
        named += [Parameter(name, Parameter.KEYWORD_ONLY) for name in extra]
    except ValueError:  # it is no identifier
        return signature
    return signature.replace(parameters=named)


def by_declared_name(
    shapes: Any, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Those of the further keywords may come one by one, or in a dict for `**kwargs` as a whole."""
    rest, declared = _rest(signature), declaring(signature, kwargs)
    if rest is None or declared is signature:
        return shapes
    if isinstance(shapes, tuple | list):
        nested, flat = ([*x.bind(*args, **kwargs).arguments] for x in (signature, declared))
        last = shapes[-1] if shapes else None
        is_nested = last is None or (isinstance(last, dict) and set(last) <= set(kwargs))
        names = nested if is_nested and len(shapes) == len(nested) else flat
        shapes = dict(zip(names, shapes, strict=True)) if len(shapes) == len(names) else shapes
    if not isinstance(shapes, dict) or rest not in shapes or rest in kwargs:
        return shapes
    extra = dict.fromkeys(name for name in kwargs if name not in signature.parameters)
    inner = shapes[rest] or extra
    others = {name: x for name, x in shapes.items() if name != rest}
    return others | inner if isinstance(inner, dict) else shapes
