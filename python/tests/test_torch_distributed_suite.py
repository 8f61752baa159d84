"""Runs a part of PyTorch's own tests of torch.distributed. The program can also run them all."""

from launching import HERE, PYTHON, run

PART = """
    DistributedDataParallelCPU DistributedDataParallelCPU_grad_is_view
    accumulate_gradients_no_sync accumulate_gradients_no_sync_allreduce_with_then_hook
    all_gather all_gather_coalesced_complex all_gather_coalesced_with_empty
    all_gather_object_subgroup all_reduce_coalesced_full_group_product
    all_reduce_coalesced_max_complex_unsupported all_reduce_complex_unsupported_ops all_reduce_max
    all_reduce_sum_async all_reduce_sum_complex barrier batch_isend_irecv_gloo_tags broadcast
    destroy_group gather gather_checks gather_object_subgroup get_future irecv isend
    new_subgroups_with_group_param reduce_full_group_min reduce_sum_twice scatter_complex
    scatter_object_list send_recv_any_source send_recv_with_tag sparse_all_reduce_sum
    static_graph_api_cpu the_chosen_backend_is_in_use
"""


def test_part_of_the_suite():
    names = [f"Tests.test_{each}" for each in PART.split()]
    done = run(PYTHON, HERE / "programs/torch_distributed_suite.py", "--as-gloo", *names)
    assert done.stdout.count(" ... ok\n") == len(names), done.stdout
