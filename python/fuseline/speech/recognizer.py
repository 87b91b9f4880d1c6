"""transformers' pipeline for speech, on an accelerated model."""

import threading
from typing import Any

import torch

from fuseline.dropin import accelerate
from fuseline.errors import FuselineError
from fuseline.native.device import resolve_device
from fuseline.speech.sound import Sound

try:
    import transformers
except ImportError:
    raise FuselineError('Speech models need transformers: pip install ".[audio]".') from None

_WINDOW_SECONDS = 30  # of a model that labels each frame. The pipeline overlaps them.
_LEAST_SECONDS = 0.1


def recognises_speech(config: Any) -> bool:
    kinds = transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, transformers.MODEL_FOR_CTC_MAPPING
    return any(type(config) in x for x in kinds)


class _Abandoned(transformers.StoppingCriteria):
    """It raises, since a long recording would go on with its next window."""

    def __init__(self, event: threading.Event) -> None:
        self._event = event

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        if self._event.is_set():
            raise FuselineError("The transcription was abandoned.")
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _load(name: str, dtype: torch.dtype | None) -> Any:
    make: Any = transformers.pipeline
    log: Any = transformers.logging
    log.set_verbosity_error()  # The pipeline warns of its own calls, which no option changes.
    if name.endswith((".fuse", ".pt2")):
        raise FuselineError(f"'{name}' is compiled already. Give a Hugging Face name or folder.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not recognises_speech(config):
            raise ValueError(f"a {config.model_type} model does not recognise speech.")
        options = {"device": "cpu", "dtype": dtype or "auto", "trust_remote_code": False}
        return make("automatic-speech-recognition", name, **options)
    except (OSError, ValueError) as error:
        raise FuselineError(f"Cannot load '{name}' as a speech model: {error}") from error


class Recognizer:
    def __init__(self, name: str, device: str, dtype: str | None, quantize: str | None) -> None:
        resolve_device(device)
        precision = getattr(torch, dtype) if dtype else None
        self._pipeline = pipeline = _load(name, precision)
        self._rate: int = pipeline.feature_extractor.sampling_rate
        self.generates: bool = pipeline.model.can_generate()
        options: dict[str, Any] = {"device": device, "dtype": precision, "quantize": quantize}
        if not self.generates:
            options |= {"max_batch": 1, "max_length": (_WINDOW_SECONDS + 1) * self._rate}
        pipeline.model = accelerate(pipeline.model, **options)

    def transcribe(
        self,
        sound: Sound,
        language: str | None,
        beams: int | None,
        *,
        timestamps: bool,
        abandoned: threading.Event | None = None,
    ) -> dict[str, Any]:
        """Once `abandoned` is set, a model that generates gives up."""
        samples = sound.at(self._rate)
        if len(samples) < _LEAST_SECONDS * self._rate:
            raise FuselineError(f"The recording is shorter than {_LEAST_SECONDS} s.")
        given = {"language": language, "num_beams": beams}
        settings: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        options: dict[str, Any]
        if self.generates:
            # A model that hears one window at a time finds the next by its timestamps.
            window = getattr(self._pipeline.feature_extractor, "n_samples", len(samples))
            is_timed = timestamps or len(samples) > window
            if abandoned:
                settings["stopping_criteria"] = transformers.StoppingCriteriaList(
                    [_Abandoned(abandoned)]
                )
            options = {"generate_kwargs": settings, "return_timestamps": is_timed or None}
        elif settings:
            raise FuselineError("The model labels each frame, and takes no language or beams.")
        else:
            options = {"chunk_length_s": _WINDOW_SECONDS}
            options |= {"return_timestamps": "word"} if timestamps else {}
        try:
            result = self._pipeline(samples, **options)
        except ValueError as error:  # such as a language that the model does not have
            raise FuselineError(f"Cannot transcribe: {error}") from error
        text = {"text": result["text"].strip()}
        if not timestamps:
            return text
        segments = [
            {"start": x["timestamp"][0], "end": x["timestamp"][1], "text": x["text"].strip()}
            for x in result["chunks"]
        ]
        return text | {"segments": segments}
