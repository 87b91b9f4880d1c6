"""From a transformers model to a flat program that generates."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from fuseline.compiler.backends.target import Target
from fuseline.compiler.frontend.capture import ExportedModel
from fuseline.compiler.frontend.export import as_module
from fuseline.compiler.frontend.parameters import Parameters, named_tensors
from fuseline.compiler.frontend.torch_patches import compile_turn
from fuseline.compiler.ir.module import Module
from fuseline.compiler.ops.weight_formats import FORMATS
from fuseline.compiler.pipeline import Settings, compile_model
from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.native.device import Device
from fuseline.plugins.extensions import Plugins
from fuseline.progress import stage
from fuseline.runtime.language_model import DEFAULT_LENGTH, LanguageModel

try:
    import transformers
    from packaging.version import Version
except ImportError as error:
    raise FuselineError(
        'compiling a language model needs transformers: pip install ".[llm]".'
    ) from error

from fuseline.compiler.ops.linear_attention import kept_every
from fuseline.llm.calibration import calibrate
from fuseline.llm.export import STEP_ROWS, Sizes, most_tokens
from fuseline.llm.generation_config import default_beams
from fuseline.llm.limits import blaming, check_model, text_config
from fuseline.llm.options import Options
from fuseline.llm.pretrained import load_pretrained
from fuseline.llm.role import Role
from fuseline.llm.tokenizer import given_text, own_text

# In earlier versions some models count positions by themselves, which shows only in a long text.
OLDEST_TRANSFORMERS = "5.17"
_SOURCE_LENGTH = 1024  # by default, where positions have no end. Their bias takes its square.
_PADDING = 50  # Models of one tokenizer pad their vocabularies by less than one part in so many.


def _check_version() -> None:
    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise FuselineError(
            f"compiling a language model needs transformers {OLDEST_TRANSFORMERS} or later, not "
            f'{transformers.__version__}: pip install "transformers>={OLDEST_TRANSFORMERS}".'
        )


def _within_positions(model: Any, max_length: int) -> int:
    """A table of positions has an end. The default length gives way to it."""
    config, is_default = text_config(model), max_length == DEFAULT_LENGTH
    names = "max_target_positions", "max_position_embeddings"
    table: int | None = next(filter(None, (getattr(config, x, None) for x in names)), None)
    if table is None and is_default and model.config.is_encoder_decoder:
        return _SOURCE_LENGTH
    if table is None or getattr(config, "rope_parameters", None) or max_length <= table:
        return max_length
    if not is_default:
        raise FuselineError(
            f"it has embeddings for {table} positions, so max_length is at most that."
        )
    return table


def _check_vocabularies(own: int, draft: int) -> None:
    if abs(own - draft) > own // _PADDING:
        raise FuselineError(
            f"the draft has {draft} tokens and the model {own}, so their tokenizers differ.\n"
            'Take a smaller model of the same family, or draft="lookup".'
        )


def _sizes(targets: Sequence[Target], models: Mapping[str, Any], options: Options) -> Sizes:
    max_length = options.max_length
    for model in models.values():
        with blaming(model):
            check_model(model)
            max_length = _within_positions(model, max_length)
    chunk = min(max_length, *(x.prefill_chunk for x in targets))
    beams = options.max_beams or default_beams(models["model"])
    return Sizes(options.max_batch, max_length, chunk, beams)


def _within_tokens(sizes: Sizes, most: int) -> Sizes:
    """A batch must not look like a longer text than any that the model may get."""
    if sizes.max_length <= most < sizes.max_batch * sizes.chunk:
        return replace(sizes, chunk=max(most // sizes.max_batch, 2))
    return sizes


def _text(role: Role, tokenizer: Any, *, is_named: bool) -> Json | None:
    if tokenizer is None and not is_named:
        return None
    with stage("Reading the tokenizer"):
        with blaming(role.model):
            generation = role.describe()
        own = own_text(role.model, generation)
        return own if tokenizer is None else given_text(tokenizer, generation, own)


class Compilation:
    """A model's program, which has passed as much of its trial as needs no device."""

    def __init__(self, targets: Sequence[Target], model: Any, options: Options) -> None:
        _check_version()
        self._options = options
        settings = Settings(
            options.dtype, options.quantize, extensions=Plugins(), calibrate=options.calibrate
        )
        given = {"model": model} | ({"draft": options.draft} if options.has_draft_model else {})
        models = {
            role: load_pretrained(x, options.dtype) if isinstance(x, str | os.PathLike) else x
            for role, x in given.items()
        }
        settings = settings.for_model(models["model"])
        for target in targets:
            target.layouts.lossless = options.lossless
        with compile_turn():
            sizes = _sizes(targets, models, options)
            with stage("Exporting"):
                roles, exported = self._export(models, sizes)
            self._own = own = roles[0]
            text = _text(own, options.tokenizer, is_named=isinstance(model, str | os.PathLike))
            sizes = _within_tokens(sizes, min(most_tokens(x.exports[x.role]) for x in roles))

            def module() -> Module:
                importers = exported.importers(settings.extensions.matcher)
                found = {
                    name: x
                    for role in roles
                    for name, x in role.methods(importers, sizes.chunk).items()
                }
                if own.fault:  # The graph has had its say, as it can name the place.
                    raise FuselineError(own.fault)
                return Module(found)

            with blaming(own.model):
                _check_vocabularies(own.vocabulary, roles[-1].vocabulary)
                recipe = sizes, options.lossless, own.fault, [x.recipe for x in roles]
                calibration = None
                if (format := FORMATS.get(settings.quantize or "")) and not own.fault:
                    how = format, settings.calibrate, sizes.max_length, targets[0].gpu, text
                    calibration = calibrate(own.model, exported.parameters, *how)
                self.compiled = compile_model(
                    exported, targets, settings, module, recipe, calibration
                )
        self.compiled.header |= {"text": text} if text else {}
        drafts = {"vocabulary": roles[-1].vocabulary} if options.has_draft_model else options.draft
        for variant in self.compiled.header["variants"]:
            variant["generation"] = {
                **asdict(sizes),
                "step_rows": STEP_ROWS,
                **({"draft": drafts} if drafts else {}),
                **({"recurrent": kept_every(sizes.chunk)} if own.is_recurrent else {}),
                **own.describe(),
            }

    def _export(self, models: Mapping[str, Any], sizes: Sizes) -> tuple[list[Role], ExportedModel]:
        options, roles = self._options, list[Role]()
        roots = {role: nn.Module() for role in models}
        for role, root in roots.items():
            root.add_module(role, models[role])
        if options.preprocess:
            roots["model"].add_module("preprocess", as_module(options.preprocess))
        named = (named_tensors(root).items() for root in roots.values())
        parameters = Parameters(dict(x for each in named for x in each))
        for role, root in roots.items():
            with blaming(models[role]):
                own = sizes if role == "model" else replace(sizes, max_beams=1)
                roles.append(Role(role, root, parameters, own, options))
                roles[-1].check_speculation(options)
        exports = {name: x for role in roles for name, x in role.exports.items()}
        return roles, ExportedModel(exports, parameters)

    def load(self, device: Device) -> LanguageModel:
        """Puts the program on a device, and tries it there."""
        lm = LanguageModel(self.compiled.load(device))
        with compile_turn(), blaming(self._own.model), stage("Trying the program"):
            for trial in self._own.trials:
                trial.check_program(lm, self._options.dtype, self._options.quantize)
        return lm
