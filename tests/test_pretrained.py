"""Real weights on real inputs."""

import re
import wave
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.export import Dim

import fuseline
from tests.harness import Oracle, convert

pytestmark = pytest.mark.pretrained

SENTENCES = ["The cat sat on the mat, and watched the rain run down the window.", "It was Tuesday."]
EGYPTIAN_CAT = 285

# timm needs torchvision, so its weights go into transformers' ResNet, which has the same layers.
FROM_TIMM = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^fc": "classifier.1",
    r"^layer(\d)": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def resnet18():
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for pattern, replacement in FROM_TIMM.items():
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    model.load_state_dict(weights)
    return model.eval()


def resnet50():
    return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Whole models would take too long on emulated Metal."""
    return request.param


def checked(model, inputs, device, dtype=None):
    """The program's result, once it is known to match eager's."""
    model, inputs = model.to(device), convert(dict(inputs), device)
    program = fuseline.compile(model, (), inputs, device=device, dtype=dtype, fallback="error")
    return Oracle(model, device, dtype).check(program, **inputs)["returned"]


@pytest.mark.parametrize(
    ("load", "dtype"), [(resnet18, None), (resnet50, None), (resnet50, torch.float16)]
)
def test_resnet_gives_eagers_top_five(load, dtype, device):
    from skimage.data import chelsea  # here, so that collecting other tests does not need it

    processor = transformers.ConvNextImageProcessorPil.from_pretrained("microsoft/resnet-50")
    model, inputs = load(), processor(chelsea(), return_tensors="pt")
    expected = model(**inputs).logits[0].topk(5).indices.tolist()
    assert EGYPTIAN_CAT in expected
    assert checked(model, inputs, device, dtype).logits[0].topk(5).indices.tolist() == expected


def test_bert(device):
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    checked(transformers.AutoModel.from_pretrained(name), inputs, device)


def test_gpt2(device):
    name = "openai-community/gpt2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES[0], return_tensors="pt")
    checked(transformers.AutoModelForCausalLM.from_pretrained(name), inputs, device)


@pytest.mark.exhaustive
def test_wav2vec2_transcribes_clips_of_any_length(device):
    name = "facebook/wav2vec2-base-960h"
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForCTC.from_pretrained(name).to(device)
    with wave.open(str(Path(__file__).parent / "files/speech.wav")) as file:
        speech = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)

    def clip(samples):
        sound = speech[:samples].numpy() / 32768
        return processor(sound, sampling_rate=16_000, return_tensors="pt").input_values.to(device)

    shapes = ({1: Dim("samples", min=400, max=160_000)},)
    program = fuseline.compile(
        model, (clip(16_000),), device=device, dynamic_shapes=shapes, fallback="error"
    )
    oracle, texts = Oracle(model, device), []
    for x in map(clip, (400, 12_345, 30_001, len(speech))):
        ours, eager = oracle.check(program, x)["returned"].logits, model(x).logits
        texts += processor.batch_decode(ours.argmax(-1))
        assert texts[-1:] == processor.batch_decode(eager.argmax(-1))
    assert re.fullmatch("THE QUICK .* FOX .* OVER THE LAZY DOG", texts[-1]) and len(set(texts)) == 4
