"""Values for a CSV file that people will open in a spreadsheet."""

import json
import re
from typing import Any

# Where a formula could begin. A spreadsheet that separates by semicolons or tabs ignores the quotes of all cells but a
# row's first, so for it a cell also begins after each of those, and after a line break.
_BEFORE_FORMULA = re.compile(r'^(?= *[=+\-@\t\r])|(?<=[;\t\r\n])(?=[ "]*[=+\-@])')


def csv_cell(value: Any) -> Any:
    """Return a value for a CSV, with a `'` before any text that a spreadsheet would run as a formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return _BEFORE_FORMULA.sub("'", value)
    return value
