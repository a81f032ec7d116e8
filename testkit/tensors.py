"""Looking inside tensor subclasses."""

import torch


def plain_parts(tensor):
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return [tensor]
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [part for one in inner if torch.is_tensor(one) for part in plain_parts(one)]
