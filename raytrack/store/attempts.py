"""Storage faults that are reported once, and left for the caller to try again."""

from collections.abc import Callable

from raytrack._log import logger


class Attempts:
    def __init__(self, where: str) -> None:
        self._where = where
        self.failing: set[str] = set()

    def __call__(self, what: str, operation: Callable[[], None]) -> bool:
        """Whether ``operation`` went through."""
        try:
            operation()
        except Exception as error:  # A user's own filesystem can raise anything.
            if what not in self.failing:
                logger.warning(f"Could not {what} in {self._where}: {error}. Nothing is deleted, and it is retried.")
            self.failing.add(what)
            return False
        if what in self.failing:
            self.failing.remove(what)
            logger.info(f"Storage works again in {self._where}.")
        return True
