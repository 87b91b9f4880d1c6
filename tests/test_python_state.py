"""What a model keeps in Python from call to call: it becomes state, does not matter, or is refused.

The compiler's frontend decides all of it, so most of these build no kernels.
"""

import contextlib
import contextvars
import copy
import dataclasses
import datetime as dt
import functools
import io
import itertools
import logging
import multiprocessing
import os
import queue
import random
import sys
import threading
import time
import tracemalloc
from collections import Counter, OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.optim.lr_scheduler import LRScheduler, StepLR
from torch.quasirandom import SobolEngine

import fuseline
from fuseline.compiler.frontend.capture import export_model
from fuseline.compiler.frontend.python_state.finder import StateFinder
from fuseline.errors import FuselineError

X = torch.arange(4.0)
CALLS = 0
MODE = contextvars.ContextVar("mode", default=0)
LENGTHS = ({0: Dim("n", max=16)},)


class Model(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def model(**attributes):
    """Makes a function of (module, x) into a maker of modules."""
    return lambda step: lambda: Model(step, **copy.deepcopy(attributes))


def captured(model, *args, shapes=None):
    return export_model(model, {"forward": fuseline.Example(args or (X,), None, shapes)})


def plain(value):
    """Something to compare, for all that the models here keep."""
    if isinstance(value, torch.Tensor):
        assert type(value) in (torch.Tensor, nn.Parameter)
        return id(value), value.tolist(), plain(vars(value))
    if isinstance(value, np.ndarray):
        return value.tobytes(), value.flags.writeable
    if isinstance(value, io.StringIO):
        return value.tell()
    if isinstance(value, SimpleNamespace) and hasattr(value, "next"):
        return value.n
    if isinstance(value, dict):
        return id(value), [(key, plain(x)) for key, x in value.items()]
    if isinstance(value, list | tuple | deque):
        return id(value), [*map(plain, value)]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, nn.Module | Helper | SimpleNamespace | SobolEngine | LRScheduler):
        return plain(vars(value))
    return repr(value)


class Helper:
    def __init__(self):
        self.count, self.total = 0, torch.zeros(4)

    def tick(self):
        self.count += 1
        return self.count


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


@dataclasses.dataclass
class Carry:
    h: torch.Tensor
    scale: float = 0.5


# Refused


@model(n=0)
def hundredth_call(m, x):
    m.n += 1
    return x * 2 if m.n % 100 == 0 else x + 1


@model(n=0, warm=False)
def flag_from_a_counter(m, x):
    y = x + 1 if m.warm else x - 1
    m.n += 1
    m.warm = m.n > 50
    return y


@model(a=False, b=False)
def third_call(m, x):
    y = x * 2 if m.b else x + 1
    m.a, m.b = True, m.a
    return y


@model(past=deque([torch.zeros(4)] * 40, maxlen=41))
def delay_line(m, x):
    m.past.append(x)
    return m.past[0] + x


@model(window=deque([0.0] * 60, maxlen=60))
def delay_line_of_numbers(m, x):
    m.window.append(1.0)
    return x + m.window[0]


@model(seen=[])
def length_of_a_log(m, x):
    m.seen.append(1)
    return x + (len(m.seen) > 70)


@model(h=None)
def state_that_starts_as_none(m, x):
    m.h = x if m.h is None else m.h + x
    return m.h * 1


@model()
def first_input(m, x):
    if not hasattr(m, "origin"):
        m.origin = x * 1
    return x - m.origin


@model(noise=None)
def noise_drawn_once(m, x):
    m.noise = torch.randn(4) if m.noise is None else m.noise
    return x + m.noise


@model(helper=Helper())
def helper_object(m, x):
    return x * (m.helper.tick() > 30)


@model(slots=Slotted())
def slots(m, x):
    m.slots.count += 1
    return x * (m.slots.count > 30)


@model(counts=Counter())
def counter_in_a_dict(m, x):
    m.counts["calls"] += 1
    return x + m.counts["calls"] // 9


@model(steps=np.zeros(1))
def numpy_array(m, x):
    m.steps[0] += 1
    return x * float(m.steps[0] > 20)


