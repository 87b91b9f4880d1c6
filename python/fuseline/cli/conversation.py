"""`fuseline chat`: a conversation in the terminal."""

import sys
from typing import Any

import typer

from fuseline.errors import FuselineError
from fuseline.runtime.language_model import LanguageModel


def converse(lm: LanguageModel, system: str | None, **settings: Any) -> bool:
    """A line is a message. Returns whether each got its reply."""
    lm._codec.template  # noqa: B018 (A model that has none is refused before anyone types.)
    start = [{"role": "system", "content": system}] if system else []
    messages, is_typed, all_answered = start, sys.stdin.isatty(), True
    if is_typed:
        import readline  # noqa: F401 (It gives `input` its editing and history.)

        typer.echo("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.", err=True)
    while True:
        try:
            line = input("> " if is_typed else "").strip()
        except EOFError:
            return all_answered or is_typed
        if line == "/clear":
            messages = start
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _reply(lm, asked, settings)}]
            except FuselineError as error:
                typer.echo(f"Error: {error}\n/clear starts a new conversation.", err=True)
                all_answered = False


def _reply(lm: LanguageModel, messages: list[dict[str, str]], settings: dict[str, Any]) -> str:
    text = ""
    try:
        for piece in lm.chat(messages, stream=True, **settings):
            text += piece
            print(piece, end="", flush=True)
    except KeyboardInterrupt:
        pass
    print(flush=True)
    return text
