"""Tell a secret from a setting, and mask it. What is kept or shown of a command or its output passes through here.

A setting that is taken for a secret could change unnoticed. So ``--pad_token`` and ``data.prompt_key`` are settings.
"""

import re
from collections.abc import Mapping, Sequence

MASK = "***"
_SHORTEST_IN_VARIABLE = 8  # A shorter value would be found in ordinary output.

_SECRET_WORDS = {"secret", "password", "passwd", "passphrase", "apikey", "credential", "credentials", "webhook", "dsn"}
_SECRET_VARIABLE_WORDS = {"key", "pass", "pat", "auth", "cookie", "creds"}
_OWNERS_OF_KEYS = {"api", "access", "secret", "private", "account", "license", "auth", "wandb", "openai", "hf"}
_OWNERS_OF_TOKENS = _OWNERS_OF_KEYS | {"hub", "huggingface", "github", "gh", "session", "bearer", "bot", "slack"}
_TOKENIZER_WORDS = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop", "start", "end", "per", "special", "max"}
_COLUMN_WORDS = {"prompt", "response", "answer", "reward", "metric", "score", "text", "label", "input", "image", "sort"}

_ISSUED = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|wandb_v1_\w+)")
_URL_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:(?!\$)([^\s/@]+)(?=@)")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])([A-Za-z0-9+/=]{20,}|[0-9a-f-]{20,})")
# What comes before the value in ``name=value``, ``name: value`` and ``--name value``.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+(?=["']?[ \t]*[=:])|--[\w.-]+)["']?[ \t]*[=: ][ \t]*["']?""")
_VALUE = re.compile(r"""[^\s"',;&}]{1,4096}""")
_MAY_BE_SECRET = re.compile("|".join([*_SECRET_WORDS, *_SECRET_VARIABLE_WORDS, "token"]), re.IGNORECASE)
_SIGNS = (*_SECRET_WORDS, *_SECRET_VARIABLE_WORDS, "token", "://", "hf_", "sk-", "gh", "wandb_v1_")
_SIGN_IN_PLACE = re.compile(
    rf"(?:{'|'.join(_SECRET_VARIABLE_WORDS)}|token)(?![a-z@])|{'|'.join(_SECRET_WORDS)}|://|hf_|sk-|gh[pousr]_|wandb_v1_"
)
_PLAIN_VALUE = re.compile(r"true|false|null|none|\d{1,5}|\d*\.\d+", re.IGNORECASE)
_NOT_A_SECRET = re.compile(rf"[$<-].*|\*+|{_PLAIN_VALUE.pattern}", re.IGNORECASE)


def is_secret_option(name: str, value: str) -> bool:
    """Tell whether an option, or a key of a config, holds a secret."""
    if not value or _NOT_A_SECRET.fullmatch(value):
        return False
    if _ISSUED.search(value):
        return True
    *before, last = _parts(name)
    if last in _SECRET_WORDS:
        return True
    if last == "token":
        return not before or before[-1] in _OWNERS_OF_TOKENS or bool(_RANDOM_LOOKING.fullmatch(value))
    if last == "key":
        return bool(_OWNERS_OF_KEYS.intersection(before[-1:]) or _RANDOM_LOOKING.fullmatch(value))
    return False


def is_secret_variable(name: str, value: str) -> bool:
    """Tell whether an environment variable holds a secret. That is what most variables with such names are for."""
    parts = _parts(name)
    if _PLAIN_VALUE.fullmatch(value):
        return False
    if _ISSUED.search(value) or "access_key" in name.lower() or not _SECRET_WORDS.isdisjoint(parts):
        return True
    if not (_TOKENIZER_WORDS | _COLUMN_WORDS).isdisjoint(parts):
        return is_secret_option(name, value)
    return parts[-1] in _SECRET_VARIABLE_WORDS or any(part.endswith("token") for part in parts)


def secrets_in(text: str) -> set[str]:
    """Find the secrets that are typed out in a command or a file."""
    return {text[start:end] for start, end in _spans(text)}


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    """List the secrets in an environment. The longest comes first, as one may be a part of another."""
    secrets = set()
    for name, value in variables.items():
        secrets |= secrets_in(value)
        is_a_path = value.startswith(("/", "~")) and re.search(r"PATH|FILE|DIR|CREDENTIALS|CERT|TLS", name)
        if is_secret_variable(name, value) and not is_a_path:
            secrets.update(value.splitlines())
    long_enough = [secret for secret in secrets if len(secret) >= _SHORTEST_IN_VARIABLE]
    return sorted(long_enough, key=len, reverse=True)


def without(secrets: Sequence[str], text: str) -> str:
    """Mask secrets that are known by their values."""
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def masked_lines(text: str) -> str:
    """Mask a long text as ``masked`` does. It is quicker, as it looks only at the lines that may have a secret."""
    lowered = text.lower()
    if not any(sign in lowered for sign in _SIGNS):
        return text
    lines = text.split("\n")
    for number, line in enumerate(lowered.split("\n")):
        if _SIGN_IN_PLACE.search(line):
            lines[number] = masked(lines[number])
    return "\n".join(lines)


def masked(text: str) -> str:
    """Mask each secret where it stands."""
    pieces, position = [], 0
    for start, end in sorted(_spans(text)):
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def masked_words(words: Sequence[str]) -> list[str]:
    """Mask a command's words, among which a secret may follow its option."""
    result = []
    for previous, word in zip(["", *words], words, strict=False):
        option, equals, value = word.partition("=")
        if previous.startswith("-") and "=" not in previous and is_secret_option(previous, word):
            result.append(MASK)
        elif equals and " " not in word and is_secret_option(option, value):
            result.append(f"{option}={MASK}")
        else:
            result.append(masked(word))
    return result


def _spans(text: str) -> list[tuple[int, int]]:
    spans = [match.span() for match in _ISSUED.finditer(text)]
    spans += [match.span(1) for match in _URL_PASSWORD.finditer(text)]
    for assignment in _ASSIGNMENT.finditer(text):
        name = assignment[1]
        value = _MAY_BE_SECRET.search(name) and _VALUE.match(text, assignment.end())
        if not value or _NOT_A_SECRET.fullmatch(value[0]):
            continue
        if is_secret_option(name, value[0]) or (name.isupper() and is_secret_variable(name, value[0])):
            spans.append(value.span())
    return spans


def _parts(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower()) or [""]
