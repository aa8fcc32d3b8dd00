"""How often a round clipped, and the adaptive clip that follows from it.

Adaptive clipping (Andrew et al., 2021) moves the updates' clip C towards the quantile γ =
`privacy.clip_quantile` of their norms:

    b = ½ + (Σ ([‖u_i‖ ≤ C] − ½) + N(0, σ²))/(qN)
    C ← C·exp(−clip_rate·(b − γ))

σ is `privacy.count_noise`, and the count is one more message, with z = 2σ. The probe's clip stays
fixed.
"""

import torch

from auxfed.network.base import CLIP, Network
from auxfed.state.run_state import Record
from auxfed_client.aggregators.privacy import WITHIN, Private

_CLIP_RANGE = 1e-18, 1e18


def adapt_clip(net: Network) -> Record:
    """Sets the next round's clip, if it adapts. Returns what to record of this one's."""
    pipeline, kept = net.dispatcher.trial.pipeline, net.decoder.kept
    if not pipeline.is_private:
        return {}
    none = torch.zeros(2, dtype=torch.int64)
    within, checked = sum((each.sent.sums.get(WITHIN, none) for each in net.answers), none).tolist()
    record: Record = {"clipped_fraction": (checked - within) / checked if checked else None}
    if adaptive := pipeline.adaptive:
        (counted,) = (s for s in pipeline.stages() if isinstance(s, Private) and s.counted)
        clip = counted.bound(kept[CLIP].item() if CLIP in kept else None)
        noise = adaptive.deviation * net.decoder.noise.draw("/count", 1).item()
        share = 0.5 + (within - checked / 2 + noise) / net.dispatcher.roles.cohort_size
        following = torch.tensor(adaptive.next_clip(clip, share), dtype=torch.float64)
        record["clip"], kept[CLIP] = clip, following.clamp(*_CLIP_RANGE)
    return record
