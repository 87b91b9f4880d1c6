"""Text in and out: in Python, from a saved file, and in the terminal."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fuseline
from fuseline import FuselineError
from fuseline.cli.app import app
from fuseline.format.file import write
from fuseline.native import _native
from fuseline.runtime.text.tokenizer import token_bytes
from tests.harness import run_python
from tests.runtime import toy_model
from tests.serve import tiny as tokenizers
from tests.serve.tiny import user

pytestmark = pytest.mark.xdist_group("serve")
PROMPTS = "The quick brown fox", "<|pad|>日本語<|end|>"
CITY = {"properties": {"city": {"type": "string", "maxLength": 5}}, "required": ["city"]}
CITY |= {"type": "object", "additionalProperties": False}


def test_text_is_transformers(tiny):
    due = [tiny.text(x, 40) for x in PROMPTS]
    assert all(due) and tiny.lm.generate([*PROMPTS] * 140, 40) == due * 140
    assert tiny.lm.generate(PROMPTS[0], max_new_tokens=40) == due[0]
    assert tiny.lm.decode(tiny.lm.generate([5, 6], 30)[0, 2:]) == tiny.text([5, 6], 30)
    pieces = [*tiny.lm.stream(PROMPTS[1], 40)]
    assert len(pieces) > 9 and "".join(pieces) == due[1]
    for settings in ({"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 1}):
        assert tiny.lm.generate(PROMPTS[0], 40, **settings) == tiny.text(PROMPTS[0], 40, **settings)


def test_chats_from_several_threads(tiny):
    chats = [user(f"Tell me of {n} foxes.") for n in range(8)]
    due = [tiny.text(x, 30) for x in chats]
    assert tiny.lm.chat(chats[0], max_new_tokens=30) == due[0]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda x: "".join(tiny.lm.chat(x, True, max_new_tokens=30)), chats)
        assert [*found] == due


def test_a_chat_goes_on_to_its_end(tiny):
    ids = tiny.ids(user("Hi"))
    reply = tiny.lm.chat(user("Hi"), eos_token_id=[])
    assert reply == tiny.lm.generate(tiny.tokenizer.decode(ids), 1024 - len(ids), eos_token_id=[])


def test_stop_strings(tiny):
    whole = tiny.text(PROMPTS[0], 40)
    stop = whole[20:24]
    assert tiny.lm.generate(PROMPTS[0], 40, stop=["never", stop]) == whole.partition(stop)[0]
    assert tiny.lm.generate(PROMPTS[0], 40, stop=whole[-2:] + "never") == whole


def test_schemas_and_patterns(tiny):
    for seed in range(5):
        found = json.loads(tiny.lm.chat(user("Hi"), json_schema=CITY, temperature=1, seed=seed))
        assert [*found] == ["city"] and len(found["city"]) <= 5
        assert re.fullmatch(
            r"\d{3}-é+", tiny.lm.generate("a", regex=r"\d{3}-é{1,4}", temperature=1, seed=seed)
        )
    assert re.fullmatch("a{3,}", tiny.lm.generate("a", 3, regex="a+", min_new_tokens=3))
    with pytest.raises(FuselineError, match="limit of 2 tokens before it matched"):
        tiny.lm.generate("a", 2, json_schema=CITY)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ("a" * 2000, {}, "1024"),
        ("a", {"stop": [""]}, "none may be empty"),
        ("a", {"regex": "("}, "cannot be enforced"),
        ("a", {"regex": "a", "json_schema": {}}, "not both"),
        ("a", {"regex": "a", "stop": "b"}, "takes no stop"),
        (["a", "b"], {}, "one text"),
        ([5, 6], {"stop": "b"}, "for a prompt that is text"),
    ],
)
def test_refusals(tiny, prompt, settings, message):
    with pytest.raises(FuselineError, match=message):
        tiny.lm.stream(prompt, **settings)


def test_a_saved_file_needs_no_framework(tiny):
    script = (
        "import json, sys\n"
        "sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "import fuseline\n"
        "lm = fuseline.llm.load(sys.argv[1], 'cpu')\n"
        "reply = lm.chat([{'role': 'user', 'content': 'Hi'}], max_new_tokens=9)\n"
        "print(json.dumps([reply, lm.generate('a', regex='yes')]))"
    )
    assert json.loads(run_python("-c", script, tiny.file)) == [tiny.text(user("Hi"), 9), "yes"]


def test_the_header_has_each_tokens_bytes(tiny):
    text = json.loads(_native.read_header(bytes(tiny.file)))["text"]
    table, ids = token_bytes(text), tiny.ids(PROMPTS[1])
    assert len(table) == tiny.model.config.vocab_size
    assert b"".join(table[x] for x in ids) == "日本語".encode()
    assert json.loads(text["tokenizer"])["model"]["type"] == "BPE"


def test_a_tokenizer_by_hand(tiny, tmp_path):
    other = tokenizers.byte_level([x[::-1] for x in tokenizers.CORPUS])
    with pytest.raises(FuselineError, match="does not fit the model"):
        fuseline.llm.build(str(tiny.folder), 64, targets=["cpu"], tokenizer=other)
    sizes = tokenizers.MAX_LENGTH, tokenizers.SLOTS
    built = fuseline.llm.build(tiny.model, *sizes, targets=["cpu"], tokenizer=tiny.tokenizer)
    built.save(path := tmp_path / "built.fuse")
    assert fuseline.llm.load(path, "cpu").generate("a", 9) == tiny.text("a", 9)

    other.save_pretrained(tmp_path / "other")
    result = command("generate", path, "--prompt", "a", "--tokenizer", tmp_path / "other")
    assert (result.exit_code, result.stdout) == (1, "") and "does not fit" in result.stderr

    write(toy_model.flat("cpu"), path)
    with pytest.raises(FuselineError, match="has no tokenizer"):
        fuseline.llm.load(path, "cpu").generate("a")


def command(*arguments, typed=None):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], typed, None, False)


@pytest.mark.parametrize("kind", ["file", pytest.param("folder", marks=pytest.mark.exhaustive)])
def test_the_generate_command(tiny, kind):
    model = getattr(tiny, kind)
    result = command("generate", model, "--prompt", "Hi", "--max-new-tokens", 9, "--json")
    assert json.loads(result.stdout)["text"] == tiny.text(user("Hi"), 9)


def test_the_chat_command(tiny):
    system = [{"role": "system", "content": "Be brief."}]
    first = tiny.text(asked := [*system, *user("Hi")], 9)
    second = tiny.text([*asked, {"role": "assistant", "content": first}, *user("And?")], 9)
    typed = f"Hi\n\n{'a' * 2000}\nAnd?\n/clear\nHi\n"
    result = command("chat", tiny.file, "--system", "Be brief.", "--max-new-tokens", 9, typed=typed)
    assert result.stdout_bytes.decode() == f"{first}\n{second}\n{first}\n"
    assert result.exit_code == 1 and "/clear" in result.stderr


def test_the_manuals_examples(tiny, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fuseline.llm.compile", lambda *_, **__: tiny.lm)
    page, scope = (Path(__file__).parents[2] / "docs/chat.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, scope)
    assert [*scope["city"]] == ["name", "coastal"] and scope["answer"] in ("yes", "no")