@model(bytes=bytearray(1))
def bytes_in_place(m, x):
    m.bytes[0] += 1
    return x * (m.bytes[0] > 20)


@model(rng=np.random.default_rng(0))
def own_generator(m, x):
    return x * 2 if m.rng.random() < 1e-9 else x + 1


@model(rng=random.Random(0), order=[0, 1])
def shuffled(m, x):
    order = [0, 1]
    m.rng.shuffle(order)
    return x[order]


@model()
def python_random(m, x):
    return x * 2 if random.random() < 1e-9 else x + 1


@model()
def fresh_generator(m, x):
    return x + torch.tensor(np.random.default_rng().random(4))


@model()
def bytes_of_the_system(m, x):
    return x + int.from_bytes(os.urandom(6))


@model()
def seeded(m, x):
    torch.manual_seed(0)
    return x + torch.randn(4)


@model()
def seeded_in_a_fork(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return x + torch.rand_like(x)


@model()
def global_counter(m, x):
    global CALLS  # noqa: PLW0603
    CALLS += 1
    return x * (CALLS > 1000)


@model()
def context_variable(m, x):
    MODE.set(MODE.get() + 1)
    return x * (MODE.get() > 1000)


@model(total=None)
def lazy_tensor_counter(m, x):
    m.total = torch.zeros(1) if m.total is None else m.total
    m.total += 1
    return x * m.total


@model(h=torch.zeros(4, dtype=torch.int64))
def changing_type(m, x):
    m.h = m.h + x
    return m.h * 1


def overlapping_views():
    def step(m, x):
        m.head.add_(1)
        return x + m.whole

    whole = torch.zeros(4)
    return Model(step, whole=whole, head=whole[:2])


def weights_that_are_zero_now():
    def step(m, x):
        m.first, scale = False, 2 if m.first else 3
        return x * (m.gain * scale)

    return Model(step, gain=nn.Parameter(torch.zeros(4)), first=True)


def iterator():
    return Model(lambda m, x: x * next(m.steps), steps=itertools.count(1))


def generator():
    return Model(lambda m, x: x * next(m.steps), steps=(n for n in range(1, 9)))


def queued():
    def step(m, x):
        m.waiting.put(1)
        return x * (m.waiting.qsize() > 9)

    return Model(step, waiting=queue.Queue())


def closure():
    ticks = 0

    def step(m, x):
        nonlocal ticks
        ticks += 1
        return x * (ticks > 99)

    return Model(step)


def class_attribute():
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x * (self.calls > 99)

    return Counted()


def computed_method():
    class Modal(nn.Module):
        def forward(self, x):
            return getattr(self, "_".join(["run", "counted"]))(x)

        def run_counted(self, x):
            return x * (tick() > 99)

    tick = Helper().tick
    return Modal()


def default_argument():
    def step(m, x, seen=[]):  # noqa: B006
        seen.append(1)
        return x * (len(seen) > 99)

    return Model(step)


def cached_and_changed():
    store = functools.cache(lambda: {"n": 0})

    def step(m, x):
        store()["n"] += 1
        return x * (store()["n"] > 99)

    return Model(step)


def computed_name():
    def step(m, x):
        for name in m.names:
            setattr(m.box, name, getattr(m.box, name) + 1)
        return x * (getattr(m.box, m.names[0]) > 99)

    box = Helper()
    vars(box)["".join("unheard")] = 0
    return Model(step, names=[*vars(box)][-1:], box=box)


def ring():
    def step(m, x):
        y = x + 1 if m.node is m.last else x - 1
        m.node = m.node.next
        return y

    nodes = [SimpleNamespace(n=n) for n in range(40)]
    for a, b in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        a.next = b
    return Model(step, node=nodes[0], last=nodes[-1])


@model(todo=[None] + [1] * 40)
def item_that_is_none(m, x):
    return x - 1 if m.todo.pop() is None else x + 1


@model(n=0)
def comparison_that_is_true(m, x):
    m.n += 1
    return x - 1 if (m.n > 50) is True else x + 1


def end_of_an_iterator():
    return Model(lambda m, x: x - 1 if next(m.it, None) is None else x + 1, it=iter(range(40)))


def type_of_an_item():
    return Model(lambda m, x: x + (type(next(m.it, "")) is str), it=iter(range(40)))


def stop_iteration():
    def step(m, x):
        try:
            next(m.it)
        except StopIteration:
            return x - 1
        return x + 1

    return Model(step, it=iter(range(40)))


@model(todo=[1] * 40)
def index_error(m, x):
    def take():
        m.todo.pop()

    with contextlib.suppress(IndexError):
        take()
        return x + 1
    return x - 1


@model(n=0)
def text_of_a_counter(m, x):
    m.n += 1
    text = f"{m.n}"
    logging.getLogger(__name__).debug(text)
    return x * (text == "50")


@model(n=0, scale=1)
def rare_assignment(m, x):
    m.n += 1
    if m.n > 50:
        m.scale = 2
    return x * m.scale


def method_named_like_a_log():
    class Counted(nn.Module):
        n, scale = 0, 1

        def warn(self):
            self.scale = 2

        def forward(self, x):
            self.n += 1
            if self.n > 50:
                self.warn()
            return x * self.scale

    return Counted()


@model(seen=[])
def largest_so_far(m, x):
    m.seen.append(1)
    return x * (max(50, len(m.seen)) - 49)


def event():
    def step(m, x):
        y = x + m.started.is_set()
        m.started.set()
        return y

    return Model(step, started=threading.Event())


def sobol():
    return Model(lambda m, x: x + m.engine.draw(1)[0], engine=SobolEngine(4))


def scheduler():
    def step(m, x):
        m.schedule.step()
        return x * m.schedule.get_last_lr()[0]

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
    schedule = StepLR(optimizer, 50)
    optimizer.step()
    schedule.step()
    return Model(step, schedule=schedule)


def shared_value():
    def step(m, x):
        m.count.value += 1
        return x * (m.count.value > 50)

    return Model(step, count=multiprocessing.Value("i", 0))


def thread_local():
    def step(m, x):
        m.local.n = getattr(m.local, "n", 0) + 1
        return x * (m.local.n > 50)

    return Model(step, local=threading.local())


@model()
def environment(m, x):
    os.environ["MODEL_CALLS"] = os.environ.get("MODEL_CALLS", "") + "x"
    return x * (len(os.environ["MODEL_CALLS"]) > 50)


@model(text=io.StringIO("1" * 50 + "2"))
def position_in_text(m, x):
    return x * int(m.text.read(1))


@model(w=nn.Parameter(torch.ones(4)))
def attribute_of_a_weight(m, x):
    m.w.uses = getattr(m.w, "uses", 0) + 1
    return x * m.w * (m.w.uses > 50)


@model(a=np.zeros(4, np.float32))
def array_through_a_tensor(m, x):
    return torch.from_numpy(m.a).add_(x) * 1


@model(a=np.zeros(1 << 19, np.float32))
def large_array_through_a_tensor(m, x):
    total = torch.as_tensor(m.a[4:])[:4]
    total += x
    return total * 1


@model(a=np.zeros(1 << 18))
def large_array(m, x):
    m.a[0] += 1
    return x * float(m.a[0] > 20)


def system_random():
    return Model(lambda m, x: x * 2 if m.rng.random() < 1e-9 else x + 1, rng=random.SystemRandom())


@model()
def rare_fresh_noise(m, x):
    return x * 2 if np.random.default_rng().random() < 1e-9 else x + 1


@model()
def clock(m, x):
    return x * (time.time() > 1e12)


@model()
def calendar(m, x):
    return x * dt.datetime.now(dt.UTC).year


REFUSED = {
    hundredth_call: "'n'",
    flag_from_a_counter: "'n'|'warm'",
    third_call: "'b'",
    delay_line: "'past",
    delay_line_of_numbers: "'window",
    length_of_a_log: "'seen'",
    state_that_starts_as_none: "'h'",
    first_input: "'origin'",
    noise_drawn_once: "'noise'",
    helper_object: "'helper.count'",
    slots: "'slots.count'",
    counter_in_a_dict: r"'counts\['calls'\]'",
    numpy_array: "'steps'",
    bytes_in_place: "'bytes'",
    own_generator: "'rng'",
    shuffled: "'rng'",
    python_random: "'random",
    fresh_generator: "random numbers",
    bytes_of_the_system: "random numbers",
    seeded: "seed",
    seeded_in_a_fork: "seed",
    global_counter: "'CALLS'",
    context_variable: "'MODE'",
    lazy_tensor_counter: "'total'",
    changing_type: r"'h'.*int64\[4\] to torch.float32",
    overlapping_views: "shares memory with 'head'",
    weights_that_are_zero_now: "'first'",
    iterator: "'steps'",
    generator: "'steps'",
    queued: "'waiting.queue'",
    closure: "'ticks'",
    class_attribute: "'Counted.calls'",
    computed_method: "'tick.count'",
    default_argument: "'step",
    cached_and_changed: "'store",
    computed_name: "'box.unheard'",
    ring: "'node",
    item_that_is_none: "'todo'",
    comparison_that_is_true: "'n'",
    end_of_an_iterator: "'it'",
    type_of_an_item: "'it'",
    stop_iteration: "'it'",
    index_error: "'todo'",
    text_of_a_counter: "(?s)'n'.*is_compiling",
    rare_assignment: "'n'",
    method_named_like_a_log: "'n'",
    largest_so_far: "'seen'",
    event: "'started",
    sobol: "'engine",
    scheduler: "'schedule",
    shared_value: "'count",
    thread_local: "'local.n'",
    environment: "'os.environ'",
    position_in_text: "'text'",
    attribute_of_a_weight: "'w.uses'",
    array_through_a_tensor: "array 'a'",
    large_array_through_a_tensor: "array 'a'",
    large_array: "'a'",
    system_random: "'rng'",
    rare_fresh_noise: r"default_rng\(\)",
    clock: r"time.time\(\)",
    calendar: r"datetime.now\(\)",
}


@pytest.fixture(autouse=True, scope="module")
def imported():
    """Some libraries draw a random number when they are imported."""
    fuseline.compile(nn.ReLU(), (X,), device="cpu")


@pytest.fixture(autouse=True)
def own_threads(monkeypatch):
    """The thread that talks to xdist's controller can reach every test, and so all of this file."""
    others, frames = sys._current_frames().keys() - {threading.get_ident()}, sys._current_frames
    monkeypatch.setattr(
        sys, "_current_frames", lambda: {n: x for n, x in frames().items() if n not in others}
    )


def everything(model):
    states = random.getstate(), torch.get_rng_state().tolist(), str(np.random.get_state())
    return plain(model), CALLS, MODE.get(), states, os.environ.get("MODEL_CALLS"), time.time


@pytest.mark.parametrize(("make", "name"), REFUSED.items(), ids=map(str, REFUSED.values()))
def test_state_that_a_later_call_depends_on_is_refused_by_name(make, name):
    model = make()
    before = everything(model)
    with pytest.raises(FuselineError, match=name):
        captured(model)
    assert everything(model) == before


def test_an_iterator_is_left_where_it_was():
    model = generator()
    with pytest.raises(FuselineError):
        captured(model)
    assert next(model.steps) == 1


# State, and changes that do not matter


@model(carry=(torch.zeros(4), torch.ones(4)))
def tuple_of_tensors(m, x):
    h, c = m.carry
    m.carry = (c + x, h * 2)
    return h + c


@model(layers=[torch.zeros(4), torch.ones(4)], scales={"a": torch.ones(4), "b": 2.0})
def items(m, x):
    for n, h in enumerate(m.layers):
        x = m.layers[n] = h + x
    m.scales["a"] = m.scales["a"] * m.scales["b"]
    return x * m.scales["a"]


@model(carry=Carry(torch.ones(4)))
def replaced_dataclass(m, x):
    m.carry = Carry(m.carry.h * m.carry.scale + x)
    return m.carry.h * 1


@model(past=deque([torch.zeros(4)] * 2, maxlen=2))
def full_delay_line(m, x):
    oldest = m.past[0]
    m.past.append(x * 1)
    return oldest + x


@model(helper=Helper(), count=torch.zeros(1), clock=torch.zeros(1))
def in_place(m, x):
    m.helper.total.add_(x)
    m.count += 1
    m.clock = m.clock + 2
    return m.helper.total * m.count + m.clock


def one_tensor_twice():
    def step(m, x):
        m.h, m.c = m.h + x, m.c - x
        return m.h * m.c

    zeros = torch.zeros(4)
    return Model(step, h=zeros, c=zeros)


def tensor_in_a_closure():
    total = torch.zeros(4)

    def step(x):
        nonlocal total
        total = total + x
        return total * 1

    return step


def module_in_a_closure():
    inner = Model(lambda m, x: m.total.add_(x) * 1)
    inner.register_buffer("total", torch.ones(4))
    return lambda x: inner(x) + inner(x)


def module_with_two_names():
    def step(m, x):
        m.total = m.total + x
        return m.total * 1

    inner = Model(step)
    inner.register_buffer("total", torch.ones(4))
    return nn.Sequential(inner, inner)


STATE = {
    tuple_of_tensors: ["carry[0]", "carry[1]"],
    items: ["layers[0]", "layers[1]", "scales['a']"],
    replaced_dataclass: ["carry.h"],
    full_delay_line: ["past[0]", "past[1]"],
    in_place: ["clock", "count", "helper.total"],
    one_tensor_twice: ["c", "h"],
    tensor_in_a_closure: ["total"],
    module_in_a_closure: ["inner.total"],
    module_with_two_names: ["0.total"],
}


@pytest.mark.parametrize(("make", "names"), STATE.items(), ids=map(str, STATE.values()))
def test_a_tensor_that_keeps_its_shape_is_state(make, names):
    model = make()
    before = everything(model)
    program = fuseline.compile(model, (X,), device="cpu")
    assert everything(model) == before
    assert sorted(program.get_state()) == names
    for k in (1, -2, 3, 5):
        torch.testing.assert_close(program(X * k), model(X * k))


def test_state_in_an_attribute_stays_wide():
    program = fuseline.compile(in_place(), (X,), device="cpu", dtype=torch.bfloat16)
    model, x = in_place(), torch.full((4,), 1.0)
    program(x * 256), model(x * 256)
    torch.testing.assert_close(program(x), model(x))


@model(calls=0, seconds=0.0, log=[], stats=OrderedDict(n=0, scale=2), mean=0.0, last=torch.ones(4))
def statistics(m, x):
    start = time.perf_counter()
    m.calls += 1
    m.stats["n"] = m.stats["n"] + 1
    m.last = y = x * m.stats["scale"]
    m.log.append({"call": m.calls, "y": y.detach()})
    m.mean = 0.9 * m.mean + 0.1 * y.mean()
    logging.getLogger(__name__).debug("call %d", m.calls)
    m.seconds += time.perf_counter() - start
    return y


@model(table=None)
def lazy_table(m, x):
    if m.table is None:
        m.table = torch.empty(8)
        m.table[:] = torch.arange(8).cos() * x.new_ones(8)
    return x * m.table[:4]


@model(tables={})
def tables_by_size(m, x):
    if (key := (x.dtype, 4)) not in m.tables:
        m.tables[key] = torch.arange(4.0).sin()
    return x + m.tables[key]


@model(table=torch.arange(4.0).double())
def moved_table(m, x):
    m.table = m.table.to(x)
    return x + m.table


@model(drop=0.1)
def unused_draw(m, x):
    skip = np.random.uniform(0, 1) + random.random()
    return x if m.training and skip < m.drop else x + 1


@model()
def seeded_numpy(m, x):
    np.random.seed(1)
    return x + torch.tensor(np.random.rand(4) + np.random.default_rng(2).random(4))


@model()
def seed_without_noise(m, x):
    torch.manual_seed(5)
    return x + 1


@model(n=0)
def counter_and_branches(m, x):
    m.n += 1
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * x.max().item()


def numbered():
    def step(m, x):
        m.request = next(m.ids)
        return x + 1

    return Model(step, ids=itertools.count())


def cached_table():
    table = functools.lru_cache(4)(lambda n: torch.arange(float(n)).cos())
    return Model(lambda m, x: x * table(4))


def cached_property():
    class Cached(nn.Module):
        @functools.cached_property
        def table(self):
            return torch.arange(4.0).cos()

        def forward(self, x):
            return x * self.table

    return Cached()


def merged_once():
    def step(m, x):
        m.merged = m.inner.weight.t() * 2 if m.merged is None else m.merged
        return x @ m.merged

    return Model(step, inner=nn.Linear(4, 4), merged=None)


def weight_norm():
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(nn.Linear(4, 4))


def hooked():
    inner, seen = nn.Linear(4, 4), {}
    inner.register_forward_hook(lambda module, _, y: seen.update({len(seen) < 0: y}))
    return Model(lambda m, x: m.inner(x), inner=inner, seen=seen)


@model(n=0, lines=[])
def logged_counter(m, x):
    m.n += 1
    log = logging.getLogger(__name__)
    log.debug(f"call {m.n:>4}, {m.n / 2:.1f}")
    log.warning("call %d", m.n)
    text = "call " + str(m.n)
    log.debug(text)
    if m.n % 100 == 0:
        print(f"call {m.n}: {x.mean().item()}")
    return x + 1


@model(n=0, most=0, peak=0.0, slowest=0.0)
def records(m, x):
    start = time.perf_counter()
    m.n += 1
    m.most = max(m.most, m.n)
    m.peak = max(m.peak, x.max())
    m.slowest = max(time.perf_counter() - start, m.slowest)
    return x + 1


@model(recent=[], latest=[], window=deque(maxlen=3))
def bounded_histories(m, x):
    y = x + 1
    m.recent.append(y)
    if len(m.recent) > 10:
        m.recent.pop(0)
    if m.latest is not None:
        m.latest.append(y)
    while len(m.latest) > 20:
        del m.latest[0]
    m.window.append(y)
    return y


@model(p=0.5)
def stochastic_depth(m, x):
    for _ in range(12):
        if random.random() < m.p and m.training:
            continue
        keep = np.random.rand() > m.p or not m.training
        x = x + 1 if keep else x
    return x


@model(n=0, seen=[])
def counter_in_a_try(m, x):
    try:
        m.n += 1
        m.seen.append(m.n)
        return x + 1
    except Exception:
        return x


@model(n=0)
def left_out_when_compiling(m, x):
    m.n += 1
    if not torch.compiler.is_compiling():
        m.text = f"{m.n}".zfill(4)
    return x + 1


@model(w=torch.ones(4))
def output_on_a_tensor(m, x):
    m.w.last = x * m.w
    return x + 1


@model(scratch=np.zeros(4, np.float32), table=np.ones(1 << 18, np.float32))
def scratch_array(m, x):
    return torch.from_numpy(m.scratch).copy_(x) + torch.from_numpy(m.table)[:4]


@model(a=np.ones(4, np.float32))
def copy_of_an_array(m, x):
    return torch.tensor(m.a).add_(x) + torch.from_numpy(m.a).double().add_(1).float()


def read_only_uses():
    def step(m, x):
        m.text.seek(0)
        with m.lock:
            return x + int(m.text.read()) + m.stop.is_set() + ("NO_SUCH_NAME" in os.environ)

    return Model(step, stop=threading.Event(), lock=threading.Lock(), text=io.StringIO("3"))


HARMLESS = [
    *(statistics, lazy_table, tables_by_size, moved_table, unused_draw, seeded_numpy),
    *(seed_without_noise, counter_and_branches, numbered, cached_table, cached_property),
    *(merged_once, weight_norm, hooked, logged_counter, records, bounded_histories),
    *(stochastic_depth, counter_in_a_try, left_out_when_compiling, output_on_a_tensor),
    *(scratch_array, copy_of_an_array, read_only_uses),
]


@pytest.mark.filterwarnings("ignore::fuseline.FuselineWarning")
@pytest.mark.parametrize("make", HARMLESS, ids=map(str, range(len(HARMLESS))))
def test_a_change_that_does_not_matter_compiles(make):
    model = make()
    before = everything(model)
    program = fuseline.compile(model, (X,), device="cpu")
    assert everything(model) == before
    assert program.report.state_bytes == 0
    for k in (1, -2):
        with torch.no_grad():
            expected = model(X * k)
        assert type(expected) is torch.Tensor
        torch.testing.assert_close(program(X * k), expected)


@pytest.mark.parametrize("stale", [lambda n, held: n > held, lambda n, held: n != held])
def test_a_table_that_follows_a_dynamic_length(stale):
    def step(m, x):
        if stale(x.shape[0], m.length):
            m.length, m.table = x.shape[0], torch.arange(x.shape[0]) * 0.5
        return x + m.table[: x.shape[0]]

    model = Model(step, length=0, table=None)
    program = fuseline.compile(model, (X,), device="cpu", dynamic_shapes=LENGTHS)
    for n in (9, 3, 1):
        torch.testing.assert_close(program(torch.ones(n)), model(torch.ones(n)))


def test_the_first_of_dynamic_lengths_is_state():
    def step(m, x):
        m.scale = m.scale or 1 / x.shape[0]
        return x * m.scale

    captured(Model(step, scale=None))
    with pytest.raises(FuselineError, match="'scale'"):
        captured(Model(step, scale=None), shapes=LENGTHS)


def test_what_one_size_leaves_for_another():
    def step(m, x):
        if x.shape[0] == 1:
            return x * m.count
        m.count = x.shape[0]
        return x + 1

    with pytest.raises(FuselineError, match="'count'"):
        captured(Model(step, count=0), shapes=LENGTHS)


def test_a_model_that_changes_nothing_is_traced_once(monkeypatch):
    import transformers

    monkeypatch.delattr(StateFinder, "find")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    for name in ("bert", "llama"):
        config = transformers.AutoConfig.for_model(name, num_hidden_layers=1, vocab_size=9, **sizes)
        captured(transformers.AutoModel.from_config(config).eval(), torch.ones(1, 4).long())
    captured(nn.LSTM(4, 4), X[None])


def test_a_clock_that_is_named_and_never_asked_needs_no_dry_run(monkeypatch):
    module = Model(lambda m, x: x * (time.time() if m.training else 2))
    monkeypatch.delattr(StateFinder, "find")
    torch.testing.assert_close(fuseline.compile(module, (X,), device="cpu")(X), X * 2)


def test_a_warning_that_is_given_once_is_no_change(monkeypatch):
    warn = functools.cache(lambda log, text: log.warning(text))
    monkeypatch.delattr(StateFinder, "find")
    log = logging.getLogger(__name__)
    program = fuseline.compile(Model(lambda m, x: warn(log, "old") or x + 1), (X,), device="cpu")
    torch.testing.assert_close(program(X), X + 1)


def test_a_cached_function_that_is_called_for_its_effect():
    def step(m, x):
        prepare("other")
        return m.total.add_(x)

    module = Model(step)
    module.register_buffer("total", torch.ones(4))
    prepare = functools.cache(lambda _: (module.total.mul_(2), None)[1])
    prepare("first")
    with pytest.raises(FuselineError, match="prepare"):
        fuseline.compile(module, (X,), device="cpu")


def test_an_application_behind_a_closure_is_left_alone():
    class Server:
        def __init__(self):
            self.net, self.served = nn.Linear(4, 4), []

    server, tracing = Server(), threading.Event()

    def step(x):
        tracing.set()
        worker.join()
        return server.net(x)

    def work(served):
        tracing.wait()
        served.append(1)

    worker = threading.Thread(target=work, args=(server.served,))
    worker.start()
    captured(step)
    assert server.served == [1]


@pytest.mark.parametrize("writes_too", [False, True])
def test_what_another_thread_writes_to_the_model_is_kept(writes_too):
    def step(m, x):
        m.calls += 1
        if writes_too:
            m.log.append(x * 2)
        time.sleep(0.02)
        return x * m.stats["scale"]

    def work():
        while not stop.wait(0.001):
            sent.append(len(sent))
            eval(f"lambda: time.sleep(0.002) or {len(sent) // 20}")()  # ever new code
            model.log.append(sent[-1])
            model.stats["served"] += 1
            model.jobs.put(sent[-1])

    log, sent, stop = [], [], threading.Event()
    model = Model(step, calls=0, log=log, stats={"scale": 2, "served": 0}, jobs=queue.Queue())
    worker = threading.Thread(target=work)
    worker.start()
    try:
        captured(model)
    finally:
        stop.set()
        worker.join()
    assert model.log is log and log == sent == list(model.jobs.queue)
    assert model.stats["served"] == len(sent) > 0 and model.calls == 0


def test_state_that_another_thread_can_reach_is_still_refused():
    def step(m, x):
        y, m.mark = x + (m.mark is None), torch.ones(1)
        return y

    def work():
        while not stop.wait(0.001):
            model.mark  # noqa: B018

    model, stop = Model(step, mark=None), threading.Event()
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(stop.set)
        pool.submit(work)
        with pytest.raises(FuselineError, match="'mark'"):
            captured(model)


def test_a_thread_that_only_waits_shares_nothing():
    model = lazy_table()
    worker = threading.Thread(target=lambda: stop.wait() or model.table)
    stop = threading.Event()
    worker.start()
    try:
        captured(model)
    finally:
        stop.set()
        worker.join()
    assert model.table is None


@pytest.mark.parametrize("kind", [Future, torch.futures.Future])
def test_no_fake_is_left_in_a_future(kind):
    def step(m, x):
        m.first.set_result(x)
        return x + 1

    model = Model(step, first=kind())
    with contextlib.suppress(FuselineError):
        captured(model)
    assert not model.first.done()


def test_nothing_is_taken_from_a_queue():
    def step(m, x):
        try:
            m.jobs.get(block=False)
        except queue.Empty:
            return x - 1
        return x + 1

    model = Model(step, jobs=queue.SimpleQueue())
    for n in range(40):
        model.jobs.put(n)
    with pytest.raises(FuselineError, match="'jobs'"):
        captured(model)
    assert model.jobs.qsize() == 40


def test_files(tmp_path):
    (path := tmp_path / "numbers").write_text("1" * 50)
    with path.open() as numbers, (tmp_path / "log").open("w") as log:
        with pytest.raises(FuselineError, match="'numbers'"):
            captured(Model(lambda m, x: x * int(m.numbers.read(1)), numbers=numbers))
        captured(Model(lambda m, x: print("call", file=m.log) or x + 1, log=log))
        assert numbers.tell() == log.tell() == 0


def test_a_large_array_is_not_copied():
    model = Model(lambda m, x: x * m.table[3, 0], table=np.ones(1 << 23).reshape(-1, 2))
    tracemalloc.start()
    try:
        captured(model)
        assert tracemalloc.get_traced_memory()[1] < model.table.nbytes / 2
    finally:
        tracemalloc.stop()
    assert model.table.flags.writeable


def test_threads_take_turns():
    def patchable():
        return nn.Module.__call__, torch.Tensor.contiguous, torch.compiler.is_compiling()

    shared, before = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))), patchable()
    with ThreadPoolExecutor(3) as pool:
        graphs = [
            *pool.map(lambda _: captured(shared).methods["forward"].general.program.graph, range(6))
        ]
    assert len({len(x.nodes) for x in graphs}) == 1
    assert patchable() == before and type(shared(X)) is torch.Tensor


@model(total=torch.zeros(4), zero=torch.zeros(4))
def rebound_to_a_constant(m, x):
    result = m.total.add_(x) * 2
    m.total = m.zero
    return result


@model(last=torch.zeros(4))
def rebound_to_an_argument(m, x):
    result, m.last = m.last.mul_(0.5) + x, x
    return result


@model(flag=True)
def toggled(m, x):
    m.flag = not m.flag
    return x * (2 if m.flag else 3)


def seen_through_numpy():
    module = Model(lambda m, x: m.total.add_(x) * float(m.view_of_total[0]))
    module.register_buffer("total", torch.ones(4))
    module.view_of_total = module.total.numpy()
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (rebound_to_a_constant, "'total'.*shares memory with 'zero'"),
        (rebound_to_an_argument, "'last'.*shares memory with an argument"),
        (toggled, "changes 'flag'"),
        (seen_through_numpy, "'total'.*through 'view_of_total'"),
    ],
)
def test_a_refusal_names_both_ends(make, message):
    with pytest.raises(FuselineError, match=message):
        fuseline.compile(make(), (X,), device="cpu")
