"""`distembed embeddings`."""

from functools import partial
from pathlib import Path

import click

from distembed.experiment.errors import ConfigError


@click.command("embeddings", short_help="Write a table's rows with their values, as Parquet.")
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.argument("table")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path), metavar="OUT.parquet")
@click.argument("overrides", nargs=-1, metavar="[data.path=FILE]")
@click.option(
    "--tower", is_flag=True, help="Write a ranking model's vectors of the users or the items instead."
)
def command(run_dir: Path, table: str, out: Path, overrides: tuple[str, ...], tower: bool) -> None:
    """Write TABLE of the run's best checkpoint to OUT.parquet, with the columns value and embedding.

    With --tower, TABLE is the column of users or of items, and a vector includes all their features.

    For --tower, and for a hashed or dynamic table, it reads the run's data again. If that has moved, say
    where with data.path and data.eval_path.
    """
    # These load pyarrow, which `--help` does not need.
    from distembed.experiment.embeddings import table_rows, tower_vectors, write_vectors
    from distembed.experiment.recommending import open_ranking_run

    if out.suffix.lower() not in (".parquet", ".pq"):
        raise ConfigError(f"the vectors are written as Parquet, so name the file {out.stem}.parquet")
    report = partial(click.echo, err=True)
    if tower:
        chunks = tower_vectors(open_ranking_run(run_dir, overrides, report), table)
    else:
        chunks = table_rows(run_dir, table, overrides, report)
    click.echo(f"wrote {out}: {write_vectors(chunks, out):,} vectors")
