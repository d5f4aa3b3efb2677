"""The demo's policy on whole groups of rollouts, which is quicker on a CPU as each prompt is read once.

A group is one sequence: the prompt, then every rollout's first digit, then every rollout's second, and so on. A mask
lets each digit see only the prompt and its own rollout. Answers have the shape (prompts, digits, rollouts).
"""

import torch
from torch.nn import functional as F

from raytrack.cli.demo.grpo import GROUP
from raytrack.cli.demo.model import DIGITS

_POSITION = torch.cat([torch.arange(DIGITS), torch.arange(DIGITS, 2 * DIGITS - 1).repeat_interleave(GROUP)])
_ROLLOUT = torch.cat([torch.full([DIGITS], -1), torch.arange(GROUP).repeat(DIGITS - 1)])
_SEES = (_POSITION[:, None] >= _POSITION) & ((_ROLLOUT[:, None] == _ROLLOUT) | (_ROLLOUT < 0))
_MASK = _SEES.float().log()


def _logits(policy, tokens, start, caches):
    end = start + tokens.shape[1]
    x = policy.tokens(tokens) + policy.positions[_POSITION[start:end]]
    for block, cache in zip(policy.blocks, caches, strict=True):
        query, key, value = block.attend(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        cache[:] = (torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)) if cache else (key, value)
        attended = F.scaled_dot_product_attention(query, *cache, _MASK[start:end, :end])
        x = x + block.mix(attended.transpose(1, 2).flatten(2))
        x = x + block.mlp(x)
    return policy.head(x)


@torch.inference_mode()
def sample(policy, prompts, temperature):
    caches, digits = [[], []], []
    logits = _logits(policy, prompts, 0, caches)[:, -1:].expand(-1, GROUP, -1)
    for at in range(DIGITS):
        digits.append(torch.multinomial((logits / temperature).softmax(-1).flatten(0, 1), 1).view(-1, GROUP))
        if at < DIGITS - 1:
            logits = _logits(policy, digits[-1], DIGITS + at * GROUP, caches)
    return torch.stack(digits, 1)


def log_chances(policy, prompts, answers):
    """Of each rollout of each prompt."""
    logits = _logits(policy, torch.cat([prompts, answers[:, :-1].flatten(1)], 1), 0, [[], []])
    logits = torch.cat([logits[:, DIGITS - 1 : DIGITS].expand(-1, GROUP, -1), logits[:, DIGITS:]], 1)
    return logits.unflatten(1, (DIGITS, GROUP)).log_softmax(-1).gather(-1, answers[..., None]).sum((1, 3))
