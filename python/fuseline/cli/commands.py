"""The commands that take a model. Each imports what it needs, so that --help is quick."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

import fuseline
from fuseline.cli.console import reporting_errors, show, working
from fuseline.errors import FuselineError

if TYPE_CHECKING:
    from fuseline.cli.models import Source
    from fuseline.program import Program

Model = Annotated[str, Argument(help="A .pt2, a .fuse, or a Hugging Face name or folder.")]
Uncompiled = Annotated[str, Argument(help="A .pt2, or a Hugging Face name or folder.")]
Inputs = Annotated[
    list[str] | None,
    Argument(help="Tensors: FILE.npy, NAME=FILE.npy, or a .npz or .safetensors of named ones."),
]
Device = Annotated[str, Option(help="cuda, cuda:1, metal, cpu or auto.")]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None, Option(help="Of weights and compute.")
]
Quantize = Annotated[Literal["int8", "int4", "fp8"] | None, Option(help="The format of weights.")]
Kept = Annotated[
    list[str] | None, Option(help="A module that --dtype leaves alone. It may repeat.")
]
MaxBatch = Annotated[
    int | None, Option(min=1, help="The largest batch of a Hugging Face model. For text, 8.")
]
MaxLength = Annotated[
    int | None, Option(min=1, help="Its longest sequence. For text, 512 if the model allows.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


Flags = tuple[int | None, int | None]  # --max-batch and --max-length


def _source(model: str, inputs: list[str] | None, flags: Flags) -> "Source":
    from fuseline.cli.files import read_tensors
    from fuseline.cli.models import SizeFlags, open_source

    return open_source(model, read_tensors(inputs or ()), SizeFlags(*flags))


def _options(
    source: "Source", dtype: str | None, quantize: str | None, kept: list[str] | None
) -> dict[str, Any]:
    import torch

    return {
        "dtype": dtype and getattr(torch, dtype),
        "quantize": quantize,
        "keep_float32": kept or (),
        "dynamic_shapes": source.dynamic_shapes,
    }


def _loaded(
    model: str, inputs: list[str] | None, device: str, flags: Flags, *options: Any
) -> tuple["Program", list[Any]]:
    """The program, and tensors for it: those given, the model's examples, or made-up ones."""
    from fuseline.cli.files import read_tensors
    from fuseline.cli.models import inputs_of

    if model.endswith(".fuse"):
        given = read_tensors(inputs or ())
        if any(options) or any(flags):
            raise FuselineError(
                "a .fuse file has its sizes, --dtype, --quantize and --keep-float32 fixed."
            )
        program = fuseline.load(model, device)
        if len(program.methods) > 1 and "forward" not in program.methods:
            raise FuselineError(
                f"it has several methods, and no forward: {', '.join(program.methods)}.\n"
                "Run one with `fuseline-run --method`, or from Python."
            )
        return program, inputs_of(program, given)
    x = _source(model, inputs, flags)
    own: dict[str, Any] = _options(x, *options) | {"calibrate": bool(inputs)}
    program = fuseline.compile(x.model, x.args, x.kwargs, device=device, **own)
    return program, x.tensors()


