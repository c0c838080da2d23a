"""A saved model for Python callers. Scoring with it needs only NumPy and pyarrow."""

from dataclasses import dataclass, field, fields
from os import PathLike

from fairpca_spark.core.errors import InputError, rename_flags
from fairpca_spark.core.model.fitted import FittedModel
from fairpca_spark.core.model.projection import Projection
from fairpca_spark.core.summary import Summary
from fairpca_spark.io.loading import read_model
from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.storage.paths.path import is_local_uri


@dataclass(frozen=True, eq=False)
class FittedProjection(Projection):
    """A projection with the summary of its fit. Tasks get the plain `model.projection`."""

    model: FittedModel = field(kw_only=True, repr=False)

    @classmethod
    def from_model(cls, model: FittedModel) -> "FittedProjection":
        return cls(*(getattr(model.projection, item.name) for item in fields(Projection)), model=model)

    @property
    def summary(self) -> Summary:
        return self.model.summary

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the local directory `path`, which is a job's --model. `overwrite` replaces an existing model."""
        from fairpca_spark.io.saving import save_model  # Its lock needs fcntl, which Windows lacks.

        if not str(path).strip() or not is_local_uri(str(path)):
            raise InputError("path must be a local directory. To store the model elsewhere, copy that directory.")
        directory = LocalPath(str(path))
        directory.validate_writable()
        with rename_flags({"overwrite": "overwrite=True"}):
            save_model(self.model, directory, overwrite)


def load_projection(path: str | PathLike[str]) -> FittedProjection:
    """Read a saved model with no JVM, from a local path, a `webhdfs://` URI or any URI that pyarrow can open."""
    return FittedProjection.from_model(read_model(str(path)))
