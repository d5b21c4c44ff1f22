"""Training straight to a size: one run that grows past it, and then merges down to it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from splatmerge.arguments.merge import MergeOptions
from splatmerge.arguments.optimization import OptimizationOptions
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.rows import Rows
from splatmerge.training.growth import Growth
from splatmerge.training.loop import Record, Setup
from splatmerge.training.merge_stage import MergeStage
from splatmerge.training.stages import Stages

BAND_SHARE = 1 / 6  # of the growth, before each SH band is added: by default the reference's 1,000 steps


class Size(NamedTuple):
    points: int
    sh_degree: int


class ToSize(Stages[Growth | MergeStage]):
    """Grows `gaussians` to `peak`, and merges them to the size that `choose` gives for the grown model."""

    def __init__(
        self,
        gaussians: Gaussians,
        peak: int,
        choose: Callable[[Gaussians], Size],
        views: Views,
        options: MergeOptions,
        optimization: OptimizationOptions,
        setup: Setup,
    ) -> None:
        self.stage = self._growth = Growth(Rows.fresh(gaussians), peak, views, options, optimization, setup)
        self._choose, self.total_steps = choose, optimization.iterations

    def _merge(self, rows: Rows, target: int) -> None:
        growth = self._growth
        optimization = replace(growth.optimization, iterations=self.total_steps - growth.last_step)
        growth.rows = rows  # lets go of the optimiser's old state
        self.stage = MergeStage(
            rows, growth.last_step, target, growth.views, growth.options, optimization, growth.setup
        )

    def _after_stage(self, step: int) -> list[Record]:
        if self.stage is not self._growth:
            return []
        model = self.rows.gaussians
        size = self._choose(model)
        self._merge(Rows.fresh(model.with_sh_degree(size.sh_degree), step), size.points)
        return [{"kind": "grown", "step": step, "count": len(model)} | size._asdict()]

    def sh_degree(self, step: int) -> int:
        return min(int(step / (BAND_SHARE * self._growth.last_step)), self.rows.gaussians.sh_degree)

    def state_dict(self) -> Record:
        return {"growing": self.stage is self._growth, "stage": self.stage.state_dict()}

    def load_state_dict(self, state: Record) -> None:
        if not state["growing"]:
            self._merge(self.rows, len(self.rows))
        self.stage.load_state_dict(state["stage"])
