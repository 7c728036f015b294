"""An edit changes the hash of a reward or an environment. Running it, and editing its comments, do not."""

import importlib
import sys

import pytest

from kit.envs.code_digest import code_digest

HEAD = "import collections, dataclasses, functools, heapq, itertools, types, numpy as np, helpers\n"


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Write a user's two modules, with a value in place of @@, and return their `r`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source, value="'yes'"):
        (tmp_path / "helpers.py").write_text(f"def ok(x): return x == {value}\n")
        (tmp_path / "mine.py").write_text(HEAD + source.replace("@@", value) + "\n")
        importlib.invalidate_caches()
        try:
            return importlib.import_module("mine").r
        finally:
            del sys.modules["mine"], sys.modules["helpers"]

    return write


@pytest.mark.parametrize(
    "source",
    [
        "good = [@@]\ndef r(reply): return reply in good",
        "GOOD = {@@, 'a', 'b'}\ndef r(reply): return reply in GOOD",
        "paid = {@@: 1}\ndef r(reply): return paid.get(reply, 0)",
        "W = np.array([len(@@), 0])\ndef r(reply): return W[0]",
        "GOOD = @@\ndef r(reply): return any(w == GOOD for w in reply.split())",
        "GOOD = @@\ndef r(completions): return [c == GOOD for c in completions]",
        "def ok(x): return x == @@\ndef r(completions): return [ok(c) for c in completions]",
        "GOOD = @@\ndef r(reply, good=GOOD): return reply == good",
        "GOOD = @@\ndef r(reply, *, good=GOOD): return reply == good",
        "ANSWER_TOKEN = @@\ndef r(reply): return reply == ANSWER_TOKEN",
        "@functools.lru_cache\ndef ok(x): return x == @@\ndef r(reply): return ok(reply)",
        "def r(reply): return helpers.ok(reply)",
        "def e(x): return x == @@\ndef d(x): return e(x)\ndef c(x): return d(x)\n"
        "def b(x): return c(x)\nr = lambda x: b(x)",
        "@dataclasses.dataclass\nclass C:\n  good: list\nc = C([@@])\ndef r(reply): return reply in c.good",
        "c = types.SimpleNamespace(good=@@)\ndef r(reply): return reply == c.good",
        "class r:\n  @staticmethod\n  def ok(x): return x == @@",
        "class r:\n  @property\n  def good(self): return @@",
        "good = [@@]\ndef r(reply):\n  scores = []\n  scores.append(reply in good)\n  return scores",
        "r = eval('lambda reply: reply == \"' + @@ + '\"')",
    ],
)
def test_an_edit_changes_it(written, source):
    first, again, edited = (code_digest(written(source, value)) for value in ("'yes'", "'yes'", "'no'"))
    assert first == again != edited


@pytest.mark.parametrize(
    "source",
    [
        "CALLS = 0\ndef r(reply):\n  global CALLS\n  CALLS += 1",
        "def make():\n  n = 0\n  def r(reply):\n    nonlocal n\n    n += 1\n  return r\nr = make()",
        "STATS = {'calls': 0}\ndef r(reply): STATS['calls'] += 1",
        "SEEN = ['start']\ndef note(x): SEEN.append(x)\ndef r(reply): note(reply); return len(SEEN)",
        "BEST = []\ndef r(reply): heapq.heappush(BEST, reply)",
        "COUNTS = collections.Counter(a=1)\ndef r(reply): COUNTS.update([reply])",
        "N = itertools.count()\ndef r(reply): next(N)",
        "def r(reply, calls=[0]): calls[0] += 1",
        "class R:\n  def __init__(self): self.calls = 0\n  def __call__(self, reply): self.calls += 1\nr = R()",
        "class r:\n  made = 0\n  def __init__(self, reply): r.made += 1",
    ],
)
def test_running_it_does_not(written, source):
    reward = written(source)
    before = code_digest(reward)
    reward("yes")
    assert code_digest(reward) == before == code_digest(written(source))


@pytest.mark.parametrize(
    "source",
    [
        "def r(reply):\n  # @@\n  return 1",
        "API_KEY = 'sk-4242-' + @@\ndef r(reply): return API_KEY",
        "HEADERS = {'Authorization': 'Bearer 4242' + @@}\ndef r(reply): return HEADERS",
        "r, other = (lambda reply: 1), @@",
    ],
)
def test_nor_does_a_comment_a_renewed_key_or_the_rest_of_a_lambdas_line(written, source):
    assert code_digest(written(source, "'yes'")) == code_digest(written(source, "'no'"))
