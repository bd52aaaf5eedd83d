"""`distembed COMMAND`."""

from importlib import import_module
from typing import Any

import click

from distembed import __version__
from distembed.experiment.errors import USER_ERRORS, one_line

COMMANDS = ("train", "plan", "export", "predict", "recommend", "embeddings", "bench", "doctor")


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        return import_module(f"distembed.experiment.commands.{name}").command if name in COMMANDS else None

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly, as `distembed predict ... | head` expects
        except click.NoSuchOption as error:
            if context.invoked_subcommand not in ("train", "plan", "export"):
                raise
            advice = "Settings are written key=value, without dashes."
            raise click.UsageError(f"{error.format_message()} {advice}", error.ctx) from None
        except USER_ERRORS as error:
            raise click.ClickException(one_line(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="distembed")
def main() -> None:
    """Train, plan and export recommenders with sharded embedding tables."""
