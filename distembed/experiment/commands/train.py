"""`distembed train`."""

import click

from distembed.experiment.config import Config, split_arguments, trust_option
from distembed.experiment.job import check_nproc, join, launch, pick_device
from distembed.experiment.training.resuming import config_for, earlier_run


@click.command("train", short_help="Train and evaluate a model.")
@click.argument("arguments", nargs=-1, metavar="[CONFIG or PRESET] [key=value ...]")
@click.option("--nproc", type=click.IntRange(min=1), help="Start this many ranks here, through torchrun.")
@trust_option
def command(arguments: tuple[str, ...], nproc: int | None, trust_code: bool) -> None:
    """Train a model, and evaluate its best checkpoint on held-out rows.

    With no config it trains on a generated click log. The presets are default, regression, retrieval,
    next_item, movietweetings, movielens, criteo and mlperf-dcnv2. On a file of your own:

    \b
      distembed train data.path=clicks.csv data.label=clicked output=run
      distembed train task=retrieval data.path=plays.csv data.user=user data.item=song
      distembed train init_from=run data.path=tuesday.csv output=tuesday
    """
    config = config_for(*split_arguments(arguments), trust_code)
    check_nproc(nproc)
    if nproc is None or nproc == 1:
        _train(config)
    else:
        earlier_run(config)  # refuses a taken folder without the wait for ranks to start
        launch(nproc, _train, config)


def _train(config: Config) -> None:
    from distembed.experiment.training.run import train  # loads pyarrow, which `--help` does not need

    with join(pick_device(config.train.device), config.train.timeout) as job:
        train(config, job)
