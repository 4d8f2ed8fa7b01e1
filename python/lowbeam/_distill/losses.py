"""KL(teacher ‖ student), in nats, from logits whose last dimension is the vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

TOP_TOKENS = 64
# The probability of all other tokens counts as at least this, since rounding can take it to 0 or below.
MIN_REST = 1e-6


class TopTokens(NamedTuple):
    """The teacher's likeliest tokens at each position. Its logits need not be kept while the student runs."""

    ids: Tensor
    logprobs: Tensor


def _logprobs_with_rest(logits: Tensor, ids: Tensor) -> Tensor:
    """The log-probabilities of these tokens, and then that of all others together."""
    chosen = logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids)
    rest = (1 - chosen.exp().sum(-1, keepdim=True)).clamp(min=MIN_REST)
    return torch.cat([chosen, rest.log()], dim=-1)


def _divergence(teacher_logprobs: Tensor, student_logprobs: Tensor) -> Tensor:
    return (teacher_logprobs.exp() * (teacher_logprobs - student_logprobs)).sum(-1)


def top_tokens(logits: Tensor) -> TopTokens:
    ids = logits.topk(min(TOP_TOKENS, logits.shape[-1]), sorted=False).indices
    return TopTokens(ids, _logprobs_with_rest(logits, ids))


def top_kl(teacher: TopTokens, student_logits: Tensor) -> Tensor:
    """The mean over all positions, with the tokens outside the teacher's top counted as one."""
    return _divergence(teacher.logprobs, _logprobs_with_rest(student_logits, teacher.ids)).mean()


def whole_kl(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """That of each position, over the whole vocabulary."""
    return _divergence(teacher_logits.float().log_softmax(-1), student_logits.float().log_softmax(-1))
