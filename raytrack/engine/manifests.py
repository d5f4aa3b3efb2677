"""Compare the files that a checkpoint has with those that it should have."""

import re
from collections import Counter

Files = dict[str, int]  # Sizes in bytes, by path within the checkpoint.

METADATA = ".metadata.json"  # Ray's Checkpoint.update_metadata rewrites it at any time.
_COUNTER = re.compile(r"[0-9a-f]{6,}|[0-9]+")


def damage(manifest: Files | None, found: Files) -> str | None:
    """What is wrong with a folder that holds ``found``. Further files do no harm."""
    problems = [
        f"{name} has {found[name]:,} bytes, not {size:,}" if name in found else f"{name} is missing"
        for name, size in (manifest or {}).items()
        if name not in found or (found[name] != size and name != METADATA)
    ]
    if not found:
        return "it has no files"
    return ", ".join(problems[:3]) + (f", and {len(problems) - 3} more" if problems[3:] else "") if problems else None


def shape(files: Files) -> Counter[str]:
    """The files that have content, with the step numbers and hashes taken out of their names."""
    return Counter(_COUNTER.sub("#", name) for name, size in files.items() if size and name != METADATA)


def lacking(found: Files, earlier: Files) -> str | None:
    """A file of an ``earlier`` checkpoint that has no counterpart in ``found``."""
    short = shape(earlier) - shape(found)
    return next((name for name in earlier if _COUNTER.sub("#", name) in short and not found.get(name)), None)


def about_as_large(found: Files, earlier: Files) -> bool:
    """For a folder whose writer was stopped. Small files vary with their numbers; a large one that shrank was cut."""
    sizes, others = sorted(found.values(), reverse=True), sorted(earlier.values(), reverse=True)
    return len(sizes) >= len(others) and all(
        size >= min(other, max(1, 0.99 * other - 64)) for size, other in zip(sizes, others, strict=False)
    )
