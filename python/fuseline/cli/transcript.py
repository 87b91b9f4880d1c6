"""`fuseline transcribe`: transformers' pipeline for speech, on an accelerated model."""

from typing import Any

import torch

import fuseline
from fuseline.cli.sound import Sound
from fuseline.errors import FuselineError
from fuseline.native.device import resolve_device

try:
    import transformers
except ImportError:
    raise FuselineError('Speech models need transformers: pip install ".[audio]".') from None

_WINDOW_SECONDS = 30  # of a model that labels each frame. The pipeline overlaps them.
_LEAST_SECONDS = 0.1


def _load(name: str, dtype: torch.dtype | None) -> Any:
    make: Any = transformers.pipeline
    log: Any = transformers.logging
    log.set_verbosity_error()  # The pipeline warns of its own calls, which no option changes.
    if name.endswith((".fuse", ".pt2")):
        raise FuselineError(f"'{name}' holds no tokenizer. Give a Hugging Face name or folder.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kinds = transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, transformers.MODEL_FOR_CTC_MAPPING
        if not any(type(config) in x for x in kinds):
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
        self._generates: bool = pipeline.model.can_generate()
        options: dict[str, Any] = {"device": device, "dtype": precision, "quantize": quantize}
        if not self._generates:
            options |= {"max_batch": 1, "max_length": (_WINDOW_SECONDS + 1) * self._rate}
        pipeline.model = fuseline.accelerate(pipeline.model, **options)

    def transcribe(
        self, sound: Sound, language: str | None, beams: int | None, *, timestamps: bool
    ) -> dict[str, Any]:
        samples = sound.at(self._rate)
        if len(samples) < _LEAST_SECONDS * self._rate:
            raise FuselineError(f"The recording is shorter than {_LEAST_SECONDS} s.")
        given = {"language": language, "num_beams": beams}
        settings = {name: x for name, x in given.items() if x is not None}
        options: dict[str, Any]
        if self._generates:
            # A model that hears one window at a time finds the next by its timestamps.
            window = getattr(self._pipeline.feature_extractor, "n_samples", len(samples))
            is_timed = timestamps or len(samples) > window
            options = {"generate_kwargs": settings, "return_timestamps": is_timed or None}
        elif settings:
            raise FuselineError("The model labels each frame, and takes no --language or --beams.")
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


def as_text(result: dict[str, Any]) -> str:
    """A segment that the recording cuts off has no end."""

    def seconds(time: float | None) -> str:
        return f"{'?':>8}" if time is None else f"{time:8.2f}"

    if "segments" not in result:
        return str(result["text"])
    lines = (f"{seconds(x['start'])} {seconds(x['end'])}  {x['text']}" for x in result["segments"])
    return "\n".join(lines)
