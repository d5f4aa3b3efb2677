"""Find the files that a command names as its inputs, and take their digests, for ``inputs.py``.

It follows a shell script or a small config file to the files that those name. It does not follow Python's imports.
"""

import hashlib
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from raytrack._masking import masked

_SCRIPTS = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".env")
_CONFIGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin")
_LOGS = (".log", ".out", ".err", ".pid", ".lock")
_OUTPUT_WORDS = {"out", "output", "outputs", "outfile", "log", "logs", "logfile", "save", "result", "results", "cache"}
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/local/bin", "/etc", "/dev", "/proc", "/sys")
_MOST_FILES = 200
_MOST_TEXT_BYTES = 256_000  # A larger script or config is not searched for names.
_MOST_WHOLE_BYTES = 16_000_000  # A larger file is only sampled.
_SAMPLES = 32
_SAMPLE_BYTES = 65_536

_COMMENT = re.compile(r"(^|\s)#.*", re.MULTILINE)
_WRITTEN = re.compile(r"(>>?|\btee(\s+-\S+)*\s|\btouch\s)[ \t]*[^\s;|&]+")  # As in "> out.txt" or "tee -a log".
_TOKEN = re.compile(r"[\w./~@+-]+")
_SHELL_FOLDER = re.compile(r"(\$\([^)]*\)|\$\{?\w+\}?)[\"']?/")  # As in "$(dirname "$0")"/train.py.


def digests(words: list[str], settings: Iterable[tuple[str, str]], skipped: Collection[str] = ()) -> dict[str, str]:
    """Take the digest of each input, by its path from the present folder.

    Args:
        words: The command.
        settings: The name and the value of each text that the config gives the program.
        skipped: Files and folders that hold no inputs.
    """
    tokens = []
    for word in words:
        option, _, value = word.rpartition("=")
        if os.path.isfile(value):  # Its name may have spaces.
            tokens += [*_tokens(option), value]
        else:
            tokens += _tokens(word)
    queue = list(_inputs(tokens, [Path()], with_modules=False))
    for name, value in settings:
        queue += _inputs([name, value], [Path()], with_modules=False)

    by_name: dict[str, str] = {}
    for path in queue:  # It grows by the files that each one names.
        name = _name_of(path)
        if name in by_name or _is_skipped(path, skipped) or len(by_name) >= _MOST_FILES:
            continue
        file_digest = digest(path)
        if file_digest is not None:
            by_name[name] = file_digest
            queue += _named_in(path)
    return by_name


def digest(path: Path) -> str | None:
    """Take a file's digest, which a rotated secret does not change. A large file's is of its size and some samples."""
    try:
        text = _text_of(path)
        if text is not None:
            return _hash([masked(text).encode(errors="surrogateescape")])
        size = path.stat().st_size
        if size <= _MOST_WHOLE_BYTES:
            return _hash([path.read_bytes()])
        samples = [str(size).encode()]
        with path.open("rb") as file:
            for number in range(_SAMPLES):
                file.seek(number * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
                samples.append(file.read(_SAMPLE_BYTES))
        return _hash(samples)
    except OSError:
        return None


def is_source(name: str) -> bool:
    """Tell whether a file is one that people edit. Any other that changes while trials run is their output."""
    path = Path(name)
    return path.suffix in (".py", ".yaml", ".yml", ".toml") or "config" in name or _is_script(path)


def _hash(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _is_script(path: Path) -> bool:
    if path.suffix in _SCRIPTS or path.name == ".env":
        return True
    if path.suffix or not os.access(path, os.R_OK) or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"#!.*sh\b", file.readline(200)))


def _text_of(path: Path) -> str | None:
    """Read a shell script or a small config file."""
    if path.stat().st_size <= _MOST_TEXT_BYTES and (path.suffix in _CONFIGS or _is_script(path)):
        return path.read_text(errors="surrogateescape")
    return None


