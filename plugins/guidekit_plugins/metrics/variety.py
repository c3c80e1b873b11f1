"""How varied the texts are, and how long."""

from collections import Counter
from itertools import pairwise
from typing import ClassVar

from guidekit import About, Judged, Measure, Metric


class Variety(Metric):
    """Distinct-2 over all texts, repeated words within a text, doubled words, and length.

    Words are lower-cased and have no punctuation. Distinct-2 falls as the texts grow in number.
    """

    name = "variety"
    about: ClassVar = {
        "distinct_2": About(
            "Distinct-2",
            "Unique pairs of neighbouring words, over all pairs. Higher is more varied.",
            role="variety",
        ),
        "repeated": About("Repeated words", "Share of words that came earlier in the same text."),
        "doubled": About(
            "Doubled word", "Share of texts with the same word twice in a row.", headline=False
        ),
        "words": About("Words", "Mean length."),
    }

    def measure(self, judged: Judged) -> dict[str, Measure]:
        texts = [[word.lower() for word in words] for words in judged.words]
        pairs = [list(pairwise(words)) for words in texts]
        counts = Counter(pair for own in pairs for pair in own)
        # The texts that use a pair share its one count, so the totals sum to the unique pairs.
        shares = [sum(1 / counts[pair] for pair in own) for own in pairs]
        lengths = [len(words) for words in texts]
        return {
            "distinct_2": Measure(shares, [len(own) for own in pairs]),
            "repeated": Measure([len(words) - len(set(words)) for words in texts], lengths),
            "doubled": Measure([any(a == b for a, b in own) for own in pairs]),
            "words": Measure(lengths),
        }


def metrics() -> list[type[Metric]]:
    return [Variety]
