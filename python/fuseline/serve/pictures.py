"""The pictures of a chat: from data URLs, through the model's processor."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageOps

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.model_inputs import TOKEN_TYPES
from fuseline.runtime.text.codec import Codec
from fuseline.serve import limits
from fuseline.serve.errors import ApiError

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_TOO_LARGE = f"A picture may have {limits.PIXELS:,} pixels, and all together {limits.ALL_PIXELS:,}."


def _opened(url: str) -> Image.Image:
    """Only its header is read."""
    kind, _, data = url.partition(",")
    if not (kind.startswith("data:") and kind.endswith(";base64")):
        raise ApiError(
            "A picture must be a data URL, as data:image/png;base64,... No URL is fetched.",
            "messages",
        )
    try:
        return Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ApiError(_TOO_LARGE, "messages") from None
    except (OSError, ValueError):
        raise ApiError("A picture is no PNG, JPEG, WebP or GIF in base64.", "messages") from None


def _as_seen(picture: Image.Image) -> Image.Image:
    """Pillow would clip 16 bits, and show whatever lies under a transparent pixel."""
    if picture.mode == "I;16":
        picture = picture.point(lambda x: x / 256)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


class Pictures:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._refusal = codec.generation.get("no_pictures", "it is a model of text.")
        self._processor: Any = None
        if "pictures" in codec.generation:
            from fuseline.llm.processor import stored_processor

            try:
                self._processor = stored_processor(codec.header)
            except FuselineError as error:
                self._refusal = str(error)

    def read(self, urls: Sequence[str]) -> list[Image.Image]:
        if urls and self._processor is None:
            raise ApiError(f"The model takes no pictures: {self._refusal}", "messages")
        if len(urls) > limits.PICTURES:
            raise ApiError(f"A request may have {limits.PICTURES} pictures.", "messages")
        pictures = [*map(_opened, urls)]
        pixels = [x.width * x.height for x in pictures]
        if max(pixels, default=0) > limits.PIXELS or sum(pixels) > limits.ALL_PIXELS:
            raise ApiError(_TOO_LARGE, "messages")
        if any(max(x.size) > limits.PICTURE_ASPECT * min(x.size) for x in pictures):
            message = f"A picture may be {limits.PICTURE_ASPECT} times as long as it is wide."
            raise ApiError(message, "messages")
        try:
            return [_as_seen(ImageOps.exif_transpose(x)) for x in pictures]
        except (OSError, ValueError, SyntaxError) as error:
            raise ApiError(f"A picture is damaged: {error}.", "messages") from None

    def encode(self, rendered: str, pictures: list[Image.Image]) -> tuple[list[int], Json]:
        """The processor says what stands for each picture. Its own ids would keep the escapes."""
        try:
            inputs = dict(
                self._processor(
                    text=[rendered], images=[pictures], return_text_replacement_offsets=True
                )
            )
        except ValueError as error:
            raise ApiError(
                f"The model's processor refuses a picture: {error}", "messages"
            ) from None
        (places,) = inputs.pop("text_replacement_offsets", [[]])
        if len(places) != len(pictures):
            raise ApiError("The model has no place for a picture in such a message.", "messages")
        for place in reversed(places):
            start, end = place["span"]
            rendered = rendered[:start] + place["replacement"] + rendered[end:]
        ids = self._codec.tokenizer.encode_chat(rendered)
        marks = [int(x == self._codec.generation["pictures"]["token"]) for x in ids]
        del inputs["input_ids"], inputs["attention_mask"]
        return ids, inputs | {name: [marks] for name in TOKEN_TYPES if name in inputs}
