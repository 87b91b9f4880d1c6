"""Makes the whole suite test what a file does on another card than its own."""

from dataclasses import replace

from fuseline.compiler.backends import targets
from fuseline.compiler.backends.cuda.target import CudaTarget


def build_for(arch):
    """Programs are compiled for `arch`, and the loader fits them to the card at hand."""
    usual = targets._cuda
    targets._cuda = lambda *_: usual(arch, targets._MULTIPROCESSORS[arch])


def take_portable_forms():
    """Even on a card that has no need of them."""
    usual = CudaTarget.step

    def step(*arguments):
        made = usual(*arguments)
        if not getattr(made, "portable", None):
            return made
        kernel = replace(made.kernel, source=f"#define FL_PORTABLE\n{made.kernel.source}")
        return replace(made, **vars(made.portable), kernel=kernel, portable=None, tensor_maps=())

    CudaTarget.step = step
