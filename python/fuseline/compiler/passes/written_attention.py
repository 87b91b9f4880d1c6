"""Find attention that a model spells out, so that its scores are never stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Loop, Value, originating
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import LARGEST_HEAD, attention
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.reductions import softmax
from fuseline.compiler.ops.views import reshape, transpose

Users = Mapping[Value, Sequence[Value | None]]

_FEWEST = 8  # keys, and elements of a head: fewer would be mostly padding
_LONGEST_SCORE = 16  # operators between the product and the softmax


def _is_in_order(load: Scalar, position: Index, size: Index) -> bool:
    """Whether a load names the element at a row-major position, in a value of this size."""
    return bool(load.attr.size == size and ix.flatten(load.indices, load.attr.shape) == position)


def _uncast(weights: Value, users: Users) -> Value | None:
    """What reaches a product through reshapes and casts to its type, and nothing else."""
    value = weights
    while len(users.get(value, ())) == 1 and isinstance(value.op, Loop):
        body = element(value, value.axes)
        load = next(iter(sc.loads([body])), None)
        if load is None or all(body is not x for x in (load, sc.rounded(load, weights.dtype))):
            return value
        if not _is_in_order(load, ix.flatten(value.axes, value.shape), value.size):
            break
        value = load.attr
    return None


def _softmax_of(weights: Value, users: Users) -> tuple[Value, bool] | None:
    """The scores and `safe`, if `weights` is their softmax and nothing else reads its parts."""
    powers = next(iter(weights.inputs), weights)  # as `softmax` builds them
    scores = next(iter(powers.inputs), powers)
    if scores not in users or (scores.shape, scores.dtype.compute) != (
        weights.shape,
        weights.dtype,
    ):
        return None
    parts: set[Value | None] = set()

    def same(ours: Value, theirs: Value) -> bool:
        if ours is scores or theirs is scores:
            return ours is theirs
        parts.add(theirs)
        alike = (ours.op, ours.shape, ours.dtype) == (theirs.op, theirs.shape, theirs.dtype)
        return alike and all(map(same, ours.inputs, theirs.inputs))

    for safe in (False, True):
        parts.clear()
        if same(softmax(scores, -1, safe=safe), weights):
            inner = (x for x in (scores, *parts) if x and x is not weights)
            return (
                (scores, safe) if all(parts >= set(users.get(x, [None])) for x in inner) else None
            )
    return None


def _from_product(load: Scalar, users: Users, reach: int) -> tuple[Scalar, Scalar] | None:
    """An element as a formula of a product's element at the same position, and the load of that."""
    value: Value = load.attr
    if isinstance(value.op, Matmul):
        return (load, load) if len(value.inputs) == 2 else None
    if not reach or not isinstance(value.op, Loop):
        return None
    body, position = element(value, load.indices), ix.flatten(load.indices, value.shape)
    if any(node.op in ("reduce", "fold", "check") for node in sc.walk([body])):
        return None
    loads = sc.loads([body])
    for inner in loads:
        once = sum(x.attr is inner.attr for x in loads) == 1
        in_step = (
            once
            and len(users.get(inner.attr, ())) == 1
            and _is_in_order(inner, position, value.size)
        )
        if in_step and (found := _from_product(inner, users, reach - 1)):
            return sc.rewrite([body], known={inner: found[0]})[0], found[1]
    return None


def _suits(first: Value, second: Value) -> bool:
    """Whether the kernels of attention beat those of the two products."""
    (q, k), (weights, v) = first.inputs, second.inputs
    sizes = (q.shape[2], v.shape[1])
    heads = all(isinstance(x, int) and _FEWEST <= x <= LARGEST_HEAD for x in sizes)
    paired = (first.shape, first.dtype) == (weights.shape, weights.dtype)
    several = q.shape[1] != 1 and ix.lower(k.shape[1]) >= 1 and ix.upper(k.shape[1]) >= _FEWEST
    return heads and paired and several and not (is_known(k) or is_known(v))


def _as_attention(second: Value, users: Users) -> Value | None:
    plain = isinstance(second.op, Matmul) and len(second.inputs) == 2
    weights = plain and second.dtype.compute is DType.FLOAT32 and _uncast(second.inputs[0], users)
    if not weights or weights.dtype is not DType.FLOAT32:
        return None
    batches, queries, keys = second.inputs[0].shape
    if weights.shape[-1:] != (keys,) or not (normalised := _softmax_of(weights, users)):
        return None
    scores, safe = normalised
    if not (found := _from_product(at(scores, *scores.axes), users, _LONGEST_SCORE)):
        return None
    formula, product = found
    first: Value = product.attr
    if not _suits(first, second):
        return None
    leading = (1, *scores.shape[:-2]) if scores.shape[-2:] == (queries, keys) else (batches,)
    shape = (ix.product(leading[:-1]), leading[-1], queries, keys)

    def score(dot: Scalar, *i: Index) -> Scalar:
        point = ix.bind(scores.axes, ix.unflatten(ix.flatten(i, shape), scores.shape))
        return sc.rewrite([formula], point, known={product: dot})[0]

    origin = first.origin.joined(scores.origin, weights.origin, second.origin)
    with originating(replace(origin, operator="fuseline.attention")):
        operands = (*first.inputs, transpose(second.inputs[1]))
        q, k, v = (reshape(x, (*shape[:2], *x.shape[1:])) for x in operands)
        return reshape(
            attention(q, k, v, score, lambda *_: sc.of_index(keys), safe=safe), second.shape
        )


def fuse_written_attention(graph: Graph) -> None:
    users = graph.users()
    graph.transform(lambda value: _as_attention(value, users))
