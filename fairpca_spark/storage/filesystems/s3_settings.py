"""Translate S3A's configuration for pyarrow and boto3. What is not on an allowlist raises UnreachableError."""

import configparser
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from pyarrow import fs

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.failures import TransientError, UnavailableError, UnreachableError, classify_failure
from fairpca_spark.storage.paths.hadoop import S3A_CLASS, HadoopConfiguration, HadoopPath
from fairpca_spark.storage.paths.path import StoragePath

# These are translated, or change neither the identity, the route nor the stored object. S3A has copied this bucket's
# own options to their general names. Some distributions' S3A also obeys EMRFS's options, which start with `fs.s3.`.
_ALLOWED_OPTION_PATTERN = re.compile(
    r"fs\.s3a\.(?:access\.key|secret\.key|session\.token|aws\.credentials\.provider|endpoint|endpoint\.region"
    r"|path\.style\.access|(?:bucket|security\.credential|cross\.region|impl|connection"
    r"|attempts|retry|socket|ssl|threads|executor|max\.total|paging|list|multipart|multiobjectdelete|bulk\.delete|block"
    r"|buffer|fast|readahead|input|experimental|vectored|prefetch|analytics|committer|directory|change\.detection|etag"
    r"|checksum|downgrade|user\.agent|audit\.enabled|select|metadatastore|s3guard|authoritative|performance|classloader"
    r"|optimized|io\.rate|create\.(?:performance|conditional|checksum)|assumed\.role\.(?:session|sts|credentials))\b.*)"
    r"|fs\.s3\.(?:impl|buffer|block|maxRetries|maxConnections|sleepTimeSeconds|multipart|getObject|buckets)\b.*"
)
_NEW_OBJECT_OPTION_PATTERN = re.compile(
    r"(?i).*(?:encryption|\.cse\.|\.acl\.|\.canned|\.create\.|\.object\.|storageClass).*"
)
_SECRET_ENCRYPTION_OPTIONS = ("encryption.algorithm", "server-side-encryption-algorithm")
_DEFAULT_PROVIDERS = ("TemporaryAWS", "SimpleAWS", "EnvironmentVariable", "IAMInstance")
_PROVIDER_CLASS_PATTERN = re.compile(
    r"(?:org\.apache\.hadoop\.fs\.s3a|com\.amazonaws|software\.amazon\.awssdk)\.(?:\w+\.)*(\w+?)CredentialsProvider\w*"
)
_SDK_CHAIN_PROVIDERS = ("Default", "DefaultAWS")
_MACHINE_PROVIDERS = ("IAMInstance", "InstanceProfile", "Container", "EC2Container")
_WEB_IDENTITY_PROVIDERS = ("WebIdentityToken", "WebIdentityTokenFile")
_PROFILE_IDENTITY_PATTERN = re.compile(r"aws_access_key_id|credential_process|role_arn|sso_\w+")
_STANDARD_ENDPOINT_PATTERN = re.compile(r"(?:https?://)?s3(?:[.-][a-z]{2}(?:-[a-z]+)+-\d+)?\.amazonaws\.com(?:\.cn)?/?")
_ENDPOINT_REGION_PATTERN = re.compile(r"[.-]([a-z]{2}(?:-[a-z]+)+-\d+)\.(?:vpce\.)?amazonaws\.com")
_REPORTED_REGION_PATTERN = re.compile(r"the bucket is located in '([\w-]+)'")
_MAX_ATTEMPTS = 5
_DEFAULT_TIMEOUT_MILLISECONDS = 200_000


