"""What is a secret, and what only looks like one."""

import shlex

import pytest

from runner.runtime.redaction import SECRET, redact, redact_command, remember, scrub


@pytest.mark.parametrize(
    "name",
    [
        *("token", "HF_TOKEN", "hubToken", "use_auth_token", "accesstoken", "token2", "api_tokens", "X-Api-Key"),
        *("password", "PASSWD", "db_pass", "pwd", "password_prod", "passphrase", "apiKey", "APIKEY", "api.key"),
        *("secret", "client_secret", "secret_key", "aws_secret_access_key", "private_key", "Authorization", "Cookie"),
    ],
)
def test_a_secrets_name_in_any_spelling_at_any_depth(name):
    assert redact({"a": [{"b": {name: "made-up"}}]}) == {"a": [{"b": {name: SECRET}}]}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("postgresql://user:made-up@db.invalid:5432/x", "postgresql://user:<secret>@db.invalid:5432/x"),
        ("redis://:made@up@db.invalid", "redis://:<secret>@db.invalid"),
        ("s3://id:made/up@bucket/x", "s3://id:<secret>@bucket/x"),
        ("https://made-up@git.invalid/x", "https://<secret>@git.invalid/x"),
        ("https://a.invalid/x?v=1&sig=made-up&token=made-up", "https://a.invalid/x?v=1&sig=<secret>&token=<secret>"),
        ("Server=a;Password=made-up;Port=1", "Server=a;Password=<secret>;Port=1"),
        ("Authorization: Basic made-up", "Authorization: <secret>"),
        ('{"api_key": "made up", "n": 1}', '{"api_key": <secret>, "n": 1}'),
        ("hf auth login --token made-up", "hf auth login --token <secret>"),
        ("--export=ALL,HF_TOKEN=made-up", "--export=ALL,HF_TOKEN=<secret>"),
        (["--password", "made-up", "--n", "1"], ["--password", SECRET, "--n", "1"]),
        ([["X-Api-Key", "made-up"]], [["X-Api-Key", SECRET]]),
        ({"name": "HF_TOKEN", "value": "made-up"}, {"name": "HF_TOKEN", "value": SECRET}),
        ({"password": 1234}, {"password": SECRET}),
        ({"token": "${oc.env:A,made-up}"}, {"token": SECRET}),
        ({"auth": {"_target_": "a.b", "_args_": ["made-up"]}}, {"auth": {"_target_": "a.b", "_args_": [SECRET]}}),
    ],
)
def test_a_secret_within_a_value(given, expected):
    assert redact(given) == redact(expected) == expected


def test_settings_that_only_look_like_secrets_are_kept():
    names = "tokenizer tokens max_new_tokens eos_token padToken pad_token_id token_file key label_key author two_pass"
    settings = {
        **dict.fromkeys(names.split(), "value"),
        **{"token": True, "hub_token": None, "api_key": "${KEY}", "odd_token": "<odd>", "other_token": 50256},
        "columns": ["token", "label"],
        "prompt": "Say the next token: {text}",
        "urls": ["http://host:8080/a@b", "hf://datasets/a/b@main", "ssh://git@host/x", "db://user:${PASSWORD}@host"],
    }
    assert redact(settings) == settings


def test_a_command_line_keeps_all_but_its_secrets():
    line = (
        "run a.yaml a.token=X --b.password X --c.apiKey=X 'd={secret: X, n: 1}' e.auth.0=X f=a://u:X@h train.tokens=9"
    )
    assert shlex.split(redact_command(shlex.split(line))) == shlex.split(line.replace("X", SECRET))


def test_a_known_secret_is_taken_out_of_any_message():
    remember(["made-up-known", "db://user:made-up-inside@host"])
    assert scrub("made-up-known and made-up-inside at host") == "<secret> and <secret> at host"
