"""The callable that `compile` and `load` return."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fuseline import _native
from fuseline.errors import FuselineError
from fuseline.outputs import write_files
from fuseline.program.flat import FlatProgram, Json
from fuseline.runtime.arguments import Arguments
from fuseline.runtime.device import Device
from fuseline.runtime.dlpack import imported
from fuseline.runtime.kept_inputs import KeptInputs
from fuseline.runtime.loading import (
    place_file,
    place_flat,
    reduce_program,
    save_program,
    variant_of,
)
from fuseline.runtime.report import Report
from fuseline.runtime.results import Records, result_builder
from fuseline.runtime.state import state_values

if TYPE_CHECKING:
    from fuseline.tools.profile import Profile


class Program:
    """A compiled model on one device, with its own state. Call it as you would the model."""

    def __init__(
        self, native: _native.Program, device: Device, records: Records | None = None
    ) -> None:
        variant = variant_of(native)
        if "generation" in variant:
            raise FuselineError(
                "The program is a language model, which generates and cannot be called.\n"
                "Open it with fuseline.llm.load."
            )
        method = variant["methods"][0]
        self.report = Report.of(native, device.name, variant, method)
        self._native = native
        self._device = device
        self._records = records or {}
        self._ports: list[Json] = method["inputs"]
        self._arguments = Arguments(method)
        self._flatten = self._arguments.flatten
        self._build_result = result_builder(method, self._records)
        self._state_names: list[str] = [state["name"] for state in variant["states"]]
        self._session = _native.Session(native)
        self._kept = KeptInputs(method) if "kept" in method["call"] else None
        self._profile: Profile | None = None
        self._host = None
        if self.report.fallback_ops:
            from fuseline.runtime.host import HostSteps  # Imports torch.

            self._host = HostSteps(method, device.torch_name)
        self._runner = _native.Runner(self._session, method["name"], self._host)

    @classmethod
    def from_flat(cls, flat: FlatProgram, device: str = "auto") -> Self:
        """Loads a program that is in memory. On the CPU, its blobs become the weights."""
        return cls(*place_flat(flat, device), flat.records)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._flatten(args, kwargs)
        write = self._arguments.written and self._arguments.writer(args, kwargs, self._records)
        order = self._arguments.followed and self._arguments.orderer(args, kwargs)
        if self._kept:
            self._kept.check()
        values = self._runner.call(inputs)
        if values is None:
            inputs = tuple(map(imported, inputs, (port["name"] for port in self._ports)))
            values = self._runner.call(inputs)
        if values is None:
            from fuseline.runtime.transfer import call_with_copies  # Imports torch.

            values = call_with_copies(self._runner, inputs, self._ports, self._device.torch_name)
        if self._host:
            values.append(self._host.take_held(inputs))
        if self._kept:
            self._kept.note(inputs)
        if write:
            write(values)
        result = self._build_result(values)
        if order:
            order(result)
        return result

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Like a call, but writes the results into `outputs`, and so allocates no tensor.

        Both are flat lists of tensors or arrays, in the order of the model's arguments and results.
        """
        if not (isinstance(inputs, tuple | list) and isinstance(outputs, tuple | list)):
            raise FuselineError("run takes two lists of tensors: program.run([x], [y]).")
        if self._kept:
            self._kept.check()
        self._runner.run(
            tuple(imported(x, f"inputs[{n}]") for n, x in enumerate(inputs)),
            tuple(imported(y, f"outputs[{n}]") for n, y in enumerate(outputs)),
        )
        if self._host:
            self._host.take_held(())
        if self._kept:
            self._kept.note(inputs)

    def session(self) -> Self:
        """Another callable on the same weights, with state of its own at its initial values."""
        return type(self)(self._native, self._device, self._records)

    def reset(self) -> None:
        """Gives the state its initial values."""
        self._session.reset()
        if self._kept:
            self._kept.forget()

    def get_state(self) -> dict[str, np.ndarray[Any, Any]]:
        """A copy of the state after all calls so far, by the model's own names."""
        return dict(zip(self._state_names, self._session.get_state(), strict=True))

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces the whole state with a copy of these arrays, or tensors on any device.

        Raises:
            FuselineError: The names, shapes or types are not those of `get_state`. Nothing changes.
        """
        self._session.set_state(state_values(state, self._state_names))
        if self._kept:
            self._kept.forget()

    def synchronize(self) -> None:
        """Waits for all calls so far, and raises if one of them met an index out of range."""
        self._session.synchronize()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program, with its state's initial values, as one file that `load` reads."""
        save_program(self._native, path)

    def __copy__(self) -> Self:
        twin = self.session()
        twin.set_state(self.get_state())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # The weights never change, so this too shares them.

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.get_state()
        return *reduce_program(type(self), self._native, self._device.name), state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.set_state(state)

    def profile(self, /, *args: Any, **kwargs: Any) -> "Profile":
        """Times each dispatch on these arguments. Neither they nor the state change."""
        from fuseline.tools.profile import profile

        self._profile = profile(self, args, kwargs)
        return self._profile

    def explain(self, path: str | os.PathLike[str]) -> None:
        """Writes an HTML page on what was fused and why, with the last profile if there is one."""
        from fuseline.tools.explain import page

        write_files({path: page(self, self._profile)})

    def __repr__(self) -> str:
        return f"<fuseline.Program on {self._device.name}, {self.report.dispatches} dispatches>"


def load(path: str | os.PathLike[str], device: str = "auto") -> Program:
    """Loads a saved program. The file holds executable code: load only files that you trust."""
    placed = place_file(path, device)
    try:
        return Program(*placed)
    except (LookupError, TypeError, ValueError) as error:  # in the part that only Python reads
        raise FuselineError(f"Cannot load '{path}': its header is malformed: {error!r}.") from error
