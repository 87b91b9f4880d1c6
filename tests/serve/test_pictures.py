"""Pictures in a chat, on a small model with a real processor."""

import base64
import io
import struct
import zlib

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import fuseline
from tests.llm.families import BASE, config_of, random_model
from tests.serve import tiny
from tests.serve.servers import in_thread
from tests.serve.tiny import user

pytestmark = pytest.mark.xdist_group("serve-pictures")
TEMPLATE = (
    "{% for m in messages %}<|start|>{% for x in m.content %}"
    "{{ '<image>' if x.type == 'image' else x.text }}{% endfor %}<|end|>{% endfor %}<|start|>"
)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    parts = Idefics3ImageProcessorPil(**sizes), tiny.byte_level()
    processor = transformers.Idefics3Processor(*parts, image_seq_len=4, chat_template=TEMPLATE)
    text = BASE | {
        "model_type": "llama",
        "vocab_size": len(processor.tokenizer),
        "num_hidden_layers": 1,
    }
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
        "initializer_range": 0.2,
    }
    own = {"image_token_id": processor.image_token_id, "pad_token_id": 0, "initializer_range": 0.2}
    config = config_of("idefics3", text_config=text, vision_config=vision, scale_factor=2, **own)
    model = random_model("AutoModelForImageTextToText", config)
    path = tmp_path_factory.mktemp("pictures") / "seeing.fuse"
    fuseline.llm.compile(model, 512, 2, "cpu", tokenizer=processor).save(path)
    with in_thread(path) as server:
        yield server, model, processor


def noise(seed, height, width):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def encoded(picture, format="PNG", **options):
    picture.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def part(data):
    url = (
        data
        if isinstance(data, str)
        else f"data:image/png;base64,{base64.b64encode(data).decode()}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def first_logprob(server, *parts):
    reply = server.chat(user([*parts]), logprobs=True, max_tokens=1)
    return reply.usage.prompt_tokens, reply.choices[0].logprobs.content[0].logprob


def test_pictures_give_transformers_logits(seeing):
    server, model, processor = seeing
    words, found = {"type": "text", "text": "What is it?"}, []
    for pictures in ([noise(0, 20, 30)], [noise(1, 20, 30)], [noise(0, 9, 40), noise(2, 16, 16)]):
        content = [*({"type": "image"} for _ in pictures), words]
        text = processor.apply_chat_template(user(content), add_generation_prompt=True)
        inputs = processor(text=text, images=pictures, return_tensors="pt")
        with torch.no_grad():
            due = model(**inputs).logits[0, -1].log_softmax(-1).max().item()
        found.append(first_logprob(server, *(part(encoded(x)) for x in pictures), words))
        assert found[-1] == (inputs.input_ids.shape[1], pytest.approx(due, abs=1e-4))
    assert abs(found[0][1] - found[1][1]) > 1e-3


def test_a_photograph_is_turned_upright_and_words_stay_words(seeing):
    server, upright, exif = seeing[0], noise(0, 20, 30), Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    words = {"type": "text", "text": "<image>"}
    due = first_logprob(server, part(encoded(upright)), words)
    assert first_logprob(server, part(sideways), words) == pytest.approx(due, abs=1e-4)


def claiming(width, height):
    """A PNG whose header has that size."""
    data, head = (
        encoded(noise(0, 1, 1)),
        struct.pack(">4s2I5B", b"IHDR", width, height, 8, 2, 0, 0, 0),
    )
    return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]


def test_refusals(seeing, tmp_path):
    server, small = seeing[0], encoded(noise(0, 20, 30))
    (path := tmp_path / "private.png").write_bytes(small)
    for pictures, message in [
        ([f"http://127.0.0.1:{server.port}/health"], "No URL is fetched"),
        ([path.as_uri()], "must be a data URL"),
        ([str(path)], "must be a data URL"),
        (["data:image/png;base64,é"], "is no PNG"),
        ([encoded(noise(0, 2, 2), "TIFF")], "is no PNG"),
        ([small[:200]], "damaged"),
        ([claiming(9000, 8000)], "64,000,000 pixels"),
        ([claiming(90_000, 80_000)], "64,000,000 pixels"),
        ([claiming(8000, 8000)] * 5, "all together"),
        ([claiming(1, 201)], "200 times"),
        ([small] * 17, "16 pictures"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.chat(user([*map(part, pictures)]))
    assert server.metric("fuseline_requests_total", path="/health") == 0
    with pytest.raises(openai.BadRequestError, match="no tool calls"):
        server.chat(user("a"), tools=[{"type": "function", "function": {"name": "a"}}])


def test_a_picture_is_taken_as_a_viewer_shows_it():
    from fuseline.serve.pictures import _as_seen

    given = Image.new("RGBA", (1, 1), (0, 0, 0, 0)), Image.new("I;16", (1, 1), 0x4000)
    assert [_as_seen(x).getpixel((0, 0)) for x in given] == [(255, 255, 255), (64, 64, 64)]
