"""What a program keeps of a tokenizer: `text` in the header."""

import base64
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from fuseline.errors import FuselineError
from fuseline.format.flat import Json

try:
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode
except ImportError:
    raise FuselineError('Reading a tokenizer needs transformers: pip install ".[llm]".') from None

from fuseline.llm.processor import describe_processor, load_processor
from fuseline.runtime.text.tokenizer import token_bytes

_PADDING = 20  # A model pads its vocabulary by less than one part in so many.
_MOST_BYTES = 48 << 20  # of the 64 MiB that a header may have
_SAMPLE = "The 2 naïve cats don't sleep , do they?\n  日本語 🙂"


def _loaded(name: object, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # The libraries under it have no types of their own for one.
        reason = f"{error} is missing." if isinstance(error, KeyError) else error
        raise FuselineError(f"Cannot load the tokenizer of '{name}': {reason}") from error


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    load = transformers.AutoTokenizer.from_pretrained
    return _loaded(name, lambda: load(name, trust_remote_code=False))


def own_tokenizer(model: Any) -> Any:
    if hasattr(model, "gguf_tokenizer"):
        return _loaded(model.gguf_file, model.gguf_tokenizer)
    return load_tokenizer(model.name_or_path)


def own_text(model: Any, generation: Json) -> Json | None:
    """From where the model was loaded, if a usable tokenizer is there."""
    if not (name := getattr(model, "name_or_path", None)):
        return None
    try:
        text = _described(own_tokenizer(model), generation["vocabulary"])
    except FuselineError:
        return None
    if "pictures" in generation or "languages" in generation.get("source", ()):
        try:
            text |= _of_processor(load_processor(name))
        except FuselineError as error:
            text["no_processor"] = str(error)
    return text


def given_text(given: Any, generation: Json, own: Json | None) -> Json:
    """Of a tokenizer, a processor or the name of one, which must fit the model and its `own`."""
    if isinstance(given, str | os.PathLike):
        given = load_tokenizer(given)
    is_processor = isinstance(given, transformers.ProcessorMixin)
    tokenizer = given.tokenizer if is_processor else given
    text = _described(tokenizer, generation["vocabulary"])
    ends = generation["end_tokens"]
    if own:
        for token, (a, b) in enumerate(zip(token_bytes(own), token_bytes(text), strict=True)):
            if a and b and a != b:
                raise _misfit(f"token {token} is {b!r}, and {a!r} in the model's own tokenizer")
        text |= {key: own[key] for key in ("processor", "no_processor") if key in own}
    elif ends and tokenizer.added_tokens_decoder.keys().isdisjoint(ends):
        raise _misfit(f"the model ends a text with token {ends[0]}, which is no special token")
    return text | (_of_processor(given) if is_processor else {})


def _misfit(cause: str) -> FuselineError:
    return FuselineError(
        f"The tokenizer does not fit the model: {cause}.\nPass the one that it was trained with."
    )


def _of_processor(processor: Any) -> Json:
    return {"processor": describe_processor(processor)} | _templates(processor)


def chat_templates(owner: Any) -> dict[str, str]:
    """Of a tokenizer or a processor, by name."""
    found = getattr(owner, "chat_template", None) or {}
    return {"default": found} if isinstance(found, str) else found


def _templates(owner: Any) -> Json:
    return {"chat_templates": found} if (found := chat_templates(owner)) else {}


def _described(tokenizer: Any, vocabulary: int) -> Json:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise FuselineError(
            "tokenizer must be a name, a folder, or a transformers tokenizer that has a "
            f"tokenizer.json, which a {type(tokenizer).__name__} has not."
        )
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    # Added tokens may lie past a model's, as those for pictures do in a model of text alone.
    learned, size = (backend.get_vocab_size(with_added_tokens=x) for x in (False, True))
    if learned > vocabulary or size < vocabulary - vocabulary // _PADDING:
        raise _misfit(f"it has {size:,} tokens, and the model {vocabulary:,}")
    pieces = _token_bytes(backend, vocabulary)
    text = {
        "tokenizer": backend.to_str(),
        "token_bytes": base64.b64encode(b"".join(pieces)).decode(),
        "token_lengths": [*map(len, pieces)],
        "strips_space": _strips_space(backend, pieces),
        "special_tokens": tokenizer.special_tokens_map,
        "unknown_token": tokenizer.unk_token_id,
        **_templates(tokenizer),
    }
    if len(json.dumps(text)) > _MOST_BYTES:
        raise FuselineError(f"The tokenizer is over the {_MOST_BYTES >> 20} MiB that a file holds.")
    return text


def _token_bytes(backend: tokenizers.Tokenizer, vocabulary: int) -> list[bytes]:
    spell = _speller(backend.decoder)
    special = {n for n, x in backend.get_added_tokens_decoder().items() if x.special}
    names = (None if n in special else backend.id_to_token(n) for n in range(vocabulary))
    return [b"" if x is None else spell(x) for x in names]


def _speller(decoder: Any) -> Callable[[str], bytes]:
    """A token's bytes within a text. The library has no way to ask for a part of a character."""
    described = json.loads(decoder.__getstate__()) if decoder else {}
    kinds = {x.get("type") for x in described.get("decoders", [described])}
    alphabet: dict[str, int] = {x: n for n, x in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
    decode = decoder.decode if decoder else " ".join
    start = len(decode(["a"]))
    after = decode(["a", "a"])[start:]

    def spell(token: str) -> bytes:
        if "ByteLevel" in kinds and alphabet.keys() >= set(token):
            return bytes(map(alphabet.__getitem__, token))
        if "ByteFallback" in kinds and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return decode(["a", token, "a"])[start:].removesuffix(after).encode()

    return spell


def _strips_space(backend: tokenizers.Tokenizer, pieces: Sequence[bytes]) -> bool:
    """Also checks that the tokens' bytes make the text that the library makes."""
    try:
        ids = backend.encode(" " + _SAMPLE, add_special_tokens=False).ids
    except Exception as error:
        raise FuselineError(f"The tokenizer fails on a sample: {error}") from None
    ids = [x for x in ids if x < len(pieces)]
    ours, due = b"".join(pieces[x] for x in ids).decode(errors="replace"), backend.decode(ids)
    if due.rstrip() not in (ours.rstrip(), ours.removeprefix(" ").rstrip()):
        raise FuselineError("The tokenizer's tokens have no fixed bytes, so it cannot stream.")
    return ours.startswith(" ") and due.rstrip() != ours.rstrip()
