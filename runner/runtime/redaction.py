"""Telling a secret from a setting, and taking secrets out of configs, command lines and messages."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

SECRET = "<secret>"  # stands where one has been left out

# These patterns are matched against a name's words, in lower case and joined by underscores.
_SECRET_NAME = re.compile(
    r"(pass_?(word|wd|phrase|code)|secret|credential|creds|authori[sz]ation|cookie|webhook(_url)?)s?$"
    r"|(^|_)(auth|bearer|jwt|pwd|pw|pat)$|^pass$|(db|user|admin|smtp|mail|proxy|ftp|sql|pg|redis)_?pass$"
    r"|(api|access|secret|private|account|auth|app|client|license|subscription|encryption|signing|ssh|service|master"
    r"|shared|sas|wandb|openai|anthropic|hf|aws)_?keys?(_id)?$"
    r"|(api|access|auth|hub|hf)_?tokens$"
    r"|(^|_)(password|passwd|api_?key|secret_key)_(?!.*(file|path|dir|env|var|name|id|length|column|field|header)$)"
)
_TOKEN_OF_A_VOCABULARY = re.compile(
    r"(^|_)(bos|eos|eot|eod|sos|pad|padding|unk|unknown|oov|sep|separator|cls|class|mask|blank|start|begin|end|stop"
    r"|special|image|img|video|audio|vision|prefix|suffix|middle|first|last|next|per|by|ignore|delimiter|newline|space"
    r"|placeholder|sentinel|think|lang|language|task|pool|pooling|target|label|yes|no|true|false|positive|negative"
    r"|answer|response|assistant|sub|word|text)_?token$"
)
_SPECIAL_TOKEN = re.compile(r"\s*(<.*>|\[.*\])?\s*")
_LEAST_DIGITS = 6  # a shorter number under the name of a token is its id in a vocabulary
_SECRET_IN_A_QUERY = re.compile(r"(^|[-_])(key|sig|signature|code)$", re.IGNORECASE)
_HEADER = re.compile(r"authorization|cookie|\w+(-\w+)+", re.IGNORECASE)

_REFERENCE = re.compile(r"(?<!\\)\$\{(oc\.env:)?\w+\}")
_SHELL_LOOKUP = re.compile(r'"?(\$\(.*|`.*|\$[A-Z_][A-Z0-9_]*"?)')
_QUOTED = r""""[^"\n]*"|'[^'\n]*'"""
_WORD = rf"""(?P<value>{_QUOTED}|[^\s"';&]+)"""
_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"
# Places in a text that hold a secret, whatever it is called.
_PLACES = [
    re.compile(r"://[^\s/:]*:(?![0-9]+/)(?P<value>[^\s/]+|[^\s@]+)@"),
    re.compile(r"\bhttps?://(?P<value>[^\s/:@]+)(:)?@"),
    re.compile(r"(hooks\.slack\.com/services/|/api/webhooks/|api\.telegram\.org/bot)(?P<value>[^\s\"']+)"),
    re.compile(r"\bBearer (?P<value>[\w.~+/=-]{8,})"),
    re.compile(rf"\bwandb login( --[\w-]+(=\S+)?)* (?!-|http){_WORD}"),
]
_QUERY = re.compile(r"[?&](?P<name>[\w.-]+)=(?P<value>[^\s&#\"']+)")
_ASSIGNMENTS = [
    re.compile(rf"{_NAME}=(?={_WORD})"),
    re.compile(rf"(?<!\S)--(?P<name>[\w.-]+) +(?!-)(?={_WORD})"),
    re.compile(rf"""{_NAME}["']: *(?=(?P<value>{_QUOTED}))"""),
]
_HEADER_LINE = re.compile(rf"{_NAME}: *(?=(?P<value>[^\n\"']+))")
_KEY_IN_BRACES = re.compile(
    rf"""{_NAME}["']? *[:=] *(?=(?P<value>{_QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|(\$\{{[^}}]*\}}|[^\n,}}])+))"""
)

_SHORTEST_KNOWN = 6  # a shorter text would be found all over a message
_known: set[str] = set()  # an error can come from anywhere, so these are the whole process's


def is_secret_name(name: str) -> bool:
    """Return whether a key, a header or a variable of this name holds a secret, in any spelling."""
    words = _words(name)
    if words.endswith("token"):
        return not _TOKEN_OF_A_VOCABULARY.search(words)
    return name != "PWD" and bool(_SECRET_NAME.search(words))


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = "_".join(re.findall(r"[a-z]+", spaced.lower()))
    return re.sub(r"_(value|str|string)$", "", words)


