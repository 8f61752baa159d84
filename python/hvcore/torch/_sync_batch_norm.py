"""Batch normalization whose statistics cover the batch of all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from .._errors import UsageError
from .._horovod.ops import Sum
from .._horovod.world import size
from ._differentiable import allgather
from ._handles import allreduce_


def _all_but_channels(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _by_channel(channels: Tensor, like: Tensor) -> Tensor:
    return channels.reshape(1, -1, *[1] * (like.dim() - 2))


def _moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the count, the mean and the biased variance of each channel, over all ranks."""
    count = values.numel() // values.shape[1]
    own = values.new_zeros(3, values.shape[1], dtype=torch.float64)
    if count:
        own[0] = count
        own[2], own[1] = torch.var_mean(values, _all_but_channels(values), correction=0)
    counts, means, variances = allgather(own.unsqueeze(0)).unbind(1)
    total = counts.sum(0)
    mean = (counts * means).sum(0) / total
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / total
    return total.to(values.dtype), mean.to(values.dtype), variance.to(values.dtype)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, count: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        normal = (values - _by_channel(mean, values)) * _by_channel(scale, values)
        ctx.save_for_backward(normal, count, scale)
        # The backward pass needs `normal`, and the next layer may work in place.
        return normal.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        normal, count, scale = ctx.saved_tensors
        [gradient] = gradients
        axes = _all_but_channels(normal)
        sums = torch.stack([gradient.sum(axes), (gradient * normal).sum(axes)])
        offset, slope = (_by_channel(each, normal) for each in allreduce_(sums, op=Sum) / count)
        return (gradient - offset - normal * slope) * _by_channel(scale, normal), None, None, None


class SyncBatchNorm(_BatchNorm):
    """Batch normalization over the batch of all ranks, on a GPU or the CPU.

    Whenever the layer uses the statistics of the batch, every rank must run its forward and
    backward passes.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise UsageError(f"expected an input of 2 dimensions or more, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        if size() == 1 or (not self.training and self.track_running_stats):
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _moments(values.detach())
        if self.training and self.track_running_stats:
            self._track(mean, variance * count / (count - 1).clamp(min=1))
        output: Tensor = _Normalize.apply(values, count, mean, (variance + self.eps).rsqrt())
        if self.affine:
            output = output * _by_channel(self.weight, output) + _by_channel(self.bias, output)
        return output.to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches: Any = self.num_batches_tracked
        batches.add_(1)
        weight = 1 / float(batches) if self.momentum is None else self.momentum
        for running, latest in [(self.running_mean, mean), (self.running_var, variance)]:
            assert running is not None
            running.lerp_(latest.to(running.dtype), weight)
