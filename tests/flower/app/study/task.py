"""A noisy linear regression, whose clients draw from all three global generators."""

import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import torch

FEATURES = 300


def first_weights():
    return [torch.randn(FEATURES).numpy(), np.random.randn(1).astype(np.float32)]


def examples(client):
    x = np.random.default_rng(client).normal(size=(10 + client, FEATURES)).astype(np.float32)
    return x, x[:, 0] + client


def loss(weights, client):
    (x, y), (w, b) = examples(client), weights
    return float(((x @ w + b - y) ** 2).mean())


def step(weights, client, lr, velocity):
    (x, y), (w, b) = examples(client), weights
    rows = torch.randperm(len(y))[:5].numpy()
    errors = x[rows] @ w + b - y[rows] + np.float32(random.random() + np.random.rand())
    velocity = 0.5 * velocity + x[rows].T @ errors / (5 * FEATURES)
    return [w - lr * velocity, b - lr * errors.mean()], velocity


def disturb(place):
    """Notes the call, and does what the test asks for at this place."""
    if not (notes := os.environ.get("STUDY_NOTES")):
        return
    with Path(notes, "calls").open("a") as calls:
        calls.write(f"{place}\n")
    if run := os.environ.get("STUDY_COPY"):  # it is what a crash here would leave
        shutil.copytree(run, Path(notes, f"crash-{len([*Path(notes).glob('crash-*')]):03}"))
    if (order := Path(notes, place)).exists():
        name = order.read_text()
        order.unlink()
        os.kill(os.getpid(), signal.Signals[name])
