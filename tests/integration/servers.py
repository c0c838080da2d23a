"""Start the servers that `.ci/parts` installs, on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import boto3
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

CACHE_DIRECTORY = Path(__file__).resolve().parents[2] / ".cache"
LOOPBACK = "127.0.0.1"
SHORT_LIVED_JVM_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")
_START_TIMEOUT_SECONDS = 120
_LOG_TAIL_CHARACTERS = 4000
_CONTAINER_LOGS_GLOB = "data/yarn/*/*-logDir-*"
_SEAWEED_SERVICES = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    bucket: str = "lake"
    access_key: str = "made-up-access-key"
    secret_key: str = "made-up-secret-key"
    region: str = "us-east-1"

    def create_client(self) -> Any:
        return boto3.session.Session().client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=self.region,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(s3={"addressing_style": "path"}, proxies={}, retries={"total_max_attempts": 1}),
        )

    @property
    def spark_settings(self) -> dict[str, str]:
        """S3A's settings. Its jars come with `build_lake_conf`."""
        settings = {
            "endpoint": self.endpoint,
            "endpoint.region": self.region,
            "access.key": self.access_key,
            "secret.key": self.secret_key,
            # The default chain would also query the instance metadata service.
            "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            # SeaweedFS wrongly fails a copy's own If-Match when the source was a multipart upload.
            "change.detection.mode": "client",
            "path.style.access": "true",
            "connection.ssl.enabled": "false",
        }
        return {f"spark.hadoop.fs.s3a.{name}": value for name, value in settings.items()}

    @property
    def environment(self) -> dict[str, str]:
        """Environment variables that direct boto3 and pyarrow to this server by default."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextmanager
def run_s3_server(directory: Path) -> Iterator[S3Server]:
    """Run SeaweedFS with one empty bucket. Its data and its log go in `directory`."""
    weed = _require_installed("seaweedfs/bin/weed")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    ports = _find_free_ports(
        [f"{service}.port{protocol}" for service in _SEAWEED_SERVICES for protocol in ("", ".grpc")]
    )
    server = S3Server(f"http://{LOOPBACK}:{ports['s3.port']}")
    keys = {"accessKey": server.access_key, "secretKey": server.secret_key}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List", "Tagging"]}
    (directory / "data").mkdir(parents=True, exist_ok=True)
    (directory / "identities.json").write_text(json.dumps({"identities": [identity]}))
    options = {
        **ports,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "dir": "data",
        "master.telemetry": "false",
        "master.peers": "none",  # Skips the leader election.
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "identities.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    kill_with_parent = ["setpriv", "--pdeathsig", "KILL"]
    command = [*kill_with_parent, str(weed), "server", *(f"-{name}={value}" for name, value in options.items())]
    try:
        with _run_server("SeaweedFS", command, directory, is_ready=lambda: _can_store_objects(server)):
            yield server
    finally:
        for service in _SEAWEED_SERVICES:  # No option moves these sockets.
            Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock").unlink(missing_ok=True)


@dataclass(frozen=True)
class HdfsCluster:
    uri: str
    http_address: str
    encryption_key: str = "zone-key"
    """Created by MiniHdfs.java."""

    @property
    def spark_settings(self) -> dict[str, str]:
        return {"spark.hadoop.dfs.namenode.http-address": self.http_address, "spark.hadoop.dfs.replication": "1"}


@contextmanager
def run_hdfs_cluster(directory: Path) -> Iterator[HdfsCluster]:
    """Run an empty HDFS with ACLs and the current user as superuser. Its data and its log go in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    ports_file = directory / "ports"
    ports_file.unlink(missing_ok=True)
    launcher = Path(__file__).resolve().with_name("MiniHdfs.java")
    classpath = os.pathsep.join(_list_jars("minicluster"))
    command = ["java", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-cp", classpath, str(launcher), "data", ports_file.name]
    with _run_server("HDFS", command, directory, is_ready=ports_file.exists):
        rpc_port, http_port = ports_file.read_text().split()
        yield HdfsCluster(f"hdfs://{LOOPBACK}:{rpc_port}", f"{LOOPBACK}:{http_port}")


@dataclass(frozen=True)
class YarnCluster:
    directory: Path
    hadoop_conf_directory: Path
    """The value for HADOOP_CONF_DIR."""

    def read_setting(self, name: str) -> str:
        configuration = ElementTree.parse(self.hadoop_conf_directory / "core-site.xml")
        return configuration.findtext(f"property[name='{name}']/value")

    def read_finished_applications(self) -> dict[str, dict[str, str]]:
        """Parse the ResourceManager's log, because the shaded jars' REST API fails to serialize an application."""
        summaries = re.findall(r" (appId=.*)\n", (self.directory / "server.log").read_text(errors="replace"))
        applications = [dict(re.findall(r"(\w+)=([^,]*)", summary)) for summary in summaries]
        return {application["appId"]: application for application in applications}

    def list_application_ids(self) -> list[str]:
        """Return the applications that have started a container, oldest first."""
        return sorted(path.name for path in self.directory.glob(f"{_CONTAINER_LOGS_GLOB}/application_*"))

    def list_container_logs(self, application_id: str) -> list[Path]:
        """Return the log directory of each container. The first is the ApplicationMaster's."""
        return sorted(self.directory.glob(f"{_CONTAINER_LOGS_GLOB}/{application_id}/container_*"))


@contextmanager
def run_yarn_cluster(directory: Path) -> Iterator[YarnCluster]:
    """Run YARN with one NodeManager, and an empty HDFS. Their data and their logs go in `directory`."""
    cluster = YarnCluster(directory, directory / "conf")
    cluster.hadoop_conf_directory.mkdir(parents=True)
    core_site = cluster.hadoop_conf_directory / "core-site.xml"
    launcher = Path(__file__).resolve().with_name("MiniYarn.java")
    classpath = os.pathsep.join([*_list_jars("minicluster"), *_list_jars("yarn")])
    # The Guice in YARN's web applications defines classes by reflection.
    options = ["-Xmx1g", *SHORT_LIVED_JVM_OPTIONS, "--add-opens=java.base/java.lang=ALL-UNNAMED", "-cp", classpath]
    command = ["java", *options, str(launcher), "data", str(core_site)]
    with _run_server("YARN", command, directory, is_ready=core_site.exists):
        # hdfs-default.xml and yarn-default.xml are loaded after core-site.xml, and would override its addresses.
        for name in ("hdfs-site.xml", "yarn-site.xml"):
            shutil.copy(core_site, core_site.with_name(name))
        yield cluster


def build_lake_conf(warehouse: Path | str) -> dict[str, str]:
    """Settings for a new JVM of the Spark in `.cache/spark-lake`: S3A's jars, Delta, and the Iceberg catalog `ice`."""
    extensions = [
        "io.delta.sql.DeltaSparkSessionExtension",
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    ]
    # `spark.jars` would copy the AWS bundle, some 600 MB, for each session.
    classpath = os.pathsep.join([*_list_jars("lake"), *_list_jars("s3")])
    return {
        "spark.driver.extraClassPath": classpath,
        "spark.executor.extraClassPath": classpath,
        "spark.sql.extensions": ",".join(extensions),
        "spark.sql.warehouse.dir": f"{warehouse}/spark",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.ice.type": "hadoop",
        "spark.sql.catalog.ice.warehouse": f"{warehouse}/iceberg",
        "spark.databricks.delta.snapshotPartitions": "2",  # The default of 50 tasks slows each small commit.
    }


def _require_installed(relative_path: str) -> Path:
    path = CACHE_DIRECTORY / relative_path
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; run .ci/parts")
    return path


def _list_jars(group: str) -> list[str]:
    return sorted(str(jar) for jar in _require_installed(f"jars/{group}").glob("*.jar"))


def _find_free_ports(names: list[str]) -> dict[str, int]:
    with ExitStack() as open_sockets:  # All are bound at once, so the ports are distinct.
        return {
            name: open_sockets.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for name in names
        }


def _can_store_objects(server: S3Server) -> bool:
    client = server.create_client()
    try:
        if not client.list_buckets().get("Buckets"):
            client.create_bucket(Bucket=server.bucket)
        # The gateway answers before there is a volume to write to.
        client.put_object(Bucket=server.bucket, Key="ready", Body=bytes(1 << 16))
        client.delete_object(Bucket=server.bucket, Key="ready")
    except (BotoCoreError, ClientError):
        return False
    return True


@contextmanager
def _run_server(name: str, command: list[str], directory: Path, is_ready: Callable[[], bool]) -> Iterator[None]:
    log_file = directory / "server.log"
    with (
        log_file.open("wb") as output,
        subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    tail = log_file.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
                    raise RuntimeError(f"{name} did not start; {log_file} ends:\n{tail}")
                time.sleep(0.2)
            yield
        finally:
            _kill_process_tree(process)  # Its data is discarded, so it needs no graceful shutdown.


def _kill_process_tree(process: subprocess.Popen) -> None:
    """YARN's containers would outlive their NodeManager."""
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
