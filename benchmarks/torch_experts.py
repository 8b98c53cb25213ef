"""A mixture of experts in plain torch, as a user would write it: a loop between two differentiable all-to-alls."""

import torch
from torch import distributed, nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn import functional

import hyper_parallel as hp


class Expert(nn.Module):
    def __init__(self, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Parameter(weight.contiguous().clone()) for weight in (gate.T, up.T, down))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gated = functional.silu(functional.linear(x, self.gate)) * functional.linear(x, self.up)
        return functional.linear(gated, self.down)


class PlainMixture(nn.Module):
    """It has this rank's experts of `source`, and computes the same."""

    def __init__(self, source: hp.MixtureOfExperts) -> None:
        super().__init__()
        self.options, self.router = source.gate.options, nn.Parameter(source.gate.weight.detach().clone())
        matrices = [matrix.detach().chunk(len(self.router)) for matrix in source.experts.parameters()]
        own, rank = len(self.router) // distributed.get_world_size(), distributed.get_rank()
        self.experts = nn.ModuleList([Expert(*weights) for weights in zip(*matrices)][rank * own : (rank + 1) * own])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens, top_k, count = x.flatten(0, 1), self.options.top_k, len(self.router)
        scores = functional.linear(tokens, self.router).softmax(-1)
        weights, choices = scores.topk(top_k)
        weights = weights / weights.sum(-1, keepdim=True)
        shares = functional.one_hot(choices, count).view(len(x), -1, count).float().mean(1)
        balance = count * (shares * scores.view(len(x), -1, count).mean(1)).sum(-1).mean()
        self.loss = self.options.balance_loss_coef * balance

        order = choices.flatten().argsort(stable=True)
        sent = choices.flatten().bincount(minlength=count).view(-1, len(self.experts))
        received = torch.empty_like(sent)
        distributed.all_to_all_single(received, sent)
        going, coming = sent.sum(1).tolist(), received.sum(1).tolist()
        rows = _exchange(tokens.index_select(0, order // top_k), coming, going)
        by_expert = torch.arange(len(self.experts)).repeat(len(sent)).repeat_interleave(received.flatten()).argsort()
        runs = rows.index_select(0, by_expert).split(received.sum(0).tolist())
        rows = torch.cat([expert(run) for expert, run in zip(self.experts, runs)]).index_select(0, by_expert.argsort())
        rows = _exchange(rows, going, coming) * weights.flatten()[order, None]
        return torch.zeros_like(tokens).index_add(0, order // top_k, rows).view_as(x)


def _exchange(rows: torch.Tensor, coming: list[int], going: list[int]) -> torch.Tensor:
    return all_to_all_single(rows.new_empty(sum(coming), rows.shape[1]), rows, coming, going)
