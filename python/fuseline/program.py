"""The public program: the runtime's, with the debuggers and with new weights."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from fuseline.errors import FuselineError
from fuseline.format import file
from fuseline.native import _native
from fuseline.outputs import write_files
from fuseline.runtime import fallback, method, program
from fuseline.runtime.loading import Loaded

if TYPE_CHECKING:
    from fuseline.compiler.reloading import IncompatibleKeys, Reloader
    from fuseline.debug.profile import Profile

fallback.PROVIDERS["fuseline"] = "fuseline.plugins.hosting"


class Method(method.Method):
    """Call it as you would the model's method. It shares its program's weights and state."""

    _profile: Profile | None = None

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each dispatch on these arguments and the present state. Neither changes."""
        from fuseline.debug.profile import profile

        inputs, state = self._flatten(args, kwargs), self._session.get_state()
        self._profile = profile(self._loaded, self._header, inputs, state)
        return self._profile

    def explain(self, path: str | os.PathLike[str]) -> None:
        """Writes an HTML page on what was fused and why, with the last profile if there is one."""
        from fuseline.debug.explain import page

        write_files({path: page(self._loaded, self._header, self._profile)})


class Program(program.Program[Method]):
    """A compiled model on one device, with its own state. Call it as you would the model.

    A call, `run`, `inputs`, `outputs`, `profile` and `explain` are those of `forward`, or of its
    only method. `methods` has them all.
    """

    _method_type = Method

    def __init__(self, loaded: Loaded, reloader: Reloader | None = None) -> None:
        super().__init__(loaded)
        self._reloader = reloader

    def session(self) -> Self:
        """Another callable on the same weights, with state of its own at its initial values."""
        return type(self)(self._loaded, self._reloader)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Gives the weights new values, with no compile. All sessions get them, between two calls.

        Args:
            state_dict: Tensors or arrays, by the names that the model's `state_dict()` has. A
                buffer that is state becomes this session's state, and what `reset` restores.
            strict: Whether it must have exactly those names. If not, the others keep their values.

        Returns:
            The `missing_keys` and the `unexpected_keys`.

        Raises:
            FuselineError: A name or a shape is wrong, a value breaks what the compiler relied on,
                or the program came from a file. The old weights stay.
        """
        if self._reloader is None:
            raise FuselineError(
                "The program came from a file or a pickle, which has its weights only as the "
                "kernels read them.\nCompile the model to get one that takes new weights."
            )
        return self._reloader.load(state_dict, self._loaded, self._session, strict=strict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """If its weights can change, the copy has its own."""
        if self._reloader is None:
            return self.__copy__()
        with (old := self._loaded).turns:
            data, reloader = file.to_bytes(old.flat()), copy.copy(self._reloader)
        loaded = Loaded(_native.unpack_bundle(data), old.device, old.records)
        loaded.generators = old.generators
        twin = type(self)(loaded, reloader)
        twin.set_state(self.get_state())
        return twin

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each dispatch on these arguments and the present state. Neither changes."""
        return self.methods.default().profile(*args, **kwargs)

    def explain(self, path: str | os.PathLike[str]) -> None:
        """Writes an HTML page on what was fused and why, with the last profile if there is one."""
        self.methods.default().explain(path)


def load(path: str | os.PathLike[str], device: str = "auto") -> Program:
    """Loads a saved program. The file holds executable code: load only files that you trust."""
    loaded = Loaded.from_file(path, device)
    try:
        return Program(loaded)
    except (LookupError, TypeError, ValueError) as error:  # in the part that only Python reads
        raise FuselineError(f"Cannot load '{path}': its header is malformed: {error!r}.") from error