@dataclass(frozen=True)
class S3Settings:
    bucket: str
    region: str
    endpoint: str | None
    """None for Amazon's own endpoint in `region`."""
    is_path_style: bool
    max_attempts: int
    read_timeout_seconds: float
    credentials: dict[str, str] = field(repr=False)
    """Empty where the AWS SDK's default chain finds the identity that S3A has."""

    def create_filesystem(self) -> fs.FileSystem:
        is_virtual = self.endpoint and not self.is_path_style
        try:
            return fs.S3FileSystem(
                region=self.region,
                endpoint_override=self.endpoint,
                request_timeout=self.read_timeout_seconds,
                retry_strategy=fs.AwsStandardS3RetryStrategy(self.max_attempts),
                **self.credentials,
                **({"force_virtual_addressing": True} if is_virtual else {}),
            )
        except (ImportError, OSError, ValueError) as error:
            raise UnreachableError(f"pyarrow cannot create an S3 client: {error}") from None
        except TypeError:
            raise UnreachableError(
                "a custom fs.s3a.endpoint without fs.s3a.path.style.access needs pyarrow 16"
            ) from None

    def create_client(self, max_connections: int = 10) -> Any:
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise InputError("On S3, the driver needs boto3: pip install 'fairpca-spark[s3]'.") from None
        return boto3.session.Session().client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=self.region,
            aws_access_key_id=self.credentials.get("access_key"),
            aws_secret_access_key=self.credentials.get("secret_key"),
            aws_session_token=self.credentials.get("session_token"),
            config=Config(
                s3={"addressing_style": "path" if self.is_path_style else "virtual"},
                ignore_configured_endpoint_urls=True,
                max_pool_connections=max_connections,
                read_timeout=self.read_timeout_seconds,
                retries={"mode": "standard", "total_max_attempts": self.max_attempts},
                request_checksum_calculation="when_required",
            ),
        )

    def resolve_region(self) -> "S3Settings":
        """Return a copy with the region that the endpoint reports for the bucket. pyarrow follows no redirect."""
        try:
            self.create_filesystem().get_file_info(self.bucket)
        except OSError as error:
            if match := _REPORTED_REGION_PATTERN.search(str(error)):
                return replace(self, region=match[1])
            if "NETWORK_CONNECTION" in str(error):  # The JVM may have a proxy or a certificate that Python lacks.
                raise UnavailableError(f"pyarrow cannot connect to bucket {self.bucket!r}: {error}") from None
            if isinstance(failure := classify_failure(error), TransientError):
                raise failure from None
            # An identity that is confined to a prefix may not ask about the bucket.
        return self


