"""A config as YAML or JSON text: read within limits, with the place of every key, and written back.

Scalars are read as people mean them. In YAML 1.1, `1e-3` is text, `no` is false, `12:00:00` is 43200 and `010` is 8.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET, redact_override, redact_text

UNTAGGED = "!untagged"
TEXT_TAG = "tag:yaml.org,2002:str"
INTEGER = re.compile(r"[-+]?[0-9]{1,100}(_[0-9]{1,100}){0,20}")
DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_REAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.([0-9]+(_[0-9]+)*)?)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.000")
TRUTH = {"yes": True, "on": True, "no": False, "off": False}
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_CONSTANTS_REAL = {".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}

KeyPath = tuple[str | int, ...]
Problems = Iterator[tuple[KeyPath, str]]  # what is wrong, each with the key at fault


class Word(str):
    """An unquoted yes, no, on, off or None: what it stands for or text, whichever its key calls for."""

    __slots__ = ()

    @property
    def meaning(self) -> bool | None:
        return (TRUTH | _CONSTANTS).get(self.lower())


class Reference(str):
    """A text that has yet to be filled in, such as `${DATA}/train`."""

    __slots__ = ()


class Thousands(float):
    """A number such as 2.000, which is two to some people and two thousand to others. No count can be that."""

    __slots__ = ()

    @property
    def advice(self) -> str:
        return f"write {self:.0f}000 or {self:.0f}, since {self:.3f} could mean either"


def as_reference(text: str, path: KeyPath) -> str:
    """Return a text as a `Reference` if it has something to fill in. What is under `slurm` is for the job's shell."""
    has_gap = "${" in text or text.lstrip("\\") == "???"
    return Reference(text) if has_gap and path[:1] != ("slurm",) else text


def unquoted(text: str) -> Any:
    """What `text` means when it stands without quotes."""
    lower = text.lower()
    if lower in _CONSTANTS:
        return _CONSTANTS[lower]
    if lower in TRUTH or text == "None":
        return Word(text)
    if INTEGER.fullmatch(text):
        return int(text)
    if _THOUSANDS.fullmatch(text):
        return Thousands(text)
    if _REAL.fullmatch(text) or lower in _CONSTANTS_REAL:
        return float(_CONSTANTS_REAL.get(lower, text))
    return text


@dataclass
class Document:
    """Parsed data, and for each key where it stood and how it was spelled."""

    data: Any = None
    places: dict[KeyPath, str] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    def place(self, path: KeyPath) -> str:
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, "config")

    def report(self) -> str:
        """The problems, each once, in the order of their files' lines."""

        def where(problem: str) -> tuple[str, int]:
            match = re.match(r"(.*?):(\d+): ", problem)
            return (match[1], int(match[2])) if match else ("", 0)

        return "\n".join(sorted(dict.fromkeys(self.problems), key=where))


def dotted(path: KeyPath) -> str:
    """A key's path as users write it, such as `train.steps`."""
    return ".".join(map(str, path))


MAX_BYTES = 256 * 1024
MAX_DEPTH = 40
MAX_VALUES = 100_000  # with aliases expanded


_BARE_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)")
_STARTS_AS_PATH = re.compile(r"~/|\$\{\w+\}|\$[A-Za-z_]\w*/")
_PATH_KEY = re.compile(r"(^|_)(path|dir|file|folder|root)s?$|^(resume|init_from|deepspeed)$")


