"""Groups share calls of the network, keep their own progress, and share no state."""

import pytest

import guidekit
import guidekit.testing
from exact_masked import Independent
from guidekit import MASK, GuidekitError
from guidekit_plugins.methods.reward import Reward

SURE, UNSURE = [99, 1], [1, 1]


def texts(**options):
    return [sample.text for sample in guidekit.sample(**options)]


def working_steps(model, **options):
    """Each step that opens a mask: its progress, its weight, and the masks that it opens."""
    seen = []

    def observe(step, state):
        if opened := int(((step.x_t == MASK) & (state != MASK)).sum()):
            seen.append((step.progress, step.weight, opened))

    texts(model=model, n=1, observers=[observe], temperature=0, **options)
    return seen


def test_progress_is_the_share_of_the_text_that_is_done():
    model = Independent([" a", " b"], [SURE] * 5 + [UNSURE] * 3)
    steps = working_steps(model, order="threshold", schedule="linear", mask_last="25%")
    assert steps == [(0, 1, 5), (5 / 8, 3 / 8, 1), (6 / 8, 0, 1), (7 / 8, 0, 1)]


def test_threshold_opens_only_confident_masks_and_at_least_one():
    model = Independent([" a", " b"], [SURE, SURE, UNSURE, SURE, UNSURE, UNSURE, SURE, SURE])
    steps = working_steps(model, order="threshold", block=4)
    assert [opened for _, _, opened in steps] == [3, 1, 2, 1, 1]
    for hurry in ({"steps": 4}, {"tokens_per_step": 2}):
        with pytest.raises(GuidekitError, match="leave out --steps"):
            guidekit.sample(model=model, order="threshold", block=4, **hurry)


def test_a_mask_that_leaves_any_text_unguided_is_refused_at_once(networks):
    options = {"model": networks.bert, "template": "The ___ oven ___.", "n": 30}
    guidekit.sample(mask_last=1, **options)  # the shortest texts have two steps
    with pytest.raises(GuidekitError, match="last 2 of 2 steps leaves no guidance"):
        guidekit.sample(mask_last=2, **options)


@pytest.mark.parametrize("order", ["random", "confidence", "threshold"])
def test_texts_of_different_lengths_share_each_call(modernbert, order):
    model, calls, steps = guidekit.load_model(modernbert, device="cpu"), [], set()
    model.network.register_forward_hook(lambda *_: calls.append(1))
    options = {"model": model, "template": "The ___ oven ___.", "context": "The moon.", "n": 16}
    together = texts(order=order, observers=[lambda step: steps.add(step.steps)], **options)
    assert len(steps) > 3
    assert len(calls) <= max(steps)
    assert together == texts(order=order, batch_size=1, **options)


def test_two_runs_of_one_plugin_share_no_state(exact_masked):
    def won(texts):
        return [10 * ("won" in text) for text in texts]

    def lost(texts):
        return [10 * ("lost" in text) for text in texts]

    plugin, options = Reward(k=16), {"model": exact_masked, "n": 12}
    first = guidekit.sample(guidance=plugin, judge=won, **options)
    guidekit.sample(guidance=plugin, judge=lost, **options)
    found = [sample.text for sample in first]
    assert found == texts(guidance=Reward(k=16), judge=won, **options)
    assert sum(won(found)) > 100


def test_a_step_is_read_only(exact):
    def observe(step):
        step.store |= {"allowed": True}
        step.weight = 2

    with pytest.raises(GuidekitError, match=r"step\.weight is read-only"):
        texts(model=exact, observers=[observe])


@pytest.mark.parametrize("start", [1, 7, 19])
def test_a_run_that_skips_texts_forms_the_same_batches(bundled, start):
    def batches(start):
        seen = set()
        observers = [lambda step: seen.add(tuple(step.indices))]
        samples = guidekit.sample(model=bundled, n=20, steps=1, observers=observers)
        samples.skip(start)
        return [sample.text for sample in samples], seen

    (whole, all_batches), (rest, later_batches) = batches(0), batches(start)
    assert rest == whole[start:]
    assert later_batches == {batch for batch in all_batches if max(batch) >= start}


def test_a_row_from_before_a_revision_is_refused_with_the_reason(exact_masked):
    options = {"model": exact_masked, "guidance": "adaptive"}
    digests = guidekit.sample(**options).settings["arguments"]["digests"]
    guidekit.sample(digests=digests, **options)
    del digests["the plugin adaptive"]
    with pytest.raises(GuidekitError, match="the plugin adaptive has changed since"):
        guidekit.sample(digests=digests, **options)


def test_the_kit_passes_no_check_that_it_could_not_make():
    class Crashing(guidekit.Guidance):
        processes = ("masked",)

        def edit_prediction(self, step):
            assert step.run.order.name != "left"

    assert not any(guidekit.testing.check_plugin(Crashing()).values())
    faults = guidekit.testing.check_plugin(Crashing(), order="left")
    assert faults["finite values"].startswith("not checked")
