"""Trains a small flow-matching policy, and saves it for examples/cpp/control.cpp.

    python examples/policy.py policy.fuse

It sees where a goal is from a point, and answers with a step. All of its sampling is in the file.
"""

import sys

import torch
from torch import Tensor, nn

import fuseline

STEPS = 8


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.flow = nn.Sequential(
            nn.Linear(5, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
        )

    def velocity(self, goal: Tensor, action: Tensor, time: Tensor) -> Tensor:
        return self.flow(torch.cat([goal, action, time], 1))

    def forward(self, goal: Tensor) -> Tensor:
        action = torch.randn_like(goal)
        for step in range(STEPS):
            time = torch.full_like(goal[:, :1], step / STEPS)
            action = action + self.velocity(goal, action, time) / STEPS
        return action


def trained() -> Policy:
    """On a teacher who heads for the goal, with a shaky hand."""
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    for _ in range(600):
        goal, noise, time = torch.randn(256, 2), torch.randn(256, 2), torch.rand(256, 1)
        action = goal.tanh() + 0.1 * torch.randn_like(goal)
        velocity = policy.velocity(goal, noise.lerp(action, time), time)
        optimizer.zero_grad()
        nn.functional.mse_loss(velocity, action - noise).backward()
        optimizer.step()
    return policy.eval()


if __name__ == "__main__":
    fuseline.compile(trained(), (torch.zeros(1, 2),), fallback="error").save(sys.argv[1])
