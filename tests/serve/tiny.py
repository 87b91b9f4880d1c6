"""Tokenizers of each kind, trained on the spot, and a small chat model with random weights."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import fuseline
from fuseline.llm.tokenizer import given_text
from fuseline.runtime.text.codec import Codec
from tests.llm.families import decoder

MAX_LENGTH, SLOTS = 1024, 4
SPECIAL = ["<|pad|>", "<|start|>", "<|end|>", "<unk>", "[CALLS]"]
END = SPECIAL.index("<|end|>")
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then it doesn't sleep for 2 hours.",
    "A system, a user and an assistant call a tool to ask about the weather in the city.",
    '{"name": "weather", "arguments": {"city": "Paris", "days": 3}} naïve café 日本語',
] * 3


def template(call, lead="", between="", end=""):
    """Around how it writes one tool call, and several."""
    return (
        "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | replace('/quiet', '') }}"
        "{% for c in m.tool_calls %}{{ " + f"{lead!r} if loop.first else {between!r}" + " }}"
        + call
        + "{{ " + repr(end) + " if loop.last }}{% endfor %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )  # fmt: skip


TAGGED = template("<call>\n{{ c.function | tojson }}\n</call>", between="\n")


def wrapped(backend):
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TAGGED, **names
    )


def byte_level(corpus=CORPUS):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=SPECIAL, initial_alphabet=alphabet)
    backend.train_from_iterator(corpus, trainer)
    return wrapped(backend)


def byte_fallback():
    """As SentencePiece's are, for Llama 2 and Mistral."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=100, special_tokens=SPECIAL))
    learned = json.loads(backend.to_str())["model"]
    vocabulary = learned["vocab"] | {f"<0x{n:02X}>": 100 + n for n in range(256)}
    backend.model = models.BPE(vocabulary, [*map(tuple, learned["merges"])], byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.add_special_tokens([tokenizers.AddedToken("<|end|>", rstrip=True, normalized=False)])
    backend.post_processor = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 1)])
    return wrapped(backend)


def word_piece():
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.WordPiece()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(vocab_size=120, special_tokens=SPECIAL)
    backend.train_from_iterator(CORPUS, trainer)
    return wrapped(backend)


def codec_of(tokenizer, chat_template=None):
    """As a compile would make it, with no model."""
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    generation = {"vocabulary": len(tokenizer), "max_length": MAX_LENGTH, "end_tokens": [END]}
    return Codec(json.loads(json.dumps(given_text(tokenizer, generation, None))), generation)


class Tiny:
    def __init__(self, folder):
        self.folder, self.file = folder / "model", folder / "tiny.fuse"
        self.tokenizer = byte_level()
        self.model = decoder("llama", vocab_size=len(self.tokenizer) + 4, num_hidden_layers=1)
        self.model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)
        self.lm = fuseline.llm.compile(str(self.folder), MAX_LENGTH, SLOTS, "cpu")
        self.lm.save(self.file)

    def ids(self, prompt, **variables):
        """transformers' own, of a text or of messages."""
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return self.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=False, **variables
        )

    def tokens(self, prompt, count, **settings):
        ids = torch.tensor([prompt if isinstance(prompt[0], int) else self.ids(prompt)])
        whole = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings
        )
        return whole[0, ids.shape[1] :].tolist()

    def text(self, prompt, count, **settings):
        """transformers' reply, less a last character that is not finished."""
        tokens, encode = self.tokens(prompt, count, **settings), self.tokenizer.encode
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        endings = (encode(x)[-1:] for x in "\u0100\u0120\u0110")  # three continuation bytes
        ended = (self.tokenizer.decode(tokens + x, skip_special_tokens=True) for x in endings)
        return text[:-1] if any(x != text + "\ufffd" for x in ended) else text


def user(content):
    return [{"role": "user", "content": content}]
