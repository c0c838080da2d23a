"""Fair PCA for scikit-learn, in memory. Nothing here imports pyspark."""

from fairpca_spark.sklearn.estimator import FairPCA

__all__ = ["FairPCA"]
