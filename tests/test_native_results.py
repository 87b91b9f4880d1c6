"""Complex results, and those whose size depends on the data, as each kind of host gets them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuseline
from fuseline import FuselineError
from tests.cases.case import net
from tests.harness import compiled, home


def detect(boxes, scores):
    keep = scores > 0.5
    return boxes[keep], scores.sum(), boxes.T[:, keep], torch.fft.rfft(boxes[keep])


@pytest.fixture(scope="module")
def scene():
    return torch.randn(12, 4), torch.linspace(0, 1, 12).roll(5)


def test_from_python(device, scene):
    scene = [x.to(home(device)) for x in scene]
    program = fuseline.compile(detect, scene, device=device, fallback="error")
    for boxes, scores in (scene, (scene[0], scene[1] * 0.6)):
        expected = detect(boxes, scores)
        torch.testing.assert_close(program(boxes, scores), expected)
        arrays = program(boxes.cpu().numpy(), scores.cpu().numpy())
        torch.testing.assert_close([*map(torch.from_numpy, arrays)], expected, check_device=False)


def test_a_host_gives_the_largest_outputs_and_learns_their_sizes(scene, tmp_path):
    program = fuseline.compile(detect, scene, device="cpu", fallback="error")
    assert [(x.name, x.shape) for x in program.outputs] == [
        *(("output0", (12, 4)), ("output1", ()), ("output2", (4, 12)), ("output3", (12, 3, 2))),
        *(("output0.size0", ()), ("output2.size1", ()), ("output3.size0", ())),
    ]
    outputs = [torch.ones(x.shape, dtype=getattr(torch, x.dtype)) for x in program.outputs]
    program.run(scene, outputs)
    expected = [torch.view_as_real(x) if x.is_complex() else x for x in detect(*scene)]
    assert outputs[4:] == [6] * 3
    torch.testing.assert_close(outputs[0], torch.cat([expected[0], torch.zeros(6, 4)]))

    program.save(tmp_path / "detect.fuse")
    for name, x in zip("ab", scene, strict=True):
        np.save(tmp_path / f"{name}.npy", x)
    host = Path(sys.executable).with_name("fuseline-run")
    command = [host, "detect.fuse", "a.npy", "b.npy", "--device=cpu", "--out=out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    files = sorted((tmp_path / "out").iterdir())
    torch.testing.assert_close([torch.from_numpy(np.load(x)) for x in files], expected)


def test_complex_inputs(device):
    def forward(x, z):
        return (z * x).sum(0), z.abs()

    x, z = torch.randn(3, 4), torch.randn(4, 3, dtype=torch.complex64).T
    program = fuseline.compile(forward, (x, z), device=device, fallback="error")
    for given in (z, z.conj(), z.contiguous()):
        torch.testing.assert_close(program(x, given), forward(x, given))
    np.testing.assert_allclose(program(x.numpy(), z.numpy())[0], forward(x, z)[0], atol=1e-5)
    with pytest.raises(FuselineError, match="input 'z': expected complex numbers, got"):
        program(x, x)


def test_a_mask_that_is_known_counts_nothing():
    model = net(lambda m, x: x[m.keep] * 2, keep=torch.tensor([True, False, True]))
    program, check = compiled(model, (x := torch.randn(3, 2),), "cpu", fallback="error")
    assert [y.shape for y in program.outputs] == [(2, 2)]
    check(x)


@pytest.mark.parametrize(
    "forward",
    [lambda x: x[x > 0][2], lambda x: x[x > 0].amax(0), lambda x: x.repeat_interleave(x.long())],
    ids=["an element", "an extreme", "a negative count"],
)
def test_what_eager_refuses(forward):
    def bounded(x):
        y = forward(x)
        torch._check(y.numel() <= 20)
        return y

    program = fuseline.compile(bounded, (torch.ones(4),), device="cpu", fallback="error")
    with pytest.raises(FuselineError, match="out of range"):
        program(-torch.ones(4))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: (x > 0).nonzero().squeeze(),
        lambda x: x[x > 0] + x[x < 0],
        lambda x: torch.special.bessel_j0(x[x > 0]) + 1,
        lambda x: (torch.fft.fft(x).sqrt() * torch.fft.fft(x)).abs(),
    ],
    ids=["a squeeze", "two counts that may broadcast", "no kernel", "a complex root"],
)
def test_pytorch_takes_what_cannot_be_padded_or_paired(forward):
    program, check = compiled(forward, (torch.tensor([1.0, -2, 3, -4]),), "cpu")
    assert program.report.fallback_ops
    for x in ([1.0, 2, -3, -4], [1.0, -2, -3, -4]):
        check(torch.tensor(x))


def test_a_count_is_returned_as_a_number():
    program, _ = compiled(lambda x: x[x > 0].shape[0], (torch.ones(4),), "cpu")
    assert program(torch.tensor([1.0, -2, 3, 4])) == 3


def test_quantising_leaves_a_transform_alone():
    model = net(lambda m, x: (torch.fft.rfft(x), m.layer(x)), layer=nn.Linear(256, 8))
    program = fuseline.compile(model, (x := torch.randn(3, 256),), device="cpu", quantize="int4")
    torch.testing.assert_close(program(x)[0], torch.fft.rfft(x), atol=1e-4, rtol=1e-5)


def test_the_tools_take_complex_inputs_and_counted_outputs(tmp_path):
    def strong(z):
        return z.real[z.abs() > 1], z * 2

    z = torch.randn(12, dtype=torch.complex64)
    program = fuseline.compile(strong, (z,), device="cpu", fallback="error")
    assert str(program.profile(z))
    program.explain(tmp_path / "page.html")
    assert fuseline.verify(strong, (z,), device="cpu").ok
    program.save(tmp_path / "m.fuse")
    np.save(tmp_path / "z.npy", torch.view_as_real(z).numpy())
    command = ["-m", "fuseline", "run", "m.fuse", "z.npy", "--out", "out.npz"]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True)
    torch.testing.assert_close(
        [*map(torch.from_numpy, np.load(tmp_path / "out.npz").values())], [*strong(z)]
    )
