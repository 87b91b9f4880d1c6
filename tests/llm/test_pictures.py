"""Pictures, and embeddings in place of ids."""

import functools

import pytest
import torch

from fuseline import FuselineError
from tests.llm.families import (
    BASE,
    CHUNK,
    assert_close,
    assert_same_tokens,
    compiled,
    config_of,
    grouped,
    random_model,
    text,
)
from tests.llm.together import assert_as_alone

PICTURE, TOKENS = 255, 4
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4, "initializer_range": 0.3}


def smolvlm():
    parts = {"text_config": BASE | {"model_type": "llama"}, "vision_config": VISION}
    config = config_of("smolvlm", **parts, image_token_id=PICTURE, pad_token_id=0)
    return random_model("AutoModelForImageTextToText", config)


def gemma3():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    parts = {"text_config": BASE | layers, "vision_config": VISION, "tie_word_embeddings": False}
    config = config_of("gemma3", **parts, image_token_index=PICTURE, mm_tokens_per_image=TOKENS)
    model = random_model("AutoModelForImageTextToText", config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 2,
    }
    vision |= {
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    }
    parts = {"text_config": BASE | {"rope_parameters": rope}, "image_token_id": PICTURE}
    config = config_of("qwen3_vl", **parts, vision_config=vision | {"initializer_range": 0.3})
    return random_model("AutoModelForImageTextToText", config)


MODELS = {"smolvlm": smolvlm, "gemma3": gemma3}


@functools.cache
def served(name, device):
    model = (MODELS | {"qwen3_vl": qwen3_vl})[name]()
    model.generation_config.eos_token_id = None
    return model, compiled(model, device, max_length=256, max_batch=2)


def with_pictures(name, ids, starts, seed=0):
    """`starts` has a list for each row."""
    ids, generator = ids.clone(), torch.Generator().manual_seed(seed)
    pixels = torch.zeros(len(ids), max(map(len, starts)), 3, 16, 16)
    for row, own in enumerate(starts):
        for n, start in enumerate(own):
            ids[row, start : start + TOKENS] = PICTURE
            pixels[row, n] = torch.randn(3, 16, 16, generator=generator)
    if name == "smolvlm":
        return {"input_ids": ids, "pixel_values": pixels}
    real = pixels[pixels.flatten(2).any(2)]
    return {"input_ids": ids, "pixel_values": real, "token_type_ids": (ids == PICTURE).long()}


@grouped(["gemma3"], ("cpu", "cuda", "metal"))
def test_a_picture(name, device):
    model, lm = served(name, device)
    assert_same_tokens(lm, model, 4, **with_pictures(name, text(12), [[3]]))


@grouped(MODELS, ("cpu", "cuda"))
def test_the_same_ids_with_another_picture(name, device):
    model, lm = served(name, device)
    given = [with_pictures(name, text(12), [[3]], seed) for seed in (0, 1, 1, 0)]
    replies = [assert_same_tokens(lm, model, 8, **x).tolist() for x in given]
    assert replies[0] != replies[1]
    assert_same_tokens(lm, model, 8, input_ids=given[0]["input_ids"])


@grouped(MODELS, ("cpu", "cuda"))
def test_a_batch_with_a_picture_across_the_end_of_a_chunk(name, device):
    model, lm = served(name, device)
    given = with_pictures(name, text(CHUNK + 5, batch=2), [[2, CHUNK - 2], [CHUNK]])
    assert_same_tokens(lm, model, 8, **given)
    ids = given.pop("input_ids")
    assert_close(lm._logits(ids, inputs=given), model(ids, **given).logits[:, -1])


@grouped([*MODELS, "qwen3_vl"], ("cpu", "cuda"))
def test_requests_that_share_steps(name, device):
    _, lm = served(name, device)
    if name == "qwen3_vl":
        given = [with_grids([(2, 3)]), with_grids([(3, 1), (2, 2)]), with_grids([(1, 4)])]
        for n, x in enumerate(given):
            x["input_ids"][0, 0] = n + 3  # A prefix from the cache would round otherwise.
    else:
        given = [with_pictures(name, text(CHUNK + 9), [[0, CHUNK]], seed) for seed in range(3)]
    given.insert(2, {"input_ids": text(12, 9)})
    assert_as_alone(lm, [x | {"max_new_tokens": 8} for x in given], logprobs=0)


