"""A short trial of a language model against transformers' own logits.

It has two parts. In PyTorch, the model is run as a program would run it, which shows a misreading
of its positions or its layers, with no device and however it is to be quantised. On a device, the
program itself is run.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fuseline.errors import FuselineError
from fuseline.llm import encoders
from fuseline.llm.adapters import adapted, attending_with
from fuseline.llm.encoders import Inputs
from fuseline.llm.generation_config import describe_source
from fuseline.llm.limits import text_config
from fuseline.llm.pictures import Pictures
from fuseline.llm.reference_step import LATER, ReferenceStep
from fuseline.llm.step import OWN_LAYERS, Reading, layers_of, replacing, takes
from fuseline.runtime.language_model import LanguageModel
from fuseline.runtime.model_inputs import TOKEN_TYPES

_TOKENS = 9  # With those that are added, a number that no model has for anything else.
_DECODE_STEPS = 3
# Relative errors of a product: what the order of a float32 sum can do, and what quantisation does.
_LEAST_NOISE = 1e-5
_QUANTIZATION_NOISE = {None: 0, "int8": 0.007, "fp8": 0.04, "int4": 0.09}
_ROUNDED_ROWS = 1e-4  # of the CPU, which multiplies integer codes by 16-bit integers
# How many times the effect of that noise is allowed. In PyTorch, both runs round nearly alike.
_READING_MARGIN, _PROGRAM_MARGIN = 2, 4
_MASKED = 1e4  # A logit this large is a mask, or has overflowed.
_JOINED = (
    "one softmax runs over its own tokens and its source together, and our caches serve "
    "self-attention and cross-attention apart."
)


def _rounding_noise(dtype: torch.dtype, device: torch.device) -> float:
    """The relative error of PyTorch's products, which also depends on settings such as TF32."""
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), device="cpu").double()
    rounded = x.to(dtype).to(device)
    return float(((rounded @ rounded).cpu() - x @ x).norm() / (x @ x).norm())


def _has_matrix(module: nn.Module) -> bool:
    if isinstance(module, parametrize.ParametrizationList):
        return False
    own = module.parameters(recurse=False)
    return parametrize.is_parametrized(module) or any(weight.ndim > 1 for weight in own)


