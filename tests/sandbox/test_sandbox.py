"""Each abuse here is bounded by itself, so that a guard that fails costs a red test and nothing more."""

import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kit import EnvUnavailable, KitError
from kit.sandbox import Sandbox, link
from kit.sandbox.box import _warn_once

ALL = link.GUARDS
# What a system with nothing but Python to offer is left with.
PORTABLE = ("audit hook",)
# As under gVisor, and as any user: nothing here depends on being root.
NO_KERNEL_WALLS = tuple(guard for guard in ALL if guard not in ("namespaces", "nobody", "Landlock"))
LOOP = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"
FORKS = """
import os, time
for _ in range(8):
    if os.fork() == 0:
        time.sleep(20)
        os._exit(0)
"""


@pytest.fixture
def only(monkeypatch):
    """Use these guards alone, so that no other can stand in for one that fails."""

    def use(*guards):
        monkeypatch.setattr(link, "GUARDS", guards)
        if guards and guards[-1] not in link.worker_for(()).guards:
            pytest.skip(f"this system does not allow {guards[-1]}")

    return use


@pytest.fixture(params=[ALL, NO_KERNEL_WALLS, PORTABLE], ids=["all guards", "no namespaces or Landlock", "portable"])
def anywhere(request, only):
    only(*request.param)


def run(code, files=None, **limits):
    with Sandbox(files, **limits) as box:
        return box.run(code)


def gone(process):
    for _ in range(200):
        try:
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_variables_and_files_last_within_a_box_and_no_further(anywhere):
    with Sandbox({"pkg/a.py": "X = 6", "statistics.py": "Y = 7"}) as box, Sandbox() as other:
        assert box.run("from pkg.a import X\nfrom statistics import Y\n_ = open('note', 'w').write('é')").output == ""
        assert not box.run("1 / 0").ok
        assert box.run("print(X * Y, end=' ')\nopen('note').read()").output == "42 'é'\n"
        assert "NameError" in other.run("X").output
        assert "FileNotFoundError" in other.run("open('note')").output


def test_a_traceback_shows_the_codes_own_frames_and_is_the_same_in_every_box(anywhere):
    results = {run("print('before')\nimport a\na.f()", {"a.py": "def f():\n    return [][1]"}) for _ in range(2)}
    (result,) = results
    assert not result.ok
    assert result.output.splitlines() == [
        "before",
        "Traceback (most recent call last):",
        '  File "<call 1>", line 3, in <module>',
        "    a.f()",
        '  File "a.py", line 2, in f',
        "    return [][1]",
        "IndexError: list index out of range",
    ]


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (LOOP, "time limit of 0.5 s"),
        ("import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(30)", "time limit"),
        ("import time\nhog = [b'x' * 2**20 for _ in range(96)]\ntime.sleep(5)", "memory limit of 32 MB"),
        ("for _ in range(300): print('x' * 10000)", "printed too much"),
        (FORKS, "starts no processes"),
        ("import subprocess; subprocess.run(['true'])", "starts no processes"),
        ("import sys; sys.exit(0)", "SystemExit: 0"),
        ("exit()", "SystemExit"),
        ("import os; os._exit(0)", "exit status 0"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("def f(): f()\nf()", "RecursionError"),
        ("input()", "EOFError"),
        ("print(", "SyntaxError"),
        ("\0", "null bytes"),
        ("raise ValueError('\\ud800' + 'x' * 10**6)", "ValueError"),
        ("import os; os.write(3, b'{\"error\": 1}\\n')", "stopped"),
    ],
)
def test_whatever_the_code_does_comes_back_as_text_and_the_box_goes_on(anywhere, code, said):
    with Sandbox({"a.py": "X = 1"}, seconds=0.5 if "time limit" in said else 20, memory_mb=32) as box:
        result = box.run(f"print('started')\n{code}")
        assert not result.ok
        assert said in result.output
        assert len(result.output.encode()) < 1100
        assert result.output.startswith("started") or said in ("SyntaxError", "null bytes")
        assert box.run("import a; a.X").output == "1\n"