def with_grids(*rows):
    """For each prompt, the rows and columns of its pictures' tokens."""
    ids, grids = text(50, batch=len(rows)), [(1, 2 * a, 2 * b) for row in rows for a, b in row]
    for own, row in zip(ids, rows, strict=True):
        start = 2
        for a, b in row:
            own[start : start + a * b] = PICTURE
            start += a * b + 1
    count = sum(a * b for _, a, b in grids)
    pixels = torch.randn(count, 24, generator=torch.Generator().manual_seed(0))
    given = {"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)}
    return given | {"input_ids": ids, "mm_token_type_ids": (ids == PICTURE).int()}


@grouped(["qwen3_vl"], ("cpu", "cuda"))
def test_pictures_of_any_size(name, device):
    model, lm = served(name, device)
    for rows in ([[(3, 4)]], [[(4, 3)]], [[(1, 1), (5, 1), (1, 6)], [(2, 20)]]):
        given = with_grids(*rows)
        assert_close(lm.logits(given), model(**given).logits)
        assert_same_tokens(lm, model, 8, **given)
    assert_same_tokens(lm, model, 8, input_ids=given["input_ids"][:1, :2])
    assert_same_tokens(lm, model, 8, inputs_embeds=torch.randn(1, 9, 64))
    with pytest.raises(FuselineError, match="longest side is 24"):
        lm.generate(with_grids([(1, 25)]), 4)
    with pytest.raises(FuselineError, match="image_grid_thw needs"):
        lm.generate(given | {"pixel_values": given["pixel_values"][4:]}, 4)


@grouped(["smolvlm"])
def test_a_picture_with_a_mask(name, device):
    model, lm = served(name, device)
    given = with_pictures(name, text(12), [[3]])
    given["pixel_attention_mask"] = (torch.arange(16) < 8).expand(1, 1, 16, 16).long()
    assert_close(lm.logits(given), model(**given).logits)


@grouped(["smolvlm"], ("cpu", "cuda"))
def test_embeddings_in_place_of_ids(name, device):
    model, lm = served(name, device)
    mask = (torch.arange(CHUNK + 9) >= torch.tensor([[0], [CHUNK]])).long()
    for seed in range(2):
        embeddings = torch.randn(2, CHUNK + 9, 64, generator=torch.Generator().manual_seed(seed))
        given = {"inputs_embeds": embeddings, "attention_mask": mask, "repetition_penalty": 1.3}
        assert_same_tokens(lm, model, 8, **given)
    for length in 1, 5:
        given = {"inputs_embeds": embeddings[:, :length], "forced_bos_token_id": 7}
        assert_same_tokens(lm, model, 4, **given, begin_suppress_tokens=[*range(8, 200)])


@grouped(["gemma3"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_values": torch.ones(2, 3, 16, 16)}, "4 tokens for pictures.*need 8"),
        ({"pixel_values": torch.ones(1, 3, 32, 32)}, r"\[3, 16, 16\]"),
        ({"token_type_ids": None}, "token_type_ids"),
        ({"token_type_ids": torch.ones(1, 12)}, "token_type_ids"),
        ({"pixel_values_videos": torch.ones(1, 3, 16, 16)}, "pixel_values_videos"),
        ({"pixel_values": None, "inputs_embeds": torch.ones(1, 12, 64)}, "not both"),
    ],
)
def test_bad_input(name, device, change, message):
    _, lm = served(name, device)
    with pytest.raises(FuselineError, match=message):
        lm.generate(with_pictures(name, text(12), [[3]]) | change, 4)


def test_pictures_can_be_left_out():
    lm = compiled(model := smolvlm(), "cpu", max_length=32, pictures=False)
    assert_same_tokens(lm, model, 4, input_ids=text(5))
    with pytest.raises(FuselineError, match="pictures=False"):
        lm.generate(with_pictures("smolvlm", text(12), [[3]]), 4)


def test_windows_in_a_loop_of_python_are_refused():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 8, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 64, "window_size": 8}
    own = BASE | {"rope_parameters": rope, "num_hidden_layers": 1}
    config = config_of("qwen2_5_vl", text_config=own, vision_config=vision, image_token_id=PICTURE)
    lm = compiled(random_model("AutoModelForImageTextToText", config), "cpu", max_length=16)
    with pytest.raises(FuselineError, match="loops in Python over parts of a picture"):
        lm.generate(text(4), 2, pixel_values=torch.ones(4, 24))