def read_file(path: Path, shown_as: str) -> Document:
    """Read a YAML or JSON file, which messages call `shown_as`."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{shown_as}: cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{shown_as}: a config may have {MAX_BYTES // 1024} KiB. Keep data in a file of its own.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{shown_as}:{line}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8.") from None
    document = parse(text, shown_as)
    document.files.append(path.absolute())
    return document


def parse(text: str, source: str, at: KeyPath = (), numbered: bool = True) -> Document:
    """Parse the YAML or JSON `text` as the value of the key `at`."""
    if text.lstrip().startswith("{"):
        text = re.sub(r"(?m)^\t+|(?<=\":)\t", " ", text)  # JSON may be laid out with tabs
    reader = _Reader(source, numbered)
    try:
        nodes = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
    except yaml.YAMLError as error:
        raise InputError(reader.explain(error, text)) from None
    except (ValueError, OverflowError) as error:  # an escape beyond Unicode
        raise InputError(f"{source}: {error}. Put text with backslashes in single quotes.") from None
    if len(nodes) > 1:
        raise InputError(f"{reader.place(nodes[1])}: a second document begins here. Remove the --- before it.")
    reader.document.places[at] = source
    reader.document.data = reader.value(nodes[0], at, len(at)) if nodes else None
    return reader.document


def parse_scalar(text: str, source: str, at: KeyPath) -> Document:
    """Read `text` as one unquoted value, in which `#` and `:` mean nothing."""
    reader = _Reader(source, numbered=False)
    reader.document.places[at] = source
    reader.document.data = reader.value(yaml.ScalarNode(UNTAGGED, text), at)
    return reader.document


def _slip_in_braces(key: yaml.ScalarNode, item: yaml.Node) -> str | None:
    """What to write for `{lr:0.1}`, `{lr=0.1}` or `{lr: 0,1}`, which are all valid YAML."""
    if key.style or not isinstance(item, yaml.ScalarNode) or item.value or item.style:
        return None
    after_key = str(key.end_mark.buffer)[key.end_mark.index : item.start_mark.index]
    if key.value[:1].isdigit() and ":" not in after_key:
        return "Write a number with a point, and no comma between thousands."
    return "Write key: value, with a colon and a space." if re.search(r"[:=\s]", key.value) else None


def _joined_surrogates(text: str) -> str:
    """JSON escapes a character such as an emoji as two halves, which PyYAML leaves apart."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return UNTAGGED

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nesting deeper than {MAX_DEPTH} levels", problem_mark=self.get_mark())
        super().fetch_more_tokens()


