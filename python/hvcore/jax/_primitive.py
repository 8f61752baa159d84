"""The JAX primitive that stands for every collective, with its rule for each transformation."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._communicator import Communicator
from .._core import ReduceOp
from .._errors import MismatchError, UsageError
from .._horovod.world import ProcessSet
from ._operations import Arrays, HostArray, Operation, Rows
from ._order import EFFECT, in_compiled_function, synchronize

_LONGEST_QUOTE = 400

_primitive = Primitive("hvcore")
_primitive.multiple_results = True


@dataclass(frozen=True)
class Call:
    """The parameter of the primitive."""

    operation: Operation
    process_set: ProcessSet
    name: str

    signature: str
    """What the ranks must agree on and the core does not see, such as the keys of a pytree."""

    rows: Rows

    def __call__(self, arrays: Sequence[Any]) -> Arrays:
        return list(_primitive.bind(*arrays, call=self))

    def result_shapes(self, inputs: Sequence[Any]) -> list[tuple[int, ...]]:
        return [
            each.shape if rows is None else (rows, *each.shape[1:])
            for each, rows in zip(inputs, self.rows, strict=True)
        ]

    def run(self, comm: Communicator, arrays: list[HostArray]) -> list[HostArray]:
        """Makes the call. The number of rows that arrive may differ from `rows`."""
        if not self.signature:
            return self.operation.run(comm, self.name, arrays, [])
        # The core compares shapes, so an empty array carries the checksum at no cost.
        checksum = zlib.crc32(self.signature.encode())
        try:
            return self.operation.run(comm, self.name, arrays, [np.empty((0, checksum), "f4")])
        except MismatchError as error:
            quote = self.signature[:_LONGEST_QUOTE] + "..." * (len(self.signature) > _LONGEST_QUOTE)
            raise MismatchError(
                f"{error}. Rank {comm.rank} calls with {quote}. That description must be the same "
                f"on all ranks, and its checksum travels as a tensor of shape [0, {checksum}]"
            ) from None

    def check_shapes(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """Raises an error unless the results have the shapes with which JAX has traced the call."""
        for result, shape in zip(results, self.result_shapes(inputs), strict=True):
            if result.shape != shape:
                raise MismatchError(
                    f"a result of the {type(self.operation).__name__.lower()} {self.name!r} has "
                    f"the shape {result.shape}, but jit and grad need to know that in advance, and "
                    f"expected {shape}; if the ranks have different numbers of rows, pass splits"
                )


def _refuse_platform(platform: str) -> None:
    if platform != "cpu":
        raise UsageError(
            f"hvcore.jax works only on the CPU, not on a {platform} device; set JAX_PLATFORMS=cpu, "
            "or move the arrays with jax.device_put(arrays, jax.devices('cpu')[0])"
        )


def _as_jax_array(value: Any) -> jax.Array:
    """JAX hands Python numbers and NumPy arrays to the rules as they are, in their own types."""
    return value if isinstance(value, jax.Array) else jnp.asarray(value, jax.typeof(value).dtype)


def _on_host(array: jax.Array) -> HostArray:
    devices = array.devices()
    if len(devices) > 1:
        raise UsageError(
            f"this array is on {len(devices)} devices, but hvcore.jax needs one CPU device for "
            "each rank; move it with jax.device_put(array, jax.devices('cpu')[0])"
        )
    _refuse_platform(next(iter(devices)).platform)
    return np.asarray(array)


def _placed_like(model: jax.Array, result: HostArray) -> jax.Array:
    sharding = model.sharding if model.committed else None
    placed: jax.Array = jax.device_put(result, sharding)
    if placed.dtype != result.dtype:  # JAX may be set to keep 64 bits only where they are named.
        return jnp.asarray(result, result.dtype, device=sharding)
    return placed


def _evaluate(*inputs: Any, call: Call) -> Arrays:
    synchronize()
    arrays = list(map(_as_jax_array, inputs))
    results = call.run(call.process_set.communicator(), list(map(_on_host, arrays)))
    return list(map(_placed_like, arrays, results))


def _evaluate_abstractly(*inputs: Any, call: Call) -> tuple[list[ShapedArray], set[Any]]:
    shapes = call.result_shapes(inputs)
    results = [ShapedArray(shape, each.dtype) for shape, each in zip(shapes, inputs, strict=True)]
    return results, {EFFECT}


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Sequence[Any]:
    for platform in context.module_context.platforms:
        _refuse_platform(platform)

    def callback(*arrays: HostArray) -> list[HostArray]:
        with in_compiled_function(call.process_set) as comm:
            results = call.run(comm, list(arrays))
            call.check_shapes(arrays, results)
            return results

    results, token, _ = mlir.emit_python_callback(
        context,
        callback,
        context.tokens_in.get(EFFECT),
        operands,
        cast("Sequence[ShapedArray]", context.avals_in),
        context.avals_out,
        has_side_effect=True,
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
    return results


def _derived(call: Call, kind: str) -> str:
    """Returns a signature that keeps a derivative from matching another rank's ordinary call."""
    return f"the {kind} of {call.signature or 'an array'}"


