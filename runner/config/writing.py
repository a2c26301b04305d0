"""Plain data as YAML text."""

from typing import Any

import yaml

from runner.config.scalars import DECIMAL_COMMA, TEXT_TAG, UNTAGGED, Word, unquoted


def dump(data: Any) -> str:
    """YAML that reads back as `data`, here and in any other YAML reader."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**31)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        if isinstance(text, Word):
            return self.represent_scalar("tag:yaml.org,2002:bool", str(text))
        if not text.isprintable():
            return self.represent_scalar(TEXT_TAG, text, style='"')
        literal = unquoted(text) is not text or DECIMAL_COMMA.fullmatch(text) or "$" in text or text[0] in "~<"
        return self.represent_scalar(TEXT_TAG, text, style="'" if literal else None)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        # Variables are expanded inside double quotes, so text that needs those quotes is tagged as text.
        if kind is yaml.ScalarNode and not value.isprintable() and ("$" in value or value.startswith("~")):
            return UNTAGGED
        return yaml.SafeDumper.resolve(self, kind, value, implicit)


_Dumper.add_multi_representer(str, _Dumper.represent_text)
_Dumper.add_representer(str, _Dumper.represent_text)
