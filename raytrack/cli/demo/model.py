"""The task, sorting six digits, and a transformer small enough to learn it in seconds."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DIGITS = 6
_WIDTH, _HEADS = 32, 2


def draw_prompts(count: int, generator: torch.Generator | None = None) -> Tensor:
    return torch.randint(10, (count, DIGITS), generator=generator)


def is_sorted(prompts: Tensor, answers: Tensor) -> Tensor:
    """The verifiable reward: all or nothing."""
    return (answers == prompts.sort().values).all(-1)


def as_text(digits: Tensor) -> list[str]:
    """Write each prompt or answer out, for the report."""
    return [" ".join(map(str, row)) for row in digits.tolist()]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.mix = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 64), nn.GELU(), nn.Linear(64, _WIDTH))

    def forward(self, x: Tensor, cache: list[Tensor]) -> Tensor:
        """``cache`` holds the keys and values of earlier tokens, and gets those of ``x``."""
        query, key, value = self.attend(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        causal = not cache
        if cache:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        cache[:] = key, value
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=causal)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(10, _WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * DIGITS, _WIDTH))
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 10))

    def forward(self, prompts: Tensor, answers: Tensor) -> Tensor:
        """The log-probability of each answer."""
        logits = self._logits(torch.cat([prompts, answers[:, :-1]], 1), 0, [[], []])[:, DIGITS - 1 :]
        return logits.log_softmax(-1).gather(-1, answers[..., None]).sum((1, 2))

    @torch.no_grad()
    def sample(self, prompts: Tensor, temperature: float = 1.0) -> Tensor:
        caches: list[list[Tensor]] = [[], []]
        tokens = [prompts]
        for position in (0, *range(DIGITS, 2 * DIGITS - 1)):
            logits = self._logits(tokens[-1], position, caches)[:, -1]
            tokens.append(torch.multinomial((logits / temperature).softmax(-1), 1))
        return torch.cat(tokens[1:], 1)

    def _logits(self, tokens: Tensor, position: int, caches: list[list[Tensor]]) -> Tensor:
        x = self.tokens(tokens) + self.positions[position : position + tokens.shape[1]]
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache)
        return self.head(x)


def pretrained(seed: int = 0) -> Policy:
    """A few supervised steps, standing in for the base model that post-training starts from."""
    torch.manual_seed(seed)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    for _ in range(60):
        prompts = draw_prompts(64)
        optimizer.zero_grad()
        (-policy(prompts, prompts.sort().values).mean()).backward()
        optimizer.step()
    return policy
