"""From what a tokenizer or a processor gives, to the prompts and the inputs of the runtime."""

import contextvars
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.batch import Batch, Rows, in_kind, is_tensor
from fuseline.runtime.request import as_json, distinct_pad_token

Arrays = dict[str, NDArray[Any]]
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_NAMES = (
    "input_ids",
    "attention_mask",
    "decoder_input_ids",
    "decoder_attention_mask",
    *TOKEN_TYPES,
)

_PADDED_START = (
    "decoder_input_ids has padding, which transformers would count among the positions.\n"
    "Pass rows of one length, or one row at a time."
)
# transformers puts a processor of one of these classes in the place of the setting.
_PROCESSORS = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", 1),
    "NoRepeatNGramLogitsProcessor": ("no_repeat_ngram_size", 0),
    "MinLengthLogitsProcessor": ("min_length", 0),
    "MinNewTokensLengthLogitsProcessor": ("min_new_tokens", 0),
    "ForcedBOSTokenLogitsProcessor": ("forced_bos_token_id", []),
    "ForcedEOSTokenLogitsProcessor": ("forced_eos_token_id", []),
    "SuppressTokensLogitsProcessor": ("suppress_tokens", []),
    "SuppressTokensAtBeginLogitsProcessor": ("begin_suppress_tokens", []),
}


