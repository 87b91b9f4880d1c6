"""A model or its draft: how it is read, its exports, and the methods that come of them."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from fuseline.compiler.frontend.capture import ExportedModel
from fuseline.compiler.frontend.parameters import Parameters
from fuseline.compiler.frontend.program_importer import ProgramImporter
from fuseline.compiler.frontend.size_cases import ExportedMethod
from fuseline.compiler.ir.module import Method
from fuseline.compiler.ir.weight import Weights, compiling
from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.llm import input_methods
from fuseline.llm.encoders import Inputs, source_of
from fuseline.llm.export import ModelExporter, Sizes, is_recurrent, vocabulary_of
from fuseline.llm.generation_config import describe_config, describe_source
from fuseline.llm.limits import check_native, reason_of, switch_within, text_config
from fuseline.llm.methods import step_methods
from fuseline.llm.options import Options
from fuseline.llm.pictures import Pictures, pictures_of, takes_pictures
from fuseline.llm.trial import Trial, takes_embeddings


class Role:
    def __init__(
        self, role: str, root: nn.Module, parameters: Parameters, sizes: Sizes, options: Options
    ) -> None:
        self.role, self.model, self._sizes = role, getattr(root, role), sizes
        model, length = self.model, sizes.max_length
        self._source: Inputs | None = None
        if model.config.is_encoder_decoder:
            self._source = source_of(model, options.example, length)
        elif role == "model" and (options.example or options.preprocess):
            raise FuselineError("example and preprocess are for an encoder, and it has none.")
        self._switch = switch_within(text_config(model), length)
        trial = Trial(model, length, self._source, getattr(root, "preprocess", None))
        self._reading, self.fault = trial.read()
        if role == "model" and takes_embeddings(model, trial.ids):
            self._reading = replace(self._reading, embeds=True)
        self.trials, self.exports = [trial], dict[str, ExportedMethod]()
        self._pictures: Pictures | str | None = None  # or why it takes none
        exporter = ModelExporter(role, root, parameters, options.dtype)
        if self._source:
            self.exports["encode"] = exporter.encoder(self._source, self._reading)
        if role == "model" and takes_pictures(model) and not self.fault:
            try:
                self._pictures = self._read_pictures(exporter, parameters, options)
            except FuselineError as error:
                self._pictures = reason_of(error)
        self.exports[role] = exporter.step(self._reading, sizes, trial.encoded)
        self.vocabulary = vocabulary_of(self.exports[role])

    def _read_pictures(
        self, exporter: ModelExporter, parameters: Parameters, options: Options
    ) -> Pictures:
        if not options.pictures:
            raise FuselineError("it was compiled with pictures=False.")
        pictures = pictures_of(self.model)
        if not self._reading.embeds:
            raise FuselineError("it reads the ids of a picture's tokens beside their embeddings.")
        trial = Trial(self.model, self._sizes.max_length, pictures=pictures)
        reading = trial.read_pictures(self._reading)
        exports = {"picture": exporter.picture(pictures, self._sizes.max_length)}
        with compiling(Weights(parameters.values)):
            check_native(ExportedModel(exports, parameters).importers()["picture"].graph())
        self._reading, self.exports = reading, self.exports | exports
        self.trials.append(trial)
        return pictures

    @property
    def recipe(self) -> object:
        """What its methods turn on, beside the exports."""
        return self._reading, self._source and [*self._source.tensors]

    @property
    def is_recurrent(self) -> bool:
        return is_recurrent(self.exports[self.role])

    def check_speculation(self, options: Options) -> None:
        if options.draft is not None and self.is_recurrent:
            raise FuselineError("its recurrent state cannot take a wrong guess back: use no draft.")
        if options.has_draft_model and self._source:
            raise FuselineError('an encoder-decoder drafts only with draft="lookup".')
        if self.role == "draft" and self._switch:
            raise FuselineError(f"as a draft, it needs max_length={self._switch} or less.")

    def methods(self, importers: Mapping[str, ProgramImporter], chunk: int) -> dict[str, Method]:
        if self._reading.blocks and self.is_recurrent:
            raise FuselineError(
                "it has recurrent layers, and pictures whose tokens see later ones."
            )
        found = step_methods(
            importers[self.role], self.role, replace(self._sizes, chunk=chunk), self._reading
        )
        states = input_methods.states_of(next(iter(found.values())).graphs[0])
        if self._source:
            exported, names = self.exports["encode"], [*self._source.tensors]
            found["encode"] = input_methods.encode_method(
                importers["encode"], exported, names, states
            )
        if self._reading.embeds:
            found["embed"] = input_methods.embed_method(states, chunk)
        if isinstance(self._pictures, Pictures):
            names = [*self._pictures.of_method(self._sizes.max_length).tensors]
            found["picture"] = input_methods.picture_method(
                importers["picture"], self.exports["picture"], names, states
            )
        return found

    def describe(self) -> Json:
        """Its part of `generation` in the header."""
        found: Json = {
            "vocabulary": self.vocabulary,
            **describe_config(self.model, self.vocabulary),
        }
        found |= {"switch": self._switch} if self._switch else {}
        found |= {"source": describe_source(self.model)} if self._source else {}
        if isinstance(pictures := self._pictures, Pictures):
            found["pictures"] = {"token": pictures.token, "tokens": len(pictures.features)}
            found["pictures"] |= {"skips_blank": pictures.skips_blank}
            found["pictures"] |= {"blocks": self._reading.blocks, "merge": pictures.merge}
        return found | ({"no_pictures": pictures} if isinstance(pictures, str) else {})
