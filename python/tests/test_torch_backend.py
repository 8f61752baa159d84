"""The life cycle of the backend "hvcore" of torch.distributed. ranks/ has its methods."""

from launching import HERE, PYTHON, hvrun, run


def test_groups_on_one_store_and_a_dead_rank():
    done = hvrun(2, "--min-np", 1, PYTHON, HERE / "programs/torch_backend_lifetime.py")
    assert done.stdout.count("checked") == 1


def test_the_exit_completes_collectives_and_reports_their_errors():
    program = """
import torch, torch.distributed as dist
dist.init_process_group("hvcore")
tensor = torch.tensor([7 - dist.get_rank()])
dist.all_reduce(torch.ones(3 + dist.get_rank()), async_op=True)
dist.broadcast(tensor, 0, async_op=dist.get_rank() == 0)
assert tensor == 7
"""
    assert hvrun(2, PYTHON, "-c", program).stderr.count("asynchronous call failed") == 2


def test_an_old_torch_is_told_which_version_is_needed():
    program = """
import torch, torch.distributed as dist
torch.__version__ = "2.9.1+cpu"
dist.init_process_group("hvcore", store=dist.HashStore(), rank=0, world_size=1)
"""
    assert "or later, and this is 2.9.1+cpu" in run(PYTHON, "-c", program, status=1).stderr
