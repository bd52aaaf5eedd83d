"""The commands that use a trained run: `export`, `predict`, `recommend` and `embeddings`."""

from itertools import chain

import click

from distembed.experiment.config import apply_overrides, trust_option
from distembed.experiment.errors import ConfigError
from distembed.job import printable

_BEFORE_THE_TEST = (
    "these lists are from before the test rows, and may hold their items; to serve, add --latest"
)
_NEW_USER = "for a new user, put their rows in a file, and give data.path=FILE --latest"


@click.command("export", short_help="Quantise and prune a run's model into one file.")
@click.argument("run_dir")
@click.argument("overrides", nargs=-1, metavar="[key=value ...]")
@trust_option
def export(run_dir: str, overrides: tuple[str, ...], trust_code: bool) -> None:
    """Write the run's best checkpoint as RUN_DIR/model.pt2, and print size and metrics before and after.

    \b
      format=pt2       or onnx, for RUN_DIR/model.onnx
      dtype=int8       or int4, int2, fp8, fp16, bf16, fp32
      tables.NAME=...  another dtype for one table
      keep=1.0         the share of each table's rows to keep
      prune_by=norm    or optimizer: keep the rows that had the most gradient
      remap=array      or hash, which is smaller when few rows are kept
      portable=true    loads with torch alone; false is faster and needs distembed
      evaluate=true    false skips the metrics, and never holds the float tables whole
      histories=true   false leaves a ranking run's users and their items out
    """
    # This loads pyarrow, which `--help` does not need.
    from distembed.experiment.serving.exporting import ExportConfig, export_run

    export_run(
        run_dir,
        apply_overrides(ExportConfig, overrides),
        lambda text: click.echo("\n".join(map(printable, text.split("\n")))),
        trust_code,
    )


@click.command("predict", short_help="Score a data file with a run or its export.")
@click.argument("run_dir")
@click.argument("file")
@click.argument("overrides", nargs=-1, metavar="[data.key=value ...]")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column of FILE. Repeat it for more.")
@click.option("--output", metavar="FILE", help="Write to this .csv or .parquet file, and print nothing.")
@trust_option
def predict(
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
    from distembed.experiment.serving.table_output import checked_output_path, write_tables

    served = ServedModel(run_dir, trust_code)
    target = checked_output_path(output, chain([file], served.data_paths()))
    write_tables(served.schema(keep), served.score_file(file, overrides, keep), target)


@click.command("recommend", short_help="List each user's best items.")
@click.argument("run_dir")
@click.argument("overrides", nargs=-1, metavar="[data.path=FILE]")
@click.option(
    "--k", "-k", type=click.IntRange(min=1), default=10, show_default=True, help="Items for each user."
)
@click.option(
    "--user", "users", multiple=True, metavar="VALUE", help="Only for this user. Repeat it for more."
)
@click.option("--latest", is_flag=True, help="Count the test rows as seen too, to serve the users of today.")
@click.option("--output", metavar="FILE", help="Write to this .csv or .parquet file, and print nothing.")
@trust_option
def recommend(
    run_dir: str,
    overrides: tuple[str, ...],
    k: int,
    users: tuple[str, ...],
    latest: bool,
    output: str | None,
    trust_code: bool,
) -> None:
    """Print the best items of each user in a run of task=retrieval or task=next_item.

    The CSV has the columns user, item, rank and score. Items that a user had before the test are left out,
    so the run's metrics can be computed from it. An exported file can take the place of RUN_DIR.

    With data.path=FILE --latest it answers for the users of FILE, whose rows are added to the run's.
    """
    # These load pyarrow, which `--help` does not need.
    from distembed.experiment.data.interactions import AFTER_ALL_ROWS
    from distembed.experiment.data.splitting import TEST
    from distembed.experiment.serving.recommending import BY_USER
    from distembed.experiment.serving.requests import ids_as_text
    from distembed.experiment.serving.served_model import ServedModel
    from distembed.experiment.serving.table_output import checked_output_path, write_tables
    from distembed.job import Job, pick_device

    served = ServedModel(run_dir, trust_code, Job(pick_device()))
    target = checked_output_path(output, served.data_paths(overrides))
    ranker, user_indices = served.ranker_with_data(overrides, latest)
    if users:
        user_indices = ranker.user_indices(ids_as_text(users, "--user"), _NEW_USER)
    write_tables(
        BY_USER, ranker.recommend_for_users(user_indices, k, AFTER_ALL_ROWS if latest else TEST), target
    )
    if not latest and ranker.interactions.rows["test"]:
        click.echo(_BEFORE_THE_TEST, err=True)


@click.command("embeddings", short_help="Write a table's rows with their values, as Parquet.")
@click.argument("run_dir")
@click.argument("table")
@click.argument("out", metavar="OUT.parquet")
@click.argument("overrides", nargs=-1, metavar="[data.path=FILE]")
@click.option(
    "--tower", is_flag=True, help="Write a ranking model's vectors of the users or the items instead."
)
@trust_option
def embeddings(
    run_dir: str, table: str, out: str, overrides: tuple[str, ...], tower: bool, trust_code: bool
) -> None:
    """Write TABLE of the run's best checkpoint to OUT.parquet, with the columns value and embedding.

    With --tower, TABLE is the column of users or of items, and a vector includes all their features.

    For a hashed or dynamic table, other than of a ranking run's users or items, it reads the run's data
    again. If that has moved, say where with data.path and data.eval_path.

    With --tower, those name files whose rows are added to the run's.
    """
    # These load pyarrow, which `--help` does not need.
    from distembed.experiment.errors import note
    from distembed.experiment.locations import located
    from distembed.experiment.serving.embeddings import table_rows, tower_vectors, write_vectors
    from distembed.experiment.serving.served_model import ServedModel
    from distembed.experiment.serving.table_output import PARQUET_SUFFIXES, check_not_an_input
    from distembed.job import Job, pick_device

    if (target := located(out)).suffix.lower() not in PARQUET_SUFFIXES:
        raise ConfigError(f"the vectors are written as Parquet, so name the file {target.stem}.parquet")
    served = ServedModel(run_dir, trust_code, Job(pick_device()))
    check_not_an_input(target, served.data_paths(overrides))
    if tower:
        chunks = tower_vectors(served.ranker_with_data(overrides, latest=True)[0], table)
    else:
        chunks = table_rows(run_dir, table, overrides, note, trust_code)
    click.echo(f"wrote {out}: {write_vectors(chunks, target):,} vectors")
