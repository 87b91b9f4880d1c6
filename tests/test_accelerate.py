"""`accelerate`: the module does what the model would, or says why not."""

import copy
import errno
import functools
import gc
import pickle
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline import FuselineError, FuselineWarning
from tests.cases.case import net, trained
from tests.cases.models import architecture
from tests.harness import home
from tests.test_generators import assert_follows

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
X = torch.randn(3, 6)


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """Has an entry for each compile. A warning that a test does not expect fails it."""
    found, compile = [], fuseline.compile

    @functools.wraps(compile)
    def counted(*args, **kwargs):
        found.append(None)
        return compile(*args, **kwargs)

    monkeypatch.setattr("fuseline.api.compile", counted)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FuselineWarning)
        yield found


def bert():
    return architecture("BertForSequenceClassification", intermediate_size=32, **SMALL)


def text(batch, length, device="cpu"):
    ids = torch.randint(1, 50, (batch, length), device=device)
    mask = torch.ones_like(ids)
    mask[-1, (length + 1) // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def perceptron():
    return trained(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)))


def test_one_compile_serves_every_size_and_spelling(device, compiles):
    model = bert().to(home(device))
    fast = fuseline.accelerate(model, max_batch=4, max_length=20, device=device, fallback="error")
    assert isinstance(fast, type(model)) and fast.config is model.config
    assert (fast.device, fast.dtype) == (model.device, model.dtype)
    for shape in (1, 1), (3, 3), (4, 20), (1, 7), (2, 1):
        given = text(*shape, home(device))
        expected = model(**given)
        assert_close(fast.eval().to(model.device)(**given), expected)
        assert type(fast(*given.values(), token_type_ids=None)) is type(expected)
    with pytest.raises(FuselineError, match=r"'input_ids' has the size 5 .* max_batch is 4"):
        fast(**text(5, 3, home(device)))
    with pytest.raises(FuselineError, match="a max_length of 21 or more"):
        fast(**text(1, 21, home(device)))
    assert len(compiles) == 1


def test_the_original_may_be_dropped(tmp_path, compiles):
    model, given = bert(), text(2, 5)
    expected = copy.deepcopy(model)
    fast = fuseline.accelerate(model)
    fast(**given)
    weight = weakref.ref(model.classifier.weight)
    del model
    gc.collect()
    assert weight() is None
    given |= {"labels": torch.tensor([0, 1]), "output_hidden_states": True, "return_dict": False}
    assert_close(fast(**given), expected(**given))
    assert_close(fast.state_dict(), expected.state_dict(), rtol=0, atol=0)
    fast.save_pretrained(tmp_path)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert saved.config.architectures == ["BertForSequenceClassification"]
    assert_close(saved.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_programs_weights_stay_in_memory():
    def resident():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    ids = torch.tensor([[1, 2]])
    fuseline.accelerate(nn.Embedding(9, 1024).eval())(ids)
    before = resident()
    fast = fuseline.accelerate(nn.Embedding(1 << 15, 1024).eval())
    fast(ids)
    assert resident() - before < 1.5 * fast.weight.nbytes


def test_with_a_full_disk_the_weights_stay_in_memory(monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=full))
    with pytest.warns(FuselineWarning, match="stay in memory"):
        assert_close(fuseline.accelerate(model := perceptron())(X), model(X))


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict({k: x + 1 for k, x in m.state_dict().items()}),
    "assign": lambda m: m.load_state_dict(
        {k: x + 1 for k, x in m.state_dict().items()}, assign=True
    ),
    "data": lambda m: m[0].weight.data.mul_(2),
    "a buffer's data": lambda m: m[1].running_mean.data.add_(1),
    "new data": lambda m: setattr(m[3].bias, "data", torch.ones(2)),
    "a submodule": lambda m: m.__setitem__(2, nn.Tanh().eval()),
    "an attribute": lambda m: setattr(m[1], "eps", 0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_change_is_followed(change, compiles):
    fast = fuseline.accelerate(model := perceptron())
    before = fast(X)
    change(fast)
    assert_close(model(X), before)
    change(model)
    assert_close(fast(X), model(X))
    assert_close(fast(X[:2]), model(X[:2]))
    assert len(compiles) == 2


def test_a_config_is_followed():
    model = net(lambda m, x: x * m.config.scale)
    model.config = transformers.PreTrainedConfig(scale=2.0)
    fast = fuseline.accelerate(model)
    assert_close(fast(X), X * 2)
    fast.config.scale = 3.0
    assert_close(fast(X), X * 3)


def test_a_cast_is_followed_under_inference_mode_and_from_a_parent():
    model = perceptron()
    with torch.inference_mode():
        parent = nn.Sequential(fast := fuseline.accelerate(model))
        parent(X)
        parent.half()
        assert fast[0].weight.dtype is torch.float16 and model[0].weight.dtype is torch.float32
        assert_close(parent(X.half()), model(X).half(), rtol=1e-2, atol=1e-2)


def test_tied_weights_stay_tied():
    model = net(lambda m, x: m.b(m.a(x)), a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    model.b.weight = model.a.weight
    fast = fuseline.accelerate(model, dtype=torch.bfloat16)
    assert_close(fast(X), model(X), rtol=0.05, atol=0.05)
    assert fast.a.weight is fast.b.weight


@pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), fuseline.accelerate]
)
def test_a_copy_is_accelerated_and_has_its_own_weights(twin_of, compiles):
    fast = fuseline.accelerate(model := perceptron())
    twin = twin_of(fast)
    fast[0].weight.zero_()
    assert type(twin) is type(fast)
    assert_close(twin(X), model(X))
    assert len(compiles) == 1


