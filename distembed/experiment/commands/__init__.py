"""The click commands. Each imports pyarrow only when it runs, so that `--help` stays quick."""

from distembed.experiment.commands.diagnostics import bench, doctor
from distembed.experiment.commands.serving import embeddings, export, predict, recommend
from distembed.experiment.commands.training import plan, train

COMMANDS = train, plan, export, predict, recommend, embeddings, bench, doctor
