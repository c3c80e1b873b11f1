"""The judge that a run may steer by."""

from guidekit.hooks.guidance import Guidance
from guidekit.hooks.run import Run
from guidekit.models.judges.base import Judge
from guidekit.models.judges.loading import JudgeSource, Labels, load_judge
from guidekit.models.model import Model
from guidekit.plugin.registry import Registry
from guidekit.support.errors import GuidekitError, listing


def run_judge(judge: JudgeSource | None, labels: Labels, model: Model) -> Judge | None:
    if judge is None and labels is None:
        return None
    return load_judge(
        "builtin" if judge is None else judge, labels=labels, device=str(model.device)
    )


def check_judge_is_read(run: Run, methods: list[Guidance], registry: Registry) -> None:
    """Unless the run is unconditional on purpose, or follows a context, a judge must steer it."""
    is_read = any(getattr(plugin, "judge_use", None) for plugin in run.plugins)
    only_names_targets = run.labels_are_the_judges and (run.withholding or run.has_context)
    if run.judge is None or is_read or only_names_targets:
        return
    able = sorted(name for name, cls in registry.of_kind(Guidance).items() if cls.judge_use)
    given = " and ".join(method.name for method in methods) or "plain conditioning"
    raise GuidekitError(
        f"{given} cannot steer by the judge {run.judge.name}; methods that can: {listing(able)}"
    )
