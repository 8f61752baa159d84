"""The backend's collectives that move data without reducing it.

The core lets ranks have different numbers of rows, and PyTorch does not. So most calls pass flat
tensors, with a summary of their true shapes that the ranks compare.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._calls.base import identity
from .base import BackendBase, collective
from .tensors import Unpacker, check_count, check_list, flat, memory, only, pack, shape_of, values
from .work import Work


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
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        call = self._submitter(opts).broadcast(memory(only(tensors)), "", opts.rootRank, 0)
        return self._work(call, tensors)

    @collective
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._all_gather_single([output], [tensor], opts)

    @collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work:
        return self._all_gather_single(outputs, tensors, opts)

    @collective
    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        return self._all_gather_into_lists([only(lists)], [only(tensors)], opts)

    @collective
    def allgather_coalesced(
        self, by_rank: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work:
        return self._all_gather_into_lists(list(zip(*by_rank, strict=True)), tensors, opts)

    @collective
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._gather([output], output, tensor, opts, identity)

    @collective
    def gather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        tensor = only(tensors)
        if self._rank != opts.rootRank:
            return self._gather([], tensor, tensor, opts, identity)
        outputs = self._equal_parts(only(lists), tensor)
        unpacker = Unpacker(outputs)
        return self._gather(outputs, unpacker.packed, tensor, opts, unpacker)

    @collective
    def scatter(self, outputs: list[Tensor], lists: list[list[Tensor]], opts: Any) -> Work:
        output, root = only(outputs), opts.rootRank
        packed = pack(self._equal_parts(only(lists), output)) if self._rank == root else output
        submitter = self._submitter(opts, f"scatter into {shape_of(output)}")
        call = submitter.scatter(values(packed), memory(output), "", root, [], 0)
        return self._work(call, outputs)

    @collective
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], rows: list[int], opts: Any
    ) -> Work:
        sent = _element_counts(tensor, rows, self._size, "input")
        expected = _element_counts(output, output_rows, self._size, "output")
        source, target = values(flat(tensor)), memory(output)
        call = self._submitter(opts).alltoall(source, target, "", sent, expected, 0)
        return self._work(call, [output])

    @collective
    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work:
        for each in (tensors, outputs):
            check_list(each, self._size, tensors[0].dtype)
        unpacker = Unpacker(outputs)
        sent = [each.numel() for each in tensors]
        source, target = values(pack(tensors)), memory(unpacker.packed)
        call = self._submitter(opts).alltoall(source, target, "", sent, unpacker.counts, 0)
        return self._work(call, outputs, unpacker)

    def _equal_parts(self, parts: list[Tensor], model: Tensor) -> list[Tensor]:
        """Returns `parts`, after checking that it has a tensor like `model` for each rank."""
        check_list(parts, self._size, model.dtype)
        for rank, each in enumerate(parts):
            check_count(f"tensor {rank} of the list", each, model.numel())
        return parts

    def _gather(
        self,
        outputs: list[Tensor],
        packed: Tensor,
        tensor: Tensor,
        opts: Any,
        finish: Callable[[Any], Any],
    ) -> Work:
        """Gathers into `packed`, which only the root uses."""
        root, target = opts.rootRank, None
        if self._rank == root:
            check_count("the output", packed, self._size * tensor.numel())
            target = memory(packed)
        submitter = self._submitter(opts, f"gather of {shape_of(tensor)}")
        call = submitter.gather(values(flat(tensor)), target, "", root, 0)
        return self._work(call, outputs, finish)

    def _all_gather_single(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work:
        for output, tensor in zip(outputs, tensors, strict=True):
            check_count("the output", output, self._size * tensor.numel())
        summary = f"all_gather of {', '.join(str(shape_of(each)) for each in tensors)}"
        call = self._submitter(opts, summary).allgather(
            [values(flat(each)) for each in tensors], [memory(each) for each in outputs], "", 0
        )
        return self._work(call, outputs)

    def _all_gather_into_lists(
        self, lists: Sequence[Sequence[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work:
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
