"""The blobs of a program that is being assembled. A weight stays a recipe until it is loaded."""

from fuseline.compiler.ir.weight import Weight

Blob = bytes | Weight


class Blobs:
    """Equal ones are stored once, across methods and targets too."""

    def __init__(self) -> None:
        self.all: list[Blob] = []
        self._numbers: dict[tuple[Blob, bool], int] = {}

    def add(self, blob: Blob, *, is_state: bool = False) -> int:
        """A state's initial value stays on the host, so it shares no blob with a weight."""
        number = self._numbers.setdefault((blob, is_state), len(self.all))
        if number == len(self.all):
            self.all.append(blob)
        return number
