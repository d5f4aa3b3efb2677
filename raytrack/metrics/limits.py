"""How deep and how large one report may be."""

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_BYTES = 64 * 2**20


class ReportError(ValueError):
    """A report that cannot be sent or stored. Names the key, which is filled in on the way out."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[object] = []

    def __str__(self) -> str:
        where = "".join(f"[{key!r:.60}]" for key in self.path[:6])
        if len(self.path) > 6:
            where += "..."
        return f"metrics{where} {self.args[0]}"


class Allowance:
    """What is left of the limits while one report is walked."""

    def __init__(self) -> None:
        self._values = MAX_VALUES
        self._bytes = MAX_BYTES

    def enter(self, length: int, depth: int) -> None:
        """Count a collection of ``length`` values at ``depth``."""
        if depth > MAX_DEPTH:
            raise ReportError(f"contains itself, or is nested more than {MAX_DEPTH} levels deep")
        self._values -= length
        if self._values < 0:
            raise ReportError(f"takes the report past {MAX_VALUES:,} values; put bulk data in the checkpoint")

    def spend(self, size: int) -> None:
        """Count the bytes of a text or an array."""
        self._bytes -= size
        if self._bytes < 0:
            raise ReportError(f"takes the report past {MAX_BYTES >> 20} MiB; put bulk data in the checkpoint")
