"""`distembed recommend`."""

from functools import partial
from pathlib import Path

import click


@click.command("recommend", short_help="List each user's best items.")
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[data.path=FILE]")
@click.option(
    "--k", "-k", type=click.IntRange(min=1), default=10, show_default=True, help="Items for each user."
)
@click.option(
    "--user", "users", multiple=True, metavar="VALUE", help="Only for this user. Repeat it for more."
)
@click.option("--latest", is_flag=True, help="Count the test rows as seen too, to serve the users of today.")
def command(run_dir: Path, overrides: tuple[str, ...], k: int, users: tuple[str, ...], latest: bool) -> None:
    """Print the best items of each user in a run of task=retrieval or task=next_item.

    The CSV has the columns user, item, rank and score. Items that a user had before the test are left out,
    so the run's metrics can be computed from it.

    It reads the run's data again. If that has moved, say where with data.path and data.eval_path.
    """
    from distembed.experiment.csv_output import print_csv

    # This loads pyarrow, which `--help` does not need.
    from distembed.experiment.recommending import HEADER, open_ranking_run, recommend

    run = open_ranking_run(run_dir, overrides, partial(click.echo, err=True))
    print_csv(HEADER, recommend(run, k, users, latest))
