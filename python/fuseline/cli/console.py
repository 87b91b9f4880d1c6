"""What the commands share: errors without tracebacks, progress, and `--json`."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from fuseline.errors import FuselineError
from fuseline.progress import showing_progress


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: typer.echo(f"Warning: {text}", err=True)
            yield
    except FuselineError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@contextmanager
def working(activity: str) -> Iterator[None]:
    with reporting_errors(), showing_progress(activity):
        yield


def show(as_json: bool, data: Any, text: object) -> None:
    typer.echo(json.dumps(data, indent=2, default=str) if as_json else str(text))
