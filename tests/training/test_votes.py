"""An adapter's token votes, on texts whose labels come from known votes."""

from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from guidekit import MASK
from guidekit.models.hub.votes import LabelVotes
from guidekit.training.votes import fit_votes

MODERNBERT = "answerdotai/ModernBERT-base"
WORDS, LABELS, LENGTH = 30, 3, 8
TRUE_VOTES = np.random.default_rng(0).normal(0, 0.7, (WORDS, LABELS))


def texts(n, seed, noise=0.8):
    """Tokens are independent, and a label is the softmax of their votes and some noise."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(WORDS, size=(n, LENGTH))
    logits = TRUE_VOTES[tokens].sum(1) / LENGTH**0.6 + rng.normal(0, noise, (n, LABELS))
    return tokens, torch.tensor(logits).softmax(-1).float().numpy()


class Rows(SimpleNamespace):
    def __len__(self):
        return len(self.lengths)


def fitted(tokens, labels, pieces=(" word",) * WORDS):
    lengths = np.full(len(tokens), tokens.shape[1])
    starts = lengths.cumsum() - lengths
    module = LabelVotes(labels.shape[1], WORDS + 1)
    rows = Rows(tokens=tokens.flatten(), lengths=lengths, starts=starts, labels=labels)
    fit_votes(module, rows, pieces)
    return module


def pushes(module, state, labels):
    return module(state, labels, torch.full((len(state),), state.shape[1]))


@pytest.fixture(scope="module")
def votes():
    return fitted(*texts(4000, seed=1))


@pytest.mark.parametrize("masks", [1, 4, LENGTH])
def test_the_votes_give_bayes_factor(votes, masks):
    """That factor is what best predicts a masked token of new texts."""
    tokens, labels = map(torch.tensor, texts(20_000, seed=2))
    state = tokens.masked_fill(torch.arange(LENGTH) < masks, MASK)
    added = pushes(votes, state, labels)[:, :WORDS]
    times = [0, 0.5, 0.75, 1, 1.25, 1.5]
    losses = [torch.nn.functional.cross_entropy(t * added, tokens[:, 0]) for t in times]
    assert times[np.argmin(losses)] == 1


def test_padding_changes_no_vote(votes):
    state, labels = torch.tensor([[3, MASK, 7]]), torch.tensor([[0.7, 0.2, 0.1]])
    padded = torch.tensor([[3, MASK, 7, MASK, MASK]])
    torch.testing.assert_close(
        votes(padded, labels, torch.tensor([3])), pushes(votes, state, labels)
    )


def test_a_text_that_has_too_much_of_a_label_is_pushed_back(votes):
    lead = TRUE_VOTES[:, 0] - TRUE_VOTES.mean(1)
    most, least = int(lead.argmax()), int(lead.argmin())
    state = torch.tensor([[MASK] + [least] * 7, [MASK] + [most] * 7])
    added = pushes(votes, state, torch.tensor([[0.5, 0.25, 0.25]] * 2))
    assert (added[:, most] > added[:, least]).tolist() == [True, False]


def test_a_word_that_gives_its_label_away_gains_two_nats():
    tokens, _ = texts(4000, seed=5)
    tokens[:, 1:] = tokens[:, 1:].clip(min=1)
    labels = np.eye(2, dtype="f4")[(tokens[:, 0] == 0).astype(int)]
    added = pushes(
        fitted(tokens, labels), torch.tensor([[MASK] + [1] * 7]), torch.tensor([[0.0, 1]])
    )
    assert added[0, 0] == added.max() == 2


@pytest.mark.parametrize(
    ("telling", "pushed"),
    [
        ([" so", " angry"], [True, True]),
        (["Angry", "!"], [True, True]),
        (["Ang", "ry"], [False, False]),
        ([" didn", "'t"], [False, False]),
        ([" \ufffd", "\ufffd"], [False, False]),
        (["很", "生气"], [True, True]),
    ],
)
def test_no_piece_of_a_word_is_pushed(telling, pushed):
    """Half of the texts begin with the two telling tokens, which give their label away."""
    tokens = texts(2000, seed=6)[0].clip(min=2)
    tokens[::2, :2] = 0, 1
    labels = np.resize(np.eye(2, dtype="f4"), (2000, 2))
    module = fitted(tokens, labels, [*telling, *[" word"] * WORDS])
    added = pushes(module, torch.full((1, LENGTH), MASK), torch.tensor([[1.0, 0]]))
    assert (added[0, :2] != 0).tolist() == pushed


def test_a_word_gets_no_votes_from_a_longer_one_that_it_begins():
    heart, broken, happy = 0, 1, 2
    tokens = texts(3000, seed=7)[0].clip(min=3)
    tokens[::3, :2], tokens[1::3, :2], tokens[2::6, 0] = (heart, broken), (heart, happy), heart
    labels = np.resize(np.array([[0.9, 0.1], [0.1, 0.9], [0.5, 0.5]], "f4"), (3000, 2))
    votes = fitted(tokens, labels, [" heart", "broken", *[" word"] * WORDS]).votes.abs()
    assert votes[broken] == 0 < votes[heart] < 0.05 * votes[happy]


@pytest.mark.hub(MODERNBERT)
def test_the_bundled_adapter_has_votes_for_words_alone():
    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer.from_file(hf_hub_download(MODERNBERT, "tokenizer.json"))
    weights = load_file(files("guidekit") / "assets/stories/model.safetensors")

    def has_votes(text):
        tokens = tokenizer.encode(text, add_special_tokens=False).ids
        return weights["label_votes.votes"][tokens].any(1)

    assert has_votes("Unfortunately angry police officers yelled").all()
    assert not has_votes("Angry irked giggled").any()


def test_no_label_and_an_unseen_token_add_nothing(votes):
    added = pushes(votes, torch.tensor([[MASK, 1, 2]] * 2), torch.tensor([[0.0, 0, 0], [1, 0, 0]]))
    assert not added[0].any()
    assert added[1, :WORDS].all()
    assert added[1, WORDS] == 0


def test_labels_that_owe_nothing_to_the_texts_give_next_to_no_votes(votes):
    tokens, _ = texts(4000, seed=3)
    _, other_labels = texts(4000, seed=4)
    assert fitted(tokens, other_labels).votes.abs().max() < 0.1 * votes.votes.abs().max()


@pytest.mark.parametrize(
    ("rows", "labels"),
    [(4, np.eye(2)), (50, np.ones((1, 1))), (50, np.eye(3)[:1]), (50, np.eye(12))],
)
def test_few_rows_and_any_labels_give_votes_that_fp16_holds(rows, labels):
    labels = np.resize(labels, (rows, labels.shape[1])).astype("f4")
    tokens = labels.argmax(1)[:, None].repeat(LENGTH, 1)  # each text gives its label away
    module = fitted(tokens, labels)
    assert all(buffer.half().isfinite().all() for buffer in module.buffers())
    assert pushes(module, torch.full((rows, 3), MASK), torch.tensor(labels)).isfinite().all()
