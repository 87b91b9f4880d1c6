"""Each contender turns a model and its input into a call to time, and figures of its own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fuseline

from .turns import gpu_turn

Call = Callable[[], Any]
Figures = dict[str, Any]
Inputs = tuple[torch.Tensor, ...]


def with_fuseline(model: nn.Module, inputs: Inputs, tune: bool = False) -> tuple[Call, Figures]:
    device = inputs[0].device.type
    program = fuseline.compile(model, inputs, device=device, fallback="error", tune=tune)
    names = "dispatches", "arena_bytes", "weight_bytes"
    return partial(program, *inputs), {name: getattr(program.report, name) for name in names}


def eager(model: nn.Module, inputs: Inputs) -> tuple[Call, Figures]:
    return partial(model, *inputs), {}


def _best_form(model: nn.Module, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    """Channels-last, and with cuDNN's fastest kernels already found."""
    torch.backends.cudnn.benchmark = True
    model, (x, *others) = copy.deepcopy(model), inputs
    if x.ndim == 4:
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    with gpu_turn():
        model(x, *others)
    return model, (x, *others)


def torch_compile(
    model: nn.Module, inputs: Inputs, mode: str = "max-autotune"
) -> tuple[Call, Figures]:
    import torch._inductor.config
    from torch._inductor.runtime.benchmarking import benchmarker

    torch._inductor.config.freezing = True
    benchmarker.benchmark_gpu = gpu_turn()(benchmarker.benchmark_gpu)
    model, inputs = _best_form(model, inputs)
    return partial(torch.compile(model, mode=mode), *inputs), {}


def replayed(call: Call) -> Call:
    """Its kernels as a CUDA graph: no guards, no copy of the input and no fresh outputs."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        output = call()

    def replay(_owner_of_weights_and_input: Call = call) -> Any:
        graph.replay()
        return output

    return replay


def bare_graph(
    model: nn.Module, inputs: Inputs, mode: str = "max-autotune-no-cudagraphs"
) -> tuple[Call, Figures]:
    return replayed(torch_compile(model, inputs, mode)[0]), {}


def eager_graph(model: nn.Module, inputs: Inputs) -> tuple[Call, Figures]:
    return replayed(eager(*_best_form(model, inputs))[0]), {}


def onnx_runtime(model: nn.Module, inputs: Inputs) -> tuple[Call, Figures]:
    """With all its graph optimisations, on as many threads as PyTorch has."""
    import onnxruntime

    exported = torch.onnx.export(_Leaves(model).eval(), inputs, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: [*map(torch.from_numpy, session.run(None, feed))], {}


class _Leaves(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return tree_leaves(self.model(*inputs))


CONTENDERS: dict[str, Callable[[nn.Module, Inputs], tuple[Call, Figures]]] = {
    "fuseline": with_fuseline,
    "tuned": partial(with_fuseline, tune=True),
    "eager": eager,
    "torch.compile": torch_compile,
    "bare graph": bare_graph,
    "default graph": partial(bare_graph, mode="default"),
    "eager graph": eager_graph,
    "ONNX Runtime": onnx_runtime,
}
