"""The final values of a job's options."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

from splatmerge.options.blocks import BlockOptions
from splatmerge.options.field import FieldOptions
from splatmerge.options.merge import MergeOptions
from splatmerge.options.model import ModelOptions
from splatmerge.options.optimization import OptimizationOptions
from splatmerge.options.parser import Command, group_of
from splatmerge.options.pipeline import PipelineOptions
from splatmerge.options.run import MergeRunOptions, PhotoFreeOptions, RunOptions
from splatmerge.options.shipping import ShippingOptions
from splatmerge.options.vgg import VggOptions


@dataclass(frozen=True)
class Settings:
    """Every option of a job, by group. A group that `command` does not take has its defaults."""

    command: Command
    given: frozenset[str]  # the options that the user set
    scene: ModelOptions
    pipeline: PipelineOptions
    colours: FieldOptions
    optimization: OptimizationOptions
    merge: MergeOptions
    photo_free: PhotoFreeOptions
    run: RunOptions
    merge_run: MergeRunOptions
    shipping: ShippingOptions
    blocks: BlockOptions
    vgg: VggOptions

    @classmethod
    def of(cls, command: Command, values: Mapping[str, Any], given: Iterable[str] = ()) -> "Settings":
        """Each group checks its own values."""
        _, _, *groups = get_type_hints(cls).values()
        return cls(command, frozenset(given), *(group_of(group, values) for group in groups))

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """The command's options by name."""
        _, _, *groups = (getattr(self, name) for name in self.__dataclass_fields__)
        flat = {name: value for group in groups for name, value in vars(group).items()}
        return {name: flat[name] for name in self.command.options if name in flat}

    @property
    def chosen(self) -> dict[str, Any]:
        """The values that the user set."""
        return {name: value for name, value in self.values.items() if name in self.given}

    @property
    def merges(self) -> bool:
        """Whether the job makes a given model smaller."""
        return self.command.name == "merge"

    @property
    def trains_to_size(self) -> bool:
        return self.command.name == "train" and bool(self.merge.targets or self.shipping.max_bytes)

    @property
    def learns_from_renders(self) -> bool:
        """Whether the job has no photos. Only then does its recipe give renders a size."""
        return self.photo_free.teacher_size is not None

    def changed(self, **values: Any) -> "Settings":
        return Settings.of(self.command, {**self.values, **values}, self.given)

    def with_defaults(self, values: Mapping[str, Any]) -> "Settings":
        """With these `values` for the options that the user did not set."""
        return self.changed(**{name: value for name, value in values.items() if name not in self.given})