def _tokens(text: str) -> list[str]:
    """Split shell text into what may be options and files' names, without the files that it writes."""
    text = _WRITTEN.sub(" ", text)
    text = _SHELL_FOLDER.sub(" ", text)
    return _TOKEN.findall(text)


def _named_in(path: Path) -> Iterator[Path]:
    """Find the inputs that a shell script or a config file names."""
    text = _text_of(path)
    if text is None:
        return
    text = _COMMENT.sub("", text).replace("\\\n", " ")
    entered = [Path(folder) for folder in re.findall(r"\bcd[ \t]+([\w./-]+)", text)]
    folders = list(dict.fromkeys([Path(), path.parent, *entered]))
    written = _written_by(text)
    for line in text.splitlines():
        for named in _inputs(_tokens(line), folders, with_modules=path.suffix in _CONFIGS):
            if named.name not in written:
                yield named


def _written_by(script: str) -> set[str]:
    """Return the base names of the files that shell text writes."""
    names = set()
    for match in _WRITTEN.finditer(script):
        target = match[0].split()[-1].strip(">\"'")
        names.add(os.path.basename(target))
    return names


def _inputs(tokens: list[str], folders: list[Path], with_modules: bool) -> Iterator[Path]:
    """Find the files that some tokens name. A config may name a function, as ``rewards.accuracy``."""
    pairs = list(itertools.pairwise(["", *tokens]))
    hydra_folders = ["", "conf", "config", "configs"]
    for previous, token in pairs:
        if previous in ("--config-path", "--config-dir", "-cp", "-cd"):
            hydra_folders.insert(0, token)

    for previous, token in pairs:
        if _is_output(previous, token):
            continue
        names = [os.path.expanduser(token)]
        if previous in ("-m", "--module"):
            names += _module_files(token)
        elif previous in ("--config-name", "-cn"):
            names += [os.path.join(folder, f"{token.removesuffix('.yaml')}.yaml") for folder in hydra_folders]
        elif with_modules or "reward" in previous:
            names += _module_files(token.rpartition(".")[0])
        path = _first_file(names, folders)
        if path is not None:
            yield path


def _first_file(names: list[str], folders: list[Path]) -> Path | None:
    for name in names:
        for folder in folders:
            if os.path.isfile(folder / name):
                return folder / name
    return None


def _is_output(previous: str, token: str) -> bool:
    """Tell whether a token is a log, or follows an option such as ``--output-file`` and is no program."""
    if token.endswith(_LOGS):
        return True
    return _names_an_output(previous) and not token.endswith((".py", *_SCRIPTS))


def _names_an_output(option: str) -> bool:
    if "/" in option or os.path.isfile(option):
        return False
    words = re.findall(r"[a-z]+", option.lower())
    return not _OUTPUT_WORDS.isdisjoint(words) and "config" not in words


def _module_files(module: str) -> list[str]:
    if not re.fullmatch(r"[A-Za-z_][\w.]*", module):
        return []
    path = module.replace(".", "/")
    return [f"{path}.py", f"{path}/__main__.py", f"src/{path}.py", f"src/{path}/__main__.py"]


def _name_of(path: Path) -> str:
    """Name a file so that the name holds when the project has moved."""
    if path.is_absolute() and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return os.path.normpath(path)


def is_installed(path: Path) -> bool:
    """Tell whether a file is one of the commands of the system or of a Python environment."""
    folder = Path(os.path.abspath(path)).parent
    if str(folder) in _SYSTEM_FOLDERS or folder == Path(sys.executable).parent:
        return True
    return folder.name == "bin" and any(os.path.exists(folder.parent / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def _is_skipped(path: Path, skipped: Collection[str]) -> bool:
    absolute = Path(os.path.abspath(path))
    if is_installed(path) or path.name in (".bashrc", ".profile", ".zshrc") or absolute.is_relative_to("/proc"):
        return True
    return any(absolute.is_relative_to(os.path.abspath(other)) for other in skipped)
