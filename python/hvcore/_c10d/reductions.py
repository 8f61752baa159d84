"""The backend's collectives that reduce tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .._core import Compression, ReduceOp
from .base import BackendBase, collective
from .tensors import check_count, check_list, flat, memory, only, pack, shape_of, values
from .work import Work

_UNCOMPRESSED = Compression.NONE
_OPS = {
    dist.ReduceOp.SUM: ReduceOp.SUM,
    dist.ReduceOp.AVG: ReduceOp.AVERAGE,
    dist.ReduceOp.MIN: ReduceOp.MIN,
    dist.ReduceOp.MAX: ReduceOp.MAX,
    dist.ReduceOp.PRODUCT: ReduceOp.PRODUCT,
    dist.ReduceOp.BAND: ReduceOp.BIT_AND,
    dist.ReduceOp.BOR: ReduceOp.BIT_OR,
    dist.ReduceOp.BXOR: ReduceOp.BIT_XOR,
}


def _reduction(opts: Any, inputs: Sequence[Tensor]) -> tuple[ReduceOp, Sequence[Tensor]]:
    """Returns the core's operation, and the tensors to apply it to.

    The factor of PREMUL_SUM may differ between ranks, so the core's prescale cannot apply it.
    """
    wanted = opts.reduceOp
    op = _OPS.get(wanted.op)
    if op is not None:
        return op, inputs
    if wanted.op != dist.ReduceOp.PREMUL_SUM:
        raise ValueError(f"the reduction {wanted.op} is not supported")
    with torch.inference_mode():
        factor = torch.as_tensor(wanted.factor, dtype=torch.float64).reshape(())
        if not all(each.is_floating_point() or each.is_complex() for each in inputs):
            raise ValueError("PREMUL_SUM needs floating-point tensors")
        return ReduceOp.SUM, [each * factor for each in inputs]


def _in_place(opts: Any, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any] | None, ReduceOp]:
    """Returns the inputs, outputs and operation of a reduction that overwrites `tensors`."""
    op, inputs = _reduction(opts, tensors)
    outputs = [memory(each, is_reduced=True) for each in tensors]
    if inputs is tensors:
        return outputs, None, op
    return [values(each) for each in inputs], outputs, op


class Reductions(BackendBase):
    @collective
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        tensor = only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        op = _OPS.get(opts.reduceOp.op)
        if op is None:
            return self._allreduce(tensors, opts)
        # This is the commonest call, so it does without the lists of the general case.
        inputs = [memory(tensor, is_reduced=True)]
        call = self._submitter(opts).allreduce(inputs, None, "", op, 1.0, 1.0, _UNCOMPRESSED, 0)
        return self._work(call, tensors)

    allreduce_sparse = allreduce

    @collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        return self._allreduce(tensors, opts)

    @collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        inputs, outputs, op = _in_place(opts, [only(tensors)])
        call = self._submitter(opts).reduce(inputs, outputs, "", op, 1.0, 1.0, opts.rootRank, 0)
        return self._work(call, tensors)

    @collective
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._reduce_scatter([output], [tensor], opts)

    @collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        return self._reduce_scatter(outputs, tensors, opts)

    @collective
    def reduce_scatter(
        self, outputs: list[Tensor], lists: list[list[Tensor]], opts: Any
    ) -> Work | None:
        output, parts = only(outputs), only(lists)
        check_list(parts, self._size, output.dtype)
        counts = [each.numel() for each in parts]
        check_count("the output", output, counts[self._rank])
        if len(set(counts)) == 1:
            return self._reduce_scatter(outputs, [pack(parts)], opts)

        # The core deals out only equal shares, so every rank gets all the sums and keeps its own.
        packed = pack(parts)

        def keep_own_part(_: None) -> None:
            with torch.inference_mode():
                output.copy_(packed.split(counts)[self._rank].view(output.shape))

        inputs, sums, op = _in_place(opts, [packed])
        submitter = self._submitter(opts, f"reduce_scatter of {[shape_of(t) for t in parts]}")
        call = submitter.allreduce(inputs, sums, "", op, 1.0, 1.0, _UNCOMPRESSED, 0)
        return self._work(call, outputs, keep_own_part)

    def _allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        inputs, outputs, op = _in_place(opts, tensors)
        submitter = self._submitter(opts)
        call = submitter.allreduce(inputs, outputs, "", op, 1.0, 1.0, _UNCOMPRESSED, 0)
        return self._work(call, tensors)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work | None:
        op, (scaled,) = _reduction(opts, [tensor])
        extents = tensor.shape[: tensor.sparse_dim()]
        strides = torch.empty(extents, device="meta").stride()
        with torch.inference_mode():
            # The core's index of a row is a single number.
            keys = (scaled._indices() * torch.tensor(strides, device="cpu")[:, None]).sum(0)
            rows = values(scaled._values(), is_reduced=True)

        def store(result: list[Any]) -> None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                keys, rows = map(from_dlpack, result)
                indices = torch.stack(torch.unravel_index(keys, extents))
                sums = torch.sparse_coo_tensor(
                    indices, rows, tensor.shape, is_coalesced=True, check_invariants=False
                )
                tensor.copy_(sums)

        summary = f"sparse all_reduce of {list(tensor.shape)} with {len(extents)} sparse dimensions"
        call = self._submitter(opts, summary).sparse_allreduce(
            values(keys), rows, "", op, 1.0, 1.0, 0
        )
        return self._work(call, [tensor], store)

    def _reduce_scatter(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        for output, tensor in zip(outputs, tensors, strict=True):
            check_count("the input", tensor, self._size * output.numel())
        op, inputs = _reduction(opts, tensors)
        summary = f"reduce_scatter into {', '.join(str(shape_of(each)) for each in outputs)}"
        call = self._submitter(opts, summary).reducescatter(
            [values(flat(each), is_reduced=True) for each in inputs],
            [memory(each, is_reduced=True) for each in outputs],
            "",
            op,
            1.0,
            1.0,
            0,
        )
        return self._work(call, outputs)
