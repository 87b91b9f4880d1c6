"""From tokens to text, as they come."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence

from fuseline.errors import FuselineError

_Decoder = codecs.getincrementaldecoder("utf-8")


class Scanner:
    """Passes a text on up to the first of some words. It holds back what may begin one."""

    def __init__(self, words: Sequence[str], *, only_at_start: bool = False) -> None:
        self._words, self._only_at_start, self._has_passed = words, only_at_start, False
        self._pattern = re.compile("|".join(map(re.escape, words)))
        self._openers = re.compile("|".join({re.escape(x[0]) for x in words}))
        self._reach = max(map(len, words)) - 1
        self.held = ""  # once a word is found, all from there on
        self.found = False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if self._only_at_start:
            self._has_passed |= not any(x[: len(text)] == text[: len(x)] for x in self._words)
        if self._has_passed:
            end = len(text)
        elif match := self._pattern.search(text):
            self.found, end = True, match.start()
        else:
            starts = (x.start() for x in self._openers.finditer(text, len(text) - self._reach))
            begun = (n for n in starts if any(x.startswith(text[n:]) for x in self._words))
            end = next(begun, len(text))
        self.held = text[end:]
        return text[:end]


class Detokenizer:
    """Gives only whole characters, and nothing from a stop string on."""

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        stop: str | Sequence[str] | None = None,
        *,
        strips_space: bool = False,
        exempt: Scanner | None = None,
    ) -> None:
        """`strips_space` drops the space that some tokenizers put before a text's first word.

        No stop string counts from where `exempt` finds its word.
        """
        stops = [stop] if isinstance(stop, str) else stop or []
        if not (isinstance(stops, Sequence) and all(isinstance(x, str) and x for x in stops)):
            raise FuselineError("stop must be a string or a list of them, and none may be empty.")
        self._bytes, self._strips_space = token_bytes, strips_space
        self._decoder = _Decoder("replace")
        self._scanner = Scanner(stops) if stops else None
        self._exempt = exempt
        self.stopped = False
        self.length = 0  # in characters, with those that are held back or cut

    def offset(self, token: int) -> int:
        """The character at which it would begin. One that it leaves unfinished is replaced."""
        unfinished, _ = self._decoder.getstate()
        interrupts = any(x >> 6 != 2 for x in self._bytes[token][:1])
        return self.length + bool(unfinished and interrupts)

    def add(self, token: int) -> str:
        piece = self._decoder.decode(self._bytes[token])
        if self._strips_space and piece:
            piece, self._strips_space = piece.removeprefix(" "), False
        self.length += len(piece)
        if not self._scanner:
            return piece
        piece = self._scanner.add(self._exempt.add(piece) if self._exempt else piece)
        self.stopped = self._scanner.found
        if self._exempt and self._exempt.found:
            piece, self._scanner = piece + self.finish(), None
        return piece

    def finish(self) -> str:
        """What was held back. A character that the last token leaves unfinished is dropped."""
        if not self._scanner or self.stopped:
            return ""
        return self._scanner.held + (self._exempt.held if self._exempt else "")

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        for token in tokens:
            if piece := self.add(token):
                yield piece
            if self.stopped:
                return
        if rest := self.finish():
            yield rest
