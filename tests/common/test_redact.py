import argparse
import collections
import copy
import dataclasses
import enum
import json
import pathlib
import types
from urllib.parse import quote

import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_profiling._common import secrets
from flax_profiling._common.redact import redact_argv, redact_config, redact_text

SECRET = "s3cr3t-Value"
HIDDEN = "<redacted>"


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", set())


def stored(config):
    """The config as a strict JSON reader sees it."""
    text = json.dumps(redact_config(config), allow_nan=False, ensure_ascii=False)
    return json.loads(text.encode())


@pytest.mark.parametrize(
    "key",
    """hf_access_token api_key apiKey APIKEY X-Api-Key token hub_token HF_TOKEN_2 acme_token
    password db_pass PGPASSWORD MYSQL_PWD client_secret aws_secret_access_key wandb_key
    private_key credentials Authorization auth wandb.api_key""".split(),  # noqa: SIM905
)
def test_secret_keys_are_hidden_at_any_depth(key):
    config = {"data": [{"source": {key: SECRET, "split": "train"}}]}
    before = copy.deepcopy(config)
    assert stored(config) == {"data": [{"source": {key: HIDDEN, "split": "train"}}]}
    assert config == before


def test_model_settings_that_sound_secret_are_kept():
    config = {
        "tokenizer_path": "gs://bucket/tokenizer.model",
        "tokenizer_type": "sentencepiece",
        "num_memory_tokens": 16,
        "eos_token_id": 2,
        "pad_token": "PAD",
        "think_token": "<think>",
        "special_tokens": ["<s>", "user"],
        "loss_per_token": "mean",
        "use_auth_token": True,
        "hf_access_token": "",
        "api_key": None,
        "password_file": "/run/secrets/db",
        "num_key_value_heads": 8,
        "text_key": "content",
        "key_proj": "remat",
        "forward_pass": "fused",
        "author": "someone",
        "columns": ["token", "label"],
        "url": "http://localhost:8080/data@v2?split=train",
        "image": "docker://trainer:v1@sha256:abc",
        "flags": "--xla_dump_to=/tmp/dump --max_tokens 512 pad_token=PAD",
    }
    assert stored(config) == config


@pytest.mark.parametrize(
    "template",
    [
        "postgres://user:{}@db:5432/name",
        "redis://:{}@db",
        "https://storage.example/o?X-Goog-Signature={}&alt=media",
        "https://example/o?sv=1&sig={}",
        "url=https://example/o?access_token={}&page=2",
        "train.py --hub_token={} --steps 5",
        "train.py --hub_token {} --steps 5",
        "train.py --hub-token '{}' --steps 5",
        "steps=5 hf_access_token={} profiler=xplane",
        "--extra=--api_key={}",
        '{{"api_key": "{}", "steps": 5}}',
        "Config(password='{}', steps=5)",
        "os.environ['HF_TOKEN'] = '{}'",
        "db:\n  password: {}\n  port: 1",
        "ValueError: rejected api_key={}, try again",
    ],
)
def test_only_the_secret_leaves_a_text(template):
    expected = template.format(HIDDEN)
    assert redact_text(template.format(SECRET)) == expected
    assert stored({"note": template.format(SECRET)}) == {"note": expected}
    assert redact_text(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://user:a@QQ@host/path",
        "https://user:a/QQ@host/path",
        "https://me@example.org:QQ@host/path",
        "https://" + "QQ12" * 10 + "@host/repo.git",
        "curl -H 'Authorization: Bearer QQ'",
        "sent Authorization: Basic QQ",
        'password="two QQ words"',
        "api_keys=['a', 'QQ']",
        r"{\"api_key\": \"QQ\"}",
        "401 for hf_" + "QQ" * 17,
        "-----BEGIN RSA PRIVATE KEY-----\nQQ\n-----END RSA PRIVATE KEY-----",
        "acme_key=" + "QQ12" * 8,
    ],
)
def test_awkward_secrets_leave_no_part_behind(text):
    assert "QQ" not in redact_text(text)