def _is_secret(name: str, value: Any) -> bool:
    """Return whether a scalar under this name is a secret, and not a flag, a reference or a vocabulary's token."""
    if isinstance(value, bool | float | None) or not is_secret_name(name):
        return False
    text = str(value)
    if text.lower() in ("", "none", "true", "false", "yes", "no", "on", "off") or _REFERENCE.search(text):
        return False
    if _words(name).endswith("token"):
        is_id = text.lstrip("-").isdecimal() and len(text) < _LEAST_DIGITS
        return not (is_id or _SPECIAL_TOKEN.fullmatch(text))
    return True


def redact(value: Any, name: str = "") -> Any:
    """Return a copy of nested dicts and lists, found under `name`, with `SECRET` in the place of each secret."""
    if isinstance(value, dict):
        return {key: redact(item, _name_in_dict(value, key, name)) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, _name_in_list(value, index, name)) for index, item in enumerate(value)]
    if _is_secret(name, value):
        return SECRET
    return redact_text(value) if isinstance(value, str) else value


def _name_in_dict(section: dict[Any, Any], key: Any, outer: str) -> str:
    """Return the name that says what an entry is: its own, that of a secret section, or that in a name-value pair."""
    is_argument = "_target_" in section and key != "_args_"
    if is_secret_name(outer) and not is_argument:
        return outer
    if key == "value" and isinstance(section.get("name"), str):
        return str(section["name"])
    return str(key)


def _name_in_list(items: list[Any], index: int, outer: str) -> str:
    """Return the name that says what an item is: the list's, or that of the option or the header before it."""
    before = items[index - 1] if index else None
    if isinstance(before, str) and is_secret_name(before):
        is_option = re.fullmatch(r"--[\w.-]+", before) and not str(items[index]).startswith("--")
        is_header = len(items) == 2 and (_HEADER.fullmatch(before) or "header" in outer.lower())
        if is_option or is_header:
            return before
    return outer


def redact_text(text: str, is_config: bool = False) -> str:
    """Return a text less the secrets in its URLs, headers, options and assignments.

    Args:
        text: It is returned itself if it has no secret.
        is_config: Whether `name: value` in it is a key with its value. In a prompt it is prose.
    """
    pieces = []
    position = 0
    for start, end in _spans(text, is_config):
        if start >= position:
            pieces += [text[position:start], SECRET]
        position = max(position, end)
    if not pieces:
        return text
    return type(text)("".join(pieces) + text[position:])


def _spans(text: str, is_config: bool = False) -> list[tuple[int, int]]:
    """Return where the secrets in a text begin and end, in order. They may overlap."""
    return sorted(
        match.span("value")
        for match in _matches(text, is_config)
        if not (_REFERENCE.search(match["value"]) or _SHELL_LOOKUP.fullmatch(match["value"]))
    )


def _matches(text: str, is_config: bool) -> Iterator[re.Match[str]]:
    for pattern in _PLACES:
        yield from pattern.finditer(text)
    for match in _QUERY.finditer(text):
        if _SECRET_IN_A_QUERY.search(match["name"]):
            yield match
    for match in _HEADER_LINE.finditer(text):
        if _HEADER.fullmatch(match["name"]) and is_secret_name(match["name"]):
            yield match
    for pattern in (*_ASSIGNMENTS, _KEY_IN_BRACES) if is_config else _ASSIGNMENTS:
        for match in pattern.finditer(text):
            if _is_secret(match["name"], match["value"].strip("\"'")):
                yield match


def redact_override(key: str, text: str) -> str:
    """Return the text that a command line gives for a dotted key, less its secrets."""
    if any(is_secret_name(part) and _is_secret(part, text.strip("[]")) for part in key.split(".")):
        return SECRET
    return redact_text(text, is_config=text.startswith(("{", "[")))


def redact_command(words: Sequence[str]) -> str:
    """Return a command as one line for a shell, less its secrets."""
    redacted = []
    for before, word in zip(["", *words], words, strict=False):
        if assignment := re.fullmatch(r"([\w.\[\]-]+)=(.*)", word, re.DOTALL):
            word = f"{assignment[1]}={redact_override(assignment[1], assignment[2])}"
        if re.fullmatch(r"--[\w.\[\]-]+", before) and not word.startswith("--"):
            word = redact_override(before, word)
        redacted.append(scrub(word))
    return shlex.join(redacted)


def remember(secrets: Iterable[str]) -> None:
    """Note texts that are secrets or hold some, so that `scrub` finds those wherever they are quoted."""
    for text in secrets:
        parts = [text[start:end].strip("\"'") for start, end in _spans(text)] or [text]
        _known.update(part for part in parts if len(part) >= _SHORTEST_KNOWN)


def scrub(message: str) -> str:
    """Return a message less the secrets of this process's configs, and less any in a URL or a header."""
    for secret in sorted(_known, key=len, reverse=True):
        message = message.replace(secret, SECRET)
    for pattern in _PLACES:
        for match in reversed(list(pattern.finditer(message))):
            if not _REFERENCE.search(match["value"]):
                message = message[: match.start("value")] + SECRET + message[match.end("value") :]
    return message
