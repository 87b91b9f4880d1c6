"""The contract on results, as docs/usage.md states it."""

import torch
from torch import Tensor

UNWRITTEN = 113  # fills a result before a check, since the zeros of fresh memory may be right


class Mismatch(Exception):
    """A result is not the reference's."""


def _rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def relative_error(actual: Tensor, eager: Tensor, exact: Tensor, more: float = 0) -> float:
    """The relative RMS error. It may be twice eager's own plus a rounding, or else 1e-5."""
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
        kinds = (f"{x.dtype}{list(x.shape)}" for x in (actual, eager))
        raise Mismatch("is {}, not {}".format(*kinds))
    rounded = actual.isfinite() & eager.isfinite() & eager.is_floating_point()
    if not rounded.all():
        if wrong := int((~rounded & (actual != eager) & ~(actual.isnan() & eager.isnan())).sum()):
            raise Mismatch(f"differs in {wrong} of its {eager.numel()} values")
        actual, eager, exact = (x[rounded] for x in (actual, eager, exact))
    if not actual.numel():
        return 0.0
    scale = _rms(exact) or 1
    error, own = (_rms(x - exact) / scale for x in (actual, eager))
    allowed = max(2 * own + torch.finfo(eager.dtype).eps, 1e-5) + more
    if not error <= allowed:
        raise Mismatch(f"has relative error {error:.1e}, where {allowed:.1e} is allowed")
    return error
