import torch
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator


class Communicator(CudaCommunicator):
    """Gloo in NCCL's place."""

    def __init__(self, cpu_group, device=None, device_group=None, unique_name="", **_):
        DeviceCommunicatorBase.__init__(self, cpu_group, device, device_group, unique_name)

    def __getattr__(self, name):
        return None

    def all_reduce(self, share):
        total = share.clone()
        torch.distributed.all_reduce(total, group=self.cpu_group)
        return total
