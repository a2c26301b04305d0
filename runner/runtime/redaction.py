"""Recognise secrets, and take them out of configs, command lines and messages."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

SECRET = "<secret>"  # stands where a secret has been left out

# These patterns are matched against a name's words, in lower case and joined by underscores.
_SECRET_NAME = re.compile(
    r"(pass_?(word|wd|phrase|code)|secret|credential|creds|authori[sz]ation|cookie|webhook(_url)?)s?$"
    r"|(^|_)(auth|bearer|jwt|pwd|pw|pat)$|^pass$|(db|user|admin|smtp|mail|proxy|ftp|sql|pg|redis)_?pass$"
    r"|(api|access|secret|private|account|auth|app|client|license|subscription|encryption|signing|ssh|service|master"
    r"|shared|sas|wandb|openai|anthropic|hf|aws)_?keys?(_id)?$"
    r"|(api|access|auth|hub|hf)_?tokens$"
    r"|(^|_)(password|passwd|api_?key|secret_key)_(?!.*(file|path|dir|env|var|name|id|length|column|field|header)$)"
)
# A name that ends in "token" holds a secret, unless it is one of these.
_TOKEN_OF_A_VOCABULARY = re.compile(
    r"(^|_)(bos|eos|eot|eod|sos|pad|padding|unk|unknown|oov|sep|separator|cls|class|mask|blank|start|begin|end|stop"
    r"|special|image|img|video|audio|vision|prefix|suffix|middle|first|last|next|per|by|ignore|delimiter|newline|space"
    r"|placeholder|sentinel|think|lang|language|task|pool|pooling|target|label|yes|no|true|false|positive|negative"
    r"|answer|response|assistant|sub|word|text)_?token$"
)
_SPECIAL_TOKEN = re.compile(r"\s*(<.*>|\[.*\])?\s*")  # such as <eos> or [PAD]
_LEAST_DIGITS = 6  # a shorter number under the name of a token is its id in a vocabulary
_NOT_SECRET_VALUES = ("", "none", "true", "false", "yes", "no", "on", "off")
_SECRET_IN_A_QUERY = re.compile(r"(^|[-_])(key|sig|signature|code)$", re.IGNORECASE)
_HEADER = re.compile(r"authorization|cookie|\w+(-\w+)+", re.IGNORECASE)

# Values that only say where a secret is to be found: ${NAME}, and the shell's $NAME, $(command) and `command`.
_REFERENCE = re.compile(r"(?<!\\)\$\{(oc\.env:)?\w+\}")
_SHELL_LOOKUP = re.compile(r'"?(\$\(.*|`.*|\$[A-Z_][A-Z0-9_]*"?)')

# Parts of the patterns below, each of which has the secret in its group `value`.
_QUOTED = r""""[^"\n]*"|'[^'\n]*'"""
_WORD = rf"""(?P<value>{_QUOTED}|[^\s"';&]+)"""
_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"

# Places in a text that hold a secret, whatever it is called: a URL's password or token, a webhook, a bearer token,
# and the key in `wandb login KEY`.
_SECRET_PLACES = [
    re.compile(r"://[^\s/:]*:(?![0-9]+/)(?P<value>[^\s/]+|[^\s@]+)@"),
    re.compile(r"\bhttps?://(?P<value>[^\s/:@]+)(:)?@"),
    re.compile(r"(hooks\.slack\.com/services/|/api/webhooks/|api\.telegram\.org/bot)(?P<value>[^\s\"']+)"),
    re.compile(r"\bBearer (?P<value>[\w.~+/=-]{8,})"),
    re.compile(rf"\bwandb login( --[\w-]+(=\S+)?)* (?!-|http){_WORD}"),
]

# Places that hold a secret if their group `name` says so.
_QUERY = re.compile(r"[?&](?P<name>[\w.-]+)=(?P<value>[^\s&#\"']+)")
_ASSIGNMENTS = [
    re.compile(rf"{_NAME}=(?={_WORD})"),  # name=value
    re.compile(rf"(?<!\S)--(?P<name>[\w.-]+) +(?!-)(?={_WORD})"),  # --name value
    re.compile(rf"""{_NAME}["']: *(?=(?P<value>{_QUOTED}))"""),  # "name": "value"
]
_HEADER_LINE = re.compile(rf"{_NAME}: *(?=(?P<value>[^\n\"']+))")
_KEY_IN_BRACES = re.compile(
    rf"""{_NAME}["']? *[:=] *(?=(?P<value>{_QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|(\$\{{[^}}]*\}}|[^\n,}}])+))"""
)

_SHORTEST_KNOWN = 6  # a shorter text would be found all over a message
_known_secrets: set[str] = set()  # an error can come from anywhere, so these are kept for the whole process


def is_secret_name(name: str) -> bool:
    """Return whether a key, a header or a variable of this name holds a secret, in any spelling."""
    if name == "PWD":  # the shell's working folder
        return False
    words = _snake_case(name)
    if words.endswith("token"):
        return not _TOKEN_OF_A_VOCABULARY.search(words)
    return bool(_SECRET_NAME.search(words))


def _snake_case(name: str) -> str:
    """Return a name's words in lower case and joined by underscores, without an ending such as `_value`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = "_".join(re.findall(r"[a-z]+", spaced.lower()))
    return re.sub(r"_(value|str|string)$", "", words)


def _is_secret(name: str, value: Any) -> bool:
    """Return whether a scalar under this name is a secret, and not a flag, a reference or a vocabulary's token."""
    if isinstance(value, bool | float | None) or not is_secret_name(name):
        return False
    text = str(value)
    if text.lower() in _NOT_SECRET_VALUES or _REFERENCE.search(text):
        return False
    if _snake_case(name).endswith("token"):
        is_token_id = text.lstrip("-").isdecimal() and len(text) < _LEAST_DIGITS
        if is_token_id or _SPECIAL_TOKEN.fullmatch(text):
            return False
    return True


