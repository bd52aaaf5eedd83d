"""`distembed embeddings`."""

import click

from distembed.experiment.config import trust_option
from distembed.experiment.errors import ConfigError


@click.command("embeddings", short_help="Write a table's rows with their values, as Parquet.")
@click.argument("run_dir")
@click.argument("table")
@click.argument("out", metavar="OUT.parquet")
@click.argument("overrides", nargs=-1, metavar="[data.path=FILE]")
@click.option(
    "--tower", is_flag=True, help="Write a ranking model's vectors of the users or the items instead."
)
@trust_option
def command(
    run_dir: str, table: str, out: str, overrides: tuple[str, ...], tower: bool, trust_code: bool
) -> None:
    """Write TABLE of the run's best checkpoint to OUT.parquet, with the columns value and embedding.

    With --tower, TABLE is the column of users or of items, and a vector includes all their features.

    For a hashed or dynamic table, other than of a ranking run's users or items, it reads the run's data
    again. If that has moved, say where with data.path and data.eval_path.

    With --tower, those name files whose rows are added to the run's.
    """
    # These load pyarrow, which `--help` does not need.
    from distembed.experiment.config.trust import note
    from distembed.experiment.job import Job, pick_device
    from distembed.experiment.locations import located
    from distembed.experiment.serving.embeddings import table_rows, tower_vectors, write_vectors
    from distembed.experiment.serving.served_model import ServedModel
    from distembed.experiment.serving.table_output import PARQUET_SUFFIXES, check_not_among

    if (target := located(out)).suffix.lower() not in PARQUET_SUFFIXES:
        raise ConfigError(f"the vectors are written as Parquet, so name the file {target.stem}.parquet")
    served = ServedModel(run_dir, trust_code, Job(pick_device()))
    check_not_among(target, served.data_paths(overrides))
    if tower:
        chunks = tower_vectors(served.recommender_with(overrides, latest=True)[0], table)
    else:
        chunks = table_rows(run_dir, table, overrides, note, trust_code)
    click.echo(f"wrote {out}: {write_vectors(chunks, target):,} vectors")
