"""Users' regular expressions."""

from __future__ import annotations

import re

from chakra_tools.errors import ChakraError


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ChakraError(f"{text!r} is not a regular expression: {error}.", "Escape its brackets with \\.") from error
