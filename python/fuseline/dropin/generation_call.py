"""A call of `generate`, as transformers prepares it, and its token loop on a language model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria

from fuseline.dropin.calls import UnsupportedCallError
from fuseline.dropin.generation_settings import Frame, settings_for, token_ids
from fuseline.dropin.language_models import Capacity
from fuseline.runtime.language_model import LanguageModel

# Arguments of `forward` that leave the tokens as they are.
_BYSTANDERS = "use_cache", "logits_to_keep", "output_attentions", "output_hidden_states"


def model_inputs(given: dict[str, Any]) -> dict[str, Tensor]:
    inputs = {name: x for name, x in given.items() if x is not None and name not in _BYSTANDERS}
    for name, x in inputs.items():
        if not isinstance(x, Tensor) or name.endswith("position_ids"):
            raise UnsupportedCallError(f"a program that generates cannot take {name}")
    return inputs


@dataclass
class GenerationCall:
    """The arguments of transformers' own token loop."""

    ids: Tensor  # of the decoder
    processors: Any
    criteria: Any
    config: Any
    inputs: dict[str, Tensor]
    has_encoder: bool

    def __post_init__(self) -> None:
        self._check_config()
        kinds = [type(x) for x in self.criteria]
        own = [
            self.criteria[kinds.index(x)]
            for x in (MaxLengthCriteria, EosTokenCriteria)
            if x in kinds
        ]
        self._on_host = [x for x in self.criteria if x not in own]
        self._max_length: int = own[0].max_length
        self._ends = own[1].eos_token_id if own[1:] else []
        self._count = max(self._max_length - self.ids.shape[1], 1)
        if self._on_host and self.config.num_beams > 1:
            name = type(self._on_host[0]).__name__
            raise UnsupportedCallError(f"a program's beam search cannot stop by a {name}")
        self._read_prompts()

    def _check_config(self) -> None:
        config, searches = self.config, self.config.num_beams > 1
        causes = {
            "return_dict_in_generate is on, and a program returns no cache, scores or "
            "attentions": config.return_dict_in_generate,
            "a program's beam search cannot sample": searches and config.do_sample,
            "a program's beam search returns one sequence": searches
            and config.num_return_sequences > 1,
            "guidance_scale runs the model twice": config.guidance_scale not in (None, 1),
            "a program has no quantized cache": config.cache_implementation == "quantized",
        }
        for cause in (cause for cause, holds in causes.items() if holds):
            raise UnsupportedCallError(cause)

    def _read_prompts(self) -> None:
        """Every mask is given, so that the language model infers none."""
        inputs, prefix = self.inputs, "decoder_" if self.has_encoder else ""
        if self.ids.shape[1]:
            inputs[f"{prefix}input_ids"] = self.ids
        if "input_ids" in inputs:
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        mask = inputs.get(f"{prefix}attention_mask")
        if mask is not None and self.has_encoder and not mask.all():
            raise UnsupportedCallError("decoder_input_ids has padding, which a program would skip")
        self._has_gaps = mask is not None and bool((mask.long().diff() < 0).any())
        self._padding = [0] * len(self.ids)
        if mask is not None and self.ids.shape[1]:
            self._padding = (mask == 0).sum(-1).tolist()
        if mask is not None and not mask[..., -1:].all():
            raise UnsupportedCallError(
                "a prompt is padded on the right, which a program would skip"
            )

    @property
    def need(self) -> Capacity:
        given = self.inputs.get("input_ids", self.inputs.get("inputs_embeds"))
        width = 0 if given is None else given.shape[1]
        prompt = self.ids.shape[1] if self.has_encoder else width
        return Capacity(len(self.ids), max(width, prompt + self._count), self.config.num_beams)

    @property
    def _shortest(self) -> int:
        mask = self.inputs.get("attention_mask")
        return self.need.length - self._count if mask is None else int(mask.sum(-1).min())

    def start(self, lm: LanguageModel) -> Iterator[Any]:
        """Nothing of the checkpoint's settings is left on: transformers has merged them."""
        generation = lm._generation
        source = generation.get("source", {})
        if source.get("needs_start") and (self.ids[:, 0] != source["prompt"][0]).all():
            raise UnsupportedCallError("the reply does not begin with the model's own start token")
        if self._shortest <= generation.get("switch", -1) < self.need.length - 1:
            raise UnsupportedCallError(
                "the call may span the rotary embedding's switch, which a program crosses by row"
            )
        vocabulary = generation["vocabulary"]
        ends = token_ids(self._ends, vocabulary)
        prompts = self.ids.shape[1], self._max_length, self._padding, self._has_gaps
        frame = Frame(*prompts, ends, vocabulary)
        settings = dict.fromkeys(generation["config"])
        settings |= settings_for(self.processors, self.config, frame)
        pad, own_ends = self.config._pad_token_tensor, self.config._eos_token_tensor
        if self.config.num_beams > 1 and own_ends is not None and not pad:
            pad = token_ids(own_ends[:1], vocabulary) or pad  # whatever the criteria end on
        settings |= {"eos_token_id": ends, "pad_token_id": pad}
        return lm.stream(self.inputs, self._count, **settings)

    def finish(self, steps: Iterator[Any], streamer: Any) -> Tensor:
        """The prompts with their replies."""
        ids = self.ids
        if streamer is None and not self._on_host:
            new = torch.tensor([*steps], device=ids.device).view(-1, len(ids))
            return torch.cat([ids, new.T], 1)
        pads = any(hasattr(x, "eos_token_id") for x in self.criteria)
        ended = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        if streamer is not None:
            streamer.put(ids.cpu())
        for step in steps:
            tokens = torch.tensor(step, device=ids.device).view(-1)
            if pads:
                tokens = torch.where(ended, self.config._pad_token_tensor, tokens)
            ids = torch.cat([ids, tokens[:, None]], 1)
            ended |= self.criteria(ids, None)
            if streamer is not None:
                streamer.put(tokens.cpu())
            if ended.all():
                break
        if streamer is not None:
            streamer.end()
        return ids
