"""How often a round clipped, and the adaptive clip that follows from it."""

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
