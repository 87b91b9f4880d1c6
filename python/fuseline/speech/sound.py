"""Reading a sound file, and resampling it."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError

try:
    import av
    import soxr
except ImportError as error:
    raise FuselineError(
        f'Reading sound needs av and soxr: pip install ".[audio]". {error}'
    ) from error

# FFmpeg also reads playlists, and would open what they name.
_CONTAINERS = {
    "format_whitelist": "aac,aiff,au,caf,flac,matroska,mov,mp3,ogg,w64,wav",
    "protocol_whitelist": "none",
}
_MOST_RATE = 768_000  # Resampling from far more takes seconds.


class Sound(NamedTuple):
    samples: NDArray[np.float32]  # the mean of the channels
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at(self, rate: int) -> NDArray[np.float32]:
        return self.samples if rate == self.rate else soxr.resample(self.samples, self.rate, rate)


def read_sound(path: Path) -> Sound:
    try:
        with path.open("rb") as file:
            return decode_sound(file, str(path))
    except OSError as error:
        raise FuselineError(f"Cannot read '{path}': {error.strerror}.") from None


def _frames(container: Any) -> Iterator[Any]:
    """A recording may be cut within its last packet, and an MP3 may have tags between frames."""
    stream, damage = container.streams.audio[0], None
    stream.codec_context.options = (
        {"err_detect": "crccheck+explode"} if stream.name == "flac" else {}
    )
    for packet in container.demux(stream):
        if damage and packet.size and container.format.name != "mp3":
            raise damage
        try:
            yield from packet.decode()
        except av.InvalidDataError as error:
            damage = error


def _blocks(file: BinaryIO, name: str, most_seconds: float, most_samples: float) -> Iterator[Sound]:
    with av.open(file, "r", container_options=_CONTAINERS, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise FuselineError(f"'{name}' has no sound.")
        if container.streams.audio[0].codec_context is None:
            raise ValueError("Its codec is unknown")
        count, seconds, to_floats = 0, 0.0, av.AudioResampler("fltp")
        for frame in (y for x in _frames(container) for y in to_floats.resample(x)):
            if frame.rate > _MOST_RATE:
                raise ValueError(f"It claims {frame.rate:,} samples a second")
            block = frame.to_ndarray()
            count, seconds = count + frame.samples, seconds + frame.samples / frame.rate
            if seconds > (most := min(most_seconds, most_samples / len(block) / frame.rate)):
                raise FuselineError(f"'{name}' is longer than {most:,.0f} s.")
            yield Sound(block.mean(0), frame.rate)
        # Its parser passes over what it cannot read.
        if container.format.name == "flac" and count < (container.streams.audio[0].duration or 0):
            raise FuselineError(f"'{name}' is damaged or cut short.")


def decode_sound(
    file: BinaryIO, name: str, most_seconds: float = math.inf, most_samples: float = math.inf
) -> Sound:
    """Recordings that were joined may differ in their rates."""
    try:
        runs = groupby(_blocks(file, name, most_seconds, most_samples), lambda x: x.rate)
        parts = [Sound(np.concatenate([x.samples for x in run]), rate) for rate, run in runs]
    except (av.FFmpegError, ValueError) as error:
        raise FuselineError(
            f"Cannot read '{name}' as sound: {getattr(error, 'strerror', error)}\n"
            "WAV, FLAC, Ogg, MP3, M4A and WebM can be read, unless they are damaged."
        ) from None
    if not parts:
        raise FuselineError(f"'{name}' has no samples.")
    rate = min(x.rate for x in parts)
    if not np.isfinite(samples := np.concatenate([x.at(rate) for x in parts])).all():
        raise FuselineError(f"'{name}' has samples that are not finite.")
    return Sound(samples, rate)
