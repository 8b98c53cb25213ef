"""A head and its loss at Llama 3 8B's sizes, on the simulated device."""

import numpy as np

import hyper_parallel as hp
from tests import simulator

TOKENS, WIDTH, VOCABULARY = 8192, 4096, 128_256


def measured(dtype, way):
    """`way` is "plain", "fused", or "half": fused, with a label on every second token. The peak has the gradients."""
    import torch

    shapes, device = ((TOKENS, WIDTH), (VOCABULARY, WIDTH)), simulator.settings.device_type
    hidden, weight = (torch.empty(s, dtype=getattr(torch, dtype), device=device, requires_grad=True) for s in shapes)
    labels = np.where(np.arange(TOKENS) % 2 * (way == "half"), -100, 0)
    uploaded = torch.from_numpy(labels).to(device)

    def step():
        if way == "plain":
            loss = torch.nn.functional.cross_entropy((hidden @ weight.T).float(), uploaded)
        else:
            loss = hp.linear_cross_entropy(hidden, weight, labels)
        torch.autograd.grad(loss, [hidden, weight])

    before = simulator.measure(lambda: None).peak
    report = simulator.measure(step)
    report.peak -= before
    return report
