"""A config as YAML or JSON text: read it within limits, noting the place of every key.

PyYAML only gives the tree of nodes. `literals.py` says what the values in it mean.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from runner.config.literals import DECIMAL_COMMA, INTEGER, Reference, unquoted
from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET, redact_override, redact_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 40
MAX_VALUES = 100_000  # with aliases expanded

KeyPath = tuple[str | int, ...]  # such as ("optimizer", "betas", 0)
Problems = Iterator[tuple[KeyPath, str]]  # messages about what is wrong, each with the key at fault

UNTAGGED = "!untagged"
TEXT_TAG = "tag:yaml.org,2002:str"

_BARE_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)")
_STARTS_AS_PATH = re.compile(r"~/|\$\{\w+\}|\$[A-Za-z_]\w*/")
_PATH_KEY = re.compile(r"(^|_)(path|dir|file|folder|root)s?$|^(resume|init_from|deepspeed)$")


class Alias(NamedTuple):
    """A place at which a file repeats an anchored value, or merges it in."""

    anchor: KeyPath
    place: KeyPath
    own_keys: set[KeyPath]  # those at or below the place that have been given values of their own


@dataclass
class Document:
    """A parsed config, with what is needed to point at its mistakes.

    Attributes:
        data: The config as nested dicts and lists.
        places: Where each key was given, such as `gpt.yaml:14`.
        spellings: How each unquoted value was typed.
        problems: The messages about its mistakes so far.
        files: The files that it was read from.
        aliases: In the order of their files.
        new_variables: The keys of `vars` that the command line has added.
    """

    data: Any = None
    places: dict[KeyPath, str] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    aliases: list[Alias] = field(default_factory=list)
    new_variables: list[KeyPath] = field(default_factory=list)

    def place(self, path: KeyPath) -> str:
        """Return where a key was given, or else the nearest section above it."""
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, "config")

    def report(self) -> str:
        """Return the problems as one text. Each comes once, in the order of their files and lines."""
        distinct = dict.fromkeys(self.problems)
        return "\n".join(sorted(distinct, key=_file_and_line))


def _file_and_line(problem: str) -> tuple[str, int]:
    match = re.match(r"(.*?):(\d+): ", problem)
    if match is None:
        return "", 0
    return match[1], int(match[2])


def dotted(path: KeyPath) -> str:
    """Return a key's path as users write it, such as `train.steps`."""
    return ".".join(str(part) for part in path)


def parse_key(key: str) -> KeyPath:
    """Return the path that a key such as `optimizer.betas.0` or `callbacks[0].name` stands for."""
    parts = key.replace("[", ".").replace("]", "").split(".")
    return tuple(int(part) if part.isdecimal() and len(part) < 10 else part for part in parts)


def value_at(data: Any, path: KeyPath) -> Any:
    """Return what nested dicts and lists hold at `path`."""
    for part in path:
        data = data[part]
    return data


def is_for_shell(path: KeyPath) -> bool:
    """Return whether a key is under `slurm`, where variables are left for the job's shell to fill in."""
    return path[:1] == ("slurm",)


def as_reference(text: str, path: KeyPath) -> str:
    """Return a text as a `Reference` if it has something to fill in, and else unchanged."""
    has_gap = "${" in text or text.lstrip("\\") == "???"
    if has_gap and not is_for_shell(path):
        return Reference(text)
    return text


