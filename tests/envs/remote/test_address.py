import pytest

from kit import KitError
from kit.envs.remote.address import Address

TOKEN = "hf_not_a_real_token"


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("http://127.0.0.1:8000/", "http://127.0.0.1:8000"),
        ("localhost:8000", "http://localhost:8000"),
        ("localhost/env", "http://localhost/env"),
        ("ws://[::1]:8000/ws", "http://[::1]:8000"),
        ("wss://envs.example/a/ws", "https://envs.example/a"),
        ("envs.example/a", "https://envs.example/a"),
        ("https://ann:pass%20word@envs.example/a?key=12345", "https://envs.example/a"),
        ("Some-One/echo_env.v2", "https://some-one-echo-env-v2.hf.space"),
        ("https://huggingface.co/spaces/one/two/tree/main", "https://one-two.hf.space"),
        ("hf.co/spaces/one/two?logs=build", "https://one-two.hf.space"),
    ],
)
def test_addresses_are_read_as_people_write_them(given, url):
    assert Address.of(given).url == url


@pytest.mark.parametrize(
    "given", ["", None, 8000, "ftp://envs.example", "http://", "two words", "http://ann:secret@envs.example:port"]
)
def test_a_bad_address_is_refused_and_not_repeated(given):
    with pytest.raises(KitError, match="no server's address") as refusal:
        Address.of(given)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("one/two", True),
        ("https://one-two.hf.space", True),
        ("http://one-two.hf.space", False),
        ("https://one-two.hf.space.example", False),
        ("https://one-two.hf.space@envs.example", False),
        ("https://envs.example/huggingface.co/spaces/one/two", False),
        ("http://127.0.0.1:8000", False),
    ],
)
def test_the_hub_token_is_for_spaces_alone(given, sent, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    address = Address.of(given)
    assert (TOKEN in str(address.headers)) == sent
    assert TOKEN not in repr(address)


def test_what_a_server_echoes_is_quoted_without_the_credentials():
    address = Address.of("https://ann:pass%20word@envs.example?key=12345&v=2")
    assert address.quote("bad key 12345\nfor pass word, v2") == "bad key <hidden> for <hidden>, v2"