@contextmanager
def _disturbed(model: nn.Module, noise: float) -> Iterator[None]:
    """Adds a relative error to the result of each module that has a matrix of weights."""
    generator = torch.Generator().manual_seed(0)

    def disturb(_module: nn.Module, _args: Any, result: Any) -> Any:
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        size = result.float().square().mean(-1, keepdim=True).sqrt()
        error = torch.randn(result.shape, generator=generator, device="cpu").to(size.device)
        return (result + noise * size * error).to(result.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if _has_matrix(module):
                hooks.enter_context(module.register_forward_hook(disturb))
        yield


class _Softmaxes(TorchFunctionMode):
    """Notes the last two sizes of each, which in attention count the queries and the keys."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes = set[tuple[int, ...]]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == "softmax":
            self.shapes.add(tuple(result.shape[-2:]))
        return result


class _ReachedError(Exception):
    """Ends a run at the first layer, and has that layer's tensors."""


def takes_embeddings(model: Any, ids: Tensor) -> bool:
    """Whether `inputs_embeds` does no more than stand in for its table's rows."""

    def stop(_layer: nn.Module, *given: Any) -> None:
        raise _ReachedError(*(x for x in tree_leaves(given) if isinstance(x, Tensor)))

    def first_inputs(**inputs: Tensor) -> tuple[Tensor, ...]:
        with suppress(Exception):
            try:
                model(**inputs, **numbered, use_cache=False)
            except _ReachedError as reached:
                return reached.args
        return ()

    if model.config.is_encoder_decoder or not (layers := layers_of(model)):
        return False
    table, positions = model.get_input_embeddings(), torch.arange(ids.shape[1], device=ids.device)
    numbered = {"position_ids": positions[None]} if takes(model, "position_ids") else {}
    with torch.no_grad(), layers[0].register_forward_pre_hook(stop, with_kwargs=True):
        theirs = first_inputs(inputs_embeds=(embeddings := table(ids)))
        with table.register_forward_hook(lambda *_: embeddings):
            ours = first_inputs(input_ids=torch.zeros_like(ids))
    return 0 < len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


class Trial:
    """Each run in PyTorch is one pass over the weights, where they are. There are a few."""

    def __init__(
        self,
        model: Any,
        max_length: int,
        source: Inputs | None = None,
        preprocess: Callable[..., Any] | None = None,
        pictures: Pictures | None = None,
    ) -> None:
        self._model, self._max_length, self._pictures = model, max_length, pictures
        self._source, self._preprocess, self._encoded = source, preprocess, None
        ids = encoders.some_tokens(model, text_config(model).vocab_size, min(_TOKENS, max_length))
        if pictures:
            ids = ids.where(ids != pictures.token, pictures.token - 1)
            inside = ids.new_full((1, len(pictures.features)), pictures.token)
            ids = torch.cat([ids[:, :1], inside, ids[:, 1 : _DECODE_STEPS + 2]], 1)
        if source:  # or `generate` would put it before them
            ids[:, 0] = describe_source(model)["prompt"][0]
        self.ids = ids
        self._expected = self._run_whole()
        self._own_noise = max(_LEAST_NOISE, _rounding_noise(model.dtype, ids.device))

    @property
    def encoded(self) -> tuple[type, int] | None:
        """The class and the width of the encoder's result."""
        return self._encoded and (type(self._encoded), self._encoded[0].shape[2])

    def read(self) -> tuple[Reading, str | None]:
        """The way to run it that gives its logits, or else the plainest and what is wrong."""
        reading = Reading(self._max_length, renumbers=True)
        step = self._step(reading)
        try:
            error = self._error_of(step)
        except FuselineError:
            if not step.has_counted:
                raise
            error = "it fails"
        if not step.has_counted or error:
            reading = replace(reading, renumbers=False)
            error = error and self._error_of(self._step(reading))
        return reading, error and f"{self._cause()}. Token by token, {error}."

    def read_pictures(self, text: Reading) -> Reading:
        assert self._pictures is not None
        plain = replace(
            text, parts=self._pictures.features.shape[1], grids=bool(self._pictures.merge)
        )
        for reading in (plain, replace(plain, blocks=True)):
            if not (error := self._error_of(self._step(reading))):
                return reading
        raise FuselineError(
            f"a picture does more to it than give embeddings for tokens. With those alone, {error}."
        )

    def _step(self, reading: Reading) -> ReferenceStep:
        ids = torch.cat([self.ids, self.ids[:, :1].repeat(1, LATER)], 1)
        if self._pictures:
            inside = ids == self._pictures.token
            ids = ids.where(~inside, -inside.cumsum(1))
        return ReferenceStep(reading, ids, self._pictures)

    def _error_of(self, step: ReferenceStep) -> str | None:
        try:
            with torch.no_grad(), adapted(self._model, step.reading):
                logits = step.logits(self._model, self._encoded).flip(0)[:-LATER].float().cpu()
        except FuselineError:
            raise
        except Exception as error:
            cause = f"it fails with our cache. {type(error).__name__}: {error}"
            if self._joins_source():
                raise FuselineError(_JOINED) from error
            is_own = not step.layers and not self._model._can_set_attn_implementation()
            raise FuselineError(OWN_LAYERS if is_own else cause) from error
        return self._excess(logits, self._own_noise, _READING_MARGIN)

    def _joins_source(self) -> bool:
        if not self._encoded:
            return False
        tokens = self.ids.shape[1]
        with _Softmaxes() as softmaxes:
            self._run_whole()
        return (tokens, tokens + self._encoded[0].shape[1]) in softmaxes.shapes

    def _cause(self) -> str:
        positions = torch.arange(self.ids.shape[1], device=self.ids.device)[None]
        if takes(self._model, "position_ids") and self._excess(
            self._run_whole(position_ids=positions), self._own_noise, _READING_MARGIN
        ):
            return "it numbers its positions in a way of its own, not from 0"
        return (
            "a token depends on its place in more ways than by its position and causal "
            "attention, so our cache does not hold all that it needs"
        )

    def check_program(
        self, lm: LanguageModel, dtype: torch.dtype | None, quantize: str | None
    ) -> None:
        """A prefill and a few decode steps, which leave the cache empty."""
        length, given = (
            self.ids.shape[1],
            self._source or (self._pictures and self._pictures.inputs),
        )
        if length > self._max_length:
            return

        def after(ids: Tensor) -> Any:
            types = {"token_type_ids": ids == self._pictures.token} if self._pictures else {}
            return lm._logits(ids.cpu(), inputs=(given.tensors if given else {}) | types)

        ends = range(max(length - _DECODE_STEPS, 1), length + 1)
        logits = torch.cat([after(self.ids[:, :end]) for end in ends])
        lm.reset()
        rounding = torch.finfo(dtype).eps / 2 if dtype and dtype != self._model.dtype else 0
        has_integers = any(x.startswith("int") for x in lm.report.weight_formats)
        noise = max(self._own_noise, rounding, _ROUNDED_ROWS if has_integers else 0)
        noise += _QUANTIZATION_NOISE[quantize]
        if error := self._excess(logits, noise, _PROGRAM_MARGIN):
            raise FuselineError(
                f"compiled for {lm.report.device}, {error}.\nIts values may overflow or be lost in "
                "rounding: try a wider dtype, and no quantize."
            )

    def _inputs(self, stack: ExitStack) -> dict[str, Any]:
        model, ids, mask = self._model, self.ids, torch.ones_like(self.ids)
        if self._source:
            given = encoders.prepared(self._preprocess, model, self._source.tensors)
            encoded = encoders.encode(model, given)
            self._encoded = self._encoded or encoded
            return {"decoder_input_ids": ids, "encoder_outputs": encoded}
        inputs = {"input_ids": ids, "attention_mask": mask}
        if pictures := self._pictures:
            for part in [x for x in model.modules() if hasattr(x, "get_image_features")]:
                seen = replacing(part, "get_image_features", lambda *_, **__: pictures.seen)
                stack.enter_context(seen)
            for part in [x for x in model.modules() if hasattr(x, "rope_deltas")]:
                stack.enter_context(replacing(part, "rope_deltas", None))  # which it would keep
            inputs |= {x: (ids == pictures.token).long() for x in TOKEN_TYPES if takes(model, x)}
            inputs |= pictures.inputs.tensors
        return inputs

    def _run_whole(self, **more: Tensor) -> Tensor:
        """Logits [token, vocabulary].

        Only eager attention applies a soft cap. In some models it needs a mask to be causal.
        """
        try:
            with torch.no_grad(), ExitStack() as stack:
                inputs = self._inputs(stack)
                stack.enter_context(attending_with(self._model, "eager"))
                result = self._model(**inputs, **more, use_cache=False)
        except Exception as error:
            raise FuselineError(
                f"it fails on {self.ids.numel()} tokens in PyTorch, so a program cannot be checked "
                f"against it. {type(error).__name__}: {error}"
            ) from error
        logits: Tensor = result.logits[0].float().cpu()
        return logits

    def _errors(self, logits: Tensor) -> Tensor:
        """For each of the last tokens, the RMS error as a share of the spread of its logits."""
        expected = self._expected[-len(logits) :]
        usable = expected.abs() < _MASKED

        def spread(x: Tensor) -> Tensor:
            mean = x.where(usable, 0).sum(1, keepdim=True) / usable.sum(1, keepdim=True)
            norm: Tensor = (x - mean).where(usable, 0).norm(dim=1)
            return norm

        return spread(logits - expected) / spread(expected).clamp(min=_LEAST_NOISE)

    def _excess(self, logits: Tensor, noise: float, margin: float) -> str | None:
        """How far the logits are off, if that is more than such noise in each layer explains."""
        error, allowed = float(self._errors(logits).mean()), margin * noise
        if error <= allowed:
            return None
        if not math.isfinite(error):
            return "its logits are not finite, where transformers' are"
        with _disturbed(self._model, noise):
            effect = self._errors(self._run_whole()).nan_to_num(math.inf).max()
        allowed = max(allowed, margin * float(effect))
        if error <= allowed:
            return None
        return f"its logits are {error:.2%} off transformers', and rounding explains {allowed:.2%}"
