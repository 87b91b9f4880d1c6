"""The `fuseline` command. Each subcommand imports what it needs, so that --help is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fuseline.cli.commands import COMMANDS, AsJson, Device, Dtype, Quantize
from fuseline.cli.console import reporting_errors, show
from fuseline.errors import FuselineError

if TYPE_CHECKING:
    from fuseline.runtime.language_model import LanguageModel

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


TextModel = Annotated[
    str, Argument(help="A name on the Hugging Face hub, a model's folder, a .gguf or a .fuse file.")
]
Temperature = Annotated[float, Option(min=0, help="0 takes the likeliest token.")]
TopK = Annotated[int, Option(min=0, help="Sample among this many tokens; 0 is all.")]
TopP = Annotated[float, Option(min=0, max=1, help="Sample within this probability.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Calibrate = Annotated[bool, Option(help="Fit codes to text that the model samples.")]
Draft = Annotated[
    str | None, Option(help="Guesses tokens ahead: 'lookup', or a smaller model's name.")
]
Tokenizer = Annotated[str | None, Option(help="A name or a folder. By default, the model's own.")]
Context = Annotated[
    int | None, Option(min=2, help="The most tokens of a prompt and its reply. By default 4096.")
]


def _saved(path: str, device: str, tokenizer: str | None, *fixed: object) -> "LanguageModel":
    from fuseline.llm.saved import NoTokenizer, load_with_tokenizer

    if any(fixed):
        raise typer.BadParameter(
            "a .fuse file has its --dtype, --quantize, --draft and --max-length fixed."
        )
    try:
        return load_with_tokenizer(path, device, tokenizer)
    except NoTokenizer as error:
        raise typer.BadParameter(str(error)) from None


@app.command()
def generate(
    model: TextModel,
    prompt: Annotated[str, Option(help="A message for a chat model, or else text to continue.")],
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply, in tokens.")] = 256,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    config: Annotated[
        str, Option(help='JSON in place of the generation_config, as {"repetition_penalty": 1.2}.')
    ] = "{}",
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    calibrate: Calibrate = True,
    draft: Draft = None,
    max_length: Annotated[
        int | None, Option(min=1, help="Tokens in the cache. By default, enough for the reply.")
    ] = None,
    tokenizer: Tokenizer = None,
    as_json: AsJson = False,
) -> None:
    """Streams a language model's reply, then prints its speed to stderr."""
    with reporting_errors():
        from fuseline.cli import reply

        settings = reply.read_config(config)
        if not prompt:
            raise FuselineError("The prompt is empty.")
        options = {"device": device, "quantize": quantize, "calibrate": calibrate, "draft": draft}
        if model.endswith(".fuse"):
            lm = _saved(model, device, tokenizer, dtype, quantize, draft, max_length)
        elif max_length:
            lm = reply.compile_model(model, max_length, dtype, tokenizer=tokenizer, **options)
        else:
            lm = reply.compile_for(prompt, max_new_tokens, model, dtype, tokenizer, **options)
        ids = reply.encode(lm._codec, prompt)
        watch = reply.Stopwatch()
        tokens = lm.stream(
            ids,
            max_new_tokens,
            attention_mask=[1] * len(ids),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            **settings,
        )
        pieces = lm._codec.decode(watch.timing(tokens))
        if as_json:
            show(True, {"text": "".join(pieces), **watch.figures(lm.report.weight_bytes)}, "")
            return
        for piece in pieces:
            print(piece, end="", flush=True)
        print(flush=True)
        typer.echo(watch.summary(lm.report.weight_bytes), err=True)


@app.command()
def chat(
    model: TextModel,
    system: Annotated[str | None, Option(help="A system message to begin with.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest reply. By default, as long as fits.")
    ] = None,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    calibrate: Calibrate = True,
    draft: Draft = None,
    max_length: Context = None,
    tokenizer: Tokenizer = None,
) -> None:
    """A conversation in the terminal. Each line is a message."""
    with reporting_errors():
        from fuseline.cli import conversation, reply
        from fuseline.runtime.language_model import DEFAULT_LENGTH

        if model.endswith(".fuse"):
            lm = _saved(model, device, tokenizer, dtype, quantize, draft, max_length)
        else:
            options = {
                "device": device,
                "quantize": quantize,
                "calibrate": calibrate,
                "draft": draft,
            }
            length = max_length or DEFAULT_LENGTH
            lm = reply.compile_model(model, length, dtype, tokenizer=tokenizer, **options)
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        answered = conversation.converse(lm, system, max_new_tokens=max_new_tokens, **sampling)
    raise typer.Exit(0 if answered else 1)


@app.command()
def serve(
    model: TextModel,
    host: Annotated[str, Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="FUSELINE_API_KEY", help="What clients must send.")
    ] = None,
    name: Annotated[str | None, Option(help="What requests call it. By default, MODEL.")] = None,
    max_batch: Annotated[
        int | None, Option(min=1, help="Replies at a time, by default 8. Or texts to embed, 32.")
    ] = None,
    max_waiting: Annotated[
        int, Option(min=0, help="The queue's length. Past it, a request gets 429.")
    ] = 128,
    max_length: Context = None,
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    calibrate: Calibrate = True,
    draft: Draft = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Serves a model of text, pictures, speech or embeddings by OpenAI's protocol."""
    with reporting_errors():
        from fuseline.serve.options import Options

        sizes = max_length, max_batch, max_waiting
        options = Options(model, name, device, dtype, quantize, *sizes, draft, tokenizer, calibrate)
        try:
            from fuseline.serve import server
        except ModuleNotFoundError as error:
            raise FuselineError(f'Serving needs {error.name}: pip install ".[serve]".') from None

        def announce(url: str) -> None:
            typer.echo(f"Serving {options.served_name} at {url}", err=True)

        server.serve(options, host, port, api_key, announce)


@app.command()
def transcribe(
    model: Annotated[str, Argument(help="A speech model's Hugging Face name or folder.")],
    file: Annotated[Path, Argument(help="A recording of any length: WAV, MP3, M4A and others.")],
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
        from fuseline.speech.sound import read_sound

        sound = read_sound(file)

        from fuseline.cli import transcript
        from fuseline.speech.recognizer import Recognizer

        recognizer = Recognizer(model, device, dtype, quantize)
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
