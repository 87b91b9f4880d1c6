"""The files of every format version still give what eager gave when they were saved."""

from pathlib import Path

import numpy as np
import pytest

import fuseline

VERSIONS = sorted((Path(__file__).parent / "files").glob("version*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


@each_version
def test_a_folder_has_files_of_its_version(folder):
    found = {path.read_bytes()[8] for path in folder.glob("*.fuse")}
    assert found == {int(folder.name.removeprefix("version"))}


@each_version
@pytest.mark.parametrize("name", ["dynamic", "stateful", "quantised"])
def test_programs(folder, name, device, tmp_path):
    fuseline.load(folder / f"{name}.fuse", device).save(tmp_path / "again.fuse")
    for path in (folder / f"{name}.fuse", tmp_path / "again.fuse"):
        program = fuseline.load(path, device)
        with np.load(folder / f"{name}.npz") as calls:
            for n in range(len(calls) // 2):
                result = program(calls[f"input{n}"])
                np.testing.assert_allclose(result, calls[f"output{n}"], rtol=1e-5, atol=1e-5)


@each_version
def test_a_language_model_with_a_batch(folder, device, tmp_path):
    fuseline.llm.load(folder / "batch.fuse", device).save(tmp_path / "again.fuse")
    with np.load(folder / "batch.npz") as saved:
        for path, rows in ((folder / "batch.fuse", 2), (tmp_path / "again.fuse", 1)):
            replies = fuseline.llm.load(path, device).generate(saved["prompts"][:rows], 8)
            np.testing.assert_array_equal(replies, saved["replies"][:rows])


@pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda folder: folder.name)
def test_methods_with_branches_and_loops(folder, device):
    methods = fuseline.load(folder / "methods.fuse", device).methods
    with np.load(folder / "methods.npz") as saved:
        for name, given in (("listen", "x"), ("answer", "n")):
            np.testing.assert_allclose(methods[name](saved[given]), saved[name], atol=1e-5)


@pytest.mark.parametrize("folder", VERSIONS[2:], ids=lambda folder: folder.name)
def test_a_complex_result_whose_size_is_from_the_data(folder, device):
    with np.load(folder / "results.npz") as saved:
        result = fuseline.load(folder / "results.fuse", device)(saved["x"])
        np.testing.assert_allclose(result, saved["result"], atol=1e-5, strict=True)


@pytest.mark.parametrize("folder", VERSIONS[2:], ids=lambda folder: folder.name)
def test_a_policy_with_its_own_noise(folder):
    policy, goal = fuseline.load(folder / "policy.fuse", "cpu"), np.float32([[1, -0.5]])
    actions = np.stack([policy(goal) for _ in range(200)])
    np.testing.assert_allclose(actions.mean(0), np.tanh(goal), atol=0.15)
    assert 0.02 < actions.std(0).min() < 0.3


def test_a_recurrent_model_that_keeps_the_state_of_a_whole_prompt():
    """Its header has `"recurrent": true`."""
    lm = fuseline.llm.load(VERSIONS[2] / "recurrent.fuse", "cpu")
    with np.load(VERSIONS[2] / "recurrent.npz") as saved:
        for length, cached in ((70, 0), (75, 70)):
            (text,) = saved[f"turn{length}"]
            reply = lm.submit(text[:length], 8)
            assert [x.id for x in reply] == text[length:].tolist()
            assert reply.cached_tokens == cached
