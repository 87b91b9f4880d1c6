"""The steps of a method. docs/format.md says what each field means.

Their sizes and refs are the compiler's own objects until the assembler writes them as JSON.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Any, ClassVar

from fuseline.format.flat import Json

Size = Any  # an int, or an expression of the method's symbols


@dataclass(frozen=True)
class Ref:
    """A step's use of some memory. The compiler's subclass says which."""

    access: str


@dataclass(frozen=True)
class Kernel:
    """Generated source, and the hand-written file that it follows."""

    entry: str
    source: str
    header: str


@dataclass(kw_only=True)
class Step:
    kind: ClassVar[str]
    label: str = ""
    module: str = ""
    source: str = ""
    guard: Size = 1
    branch: int = 0
    notes: Json = field(default_factory=dict)

    @property
    def bodies(self) -> tuple[list["Step"], ...]:
        """The steps that are nested in it."""
        return ()

    def refs(self) -> Iterator[Ref]:
        """Its own, and not those of its bodies."""
        return _refs([x for name, x in vars(self).items() if name != "notes"])


def _refs(tree: Any) -> Iterator[Ref]:
    if isinstance(tree, Ref):
        yield tree
    elif isinstance(tree, list | Matrix | Tensor):
        for child in vars(tree).values() if is_dataclass(tree) else tree:
            yield from _refs(child)


@dataclass(frozen=True)
class LaunchSizes:
    grid: tuple[Size, ...]
    block: tuple[int, ...]
    scratch: int

    @staticmethod
    def of(grid: tuple[Size, ...], threads: int = 1, scratch: int = 0) -> "LaunchSizes":
        return LaunchSizes((*grid, 1, 1)[:3], (threads, 1, 1), scratch)


@dataclass(frozen=True)
class TensorMap:
    buffer: int
    columns: int
    rows: Size
    stride: Size
    box_rows: int


@dataclass(kw_only=True)
class KernelStep(Step):
    kind = "kernel"
    kernel: Kernel
    buffers: list[Ref]
    scalars: list[Size]
    grid: tuple[Size, ...]
    block: tuple[int, ...]
    scratch: int
    dependent: bool = False
    portable: LaunchSizes | None = None
    tensor_maps: tuple[TensorMap, ...] = ()


@dataclass
class Matrix:
    ref: Ref
    transposed: bool
    stride: Size
    batch_stride: Size


@dataclass(kw_only=True)
class GemmStep(Step):
    kind = "gemm"
    dtype: str
    batch: Size
    m: Size
    n: Size
    k: Size
    a: Matrix
    b: Matrix
    out: Matrix
    residual: Matrix | None
    bias: Ref | None
    activation: str


@dataclass(kw_only=True)
class ConvStep(Step):
    kind = "conv"
    dtype: str
    x: Ref
    w: Ref
    out: Ref
    residual: Ref | None
    bias: Ref | None
    activation: str
    x_shape: tuple[Size, ...]
    w_shape: tuple[Size, ...]
    out_shape: tuple[Size, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass
class Tensor:
    ref: Ref
    dtype: str
    shape: tuple[Size, ...]


@dataclass(kw_only=True)
class HostStep(Step):
    kind = "host"
    operator: str
    args: Any
    kwargs: Json
    inputs: list[Tensor]
    outputs: list[Tensor]
    held: list[tuple[int, int]]


@dataclass(kw_only=True)
class IfStep(Step):
    kind = "if"
    condition: Ref
    then: list[Step]
    otherwise: list[Step]

    @property
    def bodies(self) -> tuple[list[Step], ...]:
        return self.then, self.otherwise


@dataclass(kw_only=True)
class WhileStep(Step):
    kind = "while"
    test: list[Step]
    condition: Ref
    body: list[Step]

    @property
    def bodies(self) -> tuple[list[Step], ...]:
        return self.test, self.body


@dataclass(kw_only=True)
class RepeatStep(Step):
    kind = "repeat"
    count: Size
    counter: str
    body: list[Step]

    @property
    def bodies(self) -> tuple[list[Step], ...]:
        return (self.body,)


def json_bodies(step: Json) -> list[list[Json]]:
    """The lists of steps that are nested in a step of a header."""
    return [step[key] for key in ("then", "otherwise", "test", "body") if key in step]


def json_refs(tree: Any) -> Iterator[Json]:
    """Those within a part of a header."""
    if isinstance(tree, dict) and "space" in tree and "access" in tree:
        yield tree
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from json_refs(child)


def json_steps(steps: list[Json]) -> Iterator[Json]:
    """These steps of a header, each followed by those that are nested in it."""
    for step in steps:
        yield step
        for body in json_bodies(step):
            yield from json_steps(body)
