"""A Python worker daemon whose first task that appends scores is killed while its output file is open."""

import os
import signal

from pyspark import daemon

from fairpca_spark.formats.parquet.appender import Appender

append_scores = Appender.append_result


def append_and_crash_once(*arguments, **options):
    counts = append_scores(*arguments, **options)
    if not os.path.exists(os.environ["CRASH_RECORD"]):
        open(os.environ["CRASH_RECORD"], "x").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return counts


if __name__ == "__main__":
    Appender.append_result = append_and_crash_once
    daemon.manager()
