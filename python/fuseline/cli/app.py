"""The `fuseline` command. Each subcommand imports what it needs, so that --help is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fuseline.cli.commands import COMMANDS, AsJson, Device, Dtype, Quantize
from fuseline.cli.console import reporting_errors, show
from fuseline.errors import FuselineError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("fuseline"))
        raise typer.Exit


@app.callback()
def main(
    _version: Annotated[
        bool, Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compiles PyTorch models for low-latency inference, and runs them."""


for _command in COMMANDS:
    app.command()(_command)


@app.command()
def generate(
    model: Annotated[
        str, Argument(help="A name on the Hugging Face hub, a model's folder or a .fuse file.")
    ],
    prompt: Annotated[str, Option(help="A message for a chat model, or else text to continue.")],
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply, in tokens.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(min=0, help="Sample among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Sample within this probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    config: Annotated[
        str, Option(help='JSON in place of the generation_config, as {"repetition_penalty": 1.2}.')
    ] = "{}",
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    calibrate: Annotated[bool, Option(help="Fit int4 to text that the model samples.")] = True,
    draft: Annotated[
        str | None, Option(help="Guesses tokens ahead: 'lookup', or a smaller model's name.")
    ] = None,
    max_length: Annotated[
        int | None, Option(min=1, help="Tokens in the cache. By default, enough for the reply.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="A name or a folder, by default MODEL. A .fuse file needs one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Streams a language model's reply, then prints its speed to stderr."""
    saved = model.endswith(".fuse")
    if saved and tokenizer is None:
        raise typer.BadParameter("a .fuse file holds no tokenizer. Name one with --tokenizer.")
    if saved and (dtype or quantize or draft or max_length):
        raise typer.BadParameter(
            "a .fuse file has its --dtype, --quantize, --draft and --max-length fixed."
        )
    with reporting_errors():
        from fuseline.cli import reply
        from fuseline.runtime.language_model import load

        settings = reply.read_config(config)
        codec = reply.load_tokenizer(tokenizer or model)
        ids = reply.encode(codec, prompt)
        if saved:
            lm = load(model, device)
        else:
            length = max_length or reply.length_for(len(ids) + max_new_tokens)
            options = {"quantize": quantize, "calibrate": calibrate, "draft": draft}
            lm = reply.compile_model(model, length, device, dtype, **options)
        watch = reply.Stopwatch()
        tokens = lm.stream(
            ids,
            max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            **settings,
        )
        pieces = reply.decode(codec, watch.timing(tokens))
        if as_json:
            show(True, {"text": "".join(pieces), **watch.figures(lm.report.weight_bytes)}, "")
            return
        for piece in pieces:
            print(piece, end="", flush=True)
        print(flush=True)
        typer.echo(watch.summary(lm.report.weight_bytes), err=True)


@app.command()
def transcribe(
    model: Annotated[str, Argument(help="A speech model's Hugging Face name or folder.")],
    file: Annotated[Path, Argument(help="A recording of any length: WAV, FLAC, Ogg or MP3.")],
    language: Annotated[
        str | None, Option(help="Such as 'de' or 'german'. By default it is detected.")
    ] = None,
    beams: Annotated[
        int | None, Option(min=1, help="Of the search. By default 5, as in transformers.")
    ] = None,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Print a line for each segment, with its seconds.")
    ] = False,
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    as_json: AsJson = False,
) -> None:
    """Prints the text of a sound file."""
    with reporting_errors():
        from fuseline.cli.sound import read_sound

        sound = read_sound(file)

        from fuseline.cli import transcript

        recognizer = transcript.Recognizer(model, device, dtype, quantize)
        result = recognizer.transcribe(sound, language, beams, timestamps=timestamps)
        show(as_json, result, transcript.as_text(result))


@app.command()
def selftest(
    device: Annotated[
        list[str] | None, Option(help="cuda, cuda:1, metal or cpu. By default, all present.")
    ] = None,
    dtype: Annotated[
        list[str] | None, Option(help="float32, float16 or bfloat16. By default, all three.")
    ] = None,
    check: Annotated[list[str] | None, Option(help="A row of the table. By default, all.")] = None,
) -> None:
    """Checks devices against PyTorch, and prints a table to paste into a bug report.

    Each option may be repeated. The exit code is 1 if a check fails.
    """
    from fuseline.cli.selftest import Selftest

    try:
        test = Selftest(check or (), dtype or ())
    except FuselineError as error:
        raise typer.BadParameter(str(error)) from None
    for line in test.report(device or ()):
        print(line, flush=True)
    raise typer.Exit(1 if test.failures else 0)


@app.command()
def config(
    cmake_dir: Annotated[
        bool, Option("--cmake-dir", help="The folder for CMake's fuseline_DIR.")
    ] = False,
) -> None:
    """Prints where the C++ runtime is installed: the folder that has its include/ and lib/."""
    from fuseline import _native

    prefix = Path(_native.__file__).parent
    print(prefix / "lib" / "cmake" / "fuseline" if cmake_dir else prefix)


plugins = typer.Typer(rich_markup_mode=None)
app.add_typer(plugins, name="plugins")


@plugins.callback(invoke_without_command=True)
def list_plugins(
    context: typer.Context,
    check: Annotated[bool, Option("--check", help="Load and validate each component.")] = False,
) -> None:
    """Lists the kernels, backends and steps of every source. The exit code is 1 for a fault."""
    if context.invoked_subcommand is None:
        from fuseline.cli.plugins import listing

        with reporting_errors():
            lines = list(listing(check=check))
        typer.echo("\n".join(line for line, _ in lines))
        raise typer.Exit(1 if any(fault for _, fault in lines) else 0)


@plugins.command()
def new(name: Annotated[str, Argument(help="Such as my_kernel.")]) -> None:
    """Writes a working kernel and backend into ./plugins, and a test for them."""
    from fuseline.cli.plugins import new_plugin

    with reporting_errors():
        typer.echo("\n".join(map(str, new_plugin(name))))


@app.command()
def emit(
    model: Annotated[str, Argument(help="A .pt2 file.")],
    language: Annotated[str, Option(help="cpp, cuda, metal, or one that a plugin has.")],
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("generated"),
) -> None:
    """Writes the source that the backends of a language generate for a model."""
    from fuseline.cli.emit import emit

    with reporting_errors():
        typer.echo("\n".join(map(str, emit(model, language, out))))
