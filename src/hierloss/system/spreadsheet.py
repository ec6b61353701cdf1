"""Reversible escaping of text that a spreadsheet would evaluate as a formula."""

import re

# A negative number is no formula. Leading apostrophes are matched so that escaping is reversible.
_FORMULA_PATTERN = re.compile(r"'*([=+@\t\r]|-(?![\d.]+(e[-+]?\d+)?$))")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` adds. Return any other `text` unchanged."""
    return text.removeprefix("'") if _FORMULA_PATTERN.match(text) else text
