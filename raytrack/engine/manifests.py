"""Compare the files that a checkpoint has with those that it should have."""

import re
from collections import Counter

Files = dict[str, int]  # Sizes in bytes, by path within the checkpoint.

METADATA = ".metadata.json"  # Ray's Checkpoint.update_metadata rewrites it at any time.
_COUNTER = re.compile(r"[0-9a-f]{6,}|[0-9]+")  # A hash or a number, in a file's name.
_PROBLEMS_SHOWN = 3


def damage(manifest: Files | None, listed: Files) -> str | None:
    """Say what is wrong with a folder that holds the ``listed`` files, if anything. Further files do no harm."""
    if not listed:
        return "it has no files"
    problems = []
    for name, size in (manifest or {}).items():
        if name not in listed:
            problems.append(f"{name} is missing")
        elif listed[name] != size and name != METADATA:
            problems.append(f"{name} has {listed[name]:,} bytes, not {size:,}")
    if not problems:
        return None
    shown = ", ".join(problems[:_PROBLEMS_SHOWN])
    if len(problems) > _PROBLEMS_SHOWN:
        return f"{shown}, and {len(problems) - _PROBLEMS_SHOWN} more"
    return shown


def shape(files: Files) -> Counter[str]:
    """Count the files that have content, with the step numbers and hashes taken out of their names."""
    return Counter(_COUNTER.sub("#", name) for name, size in files.items() if size and name != METADATA)


def lacking(listed: Files, earlier: Files) -> str | None:
    """Name a file of an ``earlier`` checkpoint that has no counterpart among those ``listed``."""
    too_few = shape(earlier) - shape(listed)
    for name in earlier:
        if _COUNTER.sub("#", name) in too_few and not listed.get(name):
            return name
    return None


def about_as_large(listed: Files, earlier: Files) -> bool:
    """Tell whether a folder whose writer was stopped has as many files as an ``earlier`` one, and as large.

    Small files vary with the numbers in them. A large one that shrank was cut.
    """
    if len(listed) < len(earlier):
        return False
    sizes = sorted(listed.values(), reverse=True)
    earlier_sizes = sorted(earlier.values(), reverse=True)
    for size, earlier_size in zip(sizes, earlier_sizes, strict=False):
        nearly_as_large = max(1, 0.99 * earlier_size - 64)
        if size < min(earlier_size, nearly_as_large):
            return False
    return True
