"""`compare`: run a comparison, and write its report."""

from pathlib import Path
from typing import Any

from guidekit.evaluation.comparison import comparison
from guidekit.evaluation.spec import read_spec
from guidekit.report.writing import write_report
from guidekit.support import files


def compare(
    spec: files.PathLike | None = None, *, output: files.PathLike, **options: Any
) -> dict[str, Any]:
    """Write samples, figures and `report.html` to a folder, and return what `results.json` holds.

    `spec` is a TOML file of options, and those given here win. They are the flags of
    `guidekit compare`. The folder's earlier methods stay, and its cells are not made again.
    """
    folder = Path(output)
    with comparison(read_spec(spec, options), folder) as (results, cells):
        return results | {"report": str(write_report(folder, results, cells))}
