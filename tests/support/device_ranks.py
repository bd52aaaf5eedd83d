"""Pool workers that each have an accelerator: the stand-in, or a GPU of their own."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.support import stand_in


class GpuRank:
    def start(self, rank):
        self.device = torch.device(torch.accelerator.current_accelerator().type, rank)
        return f"cpu:gloo,{self.device.type}:{dist.get_default_backend_for_device(self.device)}"

    def call(self, function, group, *args):
        torch.accelerator.set_device_index(self.device.index)
        result = function(group, self.device, *args)
        torch.accelerator.synchronize()
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)


class StandInRank(GpuRank):
    def start(self, rank):
        stand_in.install()
        return super().start(rank)

    def call(self, function, group, *args):
        result = super().call(function, group, *args)
        stand_in.raise_faults()
        return result