_GUID = "0a1b2c3d-0000-4000-8000-0123456789ab"
_WEBHOOKS = [
    "https://hooks.slack.com/services/T0MADEUP1/B0MADEUP2/madeQQup",
    "https://hooks.slack.com/triggers/E0MADEUP1/123/madeQQup",
    "https://discord.com/api/webhooks/123456789012345678/made_QQ-up",
    "https://canary.discordapp.com/api/v10/webhooks/123456789012345678/madeQQup/slack",
    f"https://acme.webhook.office.com/webhookb2/{_GUID}@{_GUID}/IncomingWebhook/QQ/{_GUID}/V2QQ",
    f"https://outlook.office.com/webhook/{_GUID}@{_GUID}/IncomingWebhook/madeQQup/{_GUID}",
    "https://prod-1.westus.logic.azure.com:443/workflows/1/triggers/manual/run?sv=1.0&sig=madeQQup",
]


@pytest.mark.parametrize("url", _WEBHOOKS)
def test_a_webhook_is_known_by_its_value_however_it_is_quoted(url):
    _, _, host, path = url.split("/", 3)
    hidden = stored({"notify": url})["notify"]
    assert hidden.startswith(f"https://{host}/") and hidden.endswith(HIDDEN) and "QQ" not in hidden
    assert redact_text(f"Posting to {url}. It failed.").startswith(f"Posting to {hidden}")
    assert redact_text(f"('{url}', {hidden})") == f"('{hidden}', {hidden})"
    # As requests names it when the host does not answer, in JSON, and inside another URL.
    for form in (f"with url: /{path} (Caused", url.replace("/", "\\/"), quote(url, safe="?=&")):
        assert "QQ" not in redact_text(form)


def test_the_password_of_a_url_is_hidden_where_an_error_quotes_it_alone(monkeypatch):
    monkeypatch.setenv("DATABASE", "postgres://me:p%40ss-77@db/data")
    stored({"cache": "redis://:made-up-88@cache", "local": "postgres://me:postgres@localhost"})
    assert redact_text("postgres: p@ss-77, made-up-88") == f"postgres: {HIDDEN}, {HIDDEN}"
    assert redact_text(f"https://aws:{'Q1' * 900}@index/x") == f"https://aws:{HIDDEN}@index/x"


def test_a_weak_password_does_not_disguise_the_name_of_another(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "password")
    assert SECRET not in redact_text(f"login with password={SECRET}")


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org/services/TRAINING/status and /api/webhooks/list",
        "DefaultCredentialsError: Your default credentials were not found.",
        "found no credentials: run gcloud auth application-default login",
        "KeyError: 'token'",
        "    if token == expected:",
        "PWD=/home/me",
    ],
)
def test_ordinary_messages_are_kept(text):
    assert redact_text(text) == text


def test_argv():
    argv = ["train.py", "--hub_token", "a b", "--api_key=c d", "+db.password=e", "--use_auth_token"]
    argv += ["--steps", "5", "tokenizer_path=t.model", "--data", "s3://me:f@host/x"]
    expected = ["train.py", "--hub_token", HIDDEN, f"--api_key={HIDDEN}", f"+db.password={HIDDEN}"]
    expected += [*argv[5:-1], f"s3://me:{HIDDEN}@host/x"]
    assert redact_argv(argv) == expected
    assert stored({"argv": argv}) == {"argv": expected}


def test_secrets_in_groups_pairs_and_variable_lists():
    config = {
        "secrets": {"db": "a", "pin": 1234},
        "headers": [("X-Api-Key", "b"), ("Accept", "json")],
        "env": [{"name": "HF_TOKEN", "value": "c"}, {"name": "SEED", "value": "1"}],
    }
    assert stored(config) == {
        "secrets": {"db": HIDDEN, "pin": HIDDEN},
        "headers": [["X-Api-Key", HIDDEN], ["Accept", "json"]],
        "env": [{"name": "HF_TOKEN", "value": HIDDEN}, {"name": "SEED", "value": "1"}],
    }


def test_secrets_of_the_environment_are_hidden_wherever_they_appear(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "abc/def+123")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "parallel")
    monkeypatch.setenv("USE_AUTH_TOKEN", "1")
    config = {"note": "xabc/def+123y", "abc/def+123": "abc%2Fdef%2B123", "mode": "parallel 1"}
    assert stored(config) == {"note": f"x{HIDDEN}y", HIDDEN: HIDDEN, "mode": "parallel 1"}
    assert redact_argv(["login", "abc/def+123"]) == ["login", HIDDEN]
    assert redact_text("401 for abc/def+123") == f"401 for {HIDDEN}"


