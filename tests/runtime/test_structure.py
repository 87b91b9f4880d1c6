import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuseline import Program
from fuseline.errors import FuselineError
from tests.runtime import programs as p

X = p.WEIGHT
RECORD = {"record": "model.Output", "fields": [["logits", {"tensor": 0}], ["n", {"size": ["n"]}]]}


def test_arguments_go_by_position_or_by_name():
    method = p.adder()
    method["steps"][0]["buffers"][1] = p.ref("input", 0)
    program = p.load(method)
    for result in program(X, -X), program(X, b=-X), program(b=-X, a=X):
        assert_array_equal(result, 2 * X)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, "'b' is missing"),
        ((X, X, X), {}, "at most 2 positional arguments, got 3"),
        ((X, X), {"c": X}, "'c' is unexpected"),
        ((X, X), {"a": X}, "'a' is given twice"),
    ],
)
def test_wrong_arguments(args, kwargs, message):
    with pytest.raises(FuselineError, match=message):
        p.load(p.adder())(*args, **kwargs)


def test_nested_arguments_and_fixed_values():
    call = {
        "args": [{"tuple": [{"tensor": 1}, {"float": "nan"}]}],
        "names": ["pair"],
        "kwargs": {"more": {"dict": [["x", {"tensor": 0}], ["flag", {"value": True}]]}},
    }
    program = p.load(p.adder(call=call))
    assert_array_equal(program((X, math.nan), more={"flag": True, "x": X}), 2 * X)
    for pair, more, message in [
        ((X, 0.5), {"x": X, "flag": True}, r"'pair\[1\]': expected nan, got 0.5"),
        ((X, math.nan), {"x": X, "flag": 1}, "expected True, got 1"),
        ((X,), {"x": X, "flag": True}, "expected a tuple of 2, got a tuple of 1"),
        ((X, math.nan), {"x": X}, "'more': expected a dict with keys"),
    ]:
        with pytest.raises(FuselineError, match=message):
            program(pair, more=more)


def test_nested_results():
    inner = {"dict": [["a", {"tensor": 0}], [3, {"list": [{"value": None}, {"float": "-inf"}]}]]}
    (result,) = p.load(p.adder(call={"result": {"tuple": [inner]}}))(X, X)
    assert_array_equal(result.pop("a"), 2 * X)
    assert result == {3: [None, -math.inf]}


def test_a_record_is_the_models_own_class_where_that_is_known():
    flat = p.flat(p.adder(call={"result": RECORD}))
    flat.records = {"forward": {"model.Output": lambda fields: SimpleNamespace(**fields)}}
    result = Program.from_flat(flat, "cpu").session()(X, X)
    assert (type(result), result.n) == (SimpleNamespace, 3)


def test_otherwise_a_record_is_a_mapping():
    result = p.load(p.adder(call={"result": RECORD}))(X, X)
    assert result.logits is result["logits"] is result[0]
    assert (list(result), result[1:], hasattr(result, "loss")) == (["logits", "n"], (3,), False)
    assert np.array_equal(pickle.loads(pickle.dumps(result)).logits, 2 * X)
