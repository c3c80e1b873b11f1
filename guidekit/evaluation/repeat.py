"""The spec file and the command that make a comparison again."""

import json
import shlex
from pathlib import Path
from typing import Any

from guidekit.evaluation.spec import Method, Spec
from guidekit.plugin.base import Metric
from guidekit.support import files

SPEC_FILE = "repeat.toml"


def write_repeat(folder: Path, wanted: Spec, n: int, metrics: list[Metric]) -> dict[str, str]:
    """Write the spec file, and return its text with the command that runs it."""
    values = wanted.shared.values() | wanted.reading.given()
    values |= {"n": n, "metrics": [str(metric) for metric in metrics], "plugins": wanted.plugins}
    if len(wanted.seeds) > 1:
        values |= {"seed": None, "seeds": wanted.seeds}
    # Trust in a repository's code stays a flag, so that whoever repeats this sees it.
    trust = ["--trust-remote-code"] if values.pop("trust_remote_code") else []

    text = _toml(values)
    for method in wanted.methods:
        text += "\n[[methods]]\n" + _toml(_entry(method))
    files.write_text(folder / SPEC_FILE, text)
    command = ["guidekit", "compare", str(folder / SPEC_FILE), *trust, "-o", "again"]
    return {"command": shlex.join(command), "spec": text}


def _entry(method: Method) -> dict[str, Any]:
    name = None if method.name == method.typed else method.name
    return {"method": method.typed, "name": name, "scales": list(method.scales)}


def _toml(values: dict[str, Any]) -> str:
    """Texts, numbers and their lists are spelt as in JSON, except that TOML also escapes DEL."""
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in values.items()
        if value not in (None, [])
    ]
    return "".join(lines).replace("\x7f", "\\u007f")
