"""`distembed predict`."""

from pathlib import Path

import click


@click.command("predict", short_help="Score a data file with an exported model.")
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[data.key=value ...]")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column of FILE. Repeat it for more.")
def command(run_dir: Path, file: Path, overrides: tuple[str, ...], keep: tuple[str, ...]) -> None:
    """Score FILE with the model that `export` wrote in RUN_DIR, or with that file alone in its place.

    Prints CSV with one line for each row of FILE, in order, and the column `probability`, `prediction` or
    `score`, as the task has it. FILE has the columns that the model was trained on, and needs no labels.

    If FILE is saved in another way than the training files, say how with data.columns, data.separator,
    data.encoding, data.decimal, data.quoting, data.multi_hot or data.padding.
    """
    from distembed.experiment.csv_output import print_csv

    # This loads pyarrow, which `--help` does not need.
    from distembed.experiment.exported_model import ExportedModel

    print_csv(*ExportedModel.load(run_dir).predict(file, overrides, keep))
