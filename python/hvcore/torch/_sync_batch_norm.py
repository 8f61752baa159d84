"""Batch normalization whose statistics cover the batch of all ranks."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from .._errors import UsageError
from .._horovod.ops import Sum
from .._horovod.world import size
from ._async_movement import allgather_async
from ._async_reductions import allreduce_async
from ._handles import synchronize


def _sum_by_channel(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.dim())])


def _by_channel(channels: Tensor, like: Tensor) -> Tensor:
    return channels.reshape(1, -1, *[1] * (like.dim() - 2))


def _count_per_channel(values: Tensor) -> int:
    return values.shape[0] * values.shape[2:].numel()


def _nested_forward_mode() -> AbstractContextManager[None]:
    """PyTorch turns forward mode off within `jvp`, so an outer `torch.func.jvp` would get zeros."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


class _Statistics(NamedTuple):
    """Has a float64 for each channel, of one rank or of all. The variance is the biased one."""

    samples: Tensor
    mean: Tensor
    variance: Tensor
    needs_gradient: Tensor


def _gather_statistics(values: Tensor, needs_gradient: bool) -> _Statistics:
    count = _count_per_channel(values)
    # A first estimate of the mean is subtracted, so that a large mean costs no precision.
    estimate = _sum_by_channel(values) / max(count, 1)
    centered = values - _by_channel(estimate, values)
    residual = _sum_by_channel(centered).double() / max(count, 1)
    variance = _sum_by_channel(centered.square_()).double() / max(count, 1) - residual.square()
    ones = torch.ones_like(residual)
    own = [ones * count, estimate + residual, variance.clamp(min=0), ones * needs_gradient]
    ranks = _Statistics(*synchronize(allgather_async(torch.stack(own)[None])).unbind(1))
    total = ranks.samples.sum(0)
    shares = ranks.samples / total.clamp(min=1)
    mean = (shares * ranks.mean).sum(0)
    variance = (shares * (ranks.variance + (ranks.mean - mean).square())).sum(0)
    return _Statistics(total, mean, variance, ranks.needs_gradient.sum(0))


class _Gather(torch.autograd.Function):
    """Runs `_gather_statistics` on the plain tensor, which `torch.func` would have wrapped."""

    @staticmethod
    def forward(values: Tensor, needs_gradient: bool) -> tuple[Tensor, ...]:
        return tuple(_gather_statistics(values, needs_gradient))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)


class _SumOverRanks(torch.autograd.Function):
    """An allreduce that has derivatives of every order, in both of autograd's modes."""

    @staticmethod
    def forward(values: Tensor) -> Any:
        return synchronize(allreduce_async(values, op=Sum))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Saves nothing, because a sum is linear."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _SumOverRanks.apply(*gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with _nested_forward_mode():
            return _SumOverRanks.apply(*tangents)


class _Normalize(torch.autograd.Function):
    """Returns the normalized values, and the inverse of their standard deviation (the scale).

    The derivatives account for the statistics' dependence on the values of all ranks. They use only
    the two outputs, so that autograd can differentiate them in turn.
    """

    @staticmethod
    def forward(
        values: Tensor, count: Tensor, mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        rounded_mean, rounded_scale = mean.to(values.dtype), scale.to(values.dtype, copy=True)
        normal = values - _by_channel(rounded_mean, values)
        normal -= _by_channel((mean - rounded_mean).to(values.dtype), values)
        return normal.mul_(_by_channel(rounded_scale, values)), rounded_scale

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*output, inputs[1])
        ctx.save_for_forward(*output, inputs[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        of_normal, of_scale = gradients
        return _derivative(of_normal, of_scale, *ctx.saved_tensors)[0], None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        normal, scale, count = ctx.saved_tensors
        zeros = torch.zeros_like(scale)
        with _nested_forward_mode():
            of_normal, slope = _derivative(tangents[0], zeros, normal, scale, count)
            return of_normal, -slope * scale.square()


def _derivative(
    vector: Tensor, of_scale: Tensor, normal: Tensor, scale: Tensor, count: Tensor
) -> tuple[Tensor, Tensor]:
    """Multiplies `vector` by the Jacobian of `normal`, which is symmetric.

    The product includes the effect of `of_scale`, which is the gradient of the scale. The second
    result is the product's coefficient of `-normal * scale`, for each channel.
    """
    sums = [_sum_by_channel(vector), _sum_by_channel(vector * normal) + of_scale * scale]
    offset, slope = _SumOverRanks.apply(torch.stack(sums)) / count
    product = vector - _by_channel(offset, normal) - normal * _by_channel(slope, normal)
    return product * _by_channel(scale, normal), slope


class SyncBatchNorm(_BatchNorm):
    """Batch normalization over the batch of all ranks, on a GPU or the CPU.

    It takes the arguments of `torch.nn.BatchNorm1d`, and inputs of two or more dimensions. Whenever
    the layer uses the statistics of the batch, every rank must run its forward and backward passes.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise UsageError(f"expected an input of 2 dimensions or more, not {input.dim()}")

    def _check_input(self, input: Tensor) -> None:
        self._check_input_dim(input)
        if not input.is_floating_point():
            raise UsageError(f"expected a floating-point input, not {input.dtype}")
        for each in (self.weight, self.running_mean):
            if each is not None and len(each) != input.shape[1]:
                raise UsageError(f"expected {len(each)} channels, not {input.shape[1]}")

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        self._check_input(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        whole = _Statistics(*_Gather.apply(values.detach(), values.requires_grad))
        # On a GPU, reading a statistic makes the host wait. So only a tiny batch reads them there.
        if values.is_cpu or _count_per_channel(values) <= 1:
            if (whole.samples == 1).any():
                raise UsageError("expected more than 1 value per channel in the batch of all ranks")
            if not values.requires_grad and whole.needs_gradient.any():
                # The backward pass of another rank needs this one's part of the sums.
                values = values + values.new_zeros((), requires_grad=True)
        if self.training and self.track_running_stats:
            self._track(whole)
        count = whole.samples.clamp(min=1).to(values.dtype)
        scale = (whole.variance + self.eps).rsqrt()
        output: Tensor = _Normalize.apply(values, count, whole.mean, scale)[0]
        if self.weight is not None:
            output = output * _by_channel(self.weight, output)
        if self.bias is not None:
            output = output + _by_channel(self.bias, output)
        # The backward pass needs the normalized values, and the next layer may work in place.
        return output.to(input.dtype, copy=self.weight is None)

    @torch.no_grad()
    def _track(self, whole: _Statistics) -> None:
        momentum = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
        weight = whole.samples.clamp(max=1) * momentum  # An empty batch changes nothing.
        unbiased = whole.variance * whole.samples / (whole.samples - 1).clamp(min=1)
        for running, latest in [(self.running_mean, whole.mean), (self.running_var, unbiased)]:
            if running is not None:
                running.copy_(running * (1 - weight) + latest * weight)
