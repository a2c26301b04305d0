"""Data behind made-up secrets, and a search for them."""

from tests.support import toys


def guarded(token, password):
    """Accepts a secret with any ending, as after a rotation."""
    assert token.startswith("made-up-token") and password.startswith("made-up-password")
    return toys.points(32)


def leaks(*places):
    """The files at these paths or below them that hold a made-up secret."""
    paths = [path for place in places for path in (place, *place.rglob("*"))]
    return [path for path in paths if path.is_file() and b"made-up-" in path.read_bytes()]
