"""The backend's collectives that move data without reducing it.

The core lets ranks have different numbers of rows, and PyTorch does not. So most calls pass flat
tensors, with a summary of their true shapes that the ranks compare.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._calls.base import identity
from .._core import ListCollective, Submitter
from .base import BackendBase, collective
from .tensors import Unpacker, check_count, check_list, flat, memory, only, shape_of, values
from .work import Work

Blocks = Sequence[Tensor | None]
"""A tensor for each rank, or None if nothing travels to or from that rank."""


def _element_counts(tensor: Tensor, rows: list[int], ranks: int, what: str) -> list[int]:
    """Returns how many elements of an all_to_all_single's tensor belong to each rank."""
    total = shape_of(tensor)[0]
    if not rows and total % ranks != 0:
        raise ValueError(f"the {total} rows of the {what} do not divide among {ranks} ranks")
    rows = rows or [total // ranks] * ranks
    if len(rows) != ranks or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"the splits {rows} do not divide the {what}'s {total} rows among {ranks}")
    row_length = tensor.numel() // total if total else 0
    return [each * row_length for each in rows]


class Movement(BackendBase):
    @collective
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        call = self._submitter(opts).broadcast(memory(only(tensors)), "", opts.rootRank, 0)
        return self._work(call, tensors)

    @collective
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._all_gather_single([output], [tensor], opts)

    @collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        return self._all_gather_single(outputs, tensors, opts)

    @collective
    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work | None:
        outputs, tensor = only(lists), only(tensors)
        # The core's allgather needs a packed output. It is worth that on several hosts with several
        # ranks each, because it sends a tensor to each host only once.
        is_even = len({each.shape for each in outputs}) == 1
        if not is_even or self._size not in (self._comm.local_size, self._comm.cross_size):
            return self._all_gather_into_lists([outputs], [tensor], opts)
        self._check_equal_parts(outputs, tensor)
        submitter = self._submitter(opts, f"all_gather into {self._size} of {shape_of(outputs[0])}")
        return self._transfer(submitter, ListCollective.ALLTOALL, [tensor] * self._size, outputs)

    @collective
    def allgather_coalesced(
        self, by_rank: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        return self._all_gather_into_lists(list(zip(*by_rank, strict=True)), tensors, opts)

    @collective
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        root, target = opts.rootRank, None
        if self._rank == root:
            check_count("the output", output, self._size * tensor.numel())
            target = memory(output)
        submitter = self._submitter(opts, f"gather_single of {shape_of(tensor)}")
        return self._work(submitter.gather(values(flat(tensor)), target, "", root, 0), [output])

    @collective
    def gather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work | None:
        tensor, root = only(tensors), opts.rootRank
        outputs = self._list_of_root(lists, tensor, root)
        inputs = [tensor if rank == root else None for rank in range(self._size)]
        submitter = self._submitter(opts, f"gather of {shape_of(tensor)}")
        return self._transfer(submitter, ListCollective.GATHER, inputs, outputs, root)

    @collective
    def scatter(self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any) -> Work | None:
        output, root = only(tensors), opts.rootRank
        inputs = self._list_of_root(lists, output, root)
        outputs = [output if rank == root else None for rank in range(self._size)]
        submitter = self._submitter(opts, f"scatter into {shape_of(output)}")
        return self._transfer(submitter, ListCollective.SCATTER, inputs, outputs, root)

    @collective
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], rows: list[int], opts: Any
    ) -> Work | None:
        sent = _element_counts(tensor, rows, self._size, "input")
        expected = _element_counts(output, output_rows, self._size, "output")
        source, target = values(flat(tensor)), memory(output)
        call = self._submitter(opts).alltoall(source, target, "", sent, expected, 0)
        return self._work(call, [output])

    @collective
    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work | None:
        for each in (tensors, outputs):
            check_list(each, self._size, tensors[0].dtype)
        submitter = self._submitter(opts, "all_to_all")
        return self._transfer(
            submitter, ListCollective.ALLTOALL, tensors, outputs, sizes_agree=False
        )

    def _check_equal_parts(self, parts: list[Tensor], model: Tensor) -> None:
        check_list(parts, self._size, model.dtype)
        for rank, each in enumerate(parts):
            check_count(f"tensor {rank} of the list", each, model.numel())

    def _list_of_root(self, lists: list[list[Tensor]], model: Tensor, root: int) -> Blocks:
        """Returns the root's list, which must have a tensor like `model` for each rank."""
        if not 0 <= root < self._size:
            raise ValueError(f"the root is {root}, but the ranks are 0 to {self._size - 1}")
        if self._rank != root:
            return [None] * self._size
        self._check_equal_parts(only(lists), model)
        return lists[0]

    def _transfer(
        self,
        submitter: Submitter,
        kind: ListCollective,
        inputs: Blocks,
        outputs: Blocks,
        root: int = 0,
        sizes_agree: bool = True,
    ) -> Work | None:
        """Sends `inputs[r]` to each rank r, and receives `outputs[r]` from it.

        Unless the summary ensures that the `sizes_agree`, each pair of ranks first compares them.
        """
        written = [each for each in outputs if each is not None]
        strided: list[tuple[Tensor, Tensor]] = []  # Each is received in a contiguous tensor first.

        def source(tensor: Tensor | None) -> Any:
            return None if tensor is None else values(tensor.contiguous())

        def target(tensor: Tensor | None) -> Any:
            if tensor is not None and not tensor.is_contiguous():
                strided.append((tensor, tensor.new_empty(tensor.shape)))
                return memory(strided[-1][1])
            return None if tensor is None else memory(tensor)

        def copy_strided(_: None) -> None:
            with torch.inference_mode():
                for output, received in strided:
                    output.copy_(received)

        sources, targets = list(map(source, inputs)), list(map(target, outputs))
        call = submitter.transfer_blocks(sources, targets, kind, root, sizes_agree)
        return self._work(call, written, copy_strided if strided else identity)

    def _all_gather_single(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        for output, tensor in zip(outputs, tensors, strict=True):
            check_count("the output", output, self._size * tensor.numel())
        summary = f"all_gather of {', '.join(str(shape_of(each)) for each in tensors)}"
        call = self._submitter(opts, summary).allgather(
            [values(flat(each)) for each in tensors], [memory(each) for each in outputs], "", 0
        )
        return self._work(call, outputs)

    def _all_gather_into_lists(
        self, lists: Sequence[Sequence[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        """Gathers each tensor into its list. The tensors of a list may differ in size."""
        for outputs, tensor in zip(lists, tensors, strict=True):
            check_list(outputs, self._size, tensor.dtype)
            check_count("the input", tensor, outputs[self._rank].numel())
        unpackers = [Unpacker(outputs) for outputs in lists]

        def unpack(_: None) -> None:
            for each in unpackers:
                each()

        summary = f"all_gather into {', '.join(str(list(map(shape_of, each))) for each in lists)}"
        call = self._submitter(opts, summary).allgather(
            [values(flat(each)) for each in tensors], [memory(u.packed) for u in unpackers], "", 0
        )
        return self._work(call, [output for outputs in lists for output in outputs], unpack)
