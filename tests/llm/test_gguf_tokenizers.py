"""A GGUF file's tokenizer goes by its own keys, whatever its architecture."""

import json

import pytest
from tokenizers.pre_tokenizers import ByteLevel

import fuseline
from fuseline import FuselineError
from fuseline.llm.tokenizer import own_tokenizer
from tests.llm.published import load, write_gguf

gguf = pytest.importorskip("gguf")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, _, BYTE = range(1, 7)
MERGES = ["1 2", "3 4", "12 3", "a B", "a b"]
PIECES = ["▁", "a", "b", "c", "bc", "ab", "▁a", "▁▁"]


def read(architecture="llama", **keys):
    from fuseline.llm.checkpoints.gguf_tokenizer import read_tokenizer

    named = {f"tokenizer.ggml.{k}": x for k, x in keys.items()}
    return read_tokenizer({"general.architecture": architecture, **named})


def byte_level(pre, **keys):
    plain = [*sorted(ByteLevel.alphabet()), *(x.replace(" ", "") for x in MERGES), "cd"]
    tokens = ["<s>", "</s>", "<think>", *plain]
    types = [CONTROL, CONTROL, USER_DEFINED, *[NORMAL] * len(plain)]
    given = {"tokens": tokens, "token_type": types, "bos_token_id": 0, "eos_token_id": 1}
    return read(model="gpt2", pre=pre, merges=MERGES, **given | keys)


def sentencepiece(size=0):
    plain = [*PIECES, *(f"t{n}" for n in range(size - len(PIECES) - 6))]
    tokens = ["<unk>", "<s>", "</s>", "<|end|>", "<0xC3>", "<0xA9>", *plain]
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": [UNKNOWN, CONTROL, CONTROL, USER_DEFINED, BYTE, BYTE, *[NORMAL] * len(plain)],
        "scores": [-float(n) for n in range(len(tokens))],
    }


def pieces(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(text)))


@pytest.mark.parametrize(
    ("pre", "due"),
    [
        ("gpt-2", "12 34 aB <think> c d"),
        ("smollm", "1 2 3 4 aB <think> c d"),
        ("qwen2", "1 2 3 4 aB <think> c d"),
        ("llama-bpe", "<s> 123 4 aB <think> cd"),
        ("dbrx", "123 4 aB <think> c d"),
        ("tekken", "<s> 1 2 3 4 a B <think> cd"),
        ("gpt-4o", "123 4 a B <think> c d"),
    ],
)
def test_each_splitting(pre, due):
    assert pieces(byte_level(pre), "1234aB<think>cd") == due


def test_the_file_says_what_frames_a_text():
    own = byte_level("llama-bpe", add_bos_token=False, add_eos_token=True)
    assert (pieces(own, "ab"), own.eos_token) == ("ab </s>", "</s>")
    assert own.decode(own.encode("<s><think>ab"), skip_special_tokens=True) == "<think>ab"


def test_an_ordinary_token_that_pads_stays_ordinary():
    own = byte_level("gpt-2", padding_token_id=3 + sorted(ByteLevel.alphabet()).index("a"))
    assert own.decode(own.encode("ab a"), skip_special_tokens=True) == "ab a"


@pytest.mark.parametrize(
    ("architecture", "keys", "due"),
    [
        ("llama", {}, "<s> ▁a bc ▁ <0xC3> <0xA9> <|end|> ▁▁ ab"),
        ("phi3", {}, "<s> ▁a bc ▁ <0xC3> <0xA9> <|end|> ▁ ab"),
        ("gemma", {"add_space_prefix": False}, "<s> a bc ▁ <0xC3> <0xA9> <|end|> ▁ ab"),
    ],
)
def test_pieces_merge_by_their_scores(architecture, keys, due):
    assert pieces(read(architecture, **sentencepiece(), **keys), "abc é<|end|> ab") == due


def test_a_chat_from_a_file(tmp_path):
    metadata = {f"tokenizer.ggml.{k}": x for k, x in sentencepiece(32).items()}
    metadata["tokenizer.chat_template"] = "{{ messages[0].content + eos_token }}"
    path = write_gguf(tmp_path / "model.gguf", "llama", metadata)
    lm = fuseline.llm.compile(path, 16, device="cpu")
    chat, always = [{"role": "user", "content": "abc a"}], {"logit_bias": {12: 100}}
    assert lm.chat(chat, max_new_tokens=2, **always) == "a a"
    assert [*(again := lm.submit([12, 10, 12, 2, 7], 1))] and again.cached_tokens == 4
    assert lm.generate("abc", 2, **always) == " a a"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "gpt2", "pre": "other"}, "pre-tokenizer 'other' is not supported"),
        ({"model": "rwkv"}, "kind 'rwkv' is not supported"),
        ({"scores": [-1000.0] * 32}, "have no scores"),
        ({"scores": None}, "'scores' is missing"),
    ],
)
def test_refusals(keys, cause, tmp_path):
    metadata = {f"tokenizer.ggml.{k}": x for k, x in (sentencepiece(32) | keys).items()}
    with pytest.raises(FuselineError, match=cause):
        own_tokenizer(load(write_gguf(tmp_path / "model.gguf", "llama", metadata)))


@pytest.mark.pretrained
def test_a_published_tokenizer():
    import transformers

    due = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = due.convert_ids_to_tokens(range(len(due)))
    types = [CONTROL if n in due.added_tokens_decoder else NORMAL for n in range(len(due))]
    merges = [*map(" ".join, json.loads(due.backend_tokenizer.to_str())["model"]["merges"])]
    own = read(model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=merges)
    text = "<|im_start|>In 2024, it's  naïve 日本語 🙂\n\n\tx = [1, 23];"
    assert own.encode(text) == due.encode(text)
