"""Ray's key-value store, as the post of the mailboxes."""

import pickle
from collections.abc import Callable
from typing import Any

import ray
from ray.experimental import internal_kv

NOTE = "raytrack_note"  # Its name in a result. The driver takes it out before anything else sees that.


class KeyValuePost:
    def __init__(self) -> None:
        self._job = ray.get_runtime_context().get_job_id()

    def put(self, address: str, message: object) -> None:
        self._call(internal_kv._internal_kv_put, address, ray.cloudpickle.dumps(message))

    def get(self, address: str) -> Any:
        message = self._call(internal_kv._internal_kv_get, address)
        if not message:
            return None
        return pickle.loads(message)

    def delete(self, address: str) -> None:
        self._call(internal_kv._internal_kv_del, address)

    def _call(self, operation: Callable[..., Any], address: str, *arguments: bytes) -> Any:
        try:
            return operation(f"raytrack/{self._job}/{address}".encode(errors="surrogatepass"), *arguments)
        except Exception as error:  # Ray's errors have no base class in common.
            raise OSError(f"Ray's key-value store failed: {error}") from error
