"""Reading a sound file, and resampling it."""

import math
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError

try:
    import soundfile
    import soxr
except (ImportError, OSError) as error:  # the second, if libsndfile is missing
    raise FuselineError(
        f'Reading sound needs soundfile and soxr: pip install ".[audio]". {error}'
    ) from error

_BLOCK = 1 << 20  # samples at a time, as a header's count of them may be wrong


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
            return decode_sound(file.fileno(), str(path))
    except OSError as error:
        raise FuselineError(f"Cannot read '{path}': {error.strerror}.") from None


def decode_sound(
    file: BinaryIO | int, name: str, most_seconds: float = math.inf, most_samples: float = math.inf
) -> Sound:
    blocks, frames = [], 0
    try:
        with soundfile.SoundFile(file, closefd=False) as sound:
            rate, channels = sound.samplerate, sound.channels
            most = min(most_seconds * rate, most_samples / channels)
            while len(block := sound.read(_BLOCK // channels, "float32", always_2d=True)):
                if (frames := frames + len(block)) > most:
                    raise FuselineError(f"'{name}' is longer than {most / rate:,.0f} s.")
                blocks.append(block.mean(1))
    except soundfile.LibsndfileError as error:
        raise FuselineError(
            f"Cannot read '{name}' as sound: {error.error_string}\n"
            "Convert it to WAV, FLAC, Ogg or MP3."
        ) from None
    if not blocks:
        raise FuselineError(f"'{name}' has no samples.")
    if not np.isfinite(samples := np.concatenate(blocks)).all():
        raise FuselineError(f"'{name}' has samples that are not finite.")
    return Sound(samples, rate)
