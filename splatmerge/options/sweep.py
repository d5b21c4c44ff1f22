"""Where and how a sweep runs. What it runs is in its file."""

from dataclasses import dataclass

from splatmerge.options.option import option
from splatmerge.options.parser import Command
from splatmerge.options.vgg import WEIGHTS_HELP


@dataclass(frozen=True)
class SweepOptions:
    """Sweep."""

    file: str = option(
        "",
        "a sweep file, or a protocol: standard_13, tanks_and_temples, deep_blending, mip_nerf_360 or blender",
        position="SWEEP",
    )
    data: str = option(".", "the folder that the scenes' paths start from", metavar="DIR")
    output: str | None = option(
        None,
        "the folder for runs and results; by default output/ and the file's name",
        short="-o",
        metavar="DIR",
    )
    models: str | None = option(
        None,
        "the folder of input models, by scene name, where missing ones are trained; by default OUTPUT/inputs",
        metavar="DIR",
    )
    device: str = option("auto", "auto takes the GPUs if there are any", choices=("auto", "cpu", "cuda"))
    gpus: tuple[int, ...] = option((), "the local GPUs to use, one run on each; by default all", minimum=0)
    skip_lpips: bool = option(False, "leave LPIPS out of the results")
    vgg_weights: str | None = option(None, WEIGHTS_HELP, metavar="FILE")
    dry_run: bool = option(False, "print the commands of the unfinished runs, and change nothing")
    slurm: bool = option(False, "submit the runs as Slurm job arrays, and wait for them")


@dataclass(frozen=True)
class SlurmOptions:
    """Slurm."""

    partition: str | None = option(None, "the partition; by default the cluster's", metavar="NAME")
    minutes: int = option(120, "each job's time limit; a job that reaches it is requeued", minimum=3)
    cpus: int = option(4, "CPU cores for each job", minimum=1)
    max_jobs: int = option(64, "the most jobs of one array that run at once", minimum=1)
    sbatch: tuple[str, ...] = option(
        (),
        "more options for sbatch, such as account=lab mem=32G; gres is gpu:1 unless GPUs are named here",
        metavar="NAME=VALUE",
    )


SWEEP = Command(
    "sweep",
    "Merge, render and score scenes × settings × seeds, and tabulate them.",
    "tanks_and_temples --data DATA",
    (SweepOptions, SlurmOptions),
)
