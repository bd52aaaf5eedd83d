"""What was learnt from the training rows: enough to encode any other file in the same way."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from distembed.experiment.data.features import DenseFeature, SparseFeature


@dataclass(frozen=True)
class Encoder:
    features: list[SparseFeature]
    scalings: list[DenseFeature]

    @property
    def dense(self) -> list[str]:
        return [scaling.column for scaling in self.scalings]

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / "encoder.json").write_text(json.dumps({"version": 1, **asdict(self)}))

    @staticmethod
    def load(folder: str | Path) -> Encoder:
        saved = json.loads((Path(folder) / "encoder.json").read_text())
        return Encoder(
            [SparseFeature(**fields) for fields in saved["features"]],
            [DenseFeature(**fields) for fields in saved["scalings"]],
        )
