"""The usual names of columns."""

import re

from guidekit.support.labels import label_key

TEXT = (
    "texts",
    "sentence",
    "content",
    "body",
    "comment",
    "comment_text",
    "review",
    "review_text",
    "tweet",
    "tweet_text",
    "full_text",
    "message",
    "utterance",
    "document",
    "post",
    "generated_text",
    "generation",
)
CLASS = (
    "target",
    "targets",
    "class",
    "classes",
    "class_name",
    "class_label",
    "label_name",
    "label_text",
    "emotion",
    "emotions",
    "sentiment",
    "category",
    "categories",
    "topic",
    "intent",
    "tags",
)
USUAL = frozenset({"text", "sentence1", "story", "label", "labels", "context", *TEXT, *CLASS})

_BOOKKEEPING = re.compile(r"(.*_)?(id|index|idx)|storyid|story|unit|unnamed.*")
_CAMEL_CASE_ID = re.compile(r".*[a-z]I[dD]")


def column_key(name: str) -> str:
    """Column names match as labels do, and a space is the same as an underscore."""
    return label_key(name).replace(" ", "_")


def is_bookkeeping(name: str) -> bool:
    """Whether a column only numbers or groups the rows."""
    return bool(
        not name or _BOOKKEEPING.fullmatch(column_key(name)) or _CAMEL_CASE_ID.fullmatch(name)
    )
