"""Holds a reply to a JSON schema or a regular expression, with masks from llguidance."""

import json
import math
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError
from fuseline.runtime.text.tokenizer import Tokenizer, Unenforceable

try:
    import llguidance
except ImportError:
    raise FuselineError(
        'A schema or a regular expression needs llguidance: pip install ".[text]".'
    ) from None

SCHEMA_BYTES, REGEX_LENGTH, REGEX_OPERATORS = 256 << 10, 16 << 10, 400
# llguidance follows `$ref` by recursion, and a chain of a thousand overflows the usual stack.
STACK_BYTES, _STACK_LOCK = 512 << 20, threading.Lock()
# One line, as `json.dumps` writes it. A model that may choose its white space can go on forever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The model chooses among all tokens that match. Looking ahead for forced text has no bound in time.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# Tokens whose bits are set at once where all fit. Near a string's `maxLength`, only short ones do.
_SLICES = [
    *llguidance.LLTokenizer.json_slices(),
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{n}}}' for n in range(1, 10)),
]
_BOUNDS = dict.fromkeys(("minimum", "exclusiveMinimum"), math.inf)
_BOUNDS |= dict.fromkeys(("maximum", "exclusiveMaximum"), -math.inf)
_FARTHEST = 9 * 10**18  # llguidance refuses a bound much beyond it.
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"


def json_rule(schema: Mapping[str, Any], *, strict: bool = True) -> str:
    """In llguidance's Lark. Unless `strict`, a keyword that it cannot enforce is passed over."""
    if not isinstance(schema, Mapping):
        raise FuselineError(f"A JSON schema must be a dict, not a {type(schema).__name__}.")
    options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    try:
        text = json.dumps(
            {**schema, "x-guidance": options},
            allow_nan=False,
            ensure_ascii=False,
            separators=(",", ":"),
        )
    except (TypeError, ValueError) as error:
        raise FuselineError(f"The schema is not JSON: {error}.") from None
    if len(text) > SCHEMA_BYTES:
        raise FuselineError(f"The schema is over {SCHEMA_BYTES >> 10} KiB.")
    _round_to_doubles(exact := json.loads(text, object_hook=_with_patterns_checked))
    return f"%json {json.dumps(exact, ensure_ascii=False, separators=(',', ':'))}"


def _round_to_doubles(schema: Any) -> None:
    """llguidance rounds a schema's numbers to doubles. A bound moves inwards instead."""
    if isinstance(schema, list):
        for x in schema:
            _round_to_doubles(x)
    for key, x in schema.items() if isinstance(schema, dict) else ():
        if key in ("enum", "const", "multipleOf"):
            json.loads(json.dumps(x), parse_int=_refuse_rounded)
        elif key in _BOUNDS and isinstance(x, int | float) and abs(x) > 1 << 53:
            near = max(x, -_FARTHEST) if _BOUNDS[key] > 0 else min(x, _FARTHEST)
            schema[key] = math.nextafter(float(str(near)), _BOUNDS[key])
        elif key in _BY_NAME and isinstance(x, dict):
            _round_to_doubles([*x.values()])
        elif key not in ("default", "examples"):
            _round_to_doubles(x)


def _refuse_rounded(digits: str) -> None:
    if float(digits) != int(digits) or abs(int(digits)) >= 1 << 63:
        raise FuselineError(f"The schema's integer {digits[:40]} is too large to be enforced.")


def _with_patterns_checked(part: dict[str, Any]) -> dict[str, Any]:
    """Wherever they stand, since a `$ref` may point anywhere."""
    keyed = part.get("patternProperties")
    for pattern in [part.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]:
        if isinstance(pattern, str):
            _check_operators(pattern)
    return part


def _check_operators(pattern: str) -> None:
    """One mask takes the square of their number, in a step that llguidance's fuel cannot end."""
    unescaped = re.sub(r"(?s)\\[pP]\{\w+\}|\\.", "x", pattern)
    if unescaped.endswith("\\"):
        raise FuselineError("A pattern ends with a backslash that escapes nothing.")
    if not re.search(r"\(\?\w*x", unescaped):  # or a bracket may be in a comment
        unescaped = re.sub(r"\[[^][]+\]", "x", unescaped)
    plain = unescaped.replace("(?", "(")
    if (count := sum(map(plain.count, "(?*+{"))) > REGEX_OPERATORS:
        raise FuselineError(
            f"A pattern has {count:,} groups and repetitions, and may have {REGEX_OPERATORS}."
        )


def literal_rule(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex_rule(pattern: str) -> str:
    if not (isinstance(pattern, str) and 0 < len(pattern) <= REGEX_LENGTH):
        raise FuselineError(f"regex must be a string of 1 to {REGEX_LENGTH:,} characters.")
    _check_operators(pattern)
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/"


class Matcher:
    """The scheduler's `Constraint`, for one reply."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def fill(self, mask: NDArray[np.uint32]) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self._check()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def is_complete_after(self, tokens: list[int]) -> bool:
        return self._matcher.consume_tokens(tokens) and self._matcher.is_accepting()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Unenforceable(
                "The schema or the pattern is too complex, or needs a character that the model "
                f"cannot write: {_cause(self._matcher)}"
            )


def _cause(matcher: llguidance.LLMatcher) -> str:
    """Without the lines of the grammar that it quotes, which the caller did not write."""
    if "NoExtensionBias" in matcher.get_error():
        return "no text matches it."
    lines = re.split("<backtrace>|<non-verbose/>", matcher.get_error())[0].splitlines()
    return " ".join(x.strip() for x in lines if not x.partition(" | ")[0].strip().isdigit())[:500]


class _Vocabulary:
    """What llguidance asks of a tokenizer, from the same bytes that replies are decoded with."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int], end: int) -> None:
        self.eos_token_id = end
        silent = {n for n, x in enumerate(tokenizer.bytes) if not x}
        self.special_token_ids = sorted(silent.union(end_tokens))
        self.tokens = [*tokenizer.bytes]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, text: bytes) -> list[int]:
        """Only for text that a grammar forces, which is turned off."""
        return []


class Grammars:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        if not (ends := [x for x in end_tokens if not tokenizer.bytes[x]]):
            raise FuselineError("The model has no special end token to finish a grammar with.")
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, end_tokens, ends[0]))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=ends, slices=_SLICES)
        self._limits = llguidance.LLParserLimits(verbose_errors=False)

    def matcher(self, lark: str) -> Matcher:
        with ThreadPoolExecutor(1) as pool:
            with _STACK_LOCK:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    job = pool.submit(self._compile, lark)
                finally:
                    threading.stack_size(usual)
            return job.result()

    def _compile(self, lark: str) -> Matcher:
        grammar = llguidance.LLMatcher.grammar_from_lark(_OPTIONS + lark)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=self._limits)
        matcher.compute_bitmask()  # The first is the slowest, and the scheduler would wait for it.
        if matcher.is_error():
            raise FuselineError(f"The schema or the pattern cannot be enforced: {_cause(matcher)}")
        return Matcher(matcher)
