"""Cut long texts into windows that a network can read, and batch windows with no padding."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from guidekit.models.cost import Cost, charge


@dataclass(frozen=True)
class Window:
    """A part of text number `text`. `scored` counts the tokens that it answers for.

    Those of a sliding window are its last, and begin at the text's token number `first`.
    """

    text: int
    inputs: dict[str, list[int]]
    scored: int
    first: int = 0

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"]


def even_windows(
    tokenizer: Any, texts: Sequence[str], limit: int, second: str | None = None
) -> list[Window]:
    """The fewest equal windows that cover each text, each with the marks and any `second` text."""
    if not texts:
        return []
    seconds = None if second is None else [second] * len(texts)
    encoded = dict(tokenizer(list(texts), seconds, return_special_tokens_mask=True, verbose=False))
    second_size = len(tokenizer.encode(second, add_special_tokens=False)) if second else 0
    windows = []
    for text, is_mark in enumerate(encoded.pop("special_tokens_mask")):
        inputs = {name: rows[text] for name, rows in encoded.items()}
        if not is_mark:
            windows.append(Window(text, {"input_ids": [any_token(tokenizer)]}, 1))
        elif len(is_mark) <= limit:
            windows.append(Window(text, inputs, 1))
        else:
            windows.extend(_split(text, inputs, _with_last_marked(is_mark, second_size), limit))
    return windows


def _with_last_marked(is_mark: list[int], count: int) -> list[int]:
    """The last `count` words as marks too, so that every window keeps them."""
    words = [place for place, marked in enumerate(is_mark) if not marked]
    last = set(words[len(words) - count :])
    return [marked or place in last for place, marked in enumerate(is_mark)]


def _split(
    text: int, inputs: dict[str, list[int]], is_mark: list[int], limit: int
) -> Iterator[Window]:
    first = is_mark.index(0)
    end = len(is_mark) - is_mark[::-1].index(0)
    length = end - first
    room = max(1, limit - (len(is_mark) - length))
    count = math.ceil(length / room)
    cuts = [first + length * number // count for number in range(count + 1)]
    for start, stop in pairwise(cuts):
        own = {name: row[:first] + row[start:stop] + row[end:] for name, row in inputs.items()}
        yield Window(text, own, stop - start)


def any_token(tokenizer: Any) -> int:
    """What stands for an empty text, since a network needs one token."""
    marks = (tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id)
    return next((mark for mark in marks if mark is not None), 0)


def sliding_windows(text: int, ids: list[int], limit: int) -> Iterator[Window]:
    """Windows that predict each token but the first once, from half a window of context or more.

    A window's last token is only predicted, so it may hold one more than the network reads.
    """
    done, stop = 1, min(len(ids), limit + 1)
    while done < len(ids):
        yield Window(text, {"input_ids": ids[max(0, stop - limit - 1) : stop]}, stop - done, done)
        done, stop = stop, min(len(ids), stop + max(1, limit // 2))


def charge_for(windows: Sequence[Window], texts: int, cost: Cost) -> None:
    flops = [0] * texts
    for window in windows:
        flops[window.text] += cost.of(len(window.ids), places=len(window.ids))
    charge(flops)


def batches(
    windows: Sequence[Window], batch_tokens: int, end_token: int | None = None
) -> Iterator[tuple[list[Window], dict[str, Tensor]]]:
    """Windows of one length, and their inputs. With no padding, none owes anything to the others.

    The heads of BART and T5 also need each row of a batch to hold `end_token` equally often.
    """
    groups: dict[Hashable, list[Window]] = defaultdict(list)
    for window in windows:
        ends = sum(token == end_token for token in window.ids)
        groups[len(window.ids), ends, tuple(window.inputs)].append(window)
    for group in groups.values():
        size = max(1, batch_tokens // len(group[0].ids))
        for start in range(0, len(group), size):
            chosen = group[start : start + size]
            names = chosen[0].inputs
            yield chosen, {name: torch.tensor([w.inputs[name] for w in chosen]) for name in names}
