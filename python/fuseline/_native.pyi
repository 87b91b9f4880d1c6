"""The C++ runtime. Every error that it raises on purpose is a FuselineError."""

from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import Buffer

class Device:
    def __init__(self, target: str, ordinal: int, /) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def arch(self) -> str: ...
    @property
    def units(self) -> int: ...

class Blob:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Bundle:
    """A flat program's header and blobs, which it borrows with no copy.

    A weight's blob may be a size alone, for `Program.write_blobs` to fill.
    """

    def __init__(self, header: str, blobs: list[memoryview | int], version: int, /) -> None: ...
    @property
    def header(self) -> bytes: ...

class Program:
    """Weights and kernels on one device."""

    def __init__(self, bundle: Bundle, device: Device, /) -> None: ...
    @property
    def header(self) -> bytes: ...
    @property
    def version(self) -> int: ...
    @property
    def variant(self) -> int: ...
    @property
    def warning(self) -> str: ...
    @property
    def blob_count(self) -> int: ...
    @property
    def arena_bytes(self) -> int: ...
    @property
    def weight_bytes(self) -> int: ...
    def blob(self, index: int, /) -> Blob: ...
    def write_blobs(
        self, sessions: list[Session], blobs: list[tuple[int, int, bool]], stream: int, /
    ) -> None:
        """Each is an index, an address, and whether that is on the device.

        `sessions` are all that it has. The first one's state takes any new initial value.
        """

class Session:
    """An arena and a copy of the state."""

    def __init__(self, program: Program, /) -> None: ...
    def reset(self) -> None: ...
    def seed(self, seed: int, /) -> None: ...
    def get_state(self) -> list[Any]:
        """A NumPy array for each of the variant's states, in their order."""

    def set_state(self, values: tuple[Any, ...], /) -> None: ...
    def synchronize(self) -> None: ...

class Runner:
    """Calls one method of a session. `host` runs the method's host steps."""

    def __init__(
        self,
        session: Session,
        method: str,
        host: Callable[[int, tuple[int, ...], list[int], list[int], int], None] | None,
        /,
    ) -> None: ...
    def call(self, inputs: tuple[Any, ...], /) -> list[Any] | None:
        """The outputs, then the symbols' values; or None if an input must first be copied."""

    def call_with(self, inputs: tuple[Any, ...], scalars: Sequence[int], /) -> list[Any] | None: ...
    def run(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...], /) -> None: ...

class Turns:
    """A lock that raises where it would wait for ever, as after a fork."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Reply:
    """The tokens of a request: one for each of its rows, step after step."""

    @property
    def finish_reason(self) -> str | None: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def cached_tokens(self) -> int: ...
    def wait(self) -> bool:
        """Waits for a token or the end. True if `read` has something to give or to raise."""

    def read(self, most: int, /) -> list[tuple[int, float | None, list[tuple[int, float]]]]: ...
    def ids(self, steps: int, /) -> list[int]:
        """Waits for so many steps, or for the end."""

    def cancel(self) -> None: ...
    def fileno(self) -> int: ...

class Scheduler:
    """The token loop of a language model, for any number of threads."""

    max_waiting: int

    def __init__(self, session: Session, /) -> None: ...
    @property
    def load(self) -> tuple[int, int, int]:
        """The slots, and the requests that are running and waiting."""

    @property
    def speculation(self) -> tuple[int, int, int]:
        """The steps that checked a proposal, and the tokens proposed and accepted."""

    def decoder_prompts(self, inputs: dict[str, Any], config: str, /) -> list[list[int]]:
        """What an encoder-decoder that gets no prompts takes. -1 is a language to be detected."""

    def submit(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int,
        config: str,
        padding: list[list[int]],
        inputs: dict[str, Any],
        processor: Callable[[list[list[int]], list[list[int]], bytearray], None] | None,
        logprobs: int | None,
        constraint: object,
        is_eager: bool,
        /,
    ) -> Reply:
        """An eager request has one prompt, and runs whether or not it is read."""

    def reset(self) -> None: ...
    def stop_thread(self) -> None: ...
    def logits(
        self, prompts: list[list[int]], inputs: dict[str, Any], every: bool, /
    ) -> list[bytearray]:
        """One float32[rows, vocabulary]; or for `every` token, a [length, vocabulary] a prompt."""

def add_library_directories(directories: list[str], /) -> None: ...
def best_device(bundle: Bundle, /) -> tuple[str, str]: ...
def build_module(target: str, arch: str, source: str, /) -> bytes: ...
def cpu_arch() -> str: ...
def crc32c(data: Buffer, /) -> int: ...
def cuda_devices() -> tuple[list[str], str]: ...
def find_in_cache(key: str, is_weights: bool = False) -> bytes | None: ...
def metal_build() -> str: ...
def metal_is_present() -> bool: ...
def read_bundle(path: bytes, /) -> Bundle: ...
def read_header(path: bytes, /) -> bytes: ...
def store_in_cache(key: str, value: bytes, is_weights: bool = False) -> None: ...
def unpack_bundle(file: bytes, /) -> Bundle: ...
