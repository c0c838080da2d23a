"""Fair PCA for Spark: one projection that minimises the worst group's additional error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fairpca_spark.core.errors import InputError
    from fairpca_spark.core.solver import solve
    from fairpca_spark.io.serving import load_projection
    from fairpca_spark.ml.estimator import FairPCA
    from fairpca_spark.ml.model import FairPCAModel

__version__ = "0.2.0"
__all__ = ["FairPCA", "FairPCAModel", "InputError", "load_projection", "solve"]

# Imported on first use: executors have no SciPy, and `--help` should not wait for pyspark.
_MODULES_BY_NAME = {
    "FairPCA": "ml.estimator",
    "FairPCAModel": "ml.model",
    "InputError": "core.errors",
    "load_projection": "io.serving",
    "solve": "core.solver",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
