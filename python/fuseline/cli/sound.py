"""Reading a sound file, and resampling it."""

from pathlib import Path
from typing import NamedTuple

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

_BLOCK = 1 << 20  # frames at a time, as a header's count of them may be wrong


class Sound(NamedTuple):
    samples: NDArray[np.float32]  # the mean of the channels
    rate: int

    def at(self, rate: int) -> NDArray[np.float32]:
        return self.samples if rate == self.rate else soxr.resample(self.samples, self.rate, rate)


def read_sound(path: Path) -> Sound:
    blocks = []
    try:
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(1))
            rate = sound.samplerate
    except OSError as error:
        raise FuselineError(f"Cannot read '{path}': {error.strerror}.") from None
    except soundfile.LibsndfileError as error:
        raise FuselineError(
            f"Cannot read '{path}' as sound: {error.error_string}\n"
            "Convert it to WAV, FLAC, Ogg or MP3."
        ) from None
    if not blocks:
        raise FuselineError(f"'{path}' has no samples.")
    if not np.isfinite(samples := np.concatenate(blocks)).all():
        raise FuselineError(f"'{path}' has samples that are not finite.")
    return Sound(samples, rate)
