"""Flat programs written by hand, so that the runtime is tested apart from the compiler."""

import math
from pathlib import Path

import numpy as np

from fuseline import Program
from fuseline.format.flat import FlatProgram
from fuseline.native.device import build_module, cpu_arch

SOURCE = Path(__file__).with_name("kernels.cpp").read_text()
KERNELS = ["add", "copy", "gather"]
ROWS = {"name": "n", "min": 0, "max": 4096, "input": 0, "axis": 0, "scale": 1, "offset": 0}
WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)


def ref(space, index=0, access="r", size=0, offset=0):
    return {"space": space, "index": index, "offset": offset, "bytes": size, "access": access}


def port(name, shape, dtype="float32", mutated=False):
    return {"name": name, "dtype": dtype, "shape": shape, "mutated": mutated}


def kernel(name, buffers, tasks, scalars=(), **more):
    launch = {"grid": [tasks, 1, 1], "block": [1, 1, 1], "scratch": 0, "dependent": False}
    what = {"kernel": KERNELS.index(name), "buffers": buffers, "scalars": list(scalars)}
    return {"kind": "kernel", "label": name, "module": "", "source": ""} | launch | what | more


def add(a, b, out, tasks, **more):
    return kernel("add", [ref(*a), ref(*b), ref(*out, "w")], tasks, **more)


def method(inputs, outputs, steps, call=(), **more):
    plain_call = {
        "args": [{"tensor": index} for index in range(len(inputs))],
        "names": [each["name"] for each in inputs],
        "kwargs": {},
        "result": {"tensor": 0},
    }
    parts = {"inputs": inputs, "outputs": outputs, "steps": steps, "call": plain_call | dict(call)}
    return {"name": "forward", "symbols": [], "requires": [], "arena_bytes": 0} | parts | more


def flat(*methods):
    """Every program has WEIGHT as its weight, a state that starts as WEIGHT, and one of zeros."""
    binary = build_module("cpu", cpu_arch(), SOURCE)
    variant = {
        "target": "cpu",
        "arch": cpu_arch(),
        "modules": [{"source": 0, "binary": 1}],
        "kernels": [{"module": 0, "entry": name} for name in KERNELS],
        "weights": [{"name": "weight", "blob": 2}],
        "states": [
            {"name": "total", "bytes": WEIGHT.nbytes, "blob": 2},
            {"name": "zeros", "bytes": WEIGHT.nbytes, "blob": None},
        ],
        "methods": list(methods),
    }
    blobs = [SOURCE.encode(), binary, WEIGHT.tobytes()]
    return FlatProgram({"variants": [variant]}, [memoryview(blob) for blob in blobs])


def load(*methods):
    return Program.from_flat(flat(*methods), "cpu")


def adder(**more):
    """a + b, for any number of rows of 4."""
    shape = [["n"], 4]
    step = add(("input", 0), ("input", 1), ("output", 0), ["n", 4, "*"])
    inputs = [port("a", shape), port("b", shape)]
    return method(inputs, [port("sum", shape)], [step], **({"symbols": [ROWS]} | more))


def biased():
    """x + WEIGHT + WEIGHT, by way of the arena."""
    steps = [
        add(("input", 0), ("weight", 0), ("arena", 0), 12),
        add(("arena", 0), ("weight", 0), ("output", 0), 12),
    ]
    return method([port("x", [3, 4])], [port("y", [3, 4])], steps, arena_bytes=48)


def accumulator(**more):
    """Adds x to the first state, and returns the sum of both states."""
    steps = [
        add(("input", 0), ("state", 0), ("state", 0), 12),
        add(("state", 0), ("state", 1), ("output", 0), 12),
    ]
    return method([port("x", [3, 4])], [port("y", [3, 4])], steps, **more)


def identity(shape, dtype, itemsize):
    buffers = [ref("input"), ref("output", 0, "w")]
    step = kernel("copy", buffers, math.prod(shape), [itemsize], scratch=itemsize)
    return method([port("x", shape, dtype)], [port("y", shape, dtype)], [step])
