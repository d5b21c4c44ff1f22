"""Where the modules and names of earlier releases are now. Paths leave out `splatmerge.`."""

# A package takes its modules along.
MOVED = {
    "scene.raytrace": "commands.demo.raytrace",
    "scene.synthetic": "commands.demo.synthetic",
    "scripts.demo": "commands.demo.demo",
    "scripts.sweeps": "commands.sweeps",
    "training.convert": "commands.export",
    "training.evaluation": "evaluation.quality",
    "training.image_scores": "commands.metrics",
    "training.input_check": "evaluation.input_check",
    "training.input_model": "commands.released",
    "training.launch": "commands.launch",
    "training.levels": "runs.levels",
    "training.lpips": "evaluation.lpips",
    "training.merge_job": "commands.merge",
    "training.progress": "utils.progress",
    "training.renders": "commands.render",
    "training.report": "runs.report",
    "training.resume": "runs.resume",
    "training.run": "runs.run",
    "training.run_folder": "runs.folder",
    "training.run_log": "runs.logs",
    "training.saved_models": "runs.saved_models",
    "training.summary": "runs.summary",
    "training.survey": "photo_free.viewpoints",
    "training.teacher": "photo_free.teacher",
    "training.tensorboard_log": "runs.tensorboard_log",
    "training.train_job": "commands.train",
    "training.view_pairs": "runs.view_pairs",
    "training.viewer": "commands.viewer",
    "training.viewer.exhibits": "commands.viewer.models",
    "training.views": "scene.views",
}

# For a module that has lost names, where to look for them, in order: `module`, `module:name` for that name
# alone, or `module:old=new`.
RENAMED = {
    "arguments.optimization": ("commands.released:NO_EXPOSURE", "commands.released:NO_DEPTH"),
    "scene.datasets.transforms": ("scene.datasets.transforms_frames",),
    "scene.model_io.foreign": ("commands.released:surfels",),
    "merging.pairs": ("merging.pairs:likest_pairs=most_similar_pairs",),
    "training.input_check": ("evaluation.input_check", "commands.released:settle"),
    "training.input_model": (
        "commands.released",
        "library.models",
        "library.task",
        "scene.gaussians:method_of",
    ),
    "training.launch": ("commands.released", "commands.launch"),
    "training.levels": ("runs.levels", "library.resolving:check_levels"),
    "training.renders": ("commands.render", "commands.released:STORED"),
    "training.run": ("runs.run", "runs.journal", "runs.ending"),
    "training.survey": (
        "photo_free.viewpoints:Survey=Viewpoints",
        "photo_free.viewpoints:survey=find_viewpoints",
        "photo_free.viewpoints",
    ),
    "training.teacher": ("commands.released", "photo_free.teacher", "evaluation.renders"),
    "training.views": ("scene.views", "library.scenes:open_dataset", "commands.released:load_photos"),
    "training.viewer.exhibits": (
        "commands.viewer.models:Exhibit=ShownModel",
        "commands.viewer.models:load_exhibits=load_models",
        "commands.viewer.models",
    ),
    "training.viewer.server": ("commands.viewer.server:Wish=ViewRequest", "commands.viewer.server"),
}