def redact(value: Any, name: str = "") -> Any:
    """Return a copy of nested dicts and lists, with `SECRET` in the place of each secret.

    Args:
        value: A config, or a part of one.
        name: The key under which `value` was found.
    """
    if isinstance(value, dict):
        return {key: redact(item, _name_in_dict(value, key, name)) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, _name_in_list(value, index, name)) for index, item in enumerate(value)]
    if _is_secret(name, value):
        return SECRET
    if isinstance(value, str):
        return redact_text(value)
    return value


def _name_in_dict(section: dict[Any, Any], key: Any, section_name: str) -> str:
    """Return the name by which an entry of a dict is judged. That is usually its key."""
    # All that is in a section such as `credentials` is secret, but a target's keyword arguments have their own names.
    is_keyword_argument = "_target_" in section and key != "_args_"
    if is_secret_name(section_name) and not is_keyword_argument:
        return section_name
    if key == "value" and isinstance(section.get("name"), str):  # as in {name: HF_TOKEN, value: ...}
        return str(section["name"])
    return str(key)


def _name_in_list(items: list[Any], index: int, list_name: str) -> str:
    """Return the name by which an item of a list is judged: the option or header before it, or else the list's name."""
    if index == 0:
        return list_name
    previous = items[index - 1]
    if not isinstance(previous, str) or not is_secret_name(previous):
        return list_name
    follows_option = re.fullmatch(r"--[\w.-]+", previous) and not str(items[index]).startswith("--")
    follows_header = len(items) == 2 and (_HEADER.fullmatch(previous) or "header" in list_name.lower())
    if follows_option or follows_header:
        return previous
    return list_name


def redact_text(text: str, is_config: bool = False) -> str:
    """Return a text without the secrets in its URLs, headers, options and assignments.

    Args:
        text: If it has no secret, this very object is returned.
        is_config: Whether `name: value` in it is a key with its value. In a prompt that would be prose.
    """
    spans = _secret_spans(text, is_config)
    if not spans:
        return text
    redacted = ""
    position = 0
    for start, end in spans:
        if start >= position:  # else it overlaps the secret before it
            redacted += text[position:start] + SECRET
        position = max(position, end)
    redacted += text[position:]
    return type(text)(redacted)  # a config marks some texts by a subclass of str


def _secret_spans(text: str, is_config: bool = False) -> list[tuple[int, int]]:
    """Return where the secrets in a text begin and end, in order. They may overlap."""
    spans = []
    for match in _secret_matches(text, is_config):
        is_lookup = _REFERENCE.search(match["value"]) or _SHELL_LOOKUP.fullmatch(match["value"])
        if not is_lookup:
            spans.append(match.span("value"))
    return sorted(spans)


def _secret_matches(text: str, is_config: bool) -> Iterator[re.Match[str]]:
    """Yield a match for each place in a text where a secret would stand."""
    for pattern in _SECRET_PLACES:
        yield from pattern.finditer(text)
    for match in _QUERY.finditer(text):
        if _SECRET_IN_A_QUERY.search(match["name"]):
            yield match
    for match in _HEADER_LINE.finditer(text):
        if _HEADER.fullmatch(match["name"]) and is_secret_name(match["name"]):
            yield match

    assignments = list(_ASSIGNMENTS)
    if is_config:
        assignments.append(_KEY_IN_BRACES)
    for pattern in assignments:
        for match in pattern.finditer(text):
            if _is_secret(match["name"], match["value"].strip("\"'")):
                yield match


def redact_override(key: str, text: str) -> str:
    """Return the text that a command line gives for a dotted key, without its secrets."""
    if any(_is_secret(part, text.strip("[]")) for part in key.split(".")):
        return SECRET
    return redact_text(text, is_config=text.startswith(("{", "[")))


def redact_command(words: Sequence[str]) -> str:
    """Return a command as one line for a shell, without its secrets."""
    redacted_words = []
    previous = ""
    for word in words:
        redacted = word
        assignment = re.fullmatch(r"([\w.\[\]-]+)=(.*)", word, re.DOTALL)
        if assignment:
            key, text = assignment.groups()
            redacted = f"{key}={redact_override(key, text)}"
        follows_option = re.fullmatch(r"--[\w.\[\]-]+", previous) and not word.startswith("--")
        if follows_option:
            redacted = redact_override(previous, redacted)
        redacted_words.append(scrub(redacted))
        previous = word
    return shlex.join(redacted_words)


def remember(secrets: Iterable[str]) -> None:
    """Note texts that are secrets or contain some, so that `scrub` finds those secrets wherever they are quoted."""
    for text in secrets:
        parts = [text[start:end].strip("\"'") for start, end in _secret_spans(text)]
        if not parts:
            parts = [text]
        _known_secrets.update(part for part in parts if len(part) >= _SHORTEST_KNOWN)


def scrub(message: str) -> str:
    """Return a message without the secrets of this process's configs, and without any in a URL or a header."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        message = message.replace(secret, SECRET)
    for pattern in _SECRET_PLACES:
        matches = list(pattern.finditer(message))
        for match in reversed(matches):  # from the end, so that the earlier matches keep their positions
            if not _REFERENCE.search(match["value"]):
                start, end = match.span("value")
                message = message[:start] + SECRET + message[end:]
    return message
