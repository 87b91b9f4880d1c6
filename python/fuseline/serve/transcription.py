"""`/v1/audio/transcriptions`."""

import io
import threading
from typing import Any, Protocol

import numpy as np
from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.formparsers import MultiPartException, MultiPartParser

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.llm.processor import stored_processor
from fuseline.runtime.language_model import LanguageModel
from fuseline.serve import limits
from fuseline.serve.errors import ApiError, json_response
from fuseline.serve.protocol import TranscriptionRequest
from fuseline.serve.service import Service
from fuseline.speech.sound import Sound, decode_sound

_FIELDS = 32


class Transcriber(Protocol):
    def transcribe(
        self,
        sound: Sound,
        language: str | None,
        beams: int | None,
        *,
        timestamps: bool,
        abandoned: threading.Event,
    ) -> Json: ...


class SavedRecognizer:
    """Of a .fuse file. It hears one window, since finding the next takes transformers' model."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm, self._features = lm, stored_processor(lm._codec.header).feature_extractor

    def transcribe(
        self,
        sound: Sound,
        language: str | None,
        beams: int | None,
        *,
        timestamps: bool,
        abandoned: threading.Event,
    ) -> Json:
        rate, window = self._features.sampling_rate, self._features.chunk_length
        if timestamps or sound.seconds > window:
            raise FuselineError(
                f"From a .fuse file the model hears up to {window} s, and gives no times. "
                "Serve it by its name or folder for more."
            )
        features = self._features(sound.at(rate), sampling_rate=rate)["input_features"]
        settings: dict[str, Any] = {"language": language.lower()} if language else {}
        tokens = self._lm.generate(
            input_features=np.asarray(features),
            max_new_tokens=self._lm._codec.room_after(0),
            num_beams=beams,
            **settings,
        )
        return {"text": self._lm.decode(tokens).strip()}


class TranscriptionService(Service):
    def __init__(self, name: str, model: Transcriber, beams: int | None, max_waiting: int) -> None:
        super().__init__(name, 1, 1 + max_waiting)
        self._model, self._beams = model, beams
        silence = Sound(np.zeros(16_000, np.float32), 16_000)  # The first call compiles.
        model.transcribe(silence, None, beams, timestamps=False, abandoned=threading.Event())
        self.endpoints["/v1/audio/transcriptions"] = self._endpoint

    async def _endpoint(self, request: Request) -> Response:
        fields = TranscriptionRequest.of(await _read_form(request))
        self.check_name(fields.model)
        return await self.run(lambda abandoned: self._transcribe(fields, abandoned))

    def _transcribe(self, request: TranscriptionRequest, abandoned: threading.Event) -> Response:
        most = limits.SOUND_SECONDS, limits.SOUND_SAMPLES
        sound, format = (
            decode_sound(io.BytesIO(request.file), "file", *most),
            request.response_format,
        )
        result = self._model.transcribe(
            sound,
            request.language or None,
            self._beams,
            timestamps=format in ("srt", "vtt"),
            abandoned=abandoned,
        )
        if format == "json":
            return json_response(result | {"usage": {"type": "duration", "seconds": sound.seconds}})
        if format == "text":
            return PlainTextResponse(result["text"] + "\n")
        return PlainTextResponse(subtitles(result["segments"], sound.seconds, format))


async def _read_form(request: Request) -> Json:
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise ApiError("The body must be multipart/form-data, with the recording as 'file'.")
    parser = MultiPartParser(request.headers, request.stream(), max_files=1, max_fields=_FIELDS)
    parser.spool_max_size = limits.BODY_BYTES  # A recording is never written to disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"The form cannot be read: {error}") from None
    try:
        return {k: x if isinstance(x, str) else await x.read() for k, x in form.items()}
    finally:
        await form.close()


def subtitles(segments: list[Json], duration: float, format: str) -> str:
    def clock(seconds: float | None) -> str:
        """A segment that the recording cuts off has no end."""
        whole, milliseconds = divmod(round(1000 * (duration if seconds is None else seconds)), 1000)
        point = "," if format == "srt" else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    cues = [f"{clock(x['start'])} --> {clock(x['end'])}\n{x['text']}\n\n" for x in segments]
    if format == "vtt":
        return "WEBVTT\n\n" + "".join(cues)
    return "".join(f"{n}\n{x}" for n, x in enumerate(cues, 1))