def _array(name: str, value: Any, dtype: str | None) -> NDArray[Any]:
    try:
        if is_tensor(value):
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        array = np.asarray(value)
        if dtype and dtype.startswith("int") and array.dtype.kind not in "iub":
            raise TypeError(f"it is {array.dtype}, and must be integers")
        if dtype == "float32" and array.dtype.kind in "iub":
            raise TypeError(f"it is {array.dtype}, and must be floats, as a processor makes them")
        return np.ascontiguousarray(array, dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FuselineError(f"{name} cannot be read: {error}.") from None


def _as_here(function: Callable[..., None]) -> Callable[..., None]:
    """For the scheduler's thread: with this one's context variables, and PyTorch's modes."""
    if torch := sys.modules.get("torch"):
        function = (
            torch.enable_grad()(function) if torch.is_grad_enabled() else torch.no_grad()(function)
        )
        function = torch.inference_mode(torch.is_inference_mode_enabled())(function)
    return partial(contextvars.copy_context().run, function)


class ModelInputs:
    """Those of one call. What is no input stays in `settings`."""

    batch: Batch  # of the decoder

    def __init__(
        self, variant: Json, first: Any, given: Mapping[str, Any], eos: Any = None
    ) -> None:
        self._generation: Json = variant["generation"]
        methods = {x["name"]: x["inputs"][:-1] for x in variant["methods"]}
        ports = (x for name in ("encode", "picture", "embed") for x in methods.get(name, ()))
        types = {x["name"]: x["dtype"] for x in ports} | {"image_grid_thw": "int64"}
        main = methods["encode"][0]["name"] if "encode" in methods else "input_ids"
        leading = first if isinstance(first, Mapping) else {main: first}
        named = {name: x for name, x in leading.items() if x is not None}
        if twice := [name for name in named if given.get(name) is not None]:
            raise FuselineError(f"{twice[0]} is given twice.")
        named = {**given, **named}

        def is_input(name: str) -> bool:
            is_known = name in _NAMES or name in types or name in leading
            return is_known or name.startswith("pixel_") or getattr(named[name], "ndim", 0) > 1

        self.settings = {name: x for name, x in named.items() if not is_input(name)}
        inputs = {name: x for name, x in named.items() if is_input(name) and x is not None}
        if not inputs.keys() & {main, "inputs_embeds"}:
            raise FuselineError(f"The model needs {main}.")
        self._like = inputs.get(main, inputs.get("inputs_embeds"))
        self._ends = self._generation["end_tokens"] if eos is None else as_json(eos)
        keeps_end = self._generation.get("source", {}).get("keeps_end")
        self._keeps_end = keeps_end if eos is None else isinstance(self._ends, list)
        self._is_embedded = False
        self._own_start = inputs.pop("decoder_input_ids", None) if "encode" in methods else None
        self._read_source(inputs) if "encode" in methods else self._read_prompts(inputs)
        self.arrays: Arrays = {name: _array(name, x, types.get(name)) for name, x in inputs.items()}

    def _read_source(self, inputs: dict[str, Any]) -> None:
        mask = inputs.pop("decoder_attention_mask", None)
        if "input_ids" in inputs:
            source = Batch(inputs["input_ids"], inputs.get("attention_mask"))
            inputs |= {"input_ids": source.ids, "attention_mask": source.kept}
        if self._own_start is None:
            return
        self.batch = Batch(self._own_start, mask)
        if (self.batch.kept[:, 1:] > self.batch.kept[:, :-1]).any():
            raise FuselineError(_PADDED_START)

    def add_start_token(self) -> None:
        """Where transformers does, the start token goes before `decoder_input_ids` that lack it."""
        if self._own_start is None:
            return
        if not self.batch.kept.all():
            raise FuselineError(_PADDED_START)
        source = self._generation["source"]
        ids, start = self.batch.ids, source["prompt"][0]
        if source.get("needs_start") and (ids[:, :1] != start).all():
            self.batch = Batch(np.insert(ids, 0, start, 1), None)

    def _read_prompts(self, inputs: dict[str, Any]) -> None:
        if "inputs_embeds" in inputs and "input_ids" not in inputs:
            shape = np.shape(inputs["inputs_embeds"])
            if len(shape) != 3:
                raise FuselineError("inputs_embeds must be [batch, length, size].")
            self.batch = Batch(np.full(shape[:2], -1), inputs.get("attention_mask"))
            self.batch.prompts, self._is_embedded = [], True
            inputs["attention_mask"] = self.batch.kept
            return
        pad = distinct_pad_token(self._generation, self._ends, self.settings)
        self.batch = Batch(inputs.pop("input_ids"), inputs.pop("attention_mask", None), pad)
        pictures = self._generation.get("pictures", {})
        is_typed = pictures.get("blocks") or pictures.get("merge")
        if is_typed and "pixel_values" in inputs and inputs.keys().isdisjoint(TOKEN_TYPES):
            raise FuselineError(
                "pixel_values need their token_type_ids, as the processor has them."
            )
        if pictures or "no_pictures" in self._generation:
            for name in (x for x in TOKEN_TYPES if x in inputs):
                marked = np.atleast_2d(_array(name, inputs.pop(name), None)) != 0
                is_picture = self.batch.ids == pictures.get("token")
                if pictures and not np.array_equal(marked, is_picture):
                    raise FuselineError(f"{name} must be 1 for a picture's tokens, and else 0.")

    @property
    def _is_speech(self) -> bool:
        return "languages" in self._generation.get("source", ())

    def begin(self, decoder_prompts: Callable[[Arrays, str], Rows]) -> None:
        """An encoder-decoder that was given no start of its reply takes its own.

        The runtime makes that again, once it has detected any language.
        """
        if "source" in self._generation and self._own_start is None:
            settings = {
                name: as_json(x) for name, x in self.settings.items() if name != "max_length"
            }
            self.batch = Batch(decoder_prompts(self.arrays, json.dumps(settings)), None)
            self.batch.prompts = []

    @property
    def _shown(self) -> NDArray[np.int64]:
        return self.batch.ids[:, :0] if self._is_embedded else self.batch.ids

    def in_kind(self, result: NDArray[Any]) -> Any:
        return in_kind(np.ascontiguousarray(result), self._like)

    def sequences(self, new: NDArray[np.int64]) -> Any:
        """As transformers returns them. Speech has no prompt, and an end only from a list."""
        if not self._is_speech:
            return self.in_kind(np.hstack([self._shown, new]))
        ends = np.isin(new, self._ends)
        given = as_json(self.settings.get("pad_token_id"))
        pad = given if isinstance(given, int) else self._generation["pad_token"]
        dropped = ends.cumsum(1) > 0
        if self._keeps_end:
            dropped &= (ends.cumsum(1) > ends) | (new == pad)
        return self.in_kind(np.where(dropped, pad, new)[:, : (~dropped).sum(1).max()])

    def processor(self, given: Any) -> Callable[[Rows, Rows, bytearray], None] | None:
        """`given` is one of transformers' logits processors, or a list of them."""
        processors = [*given] if isinstance(given, Iterable) else [] if given is None else [given]
        if not all(map(callable, processors)):
            raise FuselineError("logits_processor must be a list of functions (ids, scores).")
        settings = self._generation.get("config", {}) | self.settings
        for kind in _PROCESSORS.keys() & {type(x).__name__ for x in processors}:
            name, off = _PROCESSORS[kind]
            if as_json(settings.get(name)) not in (None, off):
                raise FuselineError(
                    f"logits_processor has a {kind}, and {name} is on too.\nPass {name}=None."
                )

        def process(starts: Rows, replies: Rows, data: bytearray) -> None:
            own = np.frombuffer(data, np.float32).reshape(len(replies), -1)
            shown = np.array(starts, np.int64) if self._is_speech else self._shown
            prompts = shown.repeat(len(replies) // len(shown), 0)
            ids, scores = np.hstack([prompts, np.array(replies, np.int64)]), own
            if torch := sys.modules.get("torch"):
                device = getattr(self._like, "device", "cpu")
                ids, scores = (torch.from_numpy(x).to(device) for x in (ids, scores))
            for each in processors:
                scores = each(ids, scores)
            if np.shape(scores) != own.shape:
                raise FuselineError(f"a logits_processor must return scores of {list(own.shape)}.")
            own[:] = _array("a logits_processor's result", scores, "float32")

        return _as_here(process) if processors else None
