"""A tokenizer from a GGUF file's metadata.

transformers' own goes by the architecture, and passes over the keys that say how.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.gguf_config import end_tokens, token_of

Keys = Mapping[str, Any]


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # whether a word of the vocabulary is taken without merging
    adds_start: bool = False  # unless the file says
    composes: bool = False  # to NFC


def _pattern(word: str, digits: int, after_marks: str = "") -> tuple[str]:
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*"
    return (rf"{word}|\p{{N}}{{1,{digits}}}|{marks}|\s*[\r\n]+|\s+(?!\S)|\s+",)


_ENDING, _LEAD = "'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"(?i:{_ENDING})|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = rf"{_ENDING}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_SPLITTINGS = {  # by the key `pre`
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm starcoder": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting(_pattern(_WORD, 3), True, True),
        "dbrx": _Splitting(_pattern(_WORD, 3)),
        "qwen2 deepseek-r1-qwen": _Splitting(_pattern(_WORD, 1), composes=True),
        "tekken pixtral": _Splitting(_pattern(_CASED_WORD, 1, "/"), True, True),
        "gpt-4o": _Splitting(_pattern(f"{_CASED_WORD}(?i:{_ENDING})?", 3, "/")),
    }.items()
    for name in names.split()
}
_SPACE = "▁"
_SENTENCEPIECE_DEFAULTS = {
    f"tokenizer.ggml.{x}_token_id": n for n, x in enumerate(("unknown", "bos", "eos"))
}
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def _byte_level(keys: Keys, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Also whether a text begins with the start token, by default."""
    if not (how := _SPLITTINGS.get(keys.get("pre", ""))):
        known = ", ".join(_SPLITTINGS)
        raise FuselineError(
            f"its pre-tokenizer {keys.get('pre')!r} is not supported, only {known}."
        )
    merges = [tuple(x.split(" ")) for x in keys["merges"]]
    backend = Tokenizer(BPE(ids, merges, ignore_merges=how.whole_words))
    if how.composes:
        backend.normalizer = normalizers.NFC()
    splits = (pre_tokenizers.Split(Regex(x), "isolated") for x in how.patterns)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, how.adds_start


def _sentencepiece(keys: Keys, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Neighbours merge in the order of the scores of what they make."""
    pieces = (x for x, n in ids.items() if keys["token_type"][n] == TokenType.NORMAL)
    ranked = sorted(pieces, key=lambda x: -keys["scores"][ids[x]])
    if len(ranked) > 1 and len({keys["scores"][ids[x]] for x in ranked}) == 1:
        raise FuselineError("its tokens have no scores, which say how a text is split.")
    halves = ((x[:n], x[n:]) for x in ranked for n in range(1, len(x)))
    merges = [(a, b) for a, b in halves if a in ids and b in ids]
    unknown = keys["tokens"][n if (n := keys["unknown_token_id"]) < len(ids) else 0]
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if keys.get("add_space_prefix", True) else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    spelling = decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", len(prefix))])
    return backend, True


_MODELS = {"gpt2": _byte_level, "llama": _sentencepiece}


def read_tokenizer(metadata: Keys) -> Any:
    if metadata.get("tokenizer.ggml.model") == "llama":
        metadata = {**_SENTENCEPIECE_DEFAULTS, **metadata}
    keys = {k.removeprefix("tokenizer.ggml."): x for k, x in metadata.items()}
    if (kind := keys.get("model")) not in _MODELS:
        raise FuselineError(f"its kind {kind!r} is not supported, only {' and '.join(_MODELS)}.")
    texts, types = keys["tokens"], keys["token_type"]
    backend, adds_start = _MODELS[kind](keys, {x: n for n, x in enumerate(texts)})

    roles = {k: token_of(metadata, x, len(texts)) for k, x in _ROLES.items()}
    special = {n for n, x in enumerate(types) if x in _SPECIAL}
    special |= {*end_tokens(metadata, len(texts))}
    # Phi-3's tokens of a chat take the white space after them, which its files do not say.
    names = f"{metadata['general.architecture']} {metadata.get('general.name')}"
    strips = kind == "llama" and bool(re.search("phi[- ]?3", names, re.IGNORECASE))

    def added(n: int) -> AddedToken:
        rstrip = strips and texts[n] not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(texts[n], special=n in special, normalized=False, rstrip=rstrip)

    given = special | {n for n, x in enumerate(types) if x == TokenType.USER_DEFINED}
    backend.add_tokens([*map(added, sorted(given))])
    start, end = (
        [x] if keys.get(f"add_{x}_token", default) and roles[x] is not None else []
        for x, default in (("bos", adds_start), ("eos", False))
    )
    frame = [{"id": x, "ids": [roles[x]], "tokens": [texts[roles[x] or 0]]} for x in start + end]
    backend.post_processor = TemplateProcessing([*start, "$A", *end], special_tokens=frame)

    prefix = "tokenizer.chat_template"
    templates = {
        k.removeprefix(prefix)[1:] or "default": x
        for k, x in metadata.items()
        if k.startswith(prefix) and isinstance(x, str)
    }
    # It would make an ordinary token special, and the padding may be "!".
    named = {
        f"{k}_token": texts[n]
        for k, n in roles.items()
        if n is not None and (n in special or k == "bos")
    }
    return transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend, chat_template=templates or None, **named
    )