def test_threads_share_one_compile(compiles):
    fast = fuseline.accelerate(model := perceptron())
    inputs = [torch.randn(1 + n % 5, 6) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(fast, inputs)], [*map(model, inputs)])
    assert len(compiles) == 1


def test_hooks_run_once_a_call(compiles):
    fast, seen = fuseline.accelerate(model := perceptron()), []
    fast.register_forward_hook(lambda _, __, y: y + 1)
    assert_close(fast(X), model(X) + 1)
    hook = fast[0].register_forward_hook(lambda _, __, y: seen.append(y))
    with hook, pytest.warns(FuselineWarning, match="PyTorch runs this call: '0' has a hook"):
        assert_close(fast(X), model(X) + 1)
    assert_close(fast(X), model(X) + 1)
    assert_close(seen, [model[0](X)])


def test_a_submodule_runs_in_pytorch_and_says_so():
    model = perceptron()
    with pytest.warns(FuselineWarning, match="outside the module's forward"):
        assert_close(fuseline.accelerate(model)[:2](X), model[:2](X))
    with pytest.raises(FuselineError, match="outside the module's forward"):
        fuseline.accelerate(model, fallback="error")[0](X)


def test_autocast_runs_in_pytorch_and_says_so():
    model = perceptron()
    with torch.autocast("cpu"), pytest.warns(FuselineWarning, match="autocast"):
        assert_close(fuseline.accelerate(model)(X), model(X))


def test_training_gradients_and_tracing_are_refused():
    fast = fuseline.accelerate(perceptron())
    assert not fast(X).requires_grad
    with pytest.raises(FuselineError, match="training mode"):
        fast.train()(X)
    with pytest.raises(FuselineError, match="requires a gradient"):
        fast.eval()(X.clone().requires_grad_())
    with pytest.raises(FuselineError, match="cannot be traced"):
        fuseline.compile(fast, (X,))
    with pytest.raises(FuselineError, match="requires a gradient"):
        fast.requires_grad_()(X)


def test_state_is_refused():
    model = net(lambda m, x: x + m.calls.add_(1), calls=torch.zeros(()))
    with pytest.raises(FuselineError, match="changes 'calls'"):
        fuseline.accelerate(model)(X)


def test_a_decoder_scores_natively_and_keeps_a_cache_in_pytorch():
    model = architecture("LlamaForCausalLM", intermediate_size=32, **SMALL)
    fast, ids = fuseline.accelerate(model, max_length=16), torch.randint(1, 50, (1, 5))
    result = fast(ids)
    assert_close(result.logits, model(ids).logits)
    with pytest.raises(FuselineError, match="keeps no cache"):
        fast(ids[:, :1], past_key_values=result.past_key_values)
    with pytest.warns(FuselineWarning, match=r"fuseline\.llm\.compile"):
        cache = fast(ids, use_cache=True).past_key_values
    assert cache.get_seq_length() == 5
    with pytest.raises(FuselineError, match="keeps no cache"):
        fast.generate(ids, past_key_values=result.past_key_values)


def noisy(x, generator):
    return x * torch.randn(x.shape, generator=generator)


def test_a_generator_of_the_module_seeds_its_calls(compiles):
    model = net(lambda m, x: noisy(x, m.noise.sources[0]))
    model.noise = SimpleNamespace(sources=[torch.Generator()])
    fast, before = fuseline.accelerate(model), model.noise.sources[0].get_state()
    assert_follows(fast.noise.sources[0], lambda: fast(X))
    assert len(compiles) == 1 and torch.equal(model.noise.sources[0].get_state(), before)


