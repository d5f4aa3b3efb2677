"""What a transformers checkpoint does not say of its own model. The trainer's save adds it, and the export reads it."""

from dataclasses import dataclass, field, fields
from typing import Any

ORIGIN = "raytrack_model.json"
# For each frozen weight under an adapter: a stride, and the values that lie so far apart from its first.
Samples = dict[str, tuple[int, list[float]]]


@dataclass(frozen=True)
class Origin:
    """The model as the trainer had it. These fields are the stored format."""

    base: str = ""  # As the script named it: a folder, or a name on the Hub.
    base_folder: str | None = None  # Its absolute path, if it is a folder.
    revisions: list[str] = field(default_factory=list)  # The Hub's commits that it may be, the likeliest first.
    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    adapter: str = "default"  # The name of the adapter that is trained.
    samples: Samples = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Origin":
        """Read the fields that this release knows."""
        return cls(**{known.name: stored[known.name] for known in fields(cls) if known.name in stored})