def test_a_secret_of_the_config_is_hidden_in_other_values_and_later_errors():
    config = {"command": f"login {SECRET}", "api_key": SECRET, "credentials": {"project": "my-lab"}}
    assert stored(config)["command"] == f"login {HIDDEN}"
    assert redact_text(f"401 for {SECRET} in my-lab") == f"401 for {HIDDEN} in my-lab"


@dataclasses.dataclass
class Dataclass:
    rate: float
    api_key: str


class Model(pydantic.BaseModel):
    rate: float
    api_key: str


class Plain:
    rate = 0.1

    def __init__(self, rate, api_key):
        self.api_key = api_key

    @property
    def dataset(self):
        raise AssertionError("properties are not evaluated")

    def method(self):
        pass


class HyperParameters:
    def __init__(self, **keys):
        self._keys = keys

    def get_keys(self):
        return self._keys


@pytest.mark.parametrize(
    "make",
    [
        Dataclass,
        Model,
        Plain,
        HyperParameters,
        argparse.Namespace,
        types.SimpleNamespace,
        collections.namedtuple("Pair", "rate api_key"),
        lambda **keys: ml_collections.ConfigDict(keys),
        lambda **keys: ml_collections.FrozenConfigDict(keys),
    ],
)
def test_config_classes(make):
    config = make(rate=0.1, api_key=SECRET)
    expected = {"rate": 0.1, "api_key": HIDDEN}
    assert stored(config) == expected
    assert stored({"inner": config}) == {"inner": expected}


class BadRepr:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: [float("nan"), -np.inf, np.float32("inf")], ["nan", "-inf", "inf"]),
        (lambda: [jnp.bfloat16, np.float32, np.dtype("int8")], ["bfloat16", "float32", "int8"]),
        (lambda: jnp.dtype("bfloat16"), "bfloat16"),
        (lambda: [np.int64(3), np.bool_(True), jnp.bfloat16(0.5)], [3, True, 0.5]),
        (lambda: jnp.arange(3), [0, 1, 2]),
        (lambda: np.zeros((512, 8), np.float32), "float32[512, 8]"),
        (lambda: jax.ShapeDtypeStruct((2,), jnp.int32), "int32[2]"),
        (lambda: jax.random.key(0), "key<fry>[]"),
        (lambda: pathlib.PurePosixPath("/data/é"), "/data/é"),
        (lambda: "bad\udcff", "bad\\udcff"),
        (lambda: enum.Enum("Mode", "FAST SLOW").SLOW, "SLOW"),
        (lambda: {"b", "a"}, ["a", "b"]),
        (lambda: {1: "a", "1": "b", (2, 3): "c"}, {"1": "a", "1'": "b", "[2, 3]": "c"}),
        (lambda: json.dumps, "json.dumps"),
        (lambda: list(range(1500)), [*range(1000), "<500 more>"]),
        (lambda: pydantic.SecretStr(SECRET), "SecretStr('**********')"),
        (object, "<object object>"),
        (BadRepr, "<BadRepr>"),
    ],
)
def test_values_are_stored_readably(make, expected):
    assert stored({"x": make()}) == {"x": expected}


def test_no_config_and_a_config_without_fields():
    assert redact_config(None) == {}
    assert redact_config("base.yml") == {"value": "base.yml"}


def test_a_cycle_is_cut_and_a_shared_value_is_not():
    shared = [1]
    config = {"a": shared, "b": shared}
    config["self"] = config
    assert stored(config) == {"a": [1], "b": [1], "self": "<cycle>"}


def test_an_unreadable_field_spoils_no_other():
    config = ml_collections.ConfigDict({"rate": 0.1})
    config.steps = ml_collections.config_dict.required_placeholder(int)
    assert stored(config) == {"rate": 0.1, "steps": "<unreadable: RequiredValueError>"}


def test_a_config_that_expands_without_bound_is_cut():
    value = []
    for _ in range(2000):
        value = [value, value]
    config = stored({"graph": value, "steps": 5})
    assert config["steps"] == 5
    assert "the config is too large" in str(config["graph"])


_LEAVES = st.none() | st.floats() | st.integers() | st.text() | st.binary() | st.dates()
_TREES = st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_LEAVES, inner))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(_TREES)
def test_any_tree_becomes_strict_json_without_the_secret(tree):
    config = {"tree": tree, "hub": [{"api_key": [SECRET, tree]}]}
    assert SECRET not in json.dumps(stored(config))
