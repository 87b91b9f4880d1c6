"""A `torch.Generator` seeds each call of a model that draws from it."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._library.opaque_object import is_opaque_type
from torch.export import Dim

import fuseline
from fuseline import FuselineError
from tests.cases.case import net
from tests.harness import home

X = torch.ones(6)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def native(model, *args, device="cpu", **options):
    return fuseline.compile(model, args, device=device, fallback="error", **options)


def noisy(x, generator):
    return x * torch.randn(x.shape, generator=generator, device=x.device)


def owning(forward, **parts):
    model = net(forward, **parts)
    model.generator = seeded(0)
    return model


def assert_follows(generator, call):
    """It alone decides the numbers, and it alone advances."""

    def after(seed):
        generator.manual_seed(seed)
        return [call().tolist(), call().tolist()]

    default = torch.get_rng_state()
    first = after(1)
    assert torch.equal(torch.get_rng_state(), default)
    torch.manual_seed(9)
    assert first[0] != first[1] and first == after(1) != after(2)


def test_an_argument(device):
    x, generator = X.to(home(device)), torch.Generator(home(device))
    program = native(noisy, x, torch.Generator(home(device)), device=device)
    assert_follows(generator, lambda: program(x, generator=generator))
    with pytest.raises(FuselineError, match=r"'generator': expected a torch.Generator, got None"):
        program(x, None)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_an_attribute(dtype):
    model = owning(lambda m, x: m.fc(noisy(x, m.generator)), fc=torch.nn.Linear(6, 6))
    program = native(model, X, dtype=dtype)
    assert torch.equal(model.generator.get_state(), seeded(0).get_state())
    for each in (program, program.session(), copy.deepcopy(program)):
        assert_follows(model.generator, lambda each=each: each(X))
    y = torch.empty(6)
    assert_follows(model.generator, lambda: program.run([X], [y]) or y)
    loaded = pickle.loads(pickle.dumps(program))
    torch.manual_seed(3)
    first = loaded(X)
    torch.manual_seed(3)
    assert torch.equal(loaded(X), first)


def test_each_way_to_pass_one_beside_state_autocast_and_a_branch():
    def forward(m, x):
        g = m.generator
        if x.shape[0] > 4:
            return x
        with torch.autocast("cpu"):
            y = x.clone().uniform_(generator=g) + torch._standard_gamma(x, g)
        m.last.copy_(torch.randint(9, (), generator=g))
        return y + x.multinomial(1, generator=g) + (x / 2).bernoulli(generator=g) + m.last

    model = owning(forward, last=torch.zeros(()))
    program = native(model, X, dynamic_shapes=({0: Dim("n", min=2, max=6)},))
    assert_follows(model.generator, lambda: program(X[:3]))


@pytest.mark.parametrize("writes", [False, True])
def test_dynamic_sizes(writes):
    def forward(x, g):
        (n,), own = x.shape, {"generator": g}
        y = torch.randn(n, **own) + torch.rand(n, **own) + torch.normal(0, 1, (n,), **own)
        y = y + torch.randint(5, (n,), **own) + torch.randint(2, 5, (n,), **own)
        y = y + torch.randperm(n, **own) + torch.normal(x, x, **own)
        y = y + torch.randint_like(x, 2, 5, **own) + torch.randn_like(x, **own)
        return x.clone()[1:].normal_(**own).sum() + y if writes else y

    generator = seeded(0)
    program = native(forward, X, generator, dynamic_shapes=({0: Dim("n", min=1, max=9)}, None))
    for n in (1, 9):
        assert_follows(generator, lambda n=n: program(torch.ones(n), generator))


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    generators: list[torch.Generator]


def test_only_the_argument_that_is_drawn_from_counts():
    for used in (0, 1):  # the graphs are equal, so the cache of compiles has to tell them apart
        model = owning(lambda m, r, used=used: noisy(r.x, r.generators[used]))
        program = native(model, Request(X, [model.generator] * 2))
        request = Request(X, [seeded(5), seeded(5)])
        assert_follows(request.generators[used], lambda p=program, r=request: p(r))
        assert torch.equal(request.generators[1 - used].get_state(), seeded(5).get_state())


def test_a_programs_seed_goes_before_the_models_generator_but_not_the_callers():
    model = owning(lambda m, x: noisy(x, m.generator))
    model.given = noisy
    program = native(model, X, methods={"given": (X, seeded(0))})

    def after(seed):
        program.seed(7)
        model.generator.manual_seed(seed)
        calls = (program, lambda x: program.methods["given"](x, seeded(seed))) * 3
        return [tuple(call(X).tolist()) for call in calls]

    a, b = after(1), after(2)
    assert a[::2] == b[::2] and len(set(a[::2])) == 3
    assert a[1] == a[3] != b[1]


def test_threads_keep_their_own_seeds():
    x = torch.ones(5000)
    program = native(noisy, x, seeded(0))

    def first(seed):
        return program(x, seeded(seed))[0].item()

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(first, range(200))] == [*map(first, range(200))]


def test_the_default_generator_by_name():
    program = native(lambda x: noisy(x, torch.default_generator), X)
    torch.manual_seed(1)
    first = program(X)
    torch.manual_seed(1)
    assert torch.equal(program(X), first)


def test_verify():
    assert fuseline.verify(noisy, (X, seeded(0)), device="cpu").ok


REFUSED = {
    "and from PyTorch's default": lambda m, x, g: noisy(x, g) + torch.rand_like(x),
    "and from another": lambda m, x, g: noisy(x, g) + noisy(x, m.generator),
    "that it makes": lambda m, x, g: noisy(x, torch.Generator()),
    "seeds in the call": lambda m, x, g: noisy(x, m.generator.manual_seed(0)),
    "makes or seeds": lambda m, x, g: noisy(x, g.manual_seed(0)),
    "returns a torch.Generator": lambda m, x, g: (x, g),
    "poisson.* PyTorch has to run it": lambda m, x, g: torch.poisson(x, g),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals(cause):
    model = owning(REFUSED[cause])
    with pytest.raises(FuselineError, match=cause):
        fuseline.compile(model, (X, seeded(0)), device="cpu")
    assert torch.equal(model.generator.get_state(), seeded(0).get_state())


def test_an_operator_of_the_users_is_refused():
    library = torch.library.Library("test_generators", "FRAGMENT")
    library.define("noisy(Tensor x, Generator? source) -> Tensor")
    library.impl("noisy", noisy, "CPU")
    torch.library.register_fake("test_generators::noisy", lambda x, _: -x, lib=library)
    with pytest.raises(FuselineError, match="only PyTorch's own operators"):
        fuseline.compile(lambda x, g: torch.ops.test_generators.noisy(-x, g), (X, seeded(0)))


@pytest.mark.skipif(not is_opaque_type(torch.Generator), reason="this PyTorch cannot export one")
def test_an_exported_program_is_refused():
    exported = torch.export.export(owning(lambda m, x: noisy(x, m.generator)), (X,))
    with pytest.raises(FuselineError, match="compile the module itself"):
        fuseline.compile(exported, device="cpu")
