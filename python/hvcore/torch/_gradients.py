"""Reduces each gradient of an optimizer as soon as the backward pass has produced it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._errors import Error
from .._horovod.world import ProcessSet, size
from ._compression import Compressor
from ._handles import grouped_allreduce_async_, sparse_allreduce_async, synchronize


@dataclass(frozen=True)
class Rule:
    compression: Compressor
    op: int
    prescale: float
    postscale: float
    sparse_as_dense: bool
    process_set: ProcessSet


@dataclass(eq=False)
class Bundle:
    """Parameters whose gradients go in one call."""

    name: str
    parameters: Sequence[Tensor]
    waits: list[Callable[[], None]] = field(default_factory=list)
    is_sent: bool = False


class Gradients:
    def __init__(self, rule: Rule, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self._bundles: list[Bundle] = []
        self._rule = rule
        self._passes: dict[Tensor, int] = {}
        self._sparse_dims: dict[Tensor, int] = {}
        self._hooked: set[Tensor] = set()

    def add(self, bundles: list[Bundle]) -> None:
        if self._rule.process_set.included() and size() > 1:
            self._bundles += bundles
            self._hook_trained()

    def is_reducing(self) -> bool:
        return any(bundle.is_sent for bundle in self._bundles)

    def forget(self) -> None:
        """After a step, or a failure."""
        self._passes.clear()
        for bundle in self._bundles:
            bundle.waits.clear()
            bundle.is_sent = False

    def finish(self) -> None:
        """Sends what has not been sent, and waits for all."""
        errors = []
        for bundle in self._bundles:
            if not bundle.is_sent:
                self._send(bundle)
        for bundle in self._bundles:
            for wait in bundle.waits:
                try:
                    wait()
                except Error as error:
                    errors.append(error)
        self.forget()
        self._hook_trained()
        if errors:
            raise errors[0]

    def _hook_trained(self) -> None:
        """Hooks are weak, and go with this, so that a model can get another optimizer."""
        for index, bundle in enumerate(self._bundles):
            for each in bundle.parameters:
                if each.requires_grad and each not in self._hooked:
                    self._hooked.add(each)
                    count = partial(Gradients._count, weakref.proxy(self), index)
                    weakref.finalize(self, each.register_post_accumulate_grad_hook(count).remove)

    def _count(self, index: int, parameter: Tensor) -> None:
        bundle = self._bundles[index]
        passes = self._passes[parameter] = self._passes.get(parameter, 0) + 1
        if passes > self.passes_per_step:
            raise AssertionError(
                f"{bundle.name!r} got a gradient in more than {self.passes_per_step} backward "
                "pass(es) before step(); raise backward_passes_per_step to accumulate"
            )
        if passes == self.passes_per_step and all(
            self._passes.get(each) == passes or not each.requires_grad
            for each in reversed(bundle.parameters)
        ):
            self._send(bundle)

    def _gradient_of(self, parameter: Tensor) -> Tensor:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
            if parameter in self._sparse_dims:
                parameter.grad = parameter.grad.to_sparse(self._sparse_dims[parameter])
        elif parameter.grad.is_sparse and self._rule.sparse_as_dense:
            parameter.grad = parameter.grad.to_dense()
        elif parameter.grad.is_sparse:
            self._sparse_dims[parameter] = parameter.grad.sparse_dim()
        return parameter.grad

    @torch.no_grad()
    def _send(self, bundle: Bundle) -> None:
        bundle.is_sent = True
        dense = []
        for index, each in enumerate(bundle.parameters):
            if each.requires_grad and self._gradient_of(each).is_sparse:
                bundle.waits.append(self._send_sparse(each, f"{bundle.name}.{index}"))
            elif each.requires_grad:
                dense.append(self._gradient_of(each))
        if dense:
            bundle.waits.append(self._send_dense(dense, bundle.name))

    def _send_sparse(self, parameter: Tensor, name: str) -> Callable[[], None]:
        rule = self._rule
        result = sparse_allreduce_async(
            self._gradient_of(parameter), name, rule.op, rule.process_set
        )
        return lambda: setattr(parameter, "grad", result())

    def _send_dense(self, gradients: list[Tensor], name: str) -> Callable[[], None]:
        rule = self._rule
        sent = [rule.compression.compress(each) for each in gradients]
        handle = grouped_allreduce_async_(
            [each for each, _ in sent],
            name=name,
            op=rule.op,
            prescale_factor=rule.prescale,
            postscale_factor=rule.postscale,
            process_set=rule.process_set,
        )

        @torch.no_grad()
        def wait() -> None:
            synchronize(handle)
            for gradient, (reduced, context) in zip(gradients, sent, strict=True):
                result = rule.compression.decompress(reduced, context)
                if result is not gradient:
                    gradient.copy_(result)

        return wait
