"""FBGEMM and TorchRec with the calls of `workloads.Ours`. Each is imported only when it is used."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from workloads import CPU, LR, Workload, output_gradient

import distembed as de


class Peer:
    """Both peers update their rows in backward, with row-wise Adagrad."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.keys, self.pooled, self.grad = workload.keys, workload.pooled, output_gradient(workload, device)

    def lookup(self, drawn: Any) -> Tensor:
        raise NotImplementedError

    def step(self, drawn: Any) -> None:
        self.lookup(drawn).backward(self.grad if self.pooled else self.grad[: len(drawn[0])])


class Fbgemm(Peer):
    """The bare table-batched module."""

    def __init__(self, workload: Workload, weights: Sequence[Tensor], device: torch.device = CPU) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
        from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

        super().__init__(workload, device)
        location = common.EmbeddingLocation.HOST if device == CPU else common.EmbeddingLocation.DEVICE
        compute = training.ComputeDevice.CPU if device == CPU else training.ComputeDevice.CUDA
        self.model = training.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, location, compute) for shape in zip(workload.rows, workload.widths, strict=True)],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LR,
            weights_precision=SparseType.FP16 if workload.half else SparseType.FP32,
            pooling_mode=common.PoolingMode.SUM if workload.pooled else common.PoolingMode.NONE,
            output_dtype=SparseType.from_dtype(workload.output_dtype),
            device=device,
        )
        for table, values in zip(self.model.split_embedding_weights(), weights, strict=True):
            table.copy_(values)

    def lookup(self, drawn: Any) -> Tensor:
        return self.model(drawn[0], drawn[2])


class TorchRec(Peer):
    """A collection under `DistributedModelParallel`, over the default process group."""

    def __init__(
        self, workload: Workload, kind: str, weights: dict[str, Tensor] | None, device: torch.device = CPU
    ) -> None:
        import torchrec

        super().__init__(workload, device)
        self.model = sharded_by_torchrec(workload.collection(torchrec), "", kind, weights, device)
        self.batch_class = torchrec.KeyedJaggedTensor

    def lookup(self, drawn: Any) -> Tensor:
        results = self.model(self.batch_class(self.keys, drawn[0], lengths=drawn[1]))
        return (results if self.pooled else results[self.keys[0]]).values()


def sharded_by_torchrec(
    model: nn.Module, path: str, kind: str, weights: dict[str, Tensor] | None, device: torch.device = CPU
) -> nn.Module:
    """With the collection at `path` under the fused kernel, and holding `weights` if there are any."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    collection, world = model.get_submodule(path), dist.get_world_size()
    pooled = isinstance(collection, torchrec.EmbeddingBagCollection)
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, collection.parameters(), {"lr": LR})
    places = {
        key: sharding_plan.row_wise(compute_kernel="fused")
        if kind == "row_wise"
        else sharding_plan.table_wise(number % world, compute_kernel="fused")
        for number, key in enumerate(collection.embedding_bags if pooled else collection.embeddings)
    }
    sharder = EmbeddingBagCollectionSharder() if pooled else EmbeddingCollectionSharder()
    plan = sharding_plan.construct_module_sharding_plan(
        collection, places, sharder, world, world, device.type
    )
    model = DistributedModelParallel(model, None, device, ShardingPlan({path: plan}), [sharder])
    for key, value in model.state_dict().items() if weights else ():
        if not hasattr(value, "local_shards"):
            value.copy_(weights[key])
            continue
        for shard in value.local_shards():
            shard.tensor.copy_(weights[key][shard.metadata.shard_offsets[0] :][: len(shard.tensor)])
    return model


def placements(workload: Workload, kind: str) -> dict[str, Any]:
    """Where TorchRec is told to put the tables, as the `sharding` of `de.plan`."""
    world = dist.get_world_size()
    return {
        key: kind if kind == "row_wise" else de.Grid([], [], [[number % world]])
        for number, key in enumerate(workload.keys)
    }
