"""The tokenizer that a file carries."""

import base64
import re
import secrets
from itertools import accumulate, pairwise

from fuseline.errors import FuselineError
from fuseline.format.flat import Json

try:
    import tokenizers
except ImportError:
    raise FuselineError('Text needs the package tokenizers: pip install ".[text]".') from None


class Unenforceable(FuselineError):
    """A grammar has failed in mid-reply."""


class PromptTooLong(FuselineError):
    """A prompt, with its reply, does not fit in the model's `max_length`."""


def token_bytes(text: Json) -> list[bytes]:
    """Of each token, from the header's `text`. A special token has none."""
    data = base64.b64decode(text["token_bytes"])
    return [data[a:b] for a, b in pairwise(accumulate(text["token_lengths"], initial=0))]


def _one_of(words: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


class Tokenizer:
    """Encodes text in which some special tokens are meant, and others are only spelled.

    The library reads either all of them or none. So it is told to read none, and each one that is
    meant becomes an alias first: an added token under a name that nobody can guess.
    """

    def __init__(self, text: Json, max_length: int) -> None:
        try:
            self.bytes = token_bytes(text)
            self._backend = backend = tokenizers.Tokenizer.from_str(text["tokenizer"])
        except Exception as error:  # The library has no type of its own for one.
            raise FuselineError(f"The model's tokenizer cannot be read: {error}") from None
        self.strips_space = bool(text.get("strips_space"))
        added = backend.get_added_tokens_decoder()
        special = {n: x for n, x in added.items() if x.special}
        self.special: dict[int, str] = {n: x.content for n, x in special.items()}
        self.special_pattern = _one_of([*self.special.values()])
        self._max_length = max_length
        self._longest = max(map(len, [*self.bytes, *(x.content for x in added.values())]))

        # Digits survive whatever a template does to a text, such as `tojson` or `upper`.
        alias, self._mark = (f"{secrets.randbelow(10**24):024}" for _ in range(2))
        self._escaped = re.compile(self._mark + r"(\d{7})")
        self._openers = _one_of([*{x[0] for x in self.special.values() if not x[0].isalnum()}])
        self._aliases = {x.content: f"<{alias}{n}>" for n, x in special.items()}
        flags = "single_word", "lstrip", "rstrip", "normalized"
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[x.content], **{y: getattr(x, y) for y in flags})
                for x in special.values()
            ]
        )
        self._meant = {backend.token_to_id(self._aliases[x]): n for n, x in self.special.items()}
        self._reserved = self.special.keys() - {text.get("unknown_token")}

    def encode(self, prompt: str) -> list[int]:
        """As transformers does: special tokens are read, and a start or an end is added."""
        return [self._meant.get(x, x) for x in self._encode(self._aliased(prompt), framed=True)]

    def encode_chat(self, rendered: str) -> list[int]:
        """What a template made of messages that went through `escape`."""
        plain = self._escaped.sub(lambda x: chr(int(x[1])), self._aliased(rendered))
        ids = self._encode(plain, framed=False)
        if spelled := self._reserved.intersection(ids):
            raise FuselineError(
                f"A message has '{self.special[min(spelled)]}', which this tokenizer can only read "
                "as a special token."
            )
        return [self._meant.get(x, x) for x in ids]

    def escape(self, text: str, *, parts_too: bool = False) -> str:
        """Hides the special tokens that it spells. With `parts_too`, also their beginnings."""

        def hidden(found: re.Match[str]) -> str:
            return f"{self._mark}{ord(found[0][0]):07}{found[0][1:]}"

        text = self.special_pattern.sub(hidden, text)
        return self._openers.sub(hidden, text) if parts_too else text

    def spelling(self, token: int) -> bytes:
        """Its bytes, or the name of a special token."""
        return self.bytes[token] or self.special.get(token, "").encode()

    def check_length(self, characters: int) -> None:
        """Spares the time that it would take to encode a text that is far too long."""
        if characters > self._max_length * self._longest:
            raise PromptTooLong(
                f"The prompt has {characters:,} characters, and the model takes at most "
                f"{self._max_length:,} tokens."
            )

    def _aliased(self, text: str) -> str:
        self.check_length(len(text))
        return self.special_pattern.sub(lambda x: self._aliases[x[0]], text)

    def _encode(self, text: str, *, framed: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise FuselineError(
                "The text has half of a surrogate pair, so it is no Unicode."
            ) from None
        # Only a batch lets other threads run meanwhile.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return ids
