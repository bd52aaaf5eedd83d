"""Multi-hot columns: cells that hold several values."""

from __future__ import annotations

import re

import numpy as np
import pyarrow.compute as pc

from distembed.experiment.data.cells import Block, Cells
from distembed.experiment.data.config import MAX_LIST_IDS, DataConfig
from distembed.experiment.data.rows import spans
from distembed.experiment.data.values import matches


def as_lists(block: Block, column: str, config: DataConfig) -> Cells:
    """A multi-hot column as lists without blanks or padding; any other column as it is."""
    cells = block.columns[column]
    if cells.lengths is None:
        if column not in config.multi_hot:
            return cells
        cells = _split(cells, config.multi_hot[column])
    unwanted = cells.empty
    if config.padding is not None:
        unwanted |= matches(cells.values, rf"^{re.escape(config.padding)}(\.0*)?$")
    cells = cells.without(unwanted)
    assert cells.lengths is not None
    if (longest := cells.lengths.max()) > MAX_LIST_IDS:
        cause = f"a list of {longest:,} values is over the limit of {MAX_LIST_IDS:,}"
        raise block.error(int(cells.lengths.argmax()), column, cause)
    return cells


def _split(cells: Cells, separator: str) -> Cells:
    texts = cells.values
    # pandas, NumPy and JSON write lists as ['a', 'b'] or [1 2].
    if separator.strip() in ("", ",") and (bracketed := matches(texts, r"(?s)^\[.*\]$")).any():
        bare = pc.utf8_slice_codeunits(texts, 1, -1)
        bare = pc.replace_substring_regex(bare, r"""'([^']*)'|"([^"]*)\"""", r"\1\2")
        texts = pc.if_else(bracketed, bare, texts)
    parts = Cells.of(pc.split_pattern(texts, separator))
    assert parts.lengths is not None
    starts, lengths = np.cumsum(parts.lengths) - parts.lengths, parts.lengths[cells.codes]
    return Cells(parts.values, parts.codes[spans(starts[cells.codes], lengths)], lengths)