def read_file(path: Path, shown_as: str) -> Document:
    """Read a YAML or JSON file. Messages call it `shown_as`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{shown_as}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{shown_as}: a config may have {MAX_BYTES // 1024} KiB. Keep data in a file of its own.")
    try:
        document = parse(content, shown_as)
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise InputError(
            f"{shown_as}:{line}: this is neither UTF-8 nor UTF-16 with a byte-order mark. Save the file as UTF-8."
        ) from None
    document.files.append(path.absolute())
    return document


def parse(content: str | bytes, source: str, at: KeyPath = (), numbered: bool = True) -> Document:
    """Parse YAML or JSON.

    Args:
        content: The text, or a file's bytes. PyYAML decodes those, and raises its `ReaderError` if it cannot.
        source: What messages call the text, such as a file's name.
        at: The key whose value the text is.
        numbered: Whether messages give a line number.
    """
    builder = _DocumentBuilder(source, numbered)
    try:
        nodes = [node for node in yaml.compose_all(content, _Loader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        line, problem = _explain_syntax_error(error)
        raise InputError(f"{builder.place_of_line(line)}: {problem}.") from None
    except _ControlCharacterError as error:
        raise InputError(f"{builder.place_of_line(error.line)}: {error}.") from None
    except (ValueError, OverflowError) as error:  # an escape beyond Unicode
        raise InputError(f"{source}: {error}. Put text with backslashes in single quotes.") from None
    if len(nodes) > 1:
        raise InputError(f"{builder.place(nodes[1])}: a second document begins here. Remove the --- before it.")

    document = builder.document
    document.places[at] = source
    if nodes:
        document.data = builder.value(nodes[0], at, depth=len(at))
    return document


def parse_scalar(text: str, source: str, at: KeyPath) -> Document:
    """Parse `text` as one unquoted value of the key `at`. In it, `#` and `:` mean nothing."""
    builder = _DocumentBuilder(source, numbered=False)
    document = builder.document
    document.places[at] = source
    document.data = builder.value(yaml.ScalarNode(UNTAGGED, text), at)
    return document


def _explain_syntax_error(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    """Return the line of a syntax error, from 0, and a message that names its likely cause."""
    mark = error.problem_mark
    assert mark is not None and mark.buffer is not None
    text_so_far = mark.buffer[: mark.index + 1]
    if text_so_far.endswith("\t"):
        return mark.line, "a tab, which YAML does not allow here. Use spaces"
    if "\xa0" in text_so_far:
        line = text_so_far.count("\n", 0, text_so_far.index("\xa0"))
        return line, "a no-break space, as copied from a web page. Type a plain one"
    if text_so_far.endswith("${"):
        return mark.line, "within braces or brackets, a value with ${...} needs double quotes. Add them"
    return mark.line, f"{error.problem}. Check the indentation, quotes and brackets up to here"


class _ControlCharacterError(Exception):
    """The text has a character that YAML forbids. PyYAML's own error for that has no line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(yaml.SafeLoader):
    """A loader that gives no type to any value, limits the nesting, and takes JSON that is laid out with tabs."""

    def __init__(self, content: str | bytes) -> None:
        super().__init__(content)
        text = self.buffer.removeprefix("\N{BYTE ORDER MARK}")  # by now the buffer has all of the decoded text
        if text.lstrip().startswith("{"):
            self.buffer = re.sub(r"(?m)^\t+|(?<=\":)\t", " ", text)

    def check_printable(self, data: str) -> None:
        match = self.NON_PRINTABLE.search(data)
        if match is None:
            return
        line = data.count("\n", 0, match.start())
        if match[0] == "\0":
            raise _ControlCharacterError(
                line, "a NUL character, as in UTF-32, or in UTF-16 with no byte-order mark. Save the file as UTF-8"
            )
        raise _ControlCharacterError(line, "a control character. Remove it")

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return UNTAGGED

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nesting deeper than {MAX_DEPTH} levels", problem_mark=self.get_mark())
        super().fetch_more_tokens()


