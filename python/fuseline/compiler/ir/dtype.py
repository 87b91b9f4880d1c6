"""Element types."""

from enum import Enum


class DType(Enum):
    """An element type. Its value is its name in PyTorch, NumPy and the file."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, name: str) -> None:
        self.itemsize = int("".join(filter(str.isdigit, name)) or 8) // 8
        self.is_float = "float" in name
        self.is_narrow_float = self.is_float and self.itemsize == 2

    def __str__(self) -> str:
        return self.value

    @property
    def compute(self) -> "DType":
        """The type that arithmetic uses: the 16-bit floats exist only in memory."""
        return DType.FLOAT32 if self.is_narrow_float else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return float("-inf"), float("inf")
        if self is DType.BOOL:
            return False, True
        count = 1 << 8 * self.itemsize
        return (0, count - 1) if self is DType.UINT8 else (-count // 2, count // 2 - 1)
