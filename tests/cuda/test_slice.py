"""A few shared cases on the emulator, which between them use every hand-written template."""

import re

import pytest
import torch

from tests.cuda.toolchain import ROOT
from tests.harness import run_python

pytestmark = [
    pytest.mark.xdist_group("cuda emulator"),
    pytest.mark.skipif(bool(torch.version.cuda), reason="this PyTorch loads the real libraries"),
]

# `make emulate-cuda` runs all of them.
SLICE = [
    "attention.nan_stays_with_its_query-float32",
    "attention.one_query_over_many_keys-float16",
    "control_flow.recurrent_layers_of_several_blocks-float16",
    "conv.residual_blocks-float32",
    "conv.summed_convolutions-float16",
    "matmul.linear-float32",
    "matmul.norms_between_products-float16",
    "matmul.one_row-float16",
    "operators.scans-float32",
    "operators.sorting-float32",
    "ordering.messages_along_edges-float32",
    "quantized.gated_block_of_any_rows-narrowed-float16-int4",
]
LANGUAGE_MODEL = "tests/llm/test_logits.py::test_prefill_and_32_steps[qwen2-bfloat16-b1-cuda]"
FP8 = "tests/cuda/test_fp8.py::test_rows_of_every_size_and_count[torch.float16]"
OTHERS = [
    LANGUAGE_MODEL,
    FP8,
    "tests/test_given_codes.py::test_products_and_a_tied_embedding[cuda-q6_k-torch.float16]",
    "tests/cuda/test_radix_sort.py::test_a_block_takes_several_steps[dtype0]",
    "tests/cuda/test_attention_tilings.py::test_head_sizes[80]",
    "tests/test_tuning.py::test_every_candidate_is_right[cuda-depthwise]",
    "tests/test_tuning.py::test_one_choice_serves_all_sizes[cuda]",
]
INSTRUCTIONS = "mma.sync", "wgmma", "cp.async.bulk.tensor", "st.async", "griddepcontrol.wait"


def emulate(cases, others, *options, **environment):
    tests = [*(f"tests/test_cases.py::test_matches_eager[{name}-cuda]" for name in cases), *others]
    command = "-m", "pytest", "--emulate-cuda", "--tb=short", "-p", "no:cacheprovider"
    summary = run_python(*command, *options, *tests, cwd=ROOT, **environment)
    assert re.search(rf"= {len(tests)} passed", summary), summary


@pytest.mark.exhaustive
def test_a_language_model_and_convolutions_on_a_smaller_card():
    cases = ["conv.summed_convolutions-float16"]
    emulate(cases, [LANGUAGE_MODEL, FP8], "--built-for=sm_90", "--emulated-arch=sm_86")


def test_the_portable_forms_on_a_card_that_needs_none():
    emulate(["rotary.by_halves-float16"], [FP8], "--portable")


def test_every_template_matches_eager(tmp_path):
    emulate(SLICE, OTHERS, FUSELINE_CACHE_DIR=tmp_path)

    # An entry of the cache holds a module's source, and then its PTX.
    built = "".join(path.read_text(errors="replace") for path in tmp_path.glob("*.kernel"))
    headers = sorted(ROOT.glob("cuda_kernels/*.cuh"))
    unused = [path.name for path in headers if path.read_text().splitlines()[0] not in built]
    assert headers and not unused, "Add a case that uses these to SLICE."
    ptx = "".join(re.findall(r"(?m)^\t.*$", built))
    assert [name for name in INSTRUCTIONS if name not in ptx] == []
