"""What the CPU's templates have in common."""

from typing import NamedTuple

from fuseline.compiler.ir.index import Index


class Launch(NamedTuple):
    template: str
    arguments: tuple[int, ...]  # after the struct of hooks
    tasks: Index
    scratch: int  # bytes, for each thread
