"""lm-evaluation-harness, on a local task, against its own model `hf`."""

import json
import shutil
from pathlib import Path

import pytest

from guidekit import GuidekitError

lm_eval = pytest.importorskip("lm_eval")
GPT2 = "openai-community/gpt2"
QUESTIONS = ["The capital of France is", "Q: What is 2 + 2?\nA:", "My favourite café, "]


def task(**changes):
    Path("questions.jsonl").write_text(
        "".join(json.dumps({"question": text, "answer": "Paris"}) + "\n" for text in QUESTIONS)
    )
    return {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 10, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    } | changes


def answers(model, arguments, config=None, **options):
    from lm_eval.tasks import TaskManager

    import guidekit.harness  # noqa: F401

    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        model, arguments, [config or task()], task_manager=manager, device="cpu", **options
    )
    return [row["resps"][0][0] for row in results["samples"]["local"]]


@pytest.mark.hub(GPT2)
def test_gpt2_gives_the_greedy_answers_of_hf():
    ours = answers("guidekit", f"model={GPT2}")
    assert ours == answers("hf", f"pretrained={GPT2}")
    assert ours[0].startswith(" the")


@pytest.mark.parametrize("chat", [False, True])
def test_the_harness_decides_whether_there_is_a_chat_template(networks, chat):
    shutil.copytree(networks.llama, "chat")
    Path("chat/chat_template.jinja").write_text(
        "{% for m in messages %}The {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}A"
    )
    options = {"apply_chat_template": chat, "system_instruction": "Be brief."}
    assert answers("guidekit", "model=chat", **options) == answers(
        "hf", "pretrained=chat", **options
    )


def test_a_method_steers_the_answers_of_any_model(networks):
    for model in (f"model={networks.bert}", "model=builtin,steps=2,target=joy"):
        assert answers("guidekit", f"{model},scale=9") != answers("guidekit", model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generation_kwargs": {"num_beams": 4}}, "the task local asks for num_beams"),
        ({"generation_kwargs": {"max_gen_toks": 10**6}}, "the task local: length is over"),
        (
            {"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]},
            "local asks for loglikelihood",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(networks, changes, message):
    with pytest.raises(GuidekitError, match=message):
        answers("guidekit", f"model={networks.llama}", task(**changes))


def test_the_command_prints_the_harnesss_table(cli, networks, monkeypatch):
    from lm_eval.tasks import TaskManager

    start = TaskManager.__init__  # without its thousands of own tasks, which take long to list
    monkeypatch.setattr(
        TaskManager, "__init__", lambda *a, **k: start(*a, **k | {"include_defaults": False})
    )
    Path("local.yaml").write_text(json.dumps(task()))
    model = ("--model", "guidekit", "--model_args", f"model={networks.llama},guidance=cfg")
    assert "exact_match" in cli("lm-eval", *model, "--tasks", "local", "--include_path", ".").stdout
