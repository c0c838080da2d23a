"""S3A's options as pyarrow gets them, from the session's real Hadoop defaults. No test here sends a request."""

import pickle

import pytest

from fairpca_spark.spark.failures import UnreachableError
from fairpca_spark.storage.filesystems.s3_settings import S3AConfiguration
from fairpca_spark.storage.paths.hadoop import HadoopPath

KEYS = {"fs.s3a.access.key": "made-up-key", "fs.s3a.secret.key": "made-up-secret"}
PROVIDER_OPTION = "fs.s3a.aws.credentials.provider"


@pytest.fixture
def build_settings(spark, monkeypatch, tmp_path):
    for name in ("REGION", "DEFAULT_REGION", "ACCESS_KEY_ID", "ENDPOINT_URL", "WEB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def build(options):
        configuration = HadoopPath(spark, "file:/").configuration
        for key, value in options.items():
            configuration.java_configuration.set(key, value)
        return S3AConfiguration(configuration, "lake").build_settings()

    return build


@pytest.mark.parametrize(
    ("options", "expected_region"),
    [
        ({}, "us-east-1"),  # Spark 3.5 itself sets the next one.
        ({"fs.s3a.endpoint": "s3.amazonaws.com"}, "us-east-1"),
        ({"fs.s3a.endpoint": "s3.amazonaws.com", "fs.s3a.endpoint.region": "eu-west-1"}, "eu-west-1"),
        ({"fs.s3a.endpoint": "https://s3.us-gov-west-1.amazonaws.com"}, "us-gov-west-1"),
    ],
)
def test_amazon_endpoint_needs_no_override(build_settings, options, expected_region):
    settings = pickle.loads(pickle.dumps(build_settings(KEYS | options)))
    assert settings.endpoint is None
    assert settings.create_filesystem().region == expected_region
    assert "made-up" not in repr(settings)


def test_region_defaults_to_aws_default_region(build_settings, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-north-1")
    assert build_settings(KEYS).region == "eu-north-1"


@pytest.mark.parametrize(
    "name",
    [
        "fs.s3a.encryption.algorithm",
        "fs.s3a.acl.default",
        "fs.s3a.assumed.role.arn",
        "fs.s3a.proxy.host",
        "fs.s3a.create.storage.class",
        "fs.s3a.option.of.a.later.release",
        "fs.s3.cse.enabled",
    ],
)
def test_option_outside_the_allowlist_is_named_without_its_value(build_settings, name):
    with pytest.raises(UnreachableError, match=name) as raised:
        build_settings(KEYS | {name: "made-up-value"})
    assert "made-up" not in str(raised.value)


def test_credentials_follow_the_order_of_the_providers(build_settings, monkeypatch):
    options = KEYS | {"fs.s3a.session.token": "made-up-token"}
    simple = "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider"
    environment = "com.amazonaws.auth.EnvironmentVariableCredentialsProvider"
    assert build_settings(options).credentials["session_token"] == "made-up-token"
    options[PROVIDER_OPTION] = f"{environment},{simple}"
    assert build_settings(options).credentials == {"access_key": "made-up-key", "secret_key": "made-up-secret"}
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up-variable")
    assert build_settings(options).credentials == {}


def test_custom_provider_before_the_keys_is_left_to_spark(build_settings):
    providers = "com.example.DefaultCredentialsProvider,org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider"
    with pytest.raises(UnreachableError, match=r"com\.example"):
        build_settings(KEYS | {PROVIDER_OPTION: providers})


def test_profile_that_s3a_ignores_is_not_used(build_settings, tmp_path):
    options = dict.fromkeys(KEYS, "")
    (tmp_path / "credentials").write_text("[admin]\naws_access_key_id = made-up-key\n")
    assert build_settings(options).credentials == {}
    (tmp_path / "credentials").write_text("[default]\naws_access_key_id = made-up-key\n")
    with pytest.raises(UnreachableError, match="identity from"):
        build_settings(options)
