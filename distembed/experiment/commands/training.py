"""The commands `train` and `plan`."""

import os
from pathlib import Path

import click

from distembed import Topology
from distembed.diagnostics import calibrate as measure_rates
from distembed.experiment.config import Config, split_arguments, trust_option
from distembed.experiment.errors import ConfigError
from distembed.experiment.locations import located
from distembed.experiment.training.resuming import config_for, run_to_resume
from distembed.files import write_bytes
from distembed.job import check_nproc, join, launch, pick_device

_FILE = click.Path(dir_okay=False, allow_dash=True)


@click.command("train", short_help="Train and evaluate a model.")
@click.argument("arguments", nargs=-1, metavar="[CONFIG or PRESET] [key=value ...]")
@click.option("--nproc", type=click.IntRange(min=1), help="Start this many ranks here, through torchrun.")
@trust_option
def train(arguments: tuple[str, ...], nproc: int | None, trust_code: bool) -> None:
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
        run_to_resume(config)  # refuses a taken folder without the wait for ranks to start
        launch(nproc, _train, config)


def _train(config: Config) -> None:
    """Joins the job's process group, and trains the config's model. It runs on every rank."""
    from distembed.experiment.training import run  # loads pyarrow, which `--help` does not need

    with join(pick_device(config.train.device), config.train.timeout) as job:
        run.train(config, job)


@click.command("plan", short_help="Show where the tables would go, on any topology.")
@click.argument("arguments", nargs=-1, metavar="[CONFIG or PRESET] [key=value ...]")
@click.option("--json", "json_file", type=_FILE, help="Write the plan here, for sharding.plan; - prints it.")
@click.option("--html", "html_file", type=_FILE, help="Write a picture of the plan here; - prints it.")
@click.option(
    "--calibrate", type=click.Path(dir_okay=False), help="Measure this machine's rates into this file."
)
@click.option("--nproc", type=click.IntRange(min=1), help="Ranks to start here for --calibrate.")
@trust_option
def plan(
    arguments: tuple[str, ...],
    json_file: str | None,
    html_file: str | None,
    calibrate: str | None,
    nproc: int | None,
    trust_code: bool,
) -> None:
    """Print the plan that `train` would use, with each rank's load and the reason for each choice.

    It plans for this machine, unless topology.world_size describes another:

    \b
      distembed plan mlperf-dcnv2 topology.world_size=64 topology.local_world_size=8 \\
          topology.device_memory=80GiB --html plan.html

    The other topology keys are device (cuda or cpu), host_memory, reserve, ssd_directory, and
    intra_node_bandwidth, inter_node_bandwidth, host_bandwidth and ssd_bandwidth (as in 50GB/s).

    To plan from measured rates:

    \b
      distembed plan --calibrate rates.json --nproc 8
      distembed plan CONFIG sharding.calibration=rates.json
    """
    if calibrate is not None:
        if arguments or json_file or html_file:
            raise click.UsageError(
                "--calibrate only measures; plan afterwards with sharding.calibration=FILE"
            )
        check_nproc(nproc)
        return _calibrate(calibrate) if nproc in (None, 1) else launch(nproc, _calibrate, calibrate)
    if nproc is not None:
        raise click.UsageError("--nproc is for --calibrate; to plan for N ranks give topology.world_size=N")
    if json_file is not None and json_file == html_file:
        raise click.UsageError("--json and --html name the same file")

    from distembed.experiment.tasks import open_task
    from distembed.experiment.training.init_from import open_earlier_model
    from distembed.experiment.training.model_setup import (
        plan_for,  # loads pyarrow, which `--help` does not need
    )

    config = config_for(*split_arguments(arguments), trust_code)
    if config.sharding.plan is not None and any(argument.startswith("topology.") for argument in arguments):
        raise ConfigError("the topology keys would be ignored, since sharding.plan is set; drop one")
    topology = config.topology.described(config.sharding.calibration) or config.topology.amend(
        Topology.detect(device=pick_device(config.train.device))
    )
    task, dataset = open_task(config, earlier=open_earlier_model(config))
    plan = plan_for(config, dataset, task.build_model(), topology)
    if int(os.environ.get("RANK", 0)):
        return
    if "-" not in (json_file, html_file):
        click.echo(str(plan))
    for file, render in (json_file, plan.to_json), (html_file, plan.to_html):
        if file == "-":
            click.echo(render(), nl=False)
        elif file is not None:
            _write_text(file, render())
            click.echo(f"Wrote {file}", err=True)


def _write_text(file: str, text: str) -> None:
    """Writes `text` to a path or URL atomically, or directly to a pipe or terminal."""
    if isinstance(target := located(file), Path) and target.exists() and not target.is_file():
        target.write_text(text, encoding="utf-8")  # a pipe or a terminal cannot be replaced
    else:
        write_bytes(target, text.encode())


def _calibrate(file: str) -> None:
    """Measures this machine's rates for the planner, on every rank. Rank 0 writes them to `file` as JSON."""
    if isinstance(target := located(file), Path):  # a bad path fails now, not after the measuring
        target.parent.mkdir(parents=True, exist_ok=True)
    with join(pick_device()) as job:
        calibration, error = measure_rates(job)
        if job.rank == 0:
            calibration.save(file)
            click.echo(
                f"Wrote {file}: {calibration.source}. It predicts the median probe within {error:.0%}."
            )
