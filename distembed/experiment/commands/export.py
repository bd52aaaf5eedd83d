"""`distembed export`."""

import click

from distembed.experiment.config import apply_overrides, trust_option
from distembed.experiment.errors import printable


@click.command("export", short_help="Quantise and prune a run's model into one file.")
@click.argument("run_dir")
@click.argument("overrides", nargs=-1, metavar="[key=value ...]")
@trust_option
def command(run_dir: str, overrides: tuple[str, ...], trust_code: bool) -> None:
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
