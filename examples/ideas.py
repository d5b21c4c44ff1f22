"""Functions to start from. Name one as in --pair_cost examples/ideas.py:nearest_first."""

import torch

DEAD_OPACITY = 0.005
REACH = 6  # standard deviations, over which a Gaussian's profile is summed


def nearest_first(gaussians, scores, a, b, similarity):
    """A pair cost [E]: the lesser score, times the distance in units of the pair's size."""
    sizes = gaussians.log_scales.amax(1).exp()
    distances = (gaussians.means[a] - gaussians.means[b]).norm(dim=1)
    return scores[a].minimum(scores[b]) * distances / (sizes[a] + sizes[b])


def sparse(gaussians, step, weight=0.01):
    """A regulariser: the mean opacity."""
    return weight * gaussians.opacity_logits.sigmoid().mean()


def relocate(rows, request, growth=0.05, cap=1_000_000):
    """Densify as in 3DGS as Markov Chain Monte Carlo (Kheradmand et al., 2024), without its noise.

    Dead Gaussians and new ones become copies of live ones, which are drawn by opacity. Each group of copies
    is then made fainter and smaller, so that together they look as the original did. Train with `sparse`,
    and with an --opacity_reset_interval beyond the last step.
    """
    opacities = rows.gaussians.opacity_logits.sigmoid()
    alive = (opacities > DEAD_OPACITY).nonzero()[:, 0]
    room = max(0, min(int(growth * len(rows)), cap - len(rows))) if request.room is None else request.room
    count = len(rows) - len(alive) + room
    if not count or not len(alive):
        return
    drawn = torch.multinomial(opacities[alive], count, replacement=True, generator=request.generator)
    sources = torch.cat((alive, alive[drawn])).sort().values
    rows.rearrange(sources)

    copies = sources.bincount()[sources]
    shared = (copies > 1).nonzero()[:, 0]
    old, copies = opacities[sources[shared], None], copies[shared, None]
    new = (1 - (1 - old) ** (1 / copies)).clamp(1e-6, 1 - 1e-6)
    profile = (-0.5 * torch.linspace(-REACH, REACH, 49, device=old.device) ** 2).exp()
    stacked = 1 - (1 - new * profile) ** copies  # the group's opacity along a line through its centre
    shrink = old * profile.sum() / stacked.sum(1, keepdim=True)
    rows.gaussians.opacity_logits[shared] = new[:, 0].logit()
    rows.gaussians.log_scales[shared] += shrink.log()
    for moments in (rows.first, rows.second):
        for values in moments.tensors().values():
            values[shared] = 0
