"""Sentences of two classes that share no noun."""

import random

NOUNS = {
    "kitchen": ["oven", "spoon", "kettle", "pan", "soup", "bread", "onion", "plate"],
    "space": ["rocket", "planet", "comet", "moon", "orbit", "star", "probe", "galaxy"],
}


def rows(count=300, nouns=NOUNS):
    rng = random.Random(0)
    for number in range(count):
        label = list(nouns)[number % len(nouns)]
        first, second = rng.sample(nouns[label], 2)
        size, place = rng.choice(["old ", "new ", "big ", ""]), rng.choice(["is near", "was under"])
        yield f"The {size}{first} {place} the {second}.", label


def write_csv(path, count=300, nouns=NOUNS):
    path.write_text(
        "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows(count, nouns))
    )
    return path


def share_right(samples, label, nouns=NOUNS):
    """The share of texts that have nouns of this class, and none of another."""
    found = [
        {name for name, own in nouns.items() if set(own) & set(sample.text.strip(".").split())}
        for sample in samples
    ]
    return found.count({label}) / len(found)
