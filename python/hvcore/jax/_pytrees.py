"""Applies a collective to all arrays of a pytree."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._errors import UsageError
from .._horovod.world import ProcessSet
from ._operations import Operation
from ._primitive import Call


def _describe(paths: list[str]) -> str:
    """Names the leaves of a pytree in the same way in all processes. A bare array needs no name."""
    if paths == [""]:
        return ""
    return f"the leaves {', '.join(paths)}" if paths else "an empty pytree"


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_sparse(node: object) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(node, sparse.JAXSparse)


def _as_array(leaf: Any) -> Any:
    if _is_sparse(leaf):  # As a pytree, it would have its indices reduced or gathered.
        raise UsageError("the collectives do not take sparse arrays; pass array.todense()")
    if isinstance(leaf, jax.Array) or getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return leaf
    return jnp.asarray(leaf)


def apply(
    operation: Operation,
    tree: Any,
    name: str | None,
    process_set: ProcessSet,
    *,
    result_rows: Callable[[int], int] | None = None,
    common_splits: tuple[int, ...] | None = None,
) -> Any:
    """Returns a pytree of the results of `operation` for the leaves of `tree`.

    `result_rows` gives the number of rows of a result from that of its input. Without it, they have
    the same shape. The ranks check that they agree on `common_splits`.
    """
    process_set.communicator()  # A rank that is not a member gets its error while it is tracing.
    kind = type(operation).__name__.lower()
    entries, structure = jax.tree.flatten_with_path(tree, _is_sparse)
    leaves = [_as_array(leaf) for _, leaf in entries]
    # `grad` gives an integer a gradient of the type float0, which has no values to transfer.
    sent = {i: each for i, each in enumerate(leaves) if each.dtype != jax.dtypes.float0}
    if result_rows is not None and any(each.ndim == 0 for each in sent.values()):
        raise UsageError(f"{kind} needs arrays with at least one dimension")
    keys = {i: each for i, each in sent.items() if _is_key(each)}
    if keys and operation.op is not None:
        raise UsageError(f"{kind} cannot reduce random keys")
    sent |= {i: jax.random.key_data(each) for i, each in keys.items()}

    signature = _describe([jax.tree_util.keystr(path) for path, _ in entries])
    if common_splits is not None:
        signature = f"the splits {list(common_splits)} for {signature or 'an array'}"
    rows = tuple(result_rows(len(each)) if result_rows else None for each in sent.values())
    call = Call(operation, process_set, f"jax.{name}" if name else "jax", signature, rows)
    for i, result in zip(sent, call(list(sent.values())), strict=True):
        if i in keys:
            result = jax.random.wrap_key_data(result, impl=jax.random.key_impl(keys[i]))
        leaves[i] = result
    return jax.tree.unflatten(structure, leaves)
