"""A small model with every kind of lookup, batches for it, and helpers to check its served copies."""

import torch
from torch import nn

import distembed as de

ROWS = {"user": 23, "item": 40, "history": 40, "tag": 3}
WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["distembed", "distembed_kernels", "numba", "fbgemm_gpu"]))
import torch
torch.set_num_threads(2)  # an error thrown inside a parallel region would end the process
models = [torch.export.load("model.pt2").module()]
if "uncompiled" not in sys.argv:
    package = torch._inductor.aoti_compile_and_package(torch.export.load("model.pt2"))
    models.append(torch._inductor.aoti_load_package(package))
good, bad = torch.load("cases.pt")
for model in models:
    for arguments in bad:
        try:
            model(*arguments)
        except RuntimeError:
            continue
        sys.exit(f"accepted {arguments}")
    for arguments, expected in good:
        torch.testing.assert_close(model(*arguments), expected)
"""


def bag_configs():
    return [
        de.EmbeddingBagConfig(23, 16, "users", feature_names=["user"]),
        de.EmbeddingBagConfig(
            40, 13, "items", feature_names=["item", "history"], pooling=de.PoolingType.MEAN
        ),
        de.EmbeddingBagConfig(3, 9, "tags", feature_names=["tag"]),
        de.EmbeddingBagConfig(23, 10, "tastes", feature_names=["user"]),
    ]


def bags(weighted=False, device=None):
    return de.EmbeddingBagCollection(bag_configs(), is_weighted=weighted, device=device, seed=1)


def sequences():
    configs = [
        de.EmbeddingConfig(c.num_embeddings, c.embedding_dim, c.name, feature_names=c.feature_names)
        for c in bag_configs()
    ]
    return de.EmbeddingCollection(configs, seed=1)


class Dlrm(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.sparse = bags(device=device)
        self.bottom, self.top = nn.Linear(3, 8), nn.Linear(8 + 61, 1)

    def forward(self, dense, sparse):
        pooled = self.sparse(sparse).values()
        first = pooled[:, :16].unflatten(1, (2, 8)).flatten(1)  # its strides are judged by the batch size
        return self.top(torch.cat([self.bottom(dense).relu(), first, pooled[:, 16:]], 1))[:, 0]


def batch(size, longest=4, weighted=False, keys=tuple(ROWS), seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (len(keys), size), generator=generator)
    counts = lengths.sum(1).tolist()
    ids = [
        torch.randint(ROWS.get(key, 999), (n,), generator=generator)
        for key, n in zip(keys, counts, strict=True)
    ]
    weights = torch.randn(sum(counts), generator=generator) if weighted else None
    return de.KeyedJaggedTensor(list(keys), torch.cat(ids), weights, lengths.flatten())


def masks():
    """Two tables that read one key are pruned differently, and one table is left whole."""
    return {
        "users": torch.arange(23) % 3 > 0,
        "tastes": torch.arange(23) > 17,
        "items": torch.arange(40) % 2 == 0,
    }


def tensors(result):
    """A collection's result as the exported program gives it."""
    if isinstance(result, dict):
        return {key: (jagged.values(), jagged.lengths()) for key, jagged in result.items()}
    return result if isinstance(result, torch.Tensor) else result.values()


def plain(features):
    parts = features.values(), features.lengths(), features.weights_or_none()
    return tuple(part for part in parts if part is not None)


def exported(model, example, path, portable):
    de.export(model, example, path / "model.pt2", portable=portable)
    return torch.export.load(path / "model.pt2")


def rounded(weight, data_type):
    floats = {
        "FP32": torch.float32,
        "FP16": torch.float16,
        "BF16": torch.bfloat16,
        "NFP8": torch.float8_e4m3fn,
    }
    if data_type.name in floats:
        return weight.to(floats[data_type.name]).float()
    top = 2 ** int(data_type.name[-1]) - 1
    bias = weight.amin(1, keepdim=True).half().float()
    scale = ((weight.amax(1, keepdim=True) - bias) / top).half().float()
    return ((weight - bias) * (1 / scale)).round().clamp(0, top) * scale + bias
