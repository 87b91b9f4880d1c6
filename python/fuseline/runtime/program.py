"""A compiled model on one device: its methods, and one session of its state."""

import os
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Self, TypeVar

import numpy as np

from fuseline.errors import FuselineError, suggestion
from fuseline.format.flat import FORWARD, FlatProgram
from fuseline.runtime.kept_inputs import KeptInputs
from fuseline.runtime.loading import Loaded
from fuseline.runtime.method import Method, Port
from fuseline.runtime.report import Report
from fuseline.runtime.seeding import Seeding
from fuseline.runtime.state import state_values

M = TypeVar("M", bound=Method)


class UnknownMethodError(FuselineError, KeyError):
    __str__ = FuselineError.__str__


class Methods(dict[str, M]):
    def __missing__(self, name: str) -> NoReturn:
        hint = suggestion(name, self) or f" It has {list(self)}."
        raise UnknownMethodError(f"The program has no method {name!r}.{hint}")

    def default(self) -> M:
        """`forward`, or else the only one."""
        if FORWARD in self or len(self) == 1:
            return self.get(FORWARD) or next(iter(self.values()))
        raise FuselineError(
            f"The program has the methods {list(self)}, and no forward.\n"
            f"Name one: program.methods[{next(iter(self))!r}]."
        )


class Program(Generic[M]):
    """A call, `run`, `inputs` and `outputs` are those of its default method."""

    _method_type: ClassVar[type[Any]] = Method

    def __init__(self, loaded: Loaded) -> None:
        if "generation" in loaded.variant:
            raise FuselineError(
                "The program is a language model, which generates and cannot be called.\n"
                "Open it with fuseline.llm.load."
            )
        self._loaded, self._session = loaded, loaded.new_session()
        states = (x for x in loaded.variant["states"] if not x.get("random"))
        self._state_names: list[str] = [state["name"] for state in states]
        self.report = Report.of(loaded, headers := loaded.variant["methods"])
        self._kept, self._seeding = KeptInputs(headers), Seeding(self._session)
        self.methods: Methods[M] = Methods(
            (x["name"], self._method_type(loaded, self._session, x, self._kept, self._seeding))
            for x in headers
        )
        methods = self.methods
        has_default = FORWARD in methods or len(methods) == 1
        self._call = (
            methods.default().__call__ if has_default else lambda *_, **__: methods.default()
        )

    @classmethod
    def from_flat(cls, flat: FlatProgram, device: str = "auto") -> Self:
        return cls(Loaded.from_flat(flat, device))

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    else:
        __call__ = property(attrgetter("_call"))  # A method would add a frame to every call.

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Like a call, but writes the results into `outputs`, and so allocates no tensor."""
        self.methods.default().run(inputs, outputs)

    @property
    def inputs(self) -> list[Port]:
        return self.methods.default().inputs

    @property
    def outputs(self) -> list[Port]:
        return self.methods.default().outputs

    def session(self) -> Self:
        """Another callable on the same weights, with state of its own at its initial values."""
        return type(self)(self._loaded)

    def reset(self) -> None:
        """Gives the state its initial values."""
        self._session.reset()
        self._kept.forget()

    def seed(self, seed: int | None) -> None:
        """Makes the random numbers of later calls repeatable, whatever `torch.manual_seed` does.

        With None they follow PyTorch's generator, or the model's, again. A `torch.Generator` that
        a call passes is followed in any case.
        """
        self._seeding.seed(seed)

    def get_state(self) -> dict[str, np.ndarray[Any, Any]]:
        """A copy of the state after all calls so far, by the model's own names."""
        return dict(zip(self._state_names, self._session.get_state(), strict=True))

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces the whole state with a copy of these arrays, or tensors on any device.

        Raises:
            FuselineError: The names, shapes or types are not those of `get_state`. Nothing changes.
        """
        self._session.set_state(state_values(state, self._state_names))
        self._kept.forget()

    def synchronize(self) -> None:
        """Waits for all calls so far, and raises if one of them met an index out of range."""
        self._session.synchronize()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program, with its state's initial values, as one file that `load` reads."""
        self._loaded.save(path)

    def __copy__(self) -> Self:
        twin = self.session()
        twin.set_state(self.get_state())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # The weights never change, so this too shares them.

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.get_state()
        return *self._loaded.reduce(type(self)), state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.set_state(state)

    def __repr__(self) -> str:
        return f"<fuseline.Program on {self.report.device}, {self.report.dispatches} dispatches>"
