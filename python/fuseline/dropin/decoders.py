"""A program of a transformers decoder keeps no cache, and a caller must not take that for one."""

from collections.abc import Mapping
from typing import Any, NoReturn

from fuseline.errors import FuselineError


class NoCache:
    """With None in its place, a loop that passes the cache on would forget its text."""

    def refuse(self) -> NoReturn:
        raise FuselineError(
            "the call that gave these past_key_values ran a program, which keeps no cache.\n"
            "Call generate with the whole text, or pass use_cache=True for PyTorch to run it."
        )

    def __repr__(self) -> str:
        return "<no cache>"


def mark_missing_cache(result: Any, config: Any, kwargs: Mapping[str, Any]) -> None:
    fields = getattr(result, "__dict__", {})
    name = "cache" if "cache" in fields else "past_key_values"  # as older transformers calls it
    if not (isinstance(result, Mapping) and fields.get(name, 0) is None):
        return
    decodes = getattr(config, "is_decoder", True) or getattr(config, "is_encoder_decoder", False)
    if decodes and getattr(config, "use_cache", False) and kwargs.get("use_cache") is None:
        fields[name] = NoCache()
