"""Checks Metal source with the host's compiler, against the stand-in header beside this file."""

import re
import subprocess
from pathlib import Path

from fuseline.backends.metal.backend import MetalBackend
from fuseline.backends.sources import module_source

MOST_BUFFERS = 31
# What g++ would accept and Metal does not. CUDA's names and GCC's begin with two underscores.
FOREIGN = re.compile(
    r"\b(?:__\w+|_Float\d+|asm|double|long long|goto|new|delete|throw|virtual|pragma GCC)\b"
)


def run_compiler(source, *flags):
    """The language is C++14, with attributes that g++ does not know."""
    language = "-x", "c++", "-std=c++14", "-pedantic-errors", "-Wno-attributes"
    command = "g++", *language, "-nostdinc", "-I", Path(__file__).parent, *flags, "-"
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def check_source(source):
    foreign = FOREIGN.findall(re.sub(r"//.*", "", source))
    assert not foreign, f"Metal has no {sorted(set(foreign))}"
    assert f"[[buffer({MOST_BUFFERS})]]" not in source, f"Metal binds only {MOST_BUFFERS} buffers"
    run_compiler(source, "-fsyntax-only")


def check_for_metal(graph):
    """Every kernel of an optimised graph is Metal source."""
    steps = MetalBackend("").lower(graph.clone())
    check_source(module_source(MetalBackend.folder, dict.fromkeys(x["kernel"] for x in steps)))
