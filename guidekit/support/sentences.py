"""Split English prose into sentences."""

import re

_BOUNDARY = re.compile(r"""[.!?]+["'”’)]*(\s+)(?=["'“‘(]*(\w))""")
_LAST_STOP = re.compile(r"""(?:[!?]|(?<!\d)\.)["'”’)]*$""")
_ABBREVIATION = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Sgt|vs|[A-HJ-Z])\.$")


def split_sentences(text: str) -> list[str]:
    """Cut at a stop that is followed by a capital or a digit, unless it ends a title or initial."""
    sentences, start = [], 0
    for boundary in _BOUNDARY.finditer(text):
        end = boundary.start(1)
        if not boundary[2].islower() and not _ABBREVIATION.search(text[max(end - 6, 0) : end]):
            sentences.append(text[start:end])
            start = boundary.end(1)
    return [*sentences, text[start:]]


def ends_a_sentence(text: str) -> bool:
    """A stop after a digit may yet be a decimal point."""
    return bool(_LAST_STOP.search(text)) and not _ABBREVIATION.search(text)
