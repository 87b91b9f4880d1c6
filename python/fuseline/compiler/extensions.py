"""Where plugins join a compile. The compiler knows them only through these two classes."""

from dataclasses import dataclass

from fuseline.compiler.backends.target import KernelConfig, Target
from fuseline.compiler.frontend.fx_importer import Matcher
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.passes import Pass


@dataclass(frozen=True)
class Candidate:
    """One way to run a template. This class is the target's own kernel."""

    name: str = "built-in"
    config: KernelConfig | None = None  # if not the one that the template's shape gives

    @property
    def is_trusted(self) -> bool:
        """Whether it is what the model runs without any plugin's backend."""
        return True

    def implement(self, value: Value, target: Target) -> Value:
        if self.config is not None:
            target.chosen[value] = self.config
        return value

    def fingerprint(self, value: Value) -> str:
        """Changes whenever its code for `value` does."""
        return self.name


class Extensions:
    """This class adds nothing."""

    matcher: Matcher | None = None

    @property
    def is_empty(self) -> bool:
        return True

    def passes(self, built_in: dict[str, Pass]) -> dict[str, Pass]:
        return built_in

    def after_passes(self) -> None:
        """Raises if an option went unread."""

    def candidates(self, value: Value, target: Target) -> list[Candidate]:
        """For a template. The default comes first."""
        return [Candidate()]
