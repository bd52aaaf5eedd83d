"""The example of a language model with hashed n-gram tables."""

import argparse
import re
from pathlib import Path

import pytest
import torch

from examples import ngram_language_model as example
from tests.experiment.runs import finish, free_port, python


def test_a_few_steps_learn():
    assert example.train(b"to be or not to be " * 50, [2], 101, 5, 2) < 4.5  # from log(256), or 5.5


def test_an_id_names_an_ngram_and_never_looks_ahead():
    first, second = example.ngram_ids(
        torch.tensor([[1, 2, 3, 1, 2, 4], [9, 2, 3, 1, 2, 3]]), 2, 10_007
    ).tolist()
    assert first[1] == first[4] and len(set(first)) == 5
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True, True, True, False]


@pytest.mark.slow
def test_the_ngram_tables_lower_the_held_out_loss():
    text = Path(argparse.__file__).read_bytes()
    with_ngrams, without = (example.train(text, [2, 3], rows, 30, 8) for rows in (10_007, 1))
    assert with_ngrams < without - 0.1


@pytest.mark.slow
def test_two_ranks_print_the_loss_of_one():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    with python(*torchrun, f"--master-port={free_port()}", example.__file__, "--steps=10") as process:
        (printed,) = re.findall(r"held-out loss: (\S+)", finish(process))
    alone = example.train(Path(argparse.__file__).read_bytes(), [2, 3, 4], 200_003, 10, 16)
    assert float(printed) == pytest.approx(alone, abs=1e-3)
