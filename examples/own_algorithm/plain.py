"""Local training as an ordinary PyTorch loop."""

import torch
from torch.nn.functional import cross_entropy

from aux_opt import Algorithm


class Balanced(Algorithm):
    """Trains with RMSprop, on logits that are shifted by the client's own label frequencies."""

    def train_client(self, model, loader, client, message):
        optimizer = torch.optim.RMSprop(model.parameters(), client.lr)
        for inputs, targets in loader:
            logits = model(inputs)
            seen = client.state.get("seen", 1) + targets.bincount(minlength=logits.shape[1])
            client.state["seen"] = seen  # it lasts until the client's next visit
            optimizer.zero_grad()
            cross_entropy(logits + (seen / seen.sum()).log(), targets).backward()
            optimizer.step()
