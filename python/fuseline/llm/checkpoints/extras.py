"""Libraries that only some checkpoints need."""

from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.errors import FuselineError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f"Run `pip install 'fuseline[{extra}]'`."
        raise FuselineError(f"it needs the {extra} library ({error}). {advice}") from error
