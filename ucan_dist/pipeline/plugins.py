"""Checks the user's own code and the optional libraries that the settings name, before any work is done."""

from ucan_dist.config import BUILT_IN_SEARCHERS, Config
from ucan_dist.pipeline.loggers import import_mlflow
from ucan_dist.storage.folder import check_reachable
from ucan_dist.user_code import import_extra, import_factory, source_code


def check_plugins(config: Config) -> str | None:
    """Raise an `InputError` if anything cannot be imported. Return the source of the user's objective, if any."""
    align, loggers = config.align, config.loggers
    if align.searcher == "optuna":
        import_extra("optuna", 'align.searcher is "optuna"')
    if align.searcher not in BUILT_IN_SEARCHERS:
        import_factory(align.searcher, "align.searcher")
    if loggers.mlflow:
        import_mlflow()
    if loggers.tensorboard:
        check_reachable(loggers.tensorboard)
    for reference in loggers.callbacks:
        import_factory(reference, "loggers.callbacks")
    return source_code(align.objective, "align.objective")
