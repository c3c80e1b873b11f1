"""Entailment models, functions, and sums of labels as judges."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import guidekit
from guidekit import GuidekitError

TEXTS = ["the soup is near the oven", "the moon"]


@pytest.fixture(scope="module")
def entailment(tmp_path_factory):
    import transformers as hf

    folder = tmp_path_factory.mktemp("entailment")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the soup is near oven moon this text about food sky ."
    (folder / "vocab.txt").write_text("\n".join(words.split()))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(
        vocab_size=len(words.split()),
        intermediate_size=16,
        max_position_embeddings=20,
        initializer_range=0.5,
        id2label={0: "contradiction", 1: "ENTAILMENT", 2: "neutral"},
        **sizes,
    )
    torch.manual_seed(0)
    network = hf.BertForSequenceClassification(config).eval()
    network.save_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)

    def probability(text, hypothesis):
        logits = network(**tokenizer(text, hypothesis, return_tensors="pt")).logits
        return logits.softmax(-1)[0, 1].item()

    return folder, probability


def odds(p):
    return p / (1 - p)


def test_an_entailment_model_scores_classes_in_plain_words(entailment):
    folder, probability = entailment
    judge = guidekit.load_judge(folder, labels="food,the sky is near.")
    hypotheses = ["This text is about food.", "the sky is near."]
    found = np.array([[probability(text, h) for h in hypotheses] for text in TEXTS])
    assert judge.score(TEXTS).numpy() == pytest.approx(found, abs=1e-4)
    targets = torch.tensor([judge.target_vector(t, "") for t in ("food", "the sky is near.=0")])
    expected = np.log(odds(found.diagonal())) * [1, -1]
    assert judge.reward(TEXTS, targets).numpy() == pytest.approx(expected, abs=1e-3)


def test_every_window_of_a_long_text_keeps_the_hypothesis(entailment):
    folder, probability = entailment
    judge = guidekit.load_judge(folder, labels="food,sky")
    halves = ["the soup " * 4, "the moon " * 4]
    mean = np.mean([probability(half, "This text is about food.") for half in halves])
    reward = judge.reward(["".join(halves)], torch.tensor([[1.0, math.nan]]))
    assert reward.item() == pytest.approx(math.log(odds(mean)), abs=1e-3)


def test_an_entailment_model_needs_short_classes(entailment):
    with pytest.raises(GuidekitError, match="too long"):
        guidekit.load_judge(entailment[0], labels="food," + "sky " * 9)


def test_the_reward_is_log_odds_and_a_mix_is_best_met_exactly():
    judge = guidekit.load_judge(
        lambda texts: [[float(t), 10 - float(t)] for t in texts], labels="a,b"
    )
    assert judge.reward(["8"], torch.tensor([[1.0, 0]])).item() == pytest.approx(math.log(4))
    assert judge.reward(list("13579"), torch.tensor([[0.7, 0.3]] * 5)).argmax() == 3


def test_labels_can_be_sums_of_outputs(scorers):
    sad, joy, anger, _ = guidekit.load_judge(scorers.emotions).score(TEXTS).T
    merged = guidekit.load_judge(scorers.emotions, labels="bad=Anger+sadness,good=joy")
    assert merged.labels == ["bad", "good"]
    assert torch.allclose(merged.score(TEXTS), torch.stack([anger + sad, joy], 1))
    with pytest.raises(GuidekitError, match="'joy' is in two sums"):
        guidekit.load_judge(scorers.emotions, labels="a=joy,b=joy+anger")


def test_label_and_eval_take_a_function():
    def by_noun(texts):
        return [{"food": 3 * ("soup" in text), "sky": 1} for text in texts]

    Path("texts.txt").write_text("\n".join(TEXTS))
    guidekit.label("texts.txt", "out.jsonl", judge=by_noun)
    assert '"labels": {"food": 0.75, "sky": 0.25}' in Path("out.jsonl").read_text()
    rows = [{"text": text, "target": "food"} for text in TEXTS]
    assert guidekit.evaluate(rows, judge=by_noun, metrics="control")["accuracy"] == 0.5

    def lengths(texts):
        return np.array([len(text.split()) for text in texts])

    unaimed = [{"text": text} for text in TEXTS]
    assert guidekit.evaluate(unaimed, judge=lengths, metrics="control")["score"] == 4


@pytest.mark.parametrize(
    ("function", "labels", "words"),
    [
        (lambda texts: [1], None, "1 scores for 2 texts"),
        (lambda texts: [[1, 2]] * len(texts), None, "name them with labels"),
        (lambda texts: [[1, 2]] * len(texts), "a,b,c", "a number for each of"),
        (lambda texts: ["good"] * len(texts), None, "a number for each of"),
        (lambda texts: [[1, -2]] * len(texts), "a,b", "below 0"),
        (lambda texts: [[0.1, 0.1], [1.1, 0.1]], "a,b", "divide each text's weights"),
        (lambda texts: [math.nan] * len(texts), None, "NaN"),
        (lambda texts: 1 / 0, None, "ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_named(function, labels, words):
    with pytest.raises(GuidekitError, match=f"the judge <lambda>.*{words}"):
        guidekit.load_judge(function, labels=labels).score(TEXTS)
