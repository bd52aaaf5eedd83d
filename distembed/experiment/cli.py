"""The entry point of the `distembed` command, which dispatches to the subcommands."""

import click

from distembed import __version__
from distembed.experiment.commands import COMMANDS
from distembed.job import USER_ERRORS, one_line


class _Commands(click.Group):
    """A click group that lists its commands in workflow order, and prints a user's error as one line."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, context: click.Context) -> object:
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


@click.group(cls=_Commands, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="distembed")
def main() -> None:
    """Train, plan and export recommenders with sharded embedding tables."""
