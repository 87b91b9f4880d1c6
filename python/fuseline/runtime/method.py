"""One entry point of a program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.format.sizes import bounds
from fuseline.native import _native
from fuseline.runtime.arguments import Arguments
from fuseline.runtime.dlpack import imported
from fuseline.runtime.kept_inputs import KeptInputs
from fuseline.runtime.loading import Loaded
from fuseline.runtime.pairs import with_pairs
from fuseline.runtime.report import Report
from fuseline.runtime.results import converter, result_builder
from fuseline.runtime.seeding import Seeding

if TYPE_CHECKING:
    from fuseline.runtime.fallback.host_steps import HostSteps


@dataclass(frozen=True)
class Port:
    """An input or an output. A dynamic axis has its least and its greatest size."""

    name: str
    dtype: str
    shape: tuple[int | tuple[int, int], ...]


def ports(method: Json, way: str) -> list[Port]:
    """Its "inputs" or its "outputs"."""

    def size(expr: Any) -> int | tuple[int, int]:
        least, most = bounds(expr, method["symbols"])
        return least if least == most else (least, most)

    return [Port(x["name"], x["dtype"], tuple(map(size, x["shape"]))) for x in method[way]]


def _host_steps(method: Json, device: str, operators: list[str]) -> "HostSteps":
    try:
        from fuseline.runtime.fallback.host_steps import HostSteps
    except ImportError as error:
        raise FuselineError(
            f"The program needs PyTorch to run {', '.join(operators)}: {error}.\n"
            'Install torch, or compile with fallback="error" to find what has no kernel.'
        ) from error
    return HostSteps(method, device)


class Method:
    """Call it as you would the model's method. It shares its program's weights and state."""

    def __init__(
        self,
        loaded: Loaded,
        session: _native.Session,
        header: Json,
        kept: KeptInputs | None = None,
        seeding: Seeding | None = None,
    ) -> None:
        self.name: str = header["name"]
        self.report = Report.of(loaded, [header])
        self._loaded, self._session, self._header = loaded, session, header
        self._records = loaded.records.get(self.name, {})
        self._arguments = Arguments(header)
        self._build_result = result_builder(header, self._records)
        self._convert = converter(header)
        self._complex_inputs = header["call"].get("complex_inputs", ())
        self._flatten = self._flatten_pairs if self._complex_inputs else self._arguments.flatten
        self._kept = kept or None
        self._seeding = seeding if header.get("draws") else None
        self._generator = loaded.generators.get(self.name)
        self._host = None
        if operators := self.report.fallback_ops:
            self._host = _host_steps(header, loaded.device.torch_name, operators)
        self._runner = _native.Runner(session, self.name, self._host)

    @property
    def inputs(self) -> list[Port]:
        """The tensors among its arguments, in the order that `run` takes them."""
        return ports(self._header, "inputs")

    @property
    def outputs(self) -> list[Port]:
        return ports(self._header, "outputs")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._flatten(args, kwargs)
        write = self._arguments.written and self._arguments.writer(args, kwargs, self._records)
        order = self._arguments.followed and self._arguments.orderer(args, kwargs)
        if self._kept:
            self._kept.check()
        if self._seeding:
            with self._seeding.turns:
                self._seeding.before_call(self._generator, self._arguments.generator(args, kwargs))
                values = self._values(inputs)
        else:
            values = self._values(inputs)
        if self._kept:
            self._kept.note(self.name, inputs)
        if self._convert:
            self._convert(values)
        if write:
            write(values)
        result = self._build_result(values)
        if order:
            order(result)
        return result

    def _values(self, inputs: tuple[Any, ...]) -> list[Any]:
        values = self._runner.call(inputs)
        if values is None:
            return self._call_with(inputs, ())
        if self._host:
            values.append(self._host.take_held(inputs))
        return values

    def _flatten_pairs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        inputs = self._arguments.flatten(args, kwargs)
        return with_pairs(inputs, self._complex_inputs, self._header["inputs"])

    def _call_with(self, inputs: tuple[Any, ...], scalars: Sequence[int]) -> list[Any]:
        """For inputs of any kind and on any device."""
        given = self._header["inputs"]
        inputs = tuple(map(imported, inputs, (port["name"] for port in given)))
        values = self._runner.call_with(inputs, scalars)
        if values is None:
            from fuseline.runtime.transfer import call_with_copies

            call, device = self._runner.call_with, self._loaded.device.torch_name
            values = call_with_copies(lambda x: call(x, scalars), inputs, given, device)
        if self._host:
            values.append(self._host.take_held(inputs))
        return values

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Like a call, but writes the results into `outputs`, and so allocates no tensor.

        Both are flat lists of tensors or arrays, in the order of the model's arguments and results.
        """
        if not (isinstance(inputs, tuple | list) and isinstance(outputs, tuple | list)):
            raise FuselineError("run takes two lists of tensors: program.run([x], [y]).")
        if self._kept:
            self._kept.check()
        given = tuple(imported(x, f"inputs[{n}]") for n, x in enumerate(inputs))
        results = tuple(imported(y, f"outputs[{n}]") for n, y in enumerate(outputs))
        if self._seeding:
            with self._seeding.turns:
                self._seeding.before_call(self._generator)
                self._runner.run(given, results)
        else:
            self._runner.run(given, results)
        if self._host:
            self._host.take_held(())
        if self._kept:
            self._kept.note(self.name, inputs)

    def __repr__(self) -> str:
        return f"<fuseline.Method '{self.name}' on {self.report.device}>"
