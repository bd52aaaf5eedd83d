"""`distembed predict`."""

from pathlib import Path

import click


@click.command("predict", short_help="Score a data file with an exported model.")
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[data.key=value ...]")
def command(run_dir: Path, file: Path, overrides: tuple[str, ...]) -> None:
    """Score FILE with RUN_DIR/model.pt2; RUN_DIR may also be that file alone, wherever it was copied.

    Prints CSV with a column `probability` and one line for each row of FILE, in order. FILE has the columns
    that the model was trained on, and needs no labels.

    If FILE is saved in another way than the training files, say how with data.columns, data.separator,
    data.encoding, data.decimal, data.quoting, data.multi_hot or data.padding.
    """
    from distembed.experiment.exported_model import (
        ExportedModel,  # loads pyarrow, which `--help` does not need
    )

    batches = ExportedModel.load(run_dir).probabilities(file, overrides)
    batch = next(batches, [])  # a bad file is refused here, before anything is printed
    click.echo("probability")
    while batch:
        click.echo("\n".join(f"{probability:.8g}" for probability in batch))
        batch = next(batches, [])
