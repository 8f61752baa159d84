"""The optimizer that DistributedOptimizer makes for every reduction but Adasum."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import UsageError
from .._horovod.ops import Sum, reduce_op
from .._horovod.world import after_join, after_world_ends, global_process_set, stays_alone
from ._after_join import catch_up
from ._agreement import Settings
from ._distributed import Distributed, next_name
from ._gradients import GradientReducer

_started: "weakref.WeakSet[ReducingGradients]" = weakref.WeakSet()


@after_world_ends.append
def _forget_steps() -> None:
    for each in _started:
        if each._hvcore_reducer is not None:
            each._hvcore_reducer.forget()
        each._hvcore_is_synchronized = False
        each._hvcore_steps_since_join = 0
        each._forget_scaled_step()


@after_join.append
def _catch_up_after_join() -> None:
    optimizers, steps = {}, {}
    for each in _started:
        if each._hvcore_reducer is not None and each.process_set is global_process_set:
            each._hvcore_reducer.end_early_calls()
            name = str(each._hvcore_name)
            optimizers[name], steps[name] = each, each._hvcore_steps_since_join
            each._hvcore_steps_since_join = 0
    catch_up(optimizers, steps)


class ReducingGradients(Distributed):
    """Reduces the gradients, so that all ranks take the same step."""

    _hvcore_name: str | None = None
    _hvcore_reducer: GradientReducer | None = None  # A rank that stays alone needs none.
    _hvcore_is_synchronized = False
    _hvcore_skips_synchronize = False
    _hvcore_steps_since_join = 0

    def _start(self, name: str) -> None:
        options = self._hvcore_options
        reduction = options.reduction
        if reduction.process_set.included() is None:
            reduction.process_set.communicator()  # This raises an error that says what is missing.
        self._hvcore_name = name
        _started.add(self)
        if not reduction.process_set.included() or stays_alone():
            return
        if isinstance(self, torch.optim.SparseAdam):
            # It has to know which rows were used, and a dense gradient does not show that.
            reduction = replace(reduction, sparse_as_dense=False)
        self._hvcore_reducer = GradientReducer(name, reduction, options.passes_per_step)
        self._hvcore_reducer.add(options.groups, options.names)
        self._hvcore_finish = torch.compiler.disable(self._hvcore_reducer.finish)
        for each in (self, *vars(self).values()):
            # The plain optimizer shares this one's hooks. One such as SAM holds a further one.
            hooks = getattr(each, "_optimizer_step_pre_hooks", None)
            if hooks is not None and _refuse_step_of_plain not in hooks.values():
                each.register_step_pre_hook(_refuse_step_of_plain)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets how many backward passes add up before a gradient is reduced."""
        super().set_backward_passes_per_step(passes)
        if self._hvcore_reducer is not None:
            self._hvcore_reducer.set_passes_per_step(passes)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._follow_added_parameters()

    def _follow_added_parameters(self) -> None:
        names = self._name_added_parameters()
        if names and self._hvcore_reducer is not None:
            self._hvcore_reducer.add({name: [each] for each, name in names.items()}, names)

    def synchronize(self) -> None:
        """Reduces the gradients, so that they may be read or changed. Every rank must call this."""
        if self._hvcore_name is None:
            self._start(next_name("copy", self.process_set))
        if self._hvcore_reducer is not None:
            self._follow_added_parameters()
            self._hvcore_finish(self._settings())
        self._hvcore_is_synchronized = True

    def _settings(self) -> Settings:
        """Leaves out what lies on a GPU, unless the step waits for the GPU anyway."""
        rates = [group.get("lr") for group in self.param_groups]
        # A scaler waits for the GPU in every step, unless the optimizer is fused.
        scaler = None if self._is_fused_on_gpu() else self._hvcore_scaler
        return Settings(
            [float(each) for each in rates if isinstance(each, int | float)],
            None if scaler is None else scaler.get_scale(),
        )

    def _is_fused_on_gpu(self) -> bool:
        is_fused = getattr(self, "_step_supports_amp_scaling", False)
        return is_fused and any(each.is_cuda for each in self.param_groups[0]["params"])

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Keeps `step()` from reducing again the gradients that `synchronize()` has reduced."""
        before, self._hvcore_skips_synchronize = self._hvcore_skips_synchronize, True
        try:
            yield
        finally:
            self._hvcore_skips_synchronize = before

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Reduces the gradients, and takes a step. Every rank must call this."""
        if args and callable(args[0]):
            args = self._reducing(args[0]), *args[1:]
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = self._reducing(kwargs["closure"])
        elif self._hvcore_skips_synchronize:
            self._refuse_own_gradients()
        else:
            if self._hvcore_is_synchronized:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(), so step() reduces the gradients again",
                    stacklevel=2,
                )
            self.synchronize()
        self._note_step_for_schedulers()
        try:
            return super().step(*args, **kwargs)
        finally:
            self._end_step()

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        if self._hvcore_reducer is not None:
            self._hvcore_reducer.discard()
        self._hvcore_is_synchronized = False
        return super().zero_grad(*args, **kwargs)

    def _end_step(self) -> None:
        self._hvcore_steps_since_join += 1
        self._hvcore_is_synchronized = False
        if self._hvcore_reducer is not None:
            self._hvcore_reducer.note_step()

    def _synchronize_once(self) -> None:
        """Reduces the gradients, unless that has been done or is to be skipped."""
        reducer = self._hvcore_reducer
        if self._hvcore_skips_synchronize:
            self._refuse_own_gradients()
        elif not self._hvcore_is_synchronized or (reducer and reducer.has_new_passes()):
            self.synchronize()

    def _refuse_own_gradients(self) -> None:
        if self._hvcore_reducer is not None and self._hvcore_reducer.has_own_gradient():
            raise UsageError(
                "this step would use gradients that have not been reduced; call synchronize() on "
                "the DistributedOptimizer after backward(), or call its step() outside "
                "skip_synchronize()"
            )

    def _prepare_for_scaler(self, is_enabled: bool) -> None:
        self._synchronize_once()

    def _step_with_scaler(self, step: Callable[[], Any]) -> Any:
        try:
            with self.skip_synchronize():
                return step()
        finally:
            self._end_step()

    def _reducing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a closure that also reduces the gradients and, if need be, the loss."""

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._hvcore_is_synchronized = False
            loss = closure(*args, **kwargs)
            self._synchronize_once()
            is_shared = self._hvcore_is_synchronized and self._hvcore_reducer is not None
            return self._reduced_loss(loss) if is_shared and self._may_read_loss() else loss

        return evaluate

    def _may_read_loss(self) -> bool:
        """Returns whether the step may depend on the loss. Reducing that waits for the GPU."""
        step = super().step
        return isinstance(self, torch.optim.LBFGS) or not step.__module__.startswith("torch.optim.")

    def _reduced_loss(self, loss: Any) -> Any:
        """Returns the loss of the whole batch, so that a line search goes alike on all ranks."""
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and not loss.is_complex()
        is_number = is_tensor or isinstance(loss, int | float | np.floating)
        own = float(loss.detach() if is_tensor else loss) if is_number else 0.0
        comm = self.process_set.communicator()
        name = f"{self._hvcore_name}closure/loss"
        total = comm.allreduce(np.array([own]), name=name, op=reduce_op(Sum)).item()
        reduced = total if self.op == Sum else total / comm.size
        if is_tensor:
            return torch.full_like(loss, reduced)
        return reduced if is_number else loss


def _refuse_step_of_plain(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A step hook that keeps the optimizer inside a wrapped one from stepping too early."""
    if isinstance(optimizer, Distributed):
        return
    for each in _started:
        inside = [*vars(each).values(), *(reference() for reference in each._hvcore_wrapped)]
        if any(value is optimizer for value in inside):
            each._refuse_own_gradients()
