"""Makes a Keras optimizer data-parallel, by giving it a subclass of its class."""

import sys
from collections.abc import Iterable
from typing import Any

from .._errors import UsageError
from .._horovod.ops import Average, reduce_op
from .._horovod.world import ProcessSet, global_process_set
from ._backend import backend, check_backend
from ._distribution import ATTRIBUTE, Distribution, Settings, distribution_of
from ._variables import innermost, optimizers_of
from ._version import BACKEND, derives_from, is_keras_3, is_legacy, is_optimizer, keras, scales_loss


def _distribution(optimizer: Any) -> Distribution:
    distribution = distribution_of(optimizer)
    assert distribution is not None
    return distribution


def _members(plain: Any, optimizer: Any) -> dict[str, Any]:
    """Returns the methods with which a subclass of `plain` reduces its gradients."""

    def register_local_var(self: Any, var: Any) -> None:
        """Keeps the gradient of `var` out of the reduction."""
        _distribution(self).registered_variables.append(var)

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        def step(gradients: list[Any], variables: list[Any]) -> Any:
            pairs = list(zip(gradients, variables, strict=True))
            return plain.apply_gradients(self, pairs, *args, **kwargs)

        pairs = list(grads_and_vars)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return _distribution(self).apply(self, gradients, variables, step)

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        def step(gradients: list[Any], variables: list[Any]) -> Any:
            return plain.apply(self, gradients, variables)

        if trainable_variables is None:
            if not self.built:
                return plain.apply(self, grads)  # This raises Keras's own error.
            trainable_variables = self._trainable_variables
        return _distribution(self).apply(self, list(grads), list(trainable_variables), step)

    def stateless_apply(
        self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        def step(gradients: list[Any], variables: list[Any]) -> Any:
            return plain.stateless_apply(self, optimizer_variables, gradients, trainable_variables)

        if BACKEND != "jax":
            raise UsageError("a distributed optimizer has stateless_apply only on JAX; use apply")
        if not (scales_loss(self) and self.built):
            return step(grads, trainable_variables)  # Keras calls `apply`, which reduces.
        # A LossScaleOptimizer does not call its `apply` here.
        with keras.StatelessScope():
            variables = list(self._trainable_variables)
            return _distribution(self).apply(self, list(grads), variables, step)

    def build(self: Any, *args: Any, **kwargs: Any) -> Any:
        _distribution(self).note_variables([*args, *kwargs.values()][0])
        return plain.build(self, *args, **kwargs)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        plain.__setattr__(self, name, value)
        # A LossScaleOptimizer skips a step whose gradients overflow, so it has to see them after
        # the reduction, or the ranks would skip different steps. compile() can add one unasked.
        # The only sign of that is that its constructor sets one of these attributes.
        if name in ("loss_scale_factor", "_is_wrapped_by_loss_scale_optimizer"):
            caller = sys._getframe(1).f_locals.get("self")
            if caller is not self and scales_loss(caller):
                _set_class(caller, _distribution(self).settings)

    methods = [register_local_var, apply_gradients]
    if is_keras_3(optimizer):
        methods += [apply, stateless_apply]
    if not is_legacy(optimizer):
        methods += [build]
    members = {each.__name__: backend.without_autograph(each) for each in methods}
    return members | {"__setattr__": __setattr__}


def _set_class(optimizer: Any, settings: Settings) -> None:
    """Gives the optimizer a distributed class, which Keras saves as if it were the plain one."""
    plain = vars(type(optimizer)).get("_hvcore_plain", type(optimizer))
    members = _members(plain, optimizer) | {
        "__module__": plain.__module__,
        "_hvcore_plain": plain,
        "_hvcore_settings": settings,
    }
    distributed = type(plain)(plain.__name__, (plain,), members)
    _copy_registered_name(plain, distributed)
    object.__setattr__(optimizer, "__class__", distributed)


def _copy_registered_name(plain: type, distributed: type) -> None:
    """Lets Keras find a class that was registered with `register_keras_serializable`."""
    for package in ("keras", "tf_keras"):
        registry = sys.modules.get(f"{package}.src.saving.object_registration")
        for attribute in ("GLOBAL_CUSTOM_NAMES", "_GLOBAL_CUSTOM_NAMES"):
            names = getattr(registry, attribute, {})
            if plain in names:
                names[distributed] = names[plain]


def _check(optimizer: Any, settings: Settings) -> None:
    check_backend()
    if not is_optimizer(optimizer):
        kind = type(optimizer)
        raise UsageError(
            f"optimizer is a {kind.__module__}.{kind.__name__}; expected an optimizer of Keras, "
            "such as keras.optimizers.SGD()"
        )
    if BACKEND != "tensorflow" and not is_keras_3(optimizer):
        raise UsageError("this optimizer belongs to Keras 2; set TF_USE_LEGACY_KERAS=1")
    reduce_op(settings.op)
    backend.check_compression(settings.compression)
    predivide, passes = settings.gradient_predivide_factor, settings.backward_passes_per_step
    if predivide != 1 and (settings.op != Average or not predivide > 0):
        raise UsageError("gradient_predivide_factor must be positive, and needs op=Average")
    if passes < 1 or passes != int(passes):
        raise UsageError(f"backward_passes_per_step is {passes}; expected a positive integer")


def _distribute(optimizer: Any, settings: Settings) -> None:
    _check(optimizer, settings)
    inner = innermost(optimizer)
    earlier = vars(inner).pop(ATTRIBUTE, None)
    _set_class(optimizer, settings)
    if inner is not optimizer:
        _set_class(inner, settings)
    distribution = _distribution(optimizer)
    if earlier is not None:
        distribution.registered_variables = earlier.registered_variables
        distribution.local_layers = earlier.local_layers
    if is_keras_3(inner):
        distribution.note_variables(inner._trainable_variables)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = backend.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes `optimizer` reduce the gradients over all ranks before it applies them, and returns it.

    With `backward_passes_per_step`, it applies the sum of that many gradients, or their average
    with `average_aggregated_gradients`. The result has a method `register_local_var(variable)`,
    which keeps a gradient out of the reduction. With `scale_local_gradients`, such a gradient is
    divided by the number of ranks.

    A saved model holds the plain optimizer. `name`, the devices and the groups are ignored.
    """
    settings = Settings(
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    _distribute(optimizer, settings)
    if is_keras_3(optimizer) and not scales_loss(optimizer):
        keras_3 = sys.modules["keras"]
        if keras_3.config.dtype_policy().name == "mixed_float16":
            optimizer = keras_3.optimizers.LossScaleOptimizer(optimizer)
            _set_class(optimizer, settings)
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = backend.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a `DistributedOptimizer` for which the weights of `local_layers` are local.

    `local_layers` is a layer or a list of layers, which need not have been built yet.
    """
    if local_layers is None:
        local_layers = []
    layers = list(local_layers) if isinstance(local_layers, list | tuple) else [local_layers]
    if not all(derives_from(each, "Layer") for each in layers):
        raise UsageError(f"local_layers is {local_layers!r}; expected a layer or a list of layers")
    optimizer = DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    _distribution(optimizer).local_layers.extend(layers)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = backend.Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a saved model, and makes its optimizer a `DistributedOptimizer` with its state intact.

    `custom_optimizers` are classes that Keras does not know. `legacy_opts` is ignored, because the
    file says which kind of optimizer it holds.
    """
    objects = {each.__name__: each for each in custom_optimizers or []} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    settings = Settings(compression=compression)
    for optimizer in optimizers_of(model):
        _distribute(optimizer, settings)
    return model
