import torch

from aux_opt import Attack


class Static(Attack):
    """Sends noise, `scale` times as long as the honest mean."""

    omniscient = True

    def corrupt(self, own, honest, attackers):
        noise = torch.randn_like(own)
        return noise * (self.scale * honest.mean(0).norm() / noise.norm())
