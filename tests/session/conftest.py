from tests.timing.conftest import gpu, rows

__all__ = ["gpu", "rows"]
