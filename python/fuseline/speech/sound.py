"""Reading a sound file, and resampling it."""

import math
from collections.abc import Iterator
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


def _frames(file: BinaryIO) -> Iterator[Any]:
    with av.open(file, "r", container_options=_CONTAINERS, metadata_errors="ignore") as container:
        for packet in container.demux(audio=0):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if container.format.name != "mp3":  # where tags may lie between the frames
                    raise


def decode_sound(
    file: BinaryIO, name: str, most_seconds: float = math.inf, most_samples: float = math.inf
) -> Sound:
    blocks, count, rate, to_floats = [], 0, 0, av.AudioResampler("fltp")
    try:
        for frame in (y for x in _frames(file) for y in to_floats.resample(x)):
            block, rate = frame.to_ndarray(), frame.rate
            most = min(most_seconds * rate, most_samples / len(block))
            if (count := count + frame.samples) > most:
                raise FuselineError(f"'{name}' is longer than {most / rate:,.0f} s.")
            blocks.append(block.mean(0))
    except (av.FFmpegError, IndexError, ValueError):
        raise FuselineError(
            f"Cannot read '{name}' as sound of one rate.\n"
            "Convert it to WAV, FLAC, Ogg, MP3, M4A or WebM."
        ) from None
    if not blocks:
        raise FuselineError(f"'{name}' has no samples.")
    if not np.isfinite(samples := np.concatenate(blocks)).all():
        raise FuselineError(f"'{name}' has samples that are not finite.")
    return Sound(samples, rate)