@dataclass(frozen=True)
class S3AConfiguration:
    """A Hadoop `configuration` to which S3A has applied the options of `bucket`."""

    configuration: HadoopConfiguration
    bucket: str

    def build_settings(self, creates_objects: bool = True) -> S3Settings:
        """Send no request. Without `creates_objects`, options such as encryption do not matter."""
        self._validate_options(creates_objects)
        endpoint = self._get_option("endpoint")
        endpoint_region = _ENDPOINT_REGION_PATTERN.search(endpoint)
        regions = (
            self._get_option("endpoint.region"),
            endpoint_region and endpoint_region[1],
            os.environ.get("AWS_REGION"),
            os.environ.get("AWS_DEFAULT_REGION"),
        )
        if not endpoint and (variable := _find_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")):
            raise UnreachableError(f"{variable} is set and fs.s3a.endpoint is not")
        if _STANDARD_ENDPOINT_PATTERN.fullmatch(endpoint):
            endpoint = ""
        elif endpoint and "://" not in endpoint:
            endpoint = f"{'http' if self._get_option('connection.ssl.enabled') == 'false' else 'https'}://{endpoint}"
        timeout_milliseconds = self.configuration.get_milliseconds("fs.s3a.connection.timeout")
        return S3Settings(
            bucket=self.bucket,
            region=next(filter(None, regions), "us-east-1"),
            endpoint=endpoint or None,
            is_path_style=self._get_option("path.style.access").lower() == "true",
            max_attempts=min(int(self._get_option("attempts.maximum") or _MAX_ATTEMPTS) + 1, _MAX_ATTEMPTS),
            read_timeout_seconds=(timeout_milliseconds or _DEFAULT_TIMEOUT_MILLISECONDS) / 1000,
            credentials=self._resolve_credentials(),
        )

    def _validate_options(self, creates_objects: bool) -> None:
        names = [
            name
            for name in self.configuration.list_names(r"^fs\.s3a?\.")
            if not _ALLOWED_OPTION_PATTERN.fullmatch(name) and self._is_overridden(name)
        ]
        names += [f"fs.s3a.{name}" for name in _SECRET_ENCRYPTION_OPTIONS if self._get_secret(name)]
        for name in names:
            if creates_objects or not _NEW_OBJECT_OPTION_PATTERN.fullmatch(name):
                raise UnreachableError(f"{name} is set, and pyarrow does not apply it")

    def _is_overridden(self, name: str) -> bool:
        value = self.configuration.get_string(name)
        return value.lower() not in ("", "false") and not self.configuration.is_default(name)

    def _resolve_credentials(self) -> dict[str, str]:
        """Follow S3A's provider list to the first provider that has credentials."""
        keys = {"access_key": self._get_secret("access.key"), "secret_key": self._get_secret("secret.key")}
        class_names = self._get_option("aws.credentials.provider").replace(",", " ").split()
        providers = [match[1] if (match := _PROVIDER_CLASS_PATTERN.fullmatch(name)) else name for name in class_names]
        for provider in providers or _DEFAULT_PROVIDERS:
            if provider not in (
                *_DEFAULT_PROVIDERS,
                *_SDK_CHAIN_PROVIDERS,
                *_WEB_IDENTITY_PROVIDERS,
                *_MACHINE_PROVIDERS,
            ):
                raise UnreachableError(f"fs.s3a.aws.credentials.provider lists {provider}, which pyarrow does not have")
            if provider == "TemporaryAWS" and all(keys.values()) and (token := self._get_secret("session.token")):
                return keys | {"session_token": token}
            if provider == "SimpleAWS" and all(keys.values()):
                return keys
            if provider in _SDK_CHAIN_PROVIDERS or (
                provider == "EnvironmentVariable" and _find_variable("AWS_ACCESS_KEY_ID")
            ):
                return {}
            if provider in _WEB_IDENTITY_PROVIDERS and _find_variable("AWS_WEB_IDENTITY_TOKEN_FILE"):
                _validate_no_earlier_identity("AWS_ACCESS_KEY_ID")
                return {}
            if provider in _MACHINE_PROVIDERS:
                _validate_no_earlier_identity("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")
                return {}
        raise UnreachableError("no provider in fs.s3a.aws.credentials.provider has credentials that pyarrow can use")

    def _get_option(self, name: str) -> str:
        return self.configuration.get_string(f"fs.s3a.{name}")

    def _get_secret(self, name: str) -> str:
        """The bucket's own option takes precedence."""
        bucket_prefix = f"fs.s3a.bucket.{self.bucket}."
        keys = (f"{bucket_prefix}fs.s3a.{name}", f"{bucket_prefix}{name}", f"fs.s3a.{name}")
        return next(filter(None, map(self.configuration.get_password, keys)), "")


def read_s3_settings(directory: StoragePath, creates_objects: bool = True) -> S3Settings:
    """Return the settings for the bucket of `directory`."""
    directory.validate_filesystem_class(S3A_CLASS)
    configuration = S3AConfiguration(cast(HadoopPath, directory).get_filesystem_configuration(), directory.authority)
    return configuration.build_settings(creates_objects).resolve_region()


def _find_variable(*names: str) -> str | None:
    return next(filter(os.environ.get, names), None)


def _validate_no_earlier_identity(*variables: str) -> None:
    """The SDK's default chain tries these `variables` and the profile files before the provider that S3A uses."""
    source, profile = _find_variable(*variables), os.environ.get("AWS_PROFILE", "default")
    for variable, default in (
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        ("AWS_CONFIG_FILE", "~/.aws/config"),
    ):
        path = os.path.expanduser(os.environ.get(variable, default))
        profiles = configparser.RawConfigParser(strict=False)
        with suppress(configparser.Error, UnicodeError):  # The SDK takes nothing from such a file either.
            profiles.read(path)
        sections = (name for name in (profile, f"profile {profile}") if profiles.has_section(name))
        if any(_PROFILE_IDENTITY_PATTERN.fullmatch(key) for name in sections for key in profiles[name]):
            source = source or path
    if source:
        raise UnreachableError(f"pyarrow would take its identity from {source}, which S3A does not use")
