"""`distembed recommend`."""

import click

from distembed.experiment.config import trust_option

_BEFORE_THE_TEST = (
    "these lists are from before the test rows, and may hold their items; to serve, add --latest"
)
_NEW_USER = "for a new user, put their rows in a file, and give data.path=FILE --latest"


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
def command(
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
    from distembed.experiment.job import Job, pick_device
    from distembed.experiment.serving.recommending import BY_USER
    from distembed.experiment.serving.requests import ids_as_text
    from distembed.experiment.serving.served_model import ServedModel
    from distembed.experiment.serving.table_output import output_file, write_tables

    served = ServedModel(run_dir, trust_code, Job(pick_device()))
    target = output_file(output, served.data_paths(overrides))
    recommender, numbers = served.recommender_with(overrides, latest)
    if users:
        numbers = recommender.numbers_of(ids_as_text(users, "--user"), _NEW_USER)
    write_tables(BY_USER, recommender.for_users(numbers, k, AFTER_ALL_ROWS if latest else TEST), target)
    if not latest and recommender.found.rows["test"]:
        click.echo(_BEFORE_THE_TEST, err=True)