class _Reader:
    def __init__(self, source: str, numbered: bool) -> None:
        self.document = Document()
        self._source, self._numbered = source, numbered
        self._budget = MAX_VALUES
        self._characters = 0

    def place(self, node: yaml.Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}" if self._numbered else self._source

    def explain(self, error: yaml.YAMLError, text: str) -> str:
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            line, problem = text.count("\n", 0, getattr(error, "position", 0)), "a control character. Remove it"
        elif text[mark.index : mark.index + 1] == "\t":
            line, problem = mark.line, "a tab, which YAML does not allow here. Use spaces"
        elif (index := text.find("\xa0", 0, mark.index + 1)) >= 0:
            line, problem = text.count("\n", 0, index), "a no-break space, as copied from a web page. Type a plain one"
        elif text[max(0, mark.index - 1) : mark.index + 1] == "${":
            line, problem = mark.line, "within braces or brackets, a value with ${...} needs double quotes. Add them"
        else:
            line = mark.line
            problem = f"{getattr(error, 'problem', error)}. Check the indentation, quotes and brackets up to here"
        return f"{self._source}:{line + 1}: {problem}." if self._numbered else f"{self._source}: {problem}."

    def value(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._budget -= 1
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
        if self._budget < 0 or depth > MAX_DEPTH or self._characters > MAX_BYTES:
            raise InputError(
                f"{self.place(node)}: with its aliases expanded, a config may have {MAX_VALUES:,} values "
                f"in {MAX_DEPTH} levels and {MAX_BYTES // 1024} KiB. Look for an alias that repeats or contains itself."
            )
        if node.tag not in (UNTAGGED, TEXT_TAG):
            self._problem(node, f"the tag {node.tag} is not supported. Use a _target_ to build an object.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            self.document.places.update({(*path, index): self.place(item) for index, item in enumerate(node.value)})
            return [self.value(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, path)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, item in sorted(
            node.value, key=lambda pair: (pair[0].value, getattr(pair[0], "style", None)) != ("<<", None)
        ):
            if not isinstance(key_node, yaml.ScalarNode):
                self._problem(key_node, "a key must be a plain name.")
            elif key_node.value == "<<" and not key_node.style:
                for base in reversed(item.value) if isinstance(item, yaml.SequenceNode) else [item]:
                    if isinstance(values := self.value(base, path, depth + 1), dict):
                        merged.update(values)
                    else:
                        self._problem(key_node, "<< merges mappings only. Give it the alias of one.")
            elif node.flow_style and (way_out := _slip_in_braces(key_node, item)):
                typed = redact_text(key_node.value, is_config=True)
                self._problem(key_node, f"{typed} is read as a key with no value. {way_out}")
            else:
                is_number = not key_node.style and INTEGER.fullmatch(key_node.value)
                key = int(key_node.value) if is_number else _joined_surrogates(key_node.value)
                if key in own:
                    first = self.document.places[(*path, key)]
                    self._problem(key_node, f"{dotted((*path, key))} is given twice, first at {first}. Remove one.")
                self.document.places[(*path, key)] = self.place(key_node)
                own[key] = self.value(item, (*path, key), depth + 1)
        return merged | own

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        text = _joined_surrogates(node.value)
        if node.tag == TEXT_TAG or node.style not in (None, '"'):
            return text
        if node.style is None:
            self.document.spellings[path] = text
            if DECIMAL_COMMA.fullmatch(text) and redact_override(dotted(path), text) != SECRET:
                self._problem(
                    node,
                    f"{dotted(path)} is {text}. For a number, write {text.replace(',', '.')} with a point, "
                    "and no comma between thousands. For text, put it in quotes.",
                )
                return float(text.replace(",", "."))
            if (value := unquoted(text)) is not text:
                return value
        return as_reference(self._with_paths_expanded(text, path), path)

    def _with_paths_expanded(self, text: str, path: KeyPath) -> str:
        """In a path, `~/` is the home folder, and `$NAME` is short for `${NAME}`."""
        key = next((part for part in reversed(path) if isinstance(part, str)), "")
        if path[:1] == ("slurm",) or not (_STARTS_AS_PATH.match(text) or _PATH_KEY.search(key)):
            return text
        text = _BARE_VARIABLE.sub(r"${\1}", text)
        return f"{Path.home()}{text[1:]}" if text.startswith("~/") else text

    def _problem(self, node: yaml.Node, message: str) -> None:
        self.document.problems.append(f"{self.place(node)}: {message}")


def dump(data: Any) -> str:
    """YAML that reads back as `data`, here and in any other YAML reader."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**31)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        if isinstance(text, Word):
            return self.represent_scalar(TEXT_TAG if text.meaning is None else "tag:yaml.org,2002:bool", str(text))
        if isinstance(text, Reference):
            is_plain = self.analyze_scalar(text).allow_block_plain
            return self.represent_scalar(UNTAGGED, text, style=None if is_plain else '"')
        if not text.isprintable():
            return self.represent_scalar(TEXT_TAG, text, style='"')
        literal = unquoted(text) is not text or DECIMAL_COMMA.fullmatch(text) or "$" in text or text[0] in "~<"
        literal = literal or text.endswith("???")
        return self.represent_scalar(TEXT_TAG, text, style="'" if literal else None)

    def represent_thousands(self, number: Thousands) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:float", f"{number:.3f}")

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if isinstance(value, Reference):
            return UNTAGGED
        # Variables are expanded inside double quotes, so text that needs those quotes is tagged as text.
        if kind is yaml.ScalarNode and not value.isprintable() and ("$" in value or value.startswith("~")):
            return UNTAGGED
        return yaml.SafeDumper.resolve(self, kind, value, implicit)


_Dumper.add_multi_representer(str, _Dumper.represent_text)
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Thousands, _Dumper.represent_thousands)