def _on_device(program: "Program", tensors: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call whose inputs need no upload, if PyTorch can put them there."""
    from fuseline.cli.models import call_of

    if (device := program.report.device).startswith("cuda"):
        import torch

        from fuseline.compiler.frontend.example_tensors import tensor_of

        tensors = [tensor_of(x).to(device) if torch.cuda.is_available() else x for x in tensors]
    return call_of(program, tensors)


def compile(
    model: Uncompiled,
    inputs: Inputs = None,
    *,
    out: Annotated[Path, Option(help="The .fuse file to write.")],
    target: Annotated[
        list[str] | None,
        Option(help="cpu, metal or like cuda:sm_90; it may repeat. By default, the best present."),
    ] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    keep_float32: Kept = None,
    max_batch: MaxBatch = None,
    max_length: MaxLength = None,
    fallback: Annotated[
        Literal["torch", "error"], Option(help="For an operator with no kernel.")
    ] = "torch",
    tune: Annotated[bool, Option("--tune", help="Time each kernel's candidates.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compiles a model and saves the program. A .pt2 has its shapes, and inputs give others'."""
    if out.suffix != ".fuse":
        raise typer.BadParameter("--out must end with .fuse.")
    with working("Compiling"):
        from fuseline.cli.inspection import contents, described
        from fuseline.cli.overwrites import refuse_overwrites

        refuse_overwrites([out], model, inputs or ())
        x = _source(model, inputs, (max_batch, max_length))
        options = _options(x, dtype, quantize, keep_float32)
        options |= {"fallback": fallback, "tune": tune, "calibrate": bool(inputs)}
        if target:
            fuseline.build(x.model, x.args, x.kwargs, targets=target, **options).save(out)
        else:
            fuseline.compile(x.model, x.args, x.kwargs, **options).save(out)
        saved = contents(str(out))
    show(as_json, saved, "\n".join(described(saved)))


def run(
    model: Model,
    inputs: Inputs = None,
    out: Annotated[
        Path, Option(help="The folder for output0.npy and so on, or a .npz for all by name.")
    ] = Path(),
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    keep_float32: Kept = None,
    max_batch: MaxBatch = None,
    max_length: MaxLength = None,
    as_json: AsJson = False,
) -> None:
    """Runs a model once, and writes its results."""
    with working("Running"):
        from fuseline.cli.files import tensor_paths, write_archive, write_tensors
        from fuseline.cli.models import arrays_in, call_of
        from fuseline.cli.overwrites import refuse_overwrites
        from fuseline.format.output_names import names_of

        program, tensors = _loaded(
            model, inputs, device, (max_batch, max_length), dtype, quantize, keep_float32
        )
        if tensors and not inputs:
            raise FuselineError(
                "give the inputs as files. `fuseline inspect` lists those of a .fuse."
            )
        args, kwargs = call_of(program, tensors)
        found = dict(arrays_in(program(*args, **kwargs)))
        names, results = names_of([*found]), [*found.values()]
        if out.suffix == ".npz" and not out.is_dir():
            paths = [out] * len(results)
            refuse_overwrites([out], model, inputs or ())
            write_archive(dict(zip(names, results, strict=True)), out)
        else:
            paths = tensor_paths(len(results), out)
            refuse_overwrites(paths, model, inputs or ())
            write_tensors(results, paths)
    written = [
        {"file": str(path), "name": name, "dtype": str(x.dtype), "shape": list(x.shape)}
        for path, name, x in zip(paths, names, results, strict=True)
    ]
    show(as_json, written, "\n".join("{file}: {dtype}{shape}  {name}".format(**x) for x in written))


def bench(
    model: Model,
    inputs: Inputs = None,
    seconds: Annotated[float, Option(min=0, help="How long to time it.")] = 2.0,
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    keep_float32: Kept = None,
    max_batch: MaxBatch = None,
    max_length: MaxLength = None,
    as_json: AsJson = False,
) -> None:
    """Times calls from Python, each until its results are ready."""
    with working("Timing"):
        program, tensors = _loaded(
            model, inputs, device, (max_batch, max_length), dtype, quantize, keep_float32
        )
        args, kwargs = _on_device(program, tensors)
        times = _latencies(program, args, kwargs, seconds)
    found: dict[str, Any] = {"device": program.report.device, "calls": len(times)}
    found |= {f"p{n}_ms": times[len(times) * n // 100] * 1e3 for n in (50, 99)}
    show(
        as_json,
        found,
        "p50 {p50_ms:.3f} ms, p99 {p99_ms:.3f} ms, in {calls} calls on {device}".format(**found),
    )


def _latencies(program: "Program", args: Any, kwargs: Any, seconds: float) -> list[float]:
    """In order of size, after a warm-up."""
    for span in (seconds / 5, seconds):
        times, deadline = list[float](), time.perf_counter() + span
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            program(*args, **kwargs)
            program.synchronize()
            times.append(time.perf_counter() - start)
    return sorted(times)


def profile(
    model: Model,
    inputs: Inputs = None,
    trace: Annotated[Path | None, Option(help="Write a trace for Perfetto here.")] = None,
    explain: Annotated[Path | None, Option(help="Write an HTML page on the program here.")] = None,
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    keep_float32: Kept = None,
    max_batch: MaxBatch = None,
    max_length: MaxLength = None,
    as_json: AsJson = False,
) -> None:
    """Shows where the time goes, by dispatch and by module."""
    with working("Profiling"):
        from fuseline.cli.overwrites import refuse_overwrites

        refuse_overwrites([trace, explain], model, inputs or ())
        program, tensors = _loaded(
            model, inputs, device, (max_batch, max_length), dtype, quantize, keep_float32
        )
        args, kwargs = _on_device(program, tensors)
        found = program.profile(*args, **kwargs)
        if trace:
            found.save(trace)
        if explain:
            program.explain(explain)
    show(as_json, {**asdict(found), "modules": found.modules}, found)


def verify(
    model: Uncompiled,
    inputs: Inputs = None,
    device: Device = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    keep_float32: Kept = None,
    max_batch: MaxBatch = None,
    max_length: MaxLength = None,
    as_json: AsJson = False,
) -> None:
    """Holds each dispatch against PyTorch in float64. The exit code is 1 if one goes wrong."""
    with working("Verifying"):
        x = _source(model, inputs, (max_batch, max_length))
        options = _options(x, dtype, quantize, keep_float32)
        found = fuseline.verify(x.model, x.args, x.kwargs, device=device, **options)
    show(as_json, {"ok": found.ok, **asdict(found)}, found)
    raise typer.Exit(0 if found.ok else 1)


def check(
    model: Uncompiled,
    inputs: Inputs = None,
    target: Annotated[str, Option(help="cpu, metal, cuda, like cuda:sm_80, or auto.")] = "auto",
    dtype: Dtype = None,
    quantize: Quantize = None,
    keep_float32: Kept = None,
    max_batch: MaxBatch = None,
    max_length: MaxLength = None,
    as_json: AsJson = False,
) -> None:
    """Lists what keeps a model from running natively. The exit code is 1 if anything does."""
    with working("Checking"):
        x = _source(model, inputs, (max_batch, max_length))
        options = _options(x, dtype, quantize, keep_float32)
        found = fuseline.check(x.model, x.args, x.kwargs, target=target, **options)
    show(as_json, {"ok": found.ok, **asdict(found)}, found)
    raise typer.Exit(0 if found.ok else 1)


def inspect(file: Annotated[str, Argument(help="A .fuse file.")], as_json: AsJson = False) -> None:
    """Shows what a file holds, and runs none of it."""
    from fuseline.cli.inspection import contents, described

    with reporting_errors():
        found = contents(file)
    show(as_json, found, "\n".join(described(found)))


def doctor(as_json: AsJson = False) -> None:
    """Says which devices, libraries and compilers are here, and how to get the others."""
    from fuseline.cli.doctor import examine
    from fuseline.debug.tables import table

    parts = list(examine())
    rows = [(x.name, x.needed_for, "yes" if x.found else "no", x.detail) for x in parts]
    show(as_json, [x._asdict() for x in parts], table(("", "needed for", "found", ""), rows))


COMMANDS = (compile, run, bench, profile, verify, check, inspect, doctor)