class _DocumentBuilder:
    """Turns PyYAML's nodes into plain values, and notes their places and problems in a `Document`."""

    def __init__(self, source: str, numbered: bool) -> None:
        self.document = Document()
        self._source = source
        self._numbered = numbered
        self._value_count = 0
        self._character_count = 0
        self._first_paths: dict[yaml.Node, KeyPath] = {}
        self._is_in_alias = False

    def place_of_line(self, line: int) -> str:
        """Return how a message names a line, which is counted from 0."""
        if self._numbered:
            return f"{self._source}:{line + 1}"
        return self._source

    def place(self, node: yaml.Node) -> str:
        if not self._numbered:  # the node may not have come from the parser, and then has no mark
            return self._source
        return self.place_of_line(node.start_mark.line)

    def value(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        """Return the value of the node that stands at `path`, and note it if it is an alias."""
        anchor = self._first_paths.setdefault(node, path)
        if anchor == path or self._is_in_alias:
            return self._value(node, path, depth)
        self.document.aliases.append(Alias(anchor, path, set()))
        self._is_in_alias = True
        value = self._value(node, path, depth)
        self._is_in_alias = False
        return value

    def _value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._check_limits(node, depth)
        if node.tag not in (UNTAGGED, TEXT_TAG):
            self._note_problem(node, f"the tag {node.tag} is not supported. Use a _target_ to build an object.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return self._sequence(node, path, depth)
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, path)

    def _check_limits(self, node: yaml.Node, depth: int) -> None:
        """Count a node against the limits. Through aliases, a small file can stand for a huge config."""
        self._value_count += 1
        if isinstance(node, yaml.ScalarNode):
            self._character_count += len(node.value)
        if self._value_count > MAX_VALUES or depth > MAX_DEPTH or self._character_count > MAX_BYTES:
            raise InputError(
                f"{self.place(node)}: with its aliases expanded, a config may have {MAX_VALUES:,} values "
                f"in {MAX_DEPTH} levels and {MAX_BYTES // 1024} KiB. Look for an alias that repeats or contains itself."
            )

    def _sequence(self, node: yaml.SequenceNode, path: KeyPath, depth: int) -> list[Any]:
        items = []
        for index, item_node in enumerate(node.value):
            item_path = (*path, index)
            self.document.places[item_path] = self.place(item_node)
            items.append(self.value(item_node, item_path, depth + 1))
        return items

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        # Merges are read first, so that the mapping's own keys override their values and their places.
        merged: dict[Any, Any] = {}
        earlier_count = len(self.document.aliases)
        for key_node, value_node in node.value:
            if _is_merge_key(key_node):
                merged.update(self._merge(key_node, value_node, path, depth))
        merged_aliases = self.document.aliases[earlier_count:]

        given: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if _is_merge_key(key_node):
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                self._note_problem(key_node, "a key must be a plain name.")
                continue
            advice = _advice_for_typo_in_braces(key_node, value_node) if node.flow_style else None
            if advice:
                typed = redact_text(key_node.value, is_config=True)
                self._note_problem(key_node, f"{typed} is read as a key with no value. {advice}")
                continue

            key = _key_of(key_node)
            key_path = (*path, key)
            if key in given:
                first = self.document.places[key_path]
                self._note_problem(key_node, f"{dotted(key_path)} is given twice, first at {first}. Remove one.")
            self.document.places[key_path] = self.place(key_node)
            given[key] = self.value(value_node, key_path, depth + 1)
        for alias in merged_aliases:
            alias.own_keys.update((*path, key) for key in given)
        return merged | given

    def _merge(self, key_node: yaml.Node, value_node: yaml.Node, path: KeyPath, depth: int) -> dict[Any, Any]:
        """Return the keys that a `<<` brings in. Of several mappings, the first has precedence."""
        base_nodes = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
        merged: dict[Any, Any] = {}
        earlier_count = len(self.document.aliases)
        for base_node in reversed(base_nodes):
            outranked = self.document.aliases[earlier_count:]
            base = self.value(base_node, path, depth + 1)
            if isinstance(base, dict):
                merged.update(base)
                for alias in outranked:
                    alias.own_keys.update((*path, key) for key in base)
            else:
                self._note_problem(key_node, "<< merges mappings only. Give it the alias of one.")
        return merged

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        text = _with_surrogates_joined(node.value)
        is_unquoted = node.style is None
        is_double_quoted = node.style == '"'
        if node.tag == TEXT_TAG or not (is_unquoted or is_double_quoted):
            return text  # in single quotes and in blocks, nothing is filled in

        if is_unquoted:
            self.document.spellings[path] = text
            if DECIMAL_COMMA.fullmatch(text) and redact_override(dotted(path), text) != SECRET:
                with_point = text.replace(",", ".")
                self._note_problem(
                    node,
                    f"{dotted(path)} is {text}. For a number, write {with_point} with a point, "
                    "and no comma between thousands. For text, put it in quotes.",
                )
                return float(with_point)
            value = unquoted(text)
            if value is not text:
                return value
        return as_reference(_with_path_expanded(text, path), path)

    def _note_problem(self, node: yaml.Node, message: str) -> None:
        self.document.problems.append(f"{self.place(node)}: {message}")


def _is_merge_key(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value == "<<" and not node.style


def _key_of(node: yaml.ScalarNode) -> str | int:
    if not node.style and INTEGER.fullmatch(node.value):
        return int(node.value)
    return _with_surrogates_joined(node.value)


def _advice_for_typo_in_braces(key: yaml.ScalarNode, value: yaml.Node) -> str | None:
    """Return what to write in place of `{lr:0.1}`, `{lr=0.1}` or `{lr: 0,1}`, or None for any other entry.

    All three are valid YAML, in which a key has no value.
    """
    has_no_value = isinstance(value, yaml.ScalarNode) and not value.value and not value.style
    if key.style or not has_no_value:
        return None
    after_key = str(key.end_mark.buffer)[key.end_mark.index : value.start_mark.index]
    if key.value[:1].isdigit() and ":" not in after_key:
        return "Write a number with a point, and no comma between thousands."
    if re.search(r"[:=\s]", key.value):
        return "Write key: value, with a colon and a space."
    return None


def _with_surrogates_joined(text: str) -> str:
    """Join the two halves as which JSON escapes a character such as an emoji. PyYAML leaves them apart."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _with_path_expanded(text: str, path: KeyPath) -> str:
    """If a text or its key looks like a file's path, turn `~/` into the home folder and `$NAME` into `${NAME}`."""
    names = [part for part in path if isinstance(part, str)]
    key = names[-1] if names else ""
    is_file_path = _STARTS_AS_PATH.match(text) or _PATH_KEY.search(key)
    if is_for_shell(path) or not is_file_path:
        return text
    text = _BARE_VARIABLE.sub(r"${\1}", text)
    if text.startswith("~/"):
        return f"{Path.home()}{text[1:]}"
    return text
