"""The built-in models, and building the one that a config names."""

from distembed.experiment.models.building import (
    Table,
    build_model,
    build_ranking_model,
    import_class,
    tables_of,
)
from distembed.experiment.models.dlrm import CrossNetwork, PairwiseDots, Recommender

__all__ = [
    "CrossNetwork",
    "PairwiseDots",
    "Recommender",
    "Table",
    "build_model",
    "build_ranking_model",
    "import_class",
    "tables_of",
]
