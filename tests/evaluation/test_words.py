import pytest

from guidekit.evaluation.words import split_words, without_markers


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("यह किताब अच्छी है।", ["यह", "किताब", "अच्छी", "है"]),
        ("நான் வந்தேன்", ["நான்", "வந்தேன்"]),
        ("我很好ok", ["我", "很", "好", "ok"]),
        ("Zoe\u0308’s UNK a_b, 42 ❤\ufe0f", ["Zoe\u0308’s", "a", "b", "42"]),
    ],
)
def test_a_word_keeps_its_marks(text, words):
    assert split_words(text) == words


@pytest.mark.parametrize(
    "text",
    [
        "[CLS] We won. [SEP] [PAD][PAD]",
        "<s> We won.</s> </s><pad><pad>",
        "We won.<|endoftext|><|endoftext|>",
        "START We won. END PAD PAD",
    ],
)
def test_markers_are_removed(text):
    assert without_markers(text) == "We won."


@pytest.mark.parametrize("text", ["THE END", "My PAD", "A [MASK] is <s>not</s> [UNK] here."])
def test_other_text_stays(text):
    assert without_markers(text) == text
