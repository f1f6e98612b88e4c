"""Print the range of each error rate and the count of each verdict over RUN_DIRS, which differ in split seed."""

from collections import Counter
from pathlib import Path

import click
import numpy as np

from skinseg.io.artifacts import read_json
from skinseg.text_tables import format_table


@click.command(help=__doc__)
@click.argument("run_dirs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(run_dirs: tuple[Path, ...]) -> None:
    """Print the test rates and claim verdicts of `run_dirs`."""
    scores = [read_json(run_dir / "evaluation.json", "rerun it")["models"] for run_dir in run_dirs]
    rows = []
    for name in scores[0]:
        fn_rates, fp_rates = (
            np.array([models[name]["pooled"][rate] for models in scores], float) for rate in ("fn_rate", "fp_rate")
        )
        columns = fn_rates, fp_rates, fn_rates + fp_rates
        rows.append([name, *(f"{rates.mean():.3f} ({rates.min():.3f} to {rates.max():.3f})" for rates in columns)])
    print(f"Test rates over {len(run_dirs)} splits: mean (lowest to highest)")
    print(format_table(["model", "FN", "FP", "FP + FN"], rows))
    print()
    claims_by_run = [read_json(run_dir / "report/report.json", "rerun it")["claims"] for run_dir in run_dirs]
    for claims in zip(*claims_by_run, strict=True):
        verdict_counts = Counter(claim["verdict"] for claim in claims)
        print(claims[0]["text"], ", ".join(f"{verdict} {count}" for verdict, count in verdict_counts.most_common()))


if __name__ == "__main__":
    main()
