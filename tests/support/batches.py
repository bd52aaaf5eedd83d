"""Small batches, written as lists."""

import torch

import distembed as de


def bags(weights=None, **features):
    """`bags(a=[[1, 2], []], b=[[3], [4]])`."""
    lists = [bag for feature in features.values() for bag in feature]
    ids = torch.tensor([each for bag in lists for each in bag], dtype=torch.int64)
    lengths = torch.tensor([len(bag) for bag in lists], dtype=torch.int64)
    return de.KeyedJaggedTensor(list(features), ids, weights, lengths)


def one_hot(**features):
    return bags(**{key: [[each] for each in ids] for key, ids in features.items()})
