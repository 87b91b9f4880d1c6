"""The bytes of a flat program. Equal contents are stored once, across methods and targets too."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64
_SAMPLES = 61


class Blobs:
    def __init__(self) -> None:
        self.all: list[memoryview] = []
        self._alike: dict[Any, list[int]] = defaultdict(list)

    def add_bytes(self, data: bytes) -> int:
        return self._add(np.frombuffer(data, np.uint8))

    def add_tensor(self, data: torch.Tensor) -> int:
        """Takes a copy, so that the program does not depend on the model afterwards."""
        memory = np.empty(data.nbytes + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        memory = memory[start : start + data.nbytes]
        if data.nbytes:
            torch.from_numpy(memory).view(data.dtype).view(data.shape).copy_(data)
        return self._add(memory)

    def _add(self, memory: np.ndarray[Any, Any]) -> int:
        alike = self._alike[memory.size, memory[:: memory.size // _SAMPLES | 1].tobytes()]
        for number in alike:
            if np.array_equal(self.all[number], memory):
                return number
        alike.append(len(self.all))
        self.all.append(memory.data)
        return alike[-1]
