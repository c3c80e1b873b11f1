"""The usual names of columns."""

import re

from guidekit.support.labels import label_key

TEXT = (
    *("texts", "sentence", "content", "body", "message", "utterance", "document", "post"),
    *("comment", "comment_text", "review", "review_text", "tweet", "tweet_text", "full_text"),
    *("generated_text", "generation"),
)
CLASS = (
    *("target", "targets", "class", "classes", "class_name", "class_label"),
    *("label_name", "label_text", "emotion", "emotions", "sentiment"),
    *("category", "categories", "topic", "intent", "tags"),
)
LABEL = ("labels", "label")
CONTEXT = ("context", "contexts")
GIVEN = ("prompt", "prompts", "template", "templates")
USUAL = {"text", "sentence1", "story", *GIVEN, *TEXT, *CLASS, *LABEL, *CONTEXT}

_BOOKKEEPING = re.compile(r"|(.*_)?(id|index|idx)|storyid|story|unit|unnamed.*")


def column_key(name: str) -> str:
    """Column names match as labels do, and a space is the same as an underscore."""
    return label_key(name).replace(" ", "_")


def is_bookkeeping(name: str) -> bool:
    """Whether a column only numbers or groups the rows, as `id` and `tweetId` do."""
    return bool(_BOOKKEEPING.fullmatch(column_key(name)) or re.search("[a-z]I[dD]$", name))
