"""Index arithmetic, which simplifies as it goes, against plain integers at every point."""

import itertools
import operator
import random

import numpy as np
import pytest

from fuseline.compiler.ir import index as ix

S, T = ix.Symbol("s", 1, 5), ix.Symbol("t", 2, 3)
VARS = (ix.Var("i", 6), ix.Var("j", S), ix.Var("k", 2 * T))
GRID = [
    (s, t, *point)
    for s, t in itertools.product(range(1, 6), range(2, 4))
    for point in itertools.product(range(6), range(s), range(2 * t))
]
POINTS = dict(zip((S, T, *VARS), np.array(GRID).T, strict=True))
SIZES = (1, 2, 3, 4, 6, 12, S, T, 2 * S, S * T, S + 1, 2 * T - 1)


@pytest.fixture(params=range(2))
def draws(request):
    return itertools.repeat(random.Random(request.param), 300)


def values(x, points=POINTS):
    return np.broadcast_to(ix.evaluate(x, points), len(GRID))


def expression(r, depth=3):
    """An index, and what the same operations give on integers."""
    if depth == 0:
        x = r.choice([*VARS, *VARS, S, T, r.randint(-7, 7)])
        return x, values(x)
    (a, left), (b, right) = expression(r, depth - 1), expression(r, r.randrange(depth))
    size, scale = r.choice(SIZES), r.choice([*SIZES, -1, -2, -S])
    return r.choice(
        [
            lambda: (a * scale + b, left * values(scale) + right),
            lambda: (a * size + b % size, left * values(size) + right % values(size)),
            lambda: (a - b, left - right),
            lambda: (a * b, left * right),
            lambda: (a // size, left // values(size)),
            lambda: (a % size, left % values(size)),
            lambda: (ix.minimum(a, b), np.minimum(left, right)),
            lambda: (ix.maximum(a, b), np.maximum(left, right)),
        ]
    )()


def test_values_and_bounds(draws):
    for r in draws:
        x, expected = expression(r)
        assert (values(x) == expected).all(), x
        assert ix.lower(x) <= expected.min() <= expected.max() <= ix.upper(x), x


def test_what_is_proved_is_true(draws):
    proofs = 0
    for r in draws:
        (a, left), (b, right), size = expression(r, 2), expression(r, 1), r.choice(SIZES)
        if ix.at_most(a, b):
            proofs += 1
            assert (left <= right).all(), (a, b)
        if ix.within(a, size):
            assert ((left >= 0) & (left < values(size))).all(), (a, size)
    assert proofs > 20


def test_substitute(draws):
    for r in draws:
        x, _ = expression(r)
        mapping = {var: expression(r, 2)[0] % var.extent for var in r.sample(VARS, 2)}
        moved = POINTS | {var: values(new) for var, new in mapping.items()}
        assert (values(ix.substitute(x, mapping)) == values(x, moved)).all(), (x, mapping)


def test_stride(draws):
    for r in draws:
        (x, expected), var = expression(r, 2), r.choice(VARS)
        if (step := ix.stride(x, var)) is not None:
            start = values(x, POINTS | {var: 0})
            assert (expected == start + values(step) * POINTS[var]).all(), (x, var)


def test_flatten_undoes_unflatten(draws):
    for r in draws:
        shape = r.choices(SIZES, k=r.randint(1, 4))
        x, expected = expression(r, 2)
        indices = ix.unflatten(x, shape)
        rest = expected
        for index, size in zip(indices[:0:-1], shape[:0:-1], strict=True):
            rest, digit = np.divmod(rest, values(size))
            assert (values(index) == digit).all(), (x, shape)
        assert (values(ix.flatten(indices, shape)) == expected).all(), (x, shape)


@pytest.mark.parametrize("order", list(itertools.permutations(VARS)), ids=str)
def test_invert_finds_the_point(order):
    flat = ix.flatten(order, [var.extent for var in order])
    position = ix.Var("position", ix.product(var.extent for var in order))
    mapping = ix.invert(flat, VARS, position)
    for var in VARS:
        assert (values(mapping[var], POINTS | {position: values(flat)}) == POINTS[var]).all()


@pytest.mark.parametrize("change", [operator.add, operator.mul, operator.floordiv, operator.mod])
def test_invert_refuses_gaps_and_repeats(change):
    flat = ix.flatten(VARS, [var.extent for var in VARS])
    assert ix.invert(change(flat, 2), VARS, 0) is None
