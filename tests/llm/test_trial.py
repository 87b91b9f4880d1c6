"""Compiling tries a model against transformers' logits, and refuses one that it has misread."""

import functools

import pytest
import torch

import fuseline
from fuseline import FuselineError
from fuseline.compiler.compiled import Compiled
from fuseline.llm.trial import Trial
from tests.harness import assert_same_bits
from tests.llm.families import assert_close
from tests.llm.models import causal_model, tokens
from tests.llm.served import teacher_forced

compile_on_cpu = functools.partial(fuseline.llm.compile, max_length=16, device="cpu")
build = functools.partial(fuseline.llm.build, max_length=16, targets=["cpu"])


def roberta(dtype):
    return causal_model("roberta", dtype, is_decoder=True, intermediate_size=64)


def ignoring_position_ids(dtype):
    """Right in a first prefill, and wrong in every step after it."""

    def own_positions(_module, args, kwargs):
        return args, kwargs | {"position_ids": None}

    model = causal_model("llama", dtype)
    model.model.register_forward_pre_hook(own_positions, with_kwargs=True)
    return model


def scaling_late_tokens(dtype, first=0):
    """Right for longer than a trial lasts."""

    def scale(_module, _args, x):
        return x * (1 + torch.arange(first, x.shape[1] + first)[:, None] // 12).to(x.dtype)

    model = causal_model("llama", dtype)
    model.model.norm.register_forward_hook(scale)
    return model


scaling_by_another_count = functools.partial(scaling_late_tokens, first=1)


def scaling_by_length(dtype):
    model = causal_model("llama", dtype)
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: x / x.shape[1] ** 2)
    return model


def branching_on_length(dtype):
    model = causal_model("llama", dtype)
    model.model.norm.register_forward_hook(lambda _, __, x: x * 2 if x.shape[1] > 12 else x)
    return model


def looking_ahead(dtype):
    """Its mask lets a token see later ones, which its attention layers do not say."""
    return causal_model("llama", dtype, is_causal=False)


MISREAD = [
    (roberta, "numbers its positions in a way of its own"),
    (scaling_by_another_count, "counts positions by itself"),
    (scaling_by_length, "depends on its place"),
    (branching_on_length, "number of its tokens"),
    (looking_ahead, "causal"),
]


@pytest.mark.parametrize(("make", "cause"), MISREAD)
@pytest.mark.parametrize(
    ("run", "dtype", "quantize"),
    [(compile_on_cpu, torch.float32, None), (build, torch.bfloat16, "int4")],
    ids=["compile", "build in few bits"],
)
def test_misread_model_is_refused(make, cause, run, dtype, quantize):
    with pytest.raises(FuselineError, match=f"cannot generate with .*{cause}"):
        run(make(dtype), quantize=quantize)


@pytest.mark.parametrize("make", [ignoring_position_ids, scaling_late_tokens])
def test_a_model_that_numbers_its_tokens_gets_their_positions(make):
    model, ids = make(torch.float32), tokens(1, 16)
    lm = compile_on_cpu(model)
    assert_close(teacher_forced(lm, ids, 10), model(ids).logits[:, 9:])


@pytest.mark.parametrize("family", ["gemma2", "moshi"])
def test_default_attention_is_not_the_measure(family):
    """With it, one has no soft cap. Without it and with no mask, the other is not causal."""
    model = causal_model(family, ffn_dim=64)
    model.set_attn_implementation("sdpa")
    assert Trial(model, 16).read()[1] is None


@functools.cache
def small_model():
    return causal_model("gpt2", num_hidden_layers=1)


def test_program_that_decodes_wrongly_is_refused(monkeypatch):
    right = Compiled.load

    def without_decode_steps(compiled, device):
        compiled.header["variants"][0]["methods"][0]["steps"].clear()
        return right(compiled, device)

    monkeypatch.setattr(Compiled, "load", without_decode_steps)
    with pytest.raises(FuselineError, match=r"compiled for cpu, its logits are \S+% off"):
        compile_on_cpu(small_model())


def test_overflow_is_refused():
    model = causal_model("gpt2", num_hidden_layers=1)
    with torch.no_grad():
        model.transformer.h[0].mlp.c_fc.weight.mul_(1e5)
    with pytest.raises(FuselineError, match="try a wider dtype"):
        compile_on_cpu(model, dtype=torch.float16)


def test_the_model_and_the_random_numbers_are_left_as_they_were():
    model, ids = small_model(), tokens(1, 5)

    def snapshot():
        hooks = [(len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()]
        return hooks, model.config._attn_implementation, model.generation_config.to_dict()

    before, logits, random = snapshot(), model(ids).logits.detach(), torch.get_rng_state()
    compile_on_cpu(model, quantize="int4")
    assert snapshot() == before
    assert_same_bits((model(ids).logits.detach(), torch.get_rng_state()), (logits, random))


def test_shortest_cache():
    assert compile_on_cpu(small_model(), max_length=2).generate([5], 1).shape == (1, 2)


@pytest.mark.parametrize(
    ("version", "message"),
    [("5.0.0", r"5\.17 or later, not 5\.0\.0"), ("5.2.0", "5.17"), ("5.27.0.dev0", "quantize")],
)
def test_version_of_transformers(monkeypatch, version, message):
    monkeypatch.setattr("fuseline.llm.compiler.transformers.__version__", version)
    with pytest.raises(FuselineError, match=message):
        compile_on_cpu(small_model(), quantize="int5")
