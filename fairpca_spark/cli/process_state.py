"""Process-wide state that a job changes: sys.path, environment variables and log levels. Imports no pyspark."""

import os
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from fairpca_spark.core.errors import InputError

_CONF_KEYS_BY_OPTION = {"--master": "spark.master", "--driver-memory": "spark.driver.memory"}

_Value = TypeVar("_Value")


class SharedExitStack:
    """An ExitStack that unwinds when its last user exits, so that no job restores state that another still needs."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stack = ExitStack()
        self._user_count = 0

    @contextmanager
    def enter_context(self, context: AbstractContextManager[_Value]) -> Iterator[_Value]:
        with self._lock:
            value = self._stack.enter_context(context)
            self._user_count += 1
        try:
            yield value
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._stack.close()


PROCESS_STATE = SharedExitStack()


def add_spark_home_to_path() -> None:
    # SPARK_HOME takes precedence over a pip-installed pyspark: pyspark must match the JVM's Spark.
    if "pyspark" not in sys.modules and os.environ.get("SPARK_HOME"):
        sys.path[:0] = map(str, Path(os.environ["SPARK_HOME"]).glob("python/lib/*.zip"))


def prepare_embedded_spark(verbose: bool) -> dict[str, str]:
    """Set the environment for a local Spark, and return its conf without the keys that PYSPARK_SUBMIT_ARGS sets."""
    if not shutil.which(
        os.path.join(os.environ["JAVA_HOME"], "bin", "java") if os.environ.get("JAVA_HOME") else "java"
    ):
        raise InputError("Spark needs Java 17 or newer, and none was found: install it, or set JAVA_HOME.")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    user_keys = _parse_conf_keys(os.environ.get("PYSPARK_SUBMIT_ARGS", ""))
    conf = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.driver.memory": "4g"}
    if "spark.master" not in user_keys:
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        conf |= {"spark.master": "local[*]", "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1))}
    if not verbose:
        os.environ.setdefault("LOG4J_CONFIGURATION_FILE", Path(__file__).with_name("quiet.properties").as_uri())
    return {key: value for key, value in conf.items() if key not in user_keys}


def _parse_conf_keys(submit_arguments: str) -> set[str]:
    """Return the conf keys that the spark-submit options in `submit_arguments` set."""
    try:
        tokens = iter(shlex.split(submit_arguments))
    except ValueError as error:
        raise InputError(f"PYSPARK_SUBMIT_ARGS cannot be split into arguments: {error}.") from None
    keys = set()
    for token in tokens:
        option, _, value = token.partition("=")
        if option in ("--conf", "-c"):
            keys.add((value or next(tokens, "")).partition("=")[0])
        elif option in _CONF_KEYS_BY_OPTION:
            keys.add(_CONF_KEYS_BY_OPTION[option])
    return keys