def test_a_generator_may_be_an_argument(compiles):
    fast = fuseline.accelerate(net(lambda m, x, generator: noisy(x, generator)))
    for generator in torch.Generator(), torch.Generator():
        assert_follows(generator, functools.partial(fast, X, generator))
    assert len(compiles) == 1


def test_images_have_a_dynamic_batch_and_a_program_for_each_size(compiles):
    fast = fuseline.accelerate(model := nn.Conv2d(1, 2, 3).eval(), max_length=4)
    for shape in (1, 1, 8, 8), (3, 1, 8, 8), (2, 1, 6, 8), (1, 1, 8, 8):
        assert_close(fast(x := torch.randn(shape)), model(x))
    assert len(compiles) == 2


def test_audio_has_a_dynamic_length_and_features_have_no_bound(compiles):
    fast = fuseline.accelerate(model := nn.Conv1d(70, 2, 5, 2).eval(), max_length=64)
    for shape in (1, 70, 30), (2, 70, 64), (1, 70, 9):
        assert_close(fast(x := torch.randn(shape)), model(x))
    with pytest.raises(FuselineError, match="65 on axis 2, and max_length is 64"):
        fast(torch.randn(1, 70, 65))
    assert len(compiles) == 1
    with pytest.raises(FuselineError, match="max_length is 20"):
        fuseline.accelerate(model, max_length=20)(torch.randn(1, 70, 30))


def test_arguments_may_be_nested(compiles):
    @dataclass
    class Scene:
        parts: dict
        scale: float

    fast = fuseline.accelerate(net(lambda m, x: x.parts["a"][0] * x.scale), max_batch=3)
    for x in X, X[:1]:
        assert_close(fast(Scene({"a": [x]}, 2.0)), x * 2)
    assert len(compiles) == 1
    with pytest.raises(FuselineError, match=r"x\.parts\['a'\]\[0\]' has the size 6"):
        fast(Scene({"a": [X.repeat(2, 1)]}, 2.0))
    with pytest.warns(FuselineWarning, match="cannot take a SimpleNamespace"):
        assert_close(fast(SimpleNamespace(parts={"a": [X]}, scale=3)), X * 3)


def test_compiling_again_and_again_warns(monkeypatch):
    monkeypatch.setattr("fuseline.dropin.programs._MOST_PROGRAMS", 2)
    fast = fuseline.accelerate(net(lambda m, x, scale: x * scale))
    assert_close([fast(X, 1), fast(X, 2.0)], [X, X * 2])
    with pytest.warns(FuselineWarning, match="more than 2 times"):
        assert_close(fast(X, 3), X * 3)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.relu, {}, "takes an nn.Module"),
        (nn.LazyLinear(2), {}, "'weight' has no values"),
        (nn.ReLU(), {"max_batch": 0}, "max_batch must be a positive int"),
        (nn.ReLU(), {"max_len": 8}, "Did you mean 'max_length'"),
        (nn.ReLU(), {"dynamic_shapes": {}}, "no option 'dynamic_shapes'"),
        (nn.ReLU(), {"quantize": "int3"}, "quantize must be"),
        (nn.ReLU(), {"device": "tpu"}, "Unknown device"),
    ],
)
def test_a_mistake_is_refused_at_once(model, options, message):
    with pytest.raises(FuselineError, match=message):
        fuseline.accelerate(model, **options)


SENTENCES = ["The film was a delight from start to end.", "Dull.", "I would not see it again."]


@pytest.mark.pretrained
def test_sentence_transformers(compiles):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = model.encode(SENTENCES)
    model = fuseline.accelerate(model, fallback="error")
    assert_close(model.encode(SENTENCES), expected)
    assert_close(model.encode(SENTENCES[1]), expected[1])
    assert len(compiles) == 1


@pytest.mark.pretrained
def test_a_pipeline(compiles):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    plain = transformers.pipeline("text-classification", name, device="cpu")
    model = fuseline.accelerate(plain.model, fallback="error")
    fast = transformers.pipeline("text-classification", model, tokenizer=name, device="cpu")
    expected = [{**x, "score": pytest.approx(x["score"], abs=1e-6)} for x in plain(SENTENCES)]
    assert fast(SENTENCES) == expected and fast(SENTENCES, batch_size=2) == expected
    assert len(compiles) == 1
