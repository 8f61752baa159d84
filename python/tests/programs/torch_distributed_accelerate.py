"""Fine-tunes DistilGPT2 through Hugging Face Accelerate, and compares it with one process.

usage: torch_distributed_accelerate.py BACKEND
"""

import copy
import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
SEQUENCES, LENGTH, EPOCHS = 4, 8, 2
TEXT = (
    "Every rank computes the gradients of its own share of a batch. The ranks then add up those"
    " gradients, so that each of them takes the step that one process would have taken alone."
)


def fine_tune(model, optimizer, batches, backward):
    """Returns the loss of each step."""
    losses = []
    for _ in range(EPOCHS):
        for tokens in batches:
            optimizer.zero_grad()
            loss = model(tokens, labels=tokens).loss
            backward(loss)
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses)


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def main():
    # On CPUs, Accelerate would make a group of Gloo. It keeps a group that already exists.
    dist.init_process_group(sys.argv[1])
    accelerator = Accelerator(cpu=True)

    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[0]
    sequences = tokens[: SEQUENCES * LENGTH].view(SEQUENCES, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # Dropout would differ by rank.
    alone = copy.deepcopy(model) if accelerator.is_main_process else None

    prepared = accelerator.prepare(model, new_optimizer(model), DataLoader(sequences))
    assert dist.get_backend(prepared[0].process_group) == sys.argv[1]
    losses = accelerator.reduce(fine_tune(*prepared, accelerator.backward), "mean")
    sums = accelerator.gather(torch.stack([p.detach().sum() for p in model.parameters()])[None])
    assert (sums == sums[0]).all(), "the ranks have different weights"

    if accelerator.is_main_process:
        batches = DataLoader(sequences, batch_size=accelerator.num_processes)
        wanted_losses = fine_tune(alone, new_optimizer(alone), batches, torch.Tensor.backward)
        torch.testing.assert_close(losses, wanted_losses, rtol=1e-4, atol=0)
        for weight, wanted in zip(model.parameters(), alone.parameters(), strict=True):
            assert torch.allclose(weight, wanted, rtol=1e-6, atol=1e-6)
        first_epoch, *_, last_epoch = losses.chunk(EPOCHS)
        assert (last_epoch < first_epoch).all(), losses
        print(f"<{accelerator.num_processes} ranks match>")
    accelerator.end_training()


if __name__ == "__main__":
    main()
