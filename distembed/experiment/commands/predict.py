"""`distembed predict`."""

from itertools import chain

import click

from distembed.experiment.config import trust_option


@click.command("predict", short_help="Score a data file with a run or its export.")
@click.argument("run_dir")
@click.argument("file")
@click.argument("overrides", nargs=-1, metavar="[data.key=value ...]")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column of FILE. Repeat it for more.")
@click.option("--output", metavar="FILE", help="Write to this .csv or .parquet file, and print nothing.")
@trust_option
def command(
    run_dir: str,
    file: str,
    overrides: tuple[str, ...],
    keep: tuple[str, ...],
    output: str | None,
    trust_code: bool,
) -> None:
    """Score FILE with the model that `export` wrote in RUN_DIR, or else with the run's best checkpoint.

    An exported file can take the place of RUN_DIR. Each may be a URL.

    Prints CSV with one line for each row of FILE, in order, and the column `probability`, `prediction` or
    `score`, as the task has it. FILE has the columns that the model was trained on, and needs no labels.

    If FILE is saved in another way than the training files, say how with data.columns, data.separator,
    data.encoding, data.decimal, data.quoting, data.multi_hot or data.padding.
    """
    # These load pyarrow, which `--help` does not need.
    from distembed.experiment.serving.served_model import ServedModel
    from distembed.experiment.serving.table_output import output_file, write_tables

    served = ServedModel(run_dir, trust_code)
    target = output_file(output, chain([file], served.data_paths()))
    write_tables(served.schema(keep), served.score_file(file, overrides, keep), target)
