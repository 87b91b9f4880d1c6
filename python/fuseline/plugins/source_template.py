"""A plugin's source as a template: it reads dense operands, and stores through the epilogue."""

import re
from dataclasses import dataclass, replace

from fuseline.compiler.backends import syntax
from fuseline.compiler.backends.arguments import Arguments
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.sources import named
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.backends.target import SelfWriting, Target, kernel_step
from fuseline.compiler.fusion.group import RESULT, Group
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Symbolic
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.memory.storage import Storage
from fuseline.compiler.ops.views import reshape
from fuseline.errors import FuselineError
from fuseline.format.steps import Step
from fuseline.plugins.launch import Launch
from fuseline.plugins.validation import RESERVED

_INCLUDE = re.compile(r"^\s*#\s*include\b.*\n?", re.MULTILINE)
_MOST_THREADS = 1024


@dataclass(frozen=True, eq=False)
class Plugged(SelfWriting):
    launch: Launch
    names: tuple[str, ...]  # of its inputs, as its source knows them

    @property
    def operand_names(self) -> tuple[str, ...]:
        return tuple(f"input{n}" for n in range(len(self.names)))

    def write_step(self, target: Target, group: Group, storage: Storage) -> Step:
        launch, root = self.launch, group.root
        hooks = Hooks(group, Arguments(storage), target.dialect)
        lines, real = [], DType.FLOAT64 if root.dtype is DType.FLOAT64 else DType.FLOAT32
        for operand, name in zip(self.operand_names, self.names, strict=True):
            hooks.address(operand, operand, "")
            lines.append(f"{hooks.address_type(operand)} const {name} = out.{operand}();")
        for name, value in launch.parameters.items():
            if isinstance(value, Symbolic):
                with hooks.method(f"int64_t size_{name}", {}):
                    hooks.out.line(f"return {hooks.out.index(value).code};")
                lines.append(f"const int64_t {name} = out.size_{name}();")
            else:
                kind = {bool: DType.BOOL, int: DType.INT64, float: real}[type(value)]
                lines.append(
                    f"constexpr {c_type(kind)} {name} = {syntax.literal(value, kind).code};"
                )
        with hooks.method("void store", {"at": root.size}, f"{c_type(root.dtype.compute)} x") as (
            at,
        ):
            hooks.out.hooks[RESULT] = "x"
            hooks.out.emit(hooks.epilogue(ix.unflatten(at, root.shape)))

        frame = target.frame(hooks, (*launch.grid, 1, 1)[:3], launch.threads)
        includes = "".join(x.strip() + "\n" for x in _INCLUDE.findall(launch.header))
        declarations = _INCLUDE.sub("", launch.header)

        def source(name: str) -> str:
            body = [f"using namespace {name}_own;", "{", *lines, f"\n{launch.source}\n", "}"]
            own = f"namespace {name}_own {{\n{declarations}\n}}\n\n"
            return includes + own + frame.source(name, body)

        return kernel_step(named(group, source, frame.header), hooks.out.arguments, frame.sizes)


def plug(value: Value, launch: Launch, names: list[str], target: Target) -> Value:
    sizes = isinstance(launch.grid, tuple | list) and all(
        isinstance(x, int | Symbolic) and ix.upper(x) >= 0 for x in launch.grid
    )
    if not sizes or not 1 <= len(launch.grid) <= 3:
        raise FuselineError(f"The grid must be a tuple of one to three sizes, not {launch.grid!r}.")
    if not isinstance(launch.threads, int) or not 1 <= launch.threads <= _MOST_THREADS:
        raise FuselineError(
            f"A block has from 1 to {_MOST_THREADS} threads, not {launch.threads!r}."
        )
    for name, x in launch.parameters.items():
        if name in (*RESERVED, *names):
            raise FuselineError(f"A parameter cannot be named '{name}', which the source has.")
        if not name.isidentifier() or not (
            type(x) in (bool, int, float) or isinstance(x, Symbolic)
        ):
            raise FuselineError(
                f"The parameter '{name}' must be an int, a size, a float or a bool."
            )
    rows = (reshape(x, [1, x.size]) for x in value.inputs)
    operands = tuple(target.layouts.ensure(x, Operand.is_dense) for x in rows)
    return replace(value, op=Plugged(launch, tuple(names[: len(operands)])), inputs=operands)
