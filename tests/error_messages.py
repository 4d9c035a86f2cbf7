"""Match error messages by the names and values that they contain, in any order."""

import re


def build_message_pattern(*terms):
    """Return a regular expression that matches a message containing every one of `terms`.

    A term is literal text. It does not match inside a longer identifier or number, so "n" does not
    match "rank" and "7" does not match "17".
    """
    lookaheads = []
    for term in terms:
        prefix = r"\b" if re.match(r"\w", term[0]) else ""
        suffix = r"\b" if re.match(r"\w", term[-1]) else ""
        lookaheads.append(f"(?=.*{prefix}{re.escape(term)}{suffix})")
    return "(?s)^" + "".join(lookaheads)
