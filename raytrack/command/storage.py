"""Open ``--storage`` so that a key in its URI is never stored.

Ray pickles its filesystem into ``tuner.pkl`` and into every snapshot, and pyarrow's pickles hold the key. Ours do not.
A worker that unpickles one asks the cluster's memory for the key, and its program inherits that in a variable.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow.fs import FileSystem, LocalFileSystem, S3FileSystem

from raytrack.store.folder import Folder
from raytrack.store.location import open_uri, without_key

_VARIABLE = "RAYTRACK_STORAGE_SECRET"
_KEY_OPTIONS = ("access_key", "secret_key", "session_token")


class KeyedS3FileSystem(S3FileSystem):
    """An S3 filesystem whose pickle leaves out its key."""

    def __reduce__(self) -> tuple[Any, ...]:
        options = _options_of(self)
        public = {name: value for name, value in options.items() if name not in _KEY_OPTIONS}
        return reopen, (public,)


def reopen(options: dict[str, Any]) -> FileSystem:
    """Unpickle a ``KeyedS3FileSystem``. Where no sweep shares a key, S3's client looks in its usual places."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        from raytrack._ray.post import KeyValuePost

        shared = KeyValuePost().get(_VARIABLE)
        if shared:
            os.environ[_VARIABLE] = shared
    key_options = json.loads(os.environ.get(_VARIABLE, "{}"))
    return KeyedS3FileSystem(**options, **key_options)


@dataclass(frozen=True)
class Storage:
    """The folder that ``--storage`` names. ``scheme`` goes before a path that is shown: ``s3://``, or nothing."""

    root: Folder
    scheme: str

    @classmethod
    def open(cls, location: str) -> "Storage":
        """Open a local folder or a URI."""
        if "://" not in location:
            return cls(Folder(LocalFileSystem(), Path(location).expanduser().resolve().as_posix()), "")
        scheme = location.partition("://")[0]
        has_key = without_key(location) != location
        if has_key and scheme != "s3":
            raise ValueError(
                f"--storage has a secret in it, which Ray would store in the bucket. Give {scheme}'s client its "
                "credentials in the environment of each node."
            )
        filesystem, path = open_uri(location)
        if has_key:
            filesystem = KeyedS3FileSystem(**_options_of(filesystem))
        root = Folder(filesystem, path.rstrip("/"))
        if root.is_local:
            return cls(root, "")
        return cls(root, f"{scheme}://")

    @classmethod
    def empty(cls) -> "Storage":
        """Stand in for storage that a dry run cannot reach. Nothing can be in it."""
        return cls(Folder(LocalFileSystem(), os.devnull), "")

    @contextmanager
    def key_shared(self) -> Iterator[None]:
        """Let this job's workers have the key, for as long as the sweep runs. Ray must be running."""
        from raytrack._ray.post import KeyValuePost

        if not isinstance(self.root.filesystem, KeyedS3FileSystem):
            yield
            return
        options = _options_of(self.root.filesystem)
        post = KeyValuePost()
        post.put(_VARIABLE, json.dumps({name: options[name] for name in _KEY_OPTIONS}))
        try:
            yield
        finally:
            os.environ.pop(_VARIABLE, None)
            with suppress(OSError):  # The cluster is gone, and the key with it.
                post.delete(_VARIABLE)


def _options_of(filesystem: S3FileSystem) -> dict[str, Any]:
    """Return the arguments that the filesystem was made with. pyarrow gives them out only for pickling."""
    _, (options,) = S3FileSystem.__reduce__(filesystem)
    return dict(options)
