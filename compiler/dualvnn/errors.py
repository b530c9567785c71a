"""User-facing exceptions, and functions that format parts of their messages."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Invalid input. The message states the problem, the values and the fix; the command line exits with 2."""


class UnsoundError(InputError):
    """A verifier returned an incorrect verdict that the operation depends on. The command line exits with 1."""


def format_exception_line(error: Exception) -> str:
    """Return the message of `error` on one line, with each whitespace sequence replaced by one space."""
    return " ".join(str(error).split())


def format_suggestion(value: str, valid_values: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `valid_values` most similar to `value`.

    The sentence lists all of `valid_values` if none is similar, or if three tie for the highest similarity.
    """
    choices = list(valid_values)
    close_matches = difflib.get_close_matches(value.lower(), choices, n=3)
    similarities = [difflib.SequenceMatcher(None, choice, value.lower()).ratio() for choice in close_matches]
    if close_matches and similarities.count(similarities[0]) < 3:
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {', '.join(choices)}."
