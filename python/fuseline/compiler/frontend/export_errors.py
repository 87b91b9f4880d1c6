"""What went wrong in an export, told in a few lines and from the user's own code."""

import linecache
import re
import sysconfig
from pathlib import Path
from traceback import walk_tb

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fuseline.compiler.frontend.sizes import as_python
from fuseline.compiler.frontend.torch_patches import NOT_A_LINE

_PATHS = sysconfig.get_paths()
_INSTALLED = _PATHS["purelib"], _PATHS["platlib"]
_NODE_LINE = re.compile(r'File "([^"]+)", line (\d+)')
# Where PyTorch goes on from the fault to a graph, a traceback or its own debugging switches.
_APPENDIX = re.compile(
    r"\n\s*(While executing|from user code|Original traceback|For more information|Set TORCH"
    r"|The error above occurred|Developer debug context|Hint:|Traceback|def forward\(|graph\(\))"
    r"| For more information about this error"
)
_MOST_LINES = 6
_ON_DATA = (
    "Python needs a value that is in a tensor, as an `if`, a loop or a size does, and a trace has "
    "no values"
)
_ON_DATA_ADVICE = "Choose with torch.where or torch.cond, and loop with torch.while_loop."
_ON_COUNT = "It has to know whether {}, for a size that depends on the data"
_ON_COUNT_ADVICE = (
    "If the answer is always the same, state it first, as in torch._check(y.shape[0] > 1). "
    "Otherwise choose with torch.cond, or keep the whole tensor and mask it with torch.where."
)


def _lines(error: BaseException | None) -> list[tuple[str, int]]:
    """Those outside PyTorch and Fuseline, outermost first."""
    while error is not None:
        frames = [(frame.f_code.co_filename, n) for frame, n in walk_tb(error.__traceback__)]
        frames += ((file, int(n)) for file, n in _NODE_LINE.findall(str(error)))
        own = [(file, n) for file, n in frames if not file.startswith(NOT_A_LINE)]
        library = _PATHS["stdlib"]
        if own := [x for x in own if x[0].startswith(_INSTALLED) or not x[0].startswith(library)]:
            return own
        error = error.__cause__ or error.__context__
    return []


def is_from_data(error: BaseException | None) -> bool:
    """Whether Python asked for a value that a trace does not have."""
    cause = error and error.__cause__
    return isinstance(error, GuardOnDataDependentSymNode) or bool(cause and is_from_data(cause))


def needs_a_bool(error: BaseException | None) -> bool:
    """Whether a comparison of sizes has come to where only Python's own bool will do."""
    names = isinstance(error, TypeError) and re.search("SymBool|BooleanAtom", str(error))
    return bool(names or (error and needs_a_bool(error.__cause__)))


def _size_condition(error: GuardOnDataDependentSymNode) -> str | None:
    """What was asked, if it is about the size of a tensor and not about a value in one."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    environment, symbols = frame.f_locals.get("self"), error.cond.free_symbols
    if not (symbols and symbols <= getattr(environment, "size_like", set())):
        return None
    names = iter("nmk" if len(symbols) <= 3 else ())
    return as_python(error.cond, {x: next(names, str(x)) for x in sorted(symbols, key=str)})


def _fault(error: BaseException) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        asked = _size_condition(error)
        return _ON_COUNT.format(asked) if asked else _ON_DATA
    lines = _APPENDIX.split(str(error))[0].strip().splitlines()
    return "\n".join(f"{type(error).__name__}: {chr(10).join(lines)}".splitlines()[:_MOST_LINES])


def place_of(error: BaseException) -> str:
    return "".join(f" at {Path(file).name}:{n}" for file, n in _lines(error)[-1:])


def in_one_line(error: BaseException) -> str:
    return f"the model fails{place_of(error)}: {_fault(error).splitlines()[0].rstrip('.')}"


def explained(what: str, error: BaseException) -> str:
    """With the innermost line and, if that is a library's, the user's line that led there."""
    lines = _lines(error)
    own = [x for x in lines if not x[0].startswith(_INSTALLED)]
    parts = [f"{what}. {_fault(error).rstrip('.')}."]
    for file, n in dict.fromkeys([*own[-1:], *lines[-1:]]):
        parts.append(f"  {file}:{n}: {linecache.getline(file, n).strip()}".rstrip(": "))
    if isinstance(error, GuardOnDataDependentSymNode):
        parts.append(_ON_COUNT_ADVICE if _size_condition(error) else _ON_DATA_ADVICE)
    return "\n".join(parts)