def _check_is_linear(call: Call) -> None:
    op = call.operation.op
    if op is not None and op not in (ReduceOp.SUM, ReduceOp.AVERAGE):
        raise UsageError(
            f"a reduction with {op.name.title()} has no derivative; "
            "use Sum or Average, or pass its input through jax.lax.stop_gradient"
        )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    _check_is_linear(call)
    primals = list(map(_as_jax_array, primals))
    results = call(primals)
    call.check_shapes(primals, results)
    # A tangent that is known to be zero is sent too, because another rank's may not be zero.
    inexact = [i for i, each in enumerate(primals) if jnp.issubdtype(each.dtype, jnp.inexact)]
    derivative = replace(
        call, signature=_derived(call, "derivative"), rows=tuple(call.rows[i] for i in inexact)
    )
    found = derivative([ad.instantiate_zeros(tangents[i]) for i in inexact])
    by_index = dict(zip(inexact, found, strict=True))
    return results, [
        by_index[i] if i in by_index else ad.Zero(jax.typeof(each).to_tangent_aval())
        for i, each in enumerate(results)
    ]


@dataclass(frozen=True)
class _Backward:
    """Implements the protocol `Backward` for the transpose of `call`."""

    call: Call
    inputs: Sequence[Any]

    @property
    def comm(self) -> Communicator:
        return self.call.process_set.communicator()

    @property
    def input_rows(self) -> tuple[int, ...]:
        return tuple(each.shape[0] for each in self.inputs)

    def apply(self, operation: Operation, arrays: Arrays, rows: Rows | None = None) -> Arrays:
        call = replace(
            self.call,
            operation=operation,
            signature=_derived(self.call, "transpose"),
            rows=rows or (None,) * len(arrays),
        )
        results = call(arrays)
        call.check_shapes(arrays, results)
        return results


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: Call) -> list[Any]:
    _check_is_linear(call)
    avals = [each.aval if ad.is_undefined_primal(each) else each for each in inputs]
    dense = [_as_jax_array(ad.instantiate_zeros(each)) for each in cotangents]
    results = call.operation.transpose(_Backward(call, avals), dense)
    return [
        result if ad.is_undefined_primal(each) else None
        for each, result in zip(inputs, results, strict=True)
    ]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """Makes one call for the whole batch, whose axis goes last so that the rows stay first."""
    if call.operation.op == ReduceOp.ADASUM:
        raise UsageError("Adasum would mix the members of a batch; use jax.lax.map, not vmap")
    pairs = list(zip(arrays, axes, strict=True))
    moved = [each if axis is None else jnp.moveaxis(each, axis, -1) for each, axis in pairs]
    return call(moved), [None if axis is None else each.ndim - 1 for each, axis in pairs]


_primitive.def_impl(_evaluate)
_primitive.def_effectful_abstract_eval(_evaluate_abstractly)
mlir.register_lowering(_primitive, _lower, cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
