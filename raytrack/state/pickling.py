"""Name the entry of a state that pickle fails on. The saves with torch and without it both use these."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def dumping(what: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"{what} in the state has no state_dict, and cannot be pickled: {error}") from error


@contextmanager
def loading_again(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Unpickling runs the user's code.
        raise TypeError(f"{what} in the state can be pickled, but could not be loaded again: {error!r}") from error
