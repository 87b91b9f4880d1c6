"""`fuseline generate`, on the toy language model."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from fuseline.cli.app import app
from fuseline.format.file import write
from tests.harness import run_python
from tests.runtime import toy_model as toy


def tokenizer_of(model, pre_tokenizer, decoder):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    """Saves the model and a tokenizer whose words are their own ids in the working directory."""
    vocabulary = {f"▁{token}": token for token in range(toy.VOCABULARY)}
    words = models.WordLevel(vocabulary, "▁0")
    tokenizer = tokenizer_of(words, pre_tokenizers.Metaspace(), decoders.Metaspace())
    monkeypatch.chdir(tmp_path)
    tokenizer.save_pretrained("plain")
    tokenizer.chat_template = "7 {{ messages[0].content }}{{ ' 8' if add_generation_prompt }}"
    tokenizer.save_pretrained("chat")
    write(toy.flat("cpu"), "toy.fuse")


def generate(arguments):
    return CliRunner().invoke(app, f"generate {arguments}", catch_exceptions=False)


@pytest.mark.parametrize(("tokenizer", "ids"), [("plain", [4, 5]), ("chat", [7, 4, 5, 8])])
def test_reply(numbers, tokenizer, ids):
    sampling = "--temperature 1 --top-p 0.5 --top-k 2 --seed 5 --max-new-tokens 9"
    result = generate(f"toy.fuse --tokenizer {tokenizer} --prompt '4 5' {sampling}")
    assert result.exit_code == 0
    assert result.stdout == " ".join(map(str, toy.reply(ids, 9, 2 + 10 + 6 + 5))) + "\n"
    assert re.search(r"first token in .* ms, then 8 more at .* tokens/s, .* GB/s", result.stderr)
    again = generate(f"toy.fuse --tokenizer {tokenizer} --prompt '4 5' {sampling} --json")
    found = json.loads(again.stdout)
    assert (found["text"], found["tokens"]) == (result.stdout.strip(), 9)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("toy.fuse --prompt 1", 2, "--tokenizer"),
        ("toy.fuse --prompt 1 --tokenizer plain --quantize int8", 2, "fixed"),
        ("plain --prompt 1 --dtype int3", 2, "bfloat16"),
        ("toy.fuse --prompt 1 --tokenizer ./absent", 1, "Cannot load the tokenizer"),
        ("absent.fuse --prompt 1 --tokenizer plain", 1, "absent.fuse"),
        ("toy.fuse --prompt '' --tokenizer chat", 1, "empty"),
        ("toy.fuse --prompt 1 --tokenizer plain --device abacus", 1, "Unknown device"),
        ("toy.fuse --prompt 1 --tokenizer plain --max-new-tokens 200", 1, "at most 199"),
        ("toy.fuse --prompt 1 --tokenizer plain --config num_beams=1", 1, "not JSON"),
        ("toy.fuse --prompt 1 --tokenizer plain --config '{\"seed\": 1}'", 1, "Use --seed"),
        (
            "toy.fuse --prompt 1 --tokenizer plain --max-new-tokens 9 --config '{\"num_beams\":2}'",
            1,
            "num_beams",
        ),
    ],
)
def test_mistakes(numbers, arguments, code, message):
    result = generate(arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


def test_config_reaches_the_model(numbers):
    reply = toy.reply([4, 5], 3)
    config = json.dumps({"eos_token_id": reply[-1]})
    result = generate(
        f"toy.fuse --tokenizer plain --prompt '4 5' --config '{config}' --max-new-tokens 9"
    )
    assert result.stdout == " ".join(map(str, reply)) + "\n"


def test_help_imports_no_framework():
    script = (
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print({'torch', 'transformers'} & set(sys.modules)))\n"
        "runpy.run_module('fuseline', run_name='__main__')"
    )
    output = run_python("-c", script, "generate", "--help")
    assert "--max-new-tokens" in output
    assert output.endswith("set()\n")
