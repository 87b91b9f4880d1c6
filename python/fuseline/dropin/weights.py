"""The module's own weights. They rest in a file, so that only the program's are in memory.

A later compile, `state_dict` and PyTorch's own operators read them through a private mapping.
"""

import mmap
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from fuseline.errors import FuselineWarning

_ALIGNMENT = 64


class _Tracked:
    """A write through `.data` counts in the tensor's version, as any other does."""

    @property
    def data(self) -> Tensor:
        return Tensor.detach(self)  # type: ignore[arg-type]

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)  # type: ignore[arg-type]


class TrackedParameter(_Tracked, nn.Parameter):
    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))


class TrackedBuffer(_Tracked, Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def is_tracked(x: Tensor) -> bool:
    return isinstance(x, _Tracked)


def tracked(like: Tensor, value: Tensor) -> Tensor:
    """`value` as a parameter or a buffer, whichever `like` is. It needs no gradient."""
    kind = TrackedParameter if isinstance(like, nn.Parameter) else TrackedBuffer
    x: Tensor = Tensor._make_subclass(kind, value, False)
    vars(x).update(vars(like))
    return x


def is_ordinary(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter) or is_tracked(x)
    is_dense = x.layout is torch.strided and not (x.is_quantized or x.is_nested or x.is_meta)
    return is_plain and is_dense and not (x.is_conj() or x.is_neg())


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Its parameters, its buffers and the tensors that are plain attributes, each once."""
    holders = (
        x for part in module.modules() for x in (part._parameters, part._buffers, vars(part))
    )
    found = chain.from_iterable(holder.values() for holder in holders)
    return [*{id(x): x for x in found if isinstance(x, Tensor)}.values()]


def _memory(x: Tensor) -> tuple[torch.device, int, int]:
    storage = x.untyped_storage()
    return x.device, storage.data_ptr(), storage.nbytes()


def _storages(tensors: Sequence[Tensor]) -> dict[object, Tensor]:
    """The bytes under these tensors, once for all that share them."""
    return {
        _memory(x): torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
        for x in tensors
    }


def _views(tensors: Sequence[Tensor], old: Iterable[object], new: Iterable[Tensor]) -> list[Tensor]:
    storages = {key: x.untyped_storage() for key, x in zip(old, new, strict=True)}

    def view(x: Tensor) -> Tensor:
        storage = storages[_memory(x)]
        empty = torch.empty(0, dtype=x.dtype, device=storage.device)
        return empty.set_(storage, x.storage_offset(), x.shape, x.stride())

    return [*map(view, tensors)]


def on_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Plain tensors that share memory as these do. Those that are there already are not copied."""
    storages = _storages(tensors)
    return _views(tensors, storages, (x.to(device) for x in storages.values()))


def in_file(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that share memory as these do, and take none until they are read."""
    storages = _storages(tensors)
    folder = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often in memory
    try:
        return _views(tensors, storages, _mapped([*storages.values()], folder))
    except OSError as error:
        message = (
            f"the module's weights stay in memory beside the program's, as '{folder}' cannot "
            f"take them: {error.strerror}. Set TMPDIR to another folder."
        )
        warnings.warn(message, FuselineWarning, stacklevel=1)
        return _views(tensors, storages, (x.to("cpu", copy=True) for x in storages.values()))


def _mapped(parts: Sequence[Tensor], folder: str) -> Iterator[Tensor]:
    with tempfile.TemporaryFile(dir=folder) as file:
        offsets = []
        for x in parts:
            offsets.append(file.tell())
            file.write(x.cpu().numpy().data)
            file.write(bytes(_ALIGNMENT - x.numel() % _ALIGNMENT))
        file.write(b"\0")  # an empty file cannot be mapped
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for x, offset in zip(parts, offsets, strict=True):
        yield torch.frombuffer(memory, dtype=torch.uint8, count=x.numel() or 1, offset=offset)
