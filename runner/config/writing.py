"""A config as YAML text that reads back as it was."""

from typing import Any

import yaml

from runner.config.document import TEXT_TAG, UNTAGGED
from runner.config.literals import DECIMAL_COMMA, Reference, Thousands, Word, unquoted

_BOOL_TAG = "tag:yaml.org,2002:bool"
_FLOAT_TAG = "tag:yaml.org,2002:float"


def dump(data: Any) -> str:
    """Return YAML that reads back as `data`, here and in any other YAML reader."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**31)


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes each text which `parse` would otherwise take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        if isinstance(text, Word):  # the tag is the one under which PyYAML writes it without quotes
            tag = TEXT_TAG if text.meaning is None else _BOOL_TAG
            return self.represent_scalar(tag, str(text))
        if isinstance(text, Reference):  # it would not be filled in within single quotes
            style = None if self.analyze_scalar(text).allow_block_plain else '"'
            return self.represent_scalar(UNTAGGED, text, style=style)
        if not text.isprintable():
            return self.represent_scalar(TEXT_TAG, text, style='"')
        if _needs_single_quotes(text):
            return self.represent_scalar(TEXT_TAG, text, style="'")
        return self.represent_scalar(TEXT_TAG, text)

    def represent_thousands(self, number: Thousands) -> yaml.Node:
        return self.represent_scalar(_FLOAT_TAG, f"{number:.3f}")

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Return the tag that a value gets if none is written. PyYAML writes a node's tag only if it is another."""
        if isinstance(value, Reference):
            return UNTAGGED
        # Variables are expanded inside double quotes, so text that needs those quotes must be tagged as text.
        needs_double_quotes = kind is yaml.ScalarNode and not value.isprintable()
        if needs_double_quotes and ("$" in value or value.startswith("~")):
            return UNTAGGED
        return yaml.SafeDumper.resolve(self, kind, value, implicit)


def _needs_single_quotes(text: str) -> bool:
    """Return whether a text without quotes could be read as a number, a flag, a path, a merge or a reference."""
    if unquoted(text) is not text or DECIMAL_COMMA.fullmatch(text):
        return True
    return "$" in text or text.startswith(("~", "<")) or text.endswith("???")


_Dumper.add_multi_representer(str, _Dumper.represent_text)
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Thousands, _Dumper.represent_thousands)
