"""The uses of a small transformer that torch_backend.py measures: training and decoding.

The model has 3.7 million parameters of float. Every backend must compute the same results.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel

from torch_work import Trial, Work

LAYERS, WIDTH, HEAD_WIDTH, VOCABULARY, LENGTH = 4, 256, 64, 1024, 64
DECODED_TOKENS = 16

# The keys and the values that a layer has computed for the earlier tokens. It starts empty.
Cache = list[torch.Tensor]
# The result of each call, by its number, from the first backend that made the call.
Results = dict[int, torch.Tensor]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, cache: Cache) -> torch.Tensor:
        """Takes whole sequences with an empty cache, and otherwise one more token of each."""
        normal = self.attention_norm(x)
        query, key, value = (
            each(normal).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        if cache:
            key, value = torch.cat([cache[0], key], dim=2), torch.cat([cache[1], value], dim=2)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=not cache)
        cache[:] = key, value
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(nn.functional.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor, caches: list[Cache] | None = None) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches or new_caches(), strict=True):
            x = layer(x, cache)
        logits: torch.Tensor = self.head(x)
        return logits


def new_caches() -> list[Cache]:
    return [[] for _ in range(LAYERS)]


def with_ddp(group: dist.ProcessGroup) -> nn.Module:
    return nn.parallel.DistributedDataParallel(Transformer(), process_group=group)


def with_fsdp(group: dist.ProcessGroup) -> nn.Module:
    model, mesh = Transformer(), DeviceMesh.from_group(group, "cpu")
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def with_tensor_parallelism(group: dist.ProcessGroup) -> nn.Module:
    plan: dict[str, parallel.ParallelStyle] = {}
    for name in ("query", "key", "value", "up"):
        plan[f"layers.*.{name}"] = parallel.ColwiseParallel()
    for name in ("mix", "down"):
        plan[f"layers.*.{name}"] = parallel.RowwiseParallel()
    return parallel.parallelize_module(Transformer(), DeviceMesh.from_group(group, "cpu"), plan)


def expect_same(results: Results, number: int, result: torch.Tensor) -> None:
    torch.testing.assert_close(result, results.setdefault(number, result), rtol=1e-3, atol=1e-5)


def training(
    parallelize: Callable[[dist.ProcessGroup], nn.Module],
    sequences: int,
    results: Results,
    group: dist.ProcessGroup,
) -> Trial:
    model = parallelize(group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens = torch.zeros(sequences, LENGTH + 1, dtype=torch.long)

    def prepare(number: int) -> None:
        torch.manual_seed(number * group.size() + group.rank())
        tokens.random_(VOCABULARY)

    def run() -> None:
        optimizer.zero_grad()
        logits = model(tokens[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

    def check(number: int) -> None:
        gradients = [each.grad for each in model.parameters()]
        local = [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
        expect_same(results, number, torch.stack([torch.norm(each) for each in local]))

    return Trial(prepare, run, check)


def decoding(results: Results, group: dist.ProcessGroup) -> Trial:
    """Generates one sequence greedily, a token at a time."""
    model = with_tensor_parallelism(group)
    first_token, logits = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 1, VOCABULARY)

    def prepare(number: int) -> None:
        first_token.fill_(number)

    @torch.no_grad()
    def run() -> None:
        token, caches = first_token, new_caches()
        for _ in range(DECODED_TOKENS):
            token = logits.copy_(model(token, caches)).argmax(dim=2)

    return Trial(prepare, run, lambda number: expect_same(results, number, logits.clone()))


def works() -> Iterator[Work]:
    for name, parallelize in [("DDP step", with_ddp), ("FSDP2 step", with_fsdp)]:
        for sequences, calls in [(1, 3), (4, 2)]:
            trial_on = partial(training, parallelize, sequences, {})
            yield Work(name, f"{sequences * LENGTH} tokens a rank", calls, trial_on)
    size = f"{DECODED_TOKENS} tokens"
    yield Work("tensor-parallel decoding", size, 2, partial(decoding, {}), DECODED_TOKENS)