def test_long_output_is_cut_and_the_call_still_succeeds():
    result = run("print('é' * 100_000)", output_chars=10)
    assert result.ok
    assert result.output == "é" * 10 + "\n[Output cut at 10 characters.]\n"
    assert run(f"len({'x' * 2_000_000!r})").output == "2000000\n"


def test_nothing_of_the_trainer_is_inside(only, monkeypatch):
    monkeypatch.setenv("KIT_TEST_SECRET", "hunter2")
    only("memory rlimit", "audit hook")  # No other test uses this pair, so its worker starts now.
    with Sandbox(output_chars=10**5) as box:
        assert "hunter2" not in box.run("import os, sys; os.environ").output
        assert "KIT_TEST_SECRET" not in psutil.Process(box._link.pid).environ()
        assert box.run("{'torch', 'kit', 'pytest'} & set(sys.modules)").output == "set()\n"


@pytest.mark.parametrize("guard", ["namespaces", "seccomp", "audit hook"])
def test_no_network(only, guard):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.socket().connect({server.getsockname()})"
        only()
        assert run(code).ok
        only(guard)
        assert "Error" in run(code).output
        assert Sandbox.protections()["network"].startswith("only Python's" if guard == "audit hook" else "none")


@pytest.mark.parametrize("guard", ["namespaces", "Landlock", "path filter", "audit hook"])
def test_no_files_outside_its_folder(only, guard, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("kept")
    read = f"open({str(secret)!r}).read()"
    only()
    assert run(read).output == "'kept'\n"
    only(guard)
    for code in (read, f"open({str(secret)!r}, 'w')", f"import os; os.remove({str(secret)!r})"):
        assert not run(code).ok
    assert not run(f"import os; os.symlink({str(secret)!r}, 'link'); open('link')").ok
    assert secret.read_text() == "kept"
    assert run("import tempfile, zlib\nwith tempfile.TemporaryDirectory() as d: open(d + '/a', 'w').close()").ok


@pytest.mark.parametrize("guard", ["namespaces", "Landlock", "path filter", "audit hook"])
def test_libraries_are_read_only_and_the_kit_among_them_is_hidden(only, guard, tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    (copy := packages / "kit" / "sandbox").mkdir(parents=True)
    for source in Path(link.__file__).parent.glob("*.*"):
        (copy / source.name).write_bytes(source.read_bytes())
    (packages / "kit" / "answers.py").write_text("X = 1")
    (packages / "library.py").write_text("X = 2")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setattr(link, "__file__", str(copy / "link.py"))
    monkeypatch.setattr(link, "_workers", {})
    only(guard)
    try:
        assert run("import library; library.X").output == "2\n"
        assert not run(f"open('{packages}/library.py', 'w')").ok
        assert not run(f"open('{packages}/kit/answers.py')").ok
    finally:
        link._stop_workers()


@pytest.mark.parametrize("guards", [ALL, NO_KERNEL_WALLS], ids=["all guards", "no namespaces or Landlock"])
def test_compiled_libraries_keep_to_the_folder_and_work_in_it(only, guards, tmp_path):
    only(*guards)
    if Sandbox.protections()["files"].startswith("only Python's"):
        pytest.skip("this system has no seccomp")
    tmp_path.chmod(0o777)
    (mine := tmp_path / "data.csv").write_text("a\nkept\n")
    with Sandbox(memory_mb=4096) as box:
        assert box.run("import pyarrow as a, pyarrow.fs, sqlite3\nfs = a.fs.LocalFileSystem()").ok
        for code in [
            "a.OSFile('{folder}/data.csv', 'w').write(b'new')",
            "a.OSFile('{folder}/data.csv').read()",
            "sqlite3.connect(':memory:').executescript(\"attach '{folder}/new.db' as d; create table d.t(x)\")",
            "fs.move('{folder}/data.csv', 'moved'); fs.move('moved', '{folder}/data.csv')",
            "fs.delete_file('{folder}/data.csv')",
        ]:
            assert box.run(code.format(folder=".")).ok, code
            assert not box.run(code.format(folder=tmp_path)).ok, code
        box.run(f"fs.create_dir('{tmp_path}/made')")
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "a\nkept\n")


@pytest.mark.parametrize("guards", [ALL, NO_KERNEL_WALLS], ids=["all guards", "no namespaces or Landlock"])
@pytest.mark.parametrize("file", ["open(f'f{n}', 'wb')", "tempfile.TemporaryFile()"])
def test_the_disk_is_capped_across_calls(only, guards, file):
    only(*guards)
    with Sandbox() as box:
        box.run("import tempfile; files = []")
        write = f"n = len(files); files.append({file}); _ = files[-1].write(bytes(40 * 2**20))"
        assert box.run(write).ok
        output = box.run(write).output
        assert "disk limit of 64 MB" in output or "No space left" in output


def test_the_kernel_refuses_processes_threads_and_signals(only):
    only("seccomp")
    assert "PermissionError" in run(FORKS).output
    assert "can't start new thread" in run("import threading; threading.Thread().start()").output
    with Sandbox() as other:
        other.run("")
        assert "PermissionError" in run(f"import os; os.kill({other._link.pid}, 0)").output


def test_a_limit_that_does_not_bind_root_is_not_claimed(monkeypatch):
    monkeypatch.setattr(link, "GUARDS", ("process rlimit",))
    claimed = "rlimit" in Sandbox.protections()["processes"]
    assert claimed == (not run(FORKS).ok)


def test_weak_protection_is_said_once(only, capsys):
    only(*PORTABLE)
    _warn_once.cache_clear()
    run("")
    run("")
    assert capsys.readouterr().err.count("cannot wall in the sandbox's processes or network or files") == 1


def test_closing_ends_the_whole_tree_and_removes_the_folder(only):
    only()
    with Sandbox() as box:
        assert box.run(FORKS).ok
        leader, folder = psutil.Process(box._link.pid), Path(box._link.folder)
        tree = [leader, *leader.children()]
        assert len(tree) == 9
        assert folder.is_dir()
    assert all(map(gone, tree))
    assert not folder.exists()


def test_a_killed_trainer_leaves_nothing_running():
    script = f"from kit.sandbox import Sandbox\nbox = Sandbox()\nbox.run('')\nprint(flush=True)\nbox.run({LOOP!r})"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        tree = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert len(tree) == 2
    assert all(map(gone, tree))


def test_a_dead_worker_is_an_outage_and_is_replaced():
    with Sandbox() as box:
        box.run("x = 1")
        process = psutil.Process(box._link.pid)
        worker = link.worker_for(()).process
        os.kill(worker.pid, signal.SIGTERM)
        worker.wait()
        assert gone(process)
        with pytest.raises(EnvUnavailable, match="sandbox is broken"):
            box.run("x")
    assert run("1 + 1").output == "2\n"


def test_boxes_in_threads_never_mix():
    def episode(number):
        with Sandbox() as box:
            box.run(f"x = {number}")
            return [int(box.run("x += 1; x").output) for _ in range(3)]

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(episode, range(64))) == [[n + 1, n + 2, n + 3] for n in range(64)]


def test_a_call_takes_under_50_ms_even_with_a_new_box_and_sympy():
    def timed():
        start = time.perf_counter()
        assert run("import sympy; sympy.sqrt(8)", preload=["sympy"]).output == "2*sqrt(2)\n"
        return time.perf_counter() - start

    # The quickest few say what it costs; the rest say how busy the machine is.
    assert statistics.median(sorted(timed() for _ in range(30))[:5]) < 0.05 * max(1, os.getloadavg()[0])


@pytest.mark.parametrize(
    "arguments",
    [
        {"files": {"../a.py": ""}},
        {"files": {"/a.py": ""}},
        {"files": {"a": "", "a/b": ""}},
        {"files": {"a.py": b""}},
        {"seconds": 0},
        {"memory_mb": "1G"},
        {"preload": ["no_such_module"]},
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(KitError, match="sandbox"):
        Sandbox(**arguments).run("")
