"""The language model behind a module's `generate`, which grows with the calls that it gets."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from fuseline import llm
from fuseline.dropin.calls import UnsupportedCallError
from fuseline.errors import FuselineError

_POSITIONS = "max_target_positions", "max_position_embeddings"


class Capacity(NamedTuple):
    batch: int
    length: int
    beams: int

    def holds(self, other: "Capacity") -> bool:
        return all(x >= y for x, y in zip(self, other, strict=True))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class LanguageModels:
    """It keeps one. A cache for the module's bounds could take many times the weights' memory."""

    def __init__(self, first_length: int) -> None:
        self.turn = threading.RLock()  # held for a whole generation
        self._capacity = Capacity(1, max(first_length, 2), 1)
        self._lm: llm.LanguageModel | None = None
        self._refusals: dict[Capacity, str] = {}

    def clear(self) -> None:
        self._lm, self._refusals = None, {}

    def find(self, need: Capacity) -> llm.LanguageModel | None:
        return self._lm if self._capacity.holds(need) else None

    def _grown(self, module: Any, need: Capacity) -> Capacity:
        from fuseline.llm.generation_config import default_beams

        batch, length, beams = self._capacity
        length = length if need.length <= length else _power_of_two(need.length)
        config = module.config.get_text_config(decoder=True)
        positions = next(filter(None, (getattr(config, x, None) for x in _POSITIONS)), 0)
        return Capacity(
            max(batch, _power_of_two(need.batch)),
            min(length, positions) if need.length <= positions else length,
            max(beams, need.beams, default_beams(module)),
        )

    def compile(
        self,
        module: nn.Module,
        model: Callable[[], nn.Module],
        need: Capacity,
        options: Mapping[str, Any],
    ) -> llm.LanguageModel:
        """`model` makes a plain copy of the module."""
        for name in filter(options.get, ("keep_float32", "steps", "options")):
            raise UnsupportedCallError(f"a program that generates does not take the option {name}")
        capacity = self._grown(module, need)
        if capacity not in self._refusals:
            self._lm = None  # so that two are never in memory
            own: dict[str, Any] = {name: options.get(name) for name in ("dtype", "quantize")}
            own["calibrate"] = options.get("calibrate", True)
            batch, length, beams = capacity
            try:
                lm = llm.compile(model(), length, batch, options["device"], max_beams=beams, **own)
            except FuselineError as error:
                self._refusals[capacity] = str(error).rstrip(".")
            else:
                self._lm, self._capacity = lm, capacity
                return lm
        raise UnsupportedCallError(self._refusals[capacity])
