"""plait.ddp.heal with the model on a GPU, which may be simulated."""

import os
import unittest

import torch
from ddp_lives import die, run_lives
from gpus import Gpu, find_gpus
from ranks import import_before_forking
from torch import nn

from plait.ddp import DistributedDataParallel, heal


class Scale(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), float(value)))

    def forward(self, inputs):
        return inputs * self.weight


class Healing(unittest.TestCase):
    def test_a_replacement_takes_the_state_on_its_own_device(self):
        def body(life):
            device = Gpu(life[0]).device
            model = DistributedDataParallel(Scale(life[1]).to(device))
            optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5, foreach=False)
            for step in heal(model, optimizer, steps=4, min_size=2):
                with step:
                    if (*life, step.number) in ((0, 0, 1), (1, 0, 3)):
                        die()
                    optimizer.zero_grad()
                    inputs = torch.full((4,), 2.0 * step.rank).to(device)
                    model(inputs).backward(torch.ones(4).to(device))
                    optimizer.step()
            momentum = optimizer.state[model.module.weight]["momentum_buffer"]
            self.assertEqual(momentum.device, device)
            return model.module.weight.detach().cpu().tolist()

        outcomes = run_lives(2, body)
        # Each average gradient is 1.
        expected = [-(1 + 1.5 + 1.75 + 1.875)] * 4
        self.assertEqual([outcomes.get((rank, 1)) for rank in (0, 1)], [expected] * 2, outcomes)


if __name__ == "__main__":
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    find_gpus()
    import_before_forking()
    unittest.main()
