"""Keeps Adam from moving Gaussians of which the views say little.

Adam divides each gradient by the size of that value's recent ones. So a Gaussian that is glimpsed now and
then, or only through a wall, moves at each glimpse as far as one in full view does in ten steps, and that
spoils it for the views that training lacks. A floor under the second moments makes small gradients give
small steps. It suits a run that starts from an exact fit, where what has no evidence is best left alone.
"""

from splatmerge.scene.rows import Rows

FLOOR = 1.0  # times the square of a value's RMS gradient, averaged over the rows
FADING_STEP = 1000  # from here on the floor falls as 1/step: small gradients add up to evidence in a long run
WARM_STEPS = 20  # over which the rates rise, as the floor is known only once there have been gradients
EARLY_STEPS = (5, 10, 20, 40)  # at which the floor is laid, while the moments still grow
INTERVAL = 100  # steps between floors after that; each makes a GPU wait, as it does this often anyway
LONGEST_GAP = 30  # missed steps that count: a row's momentum is spent by then, and more would erode its floor


def warmth(step: int) -> float:
    """The share of the learning rates to use at a stage's own `step`."""
    return min(1.0, step / WARM_STEPS) ** 2


def next_damping(step: int) -> int:
    """The first of a stage's own steps after `step` at which to call `damp`."""
    return next((early for early in EARLY_STEPS if early > step), step - step % INTERVAL + INTERVAL)


def damp(rows: Rows, step: int, origin: int) -> None:
    """Lay the floor under the second moments of `rows`, after `step`, in a stage that began at `origin`."""
    floor = FLOOR * min(1, FADING_STEP / (step - origin))
    rows.last_step.clamp_(min=step - LONGEST_GAP)
    for second in rows.second.tensors().values():
        second.clamp_(min=floor * second.sqrt().mean(0).square())
