"""The functions that take a model. The compiler, and torch, are imported only when one runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fuseline.compiler.frontend.example import Example
from fuseline.errors import FuselineError
from fuseline.format.file import Built
from fuseline.format.flat import FORWARD
from fuseline.native.device import resolve_device
from fuseline.program import Program
from fuseline.progress import showing_progress

if TYPE_CHECKING:
    import torch

    from fuseline.debug.check import Check
    from fuseline.debug.verify import Verification

Methods = Mapping[str, Sequence[Any] | Example]


def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    dynamic_shapes: Any = None,
    methods: Methods | None = None,
    fallback: str = "torch",
    tune: bool = False,
    quantize: str | None = None,
    calibrate: Any = True,
    keep_float32: Sequence[str] = (),
    steps: Sequence[Any] = (),
    options: Mapping[str, Any] | None = None,
) -> Program:
    """Compile a model for inference, and load it onto a device.

    Args:
        model: An `nn.Module`, a method, a function, an `ExportedProgram` or a `.pt2` file's path.
        args: Example arguments. They fix the shapes and types that the program takes.
        kwargs: Example keyword arguments.
        device: "cuda", "cuda:1", "metal", "cpu", or "auto" for the first of these that is present.
        dtype: `torch.float16` or `torch.bfloat16`, for float weights and compute. Inputs and
            outputs keep their types.
        dynamic_shapes: As `torch.export` takes it, each `Dim` with a max.
        methods: Further entry points on the same weights and state. For the name of each of the
            model's methods or submodules: its example arguments, or an `Example`. With these and
            no `args` or `kwargs`, `forward` is compiled only if it is among them.
        fallback: "torch" lets PyTorch run an operator that has no kernel; "error" refuses it.
        tune: Time each kernel's candidates on the device, and take the fastest that is right.
        quantize: "int8", "fp8" or "int4", for the weights of linear layers.
        calibrate: What int4's codes are fitted to: True for the examples, or a list of calls like
            them (for several methods, a dict of such lists). False rounds plainly.
        keep_float32: Paths of modules that `dtype` leaves alone.
        steps: Plugins' steps to run too, by name.
        options: Their dotted options.

    Raises:
        FuselineError: The model, an option or the device is not usable. The message says why.
    """
    from fuseline.compiler.backends.targets import target_for
    from fuseline.compiler.pipeline import Settings, compile_with_examples
    from fuseline.compiler.reloading import Reloader
    from fuseline.plugins.extensions import Plugins

    found, examples = resolve_device(str(device)), _examples(args, kwargs, dynamic_shapes, methods)
    targets, tune_on = [target_for(found)], [found] if _is_on(tune) else []
    plugins = Plugins(steps, options)
    settings = Settings(dtype, quantize, fallback, keep_float32, plugins, tune_on, calibrate)
    with showing_progress("Compiling"):
        exported, compiled = compile_with_examples(model, examples, targets, settings)
        loaded = compiled.load(found)
        loaded.generators = exported.generators()
        return Program(loaded, Reloader(compiled, exported.parameters))


def build(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    targets: Sequence[str],
    dtype: torch.dtype | None = None,
    dynamic_shapes: Any = None,
    methods: Methods | None = None,
    fallback: str = "torch",
    tune: bool = False,
    quantize: str | None = None,
    calibrate: Any = True,
    keep_float32: Sequence[str] = (),
    steps: Sequence[Any] = (),
    options: Mapping[str, Any] | None = None,
) -> Built:
    """Compile with no device at hand, for targets such as "cuda:sm_90", "metal" and "cpu".

    The other arguments are those of `compile`. With `tune`, it does need each target's device.
    """
    from fuseline.compiler.backends.targets import device_like, targets_named
    from fuseline.compiler.pipeline import Settings, compile_with_examples
    from fuseline.plugins.extensions import Plugins

    found, examples = targets_named(targets), _examples(args, kwargs, dynamic_shapes, methods)
    tune_on = [*map(device_like, found)] if _is_on(tune) else []
    plugins = Plugins(steps, options)
    settings = Settings(dtype, quantize, fallback, keep_float32, plugins, tune_on, calibrate)
    with showing_progress("Compiling"):
        return Built(compile_with_examples(model, examples, found, settings)[1].flat())


def verify(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    dynamic_shapes: Any = None,
    methods: Methods | None = None,
    fallback: str = "torch",
    tune: bool = False,
    quantize: str | None = None,
    keep_float32: Sequence[str] = (),
    steps: Sequence[Any] = (),
    options: Mapping[str, Any] | None = None,
) -> Verification:
    """Run the model compiled as `compile` would, and name the first place where it goes wrong."""
    from fuseline.compiler.pipeline import Settings
    from fuseline.debug.verify import verify
    from fuseline.plugins.extensions import Plugins

    found, examples = resolve_device(str(device)), _examples(args, kwargs, dynamic_shapes, methods)
    tune_on = [found] if _is_on(tune) else []
    settings = Settings(dtype, quantize, fallback, keep_float32, Plugins(steps, options), tune_on)
    with showing_progress("Verifying"):
        return verify(model, examples, found, settings)


def check(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "auto",
    dtype: torch.dtype | None = None,
    dynamic_shapes: Any = None,
    methods: Methods | None = None,
    quantize: str | None = None,
    keep_float32: Sequence[str] = (),
    steps: Sequence[Any] = (),
    options: Mapping[str, Any] | None = None,
) -> Check:
    """List all that keeps a model from running natively on a target, which need not be present."""
    from fuseline.compiler.backends.targets import target_for, targets_named
    from fuseline.compiler.pipeline import Settings
    from fuseline.debug.check import check
    from fuseline.plugins.extensions import Plugins

    examples = _examples(args, kwargs, dynamic_shapes, methods)
    named = "cuda:sm_90" if target == "cuda" else target
    found = target_for(resolve_device()) if target == "auto" else targets_named([named])[0]
    settings = Settings(dtype, quantize, "torch", keep_float32, Plugins(steps, options))
    with showing_progress("Checking"):
        return check(model, examples, found, settings)


def _is_on(tune: object) -> bool:
    if tune not in (True, False, None):
        raise FuselineError(f"tune must be True or False, not {tune!r}.")
    return bool(tune)


def _examples(args: Any, kwargs: Any, dynamic_shapes: Any, methods: Any) -> dict[str, Example]:
    """Those of each method, with `forward` first."""
    if methods is not None and not (
        isinstance(methods, Mapping) and methods and all(isinstance(x, str) for x in methods)
    ):
        raise FuselineError('methods must be a dict such as {"encode": (x,), "step": (y,)}.')
    found = {
        name: x if isinstance(x, Example) else Example(x) for name, x in (methods or {}).items()
    }
    if not found or not isinstance(args, tuple | list) or args or kwargs:
        if FORWARD in found:
            raise FuselineError("forward has examples both in args and in methods. Give them once.")
        found[FORWARD] = Example(args, kwargs, dynamic_shapes)
    elif dynamic_shapes is not None:
        raise FuselineError("each method has its own shapes: Example(args, dynamic_shapes=...).")
    for name, example in found.items():
        if not isinstance(example.args, tuple | list):
            subject = "args" if name not in (methods or ()) else f"the args of '{name}'"
            raise FuselineError(
                f"{subject} must be a tuple, not a {type(example.args).__name__}. "
                "For one input: (x,)."
            )
    return dict(sorted(found.items(), key=lambda item: item[0] != FORWARD))
