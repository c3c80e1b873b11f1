import re

import pytest

import guidekit


def texts(model, **options):
    return [s.text for s in guidekit.sample(model=model, **{"n": 6, "steps": 4} | options)]


@pytest.mark.parametrize("guidance", ["cfg", "none", "particles:k=2,every=2"])
@pytest.mark.parametrize(
    ("template", "pattern"),
    [
        ("Zoë ___ because of the ___.", r"Zoë \w.* because of the \w.*(?<! )\."),
        ("___ paid 4,096 € to 李___", r"\w.* paid 4,096 € to 李\w.*"),
        ('He said "___1 ___1" [bold]', r'He said "\w\S* \w\S*" \[bold\]'),
    ],
)
def test_given_words_survive_and_each_gap_holds_a_word(bundled, guidance, template, pattern):
    for text in texts(bundled, template=template, guidance=guidance):
        assert re.fullmatch(pattern, text)
        assert "\ufffd" not in text


def test_a_prompt_begins_each_text_whatever_the_batch(bundled):
    found = texts(bundled, prompt="Xiomara had 37 ")
    assert all(re.match(r"Xiomara had 37 \w", text) for text in found)
    assert found == texts(bundled, prompt="Xiomara had 37", batch_size=1)


def test_a_counted_gap_has_that_many_tokens(bundled):
    class Free(guidekit.Guidance):
        def observe(self, step):
            seen.update((step.known < 0).sum(-1).tolist())

    seen = set()
    texts(bundled, template="Tom ___3.", observers=[Free()])
    assert seen == {3}
