"""The cache folder, as real processes and real permissions see it."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import flowexec as fx
from flowexec.core.system import cache
from support.processes import run_python, run_unprivileged

IMPORT = "from flowexec.core.system import cache\n"


def entries(folder):
    return [x for x in (folder / "entries").iterdir() if x.name != "written"]


def test_what_one_process_stores_another_loads(cache_folder):
    assert cache.load("key") is None
    assert not cache_folder.exists()
    run_python(IMPORT + "cache.store('key', b'one'); cache.store('\\udc80/..', b'')")
    assert [cache.load(x) for x in ("key", "\udc80/..", "other")] == [b"one", b"", None]
    cache.store("key", b"two")
    assert cache.load("key") == b"two"


def test_a_damaged_entry_is_ignored_and_can_be_replaced(cache_folder):
    cache.store("key", b"content")
    (path,) = entries(cache_folder)
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([x ^ 1]) + whole[i + 1 :] for i, x in enumerate(whole)]
    for damaged in [*flipped, *(whole[:i] for i in range(len(whole))), whole + b"\0"]:
        path.write_bytes(damaged)
        assert cache.load("key") is None
    cache.store("key", b"content")
    assert cache.load("key") == b"content"


def test_an_entry_under_the_name_of_another_is_ignored(cache_folder):
    cache.store("a", b"1")
    cache.store("b", b"2")
    shutil.copyfile(*entries(cache_folder))
    assert [cache.load("a"), cache.load("b")] in ([b"1", None], [None, b"2"])


def test_racing_processes_see_only_whole_entries(cache_folder):
    program = f"""{IMPORT}
import sys
own = sys.argv[1].encode() * 100_000
print(flush=True)
sys.stdin.read()
for _ in range(100):
    cache.store("key", own)
    found = cache.load("key")
    assert found == found[:1] * 100_000
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", program, x], **pipes) for x in "abc"]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
        racer.stdout.close()
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert len(entries(cache_folder)) == 1


def test_the_least_recently_used_entries_go_when_it_is_full(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 64 * 4096)
    cache.store("favourite", b"kept")
    (foreign := cache_folder / "entries" / "notes.txt").write_text("not ours")
    for index in range(200):
        # The clock of a file system is too coarse to order these by itself.
        for path in entries(cache_folder):
            os.utime(path, (age := path.stat().st_mtime - 1, age))
        assert cache.load("favourite") == b"kept"
        cache.store(str(index), b"x" * 5000)
        assert 2 * (len(entries(cache_folder)) - 2) + 1 <= 64
    kept = [index for index in range(200) if cache.load(str(index))]
    assert kept == list(range(kept[0], 200))
    assert len(kept) > 25
    assert foreign.exists()


def test_few_stores_list_the_folder(cache_folder):
    program = """
import sys
listings = []
sys.addaudithook(lambda event, args: event == "os.listdir" and listings.append(str(args[0])))
cache.MAX_BYTES = 1600 * 4096
for index in range(2000):
    cache.store(str(index), b"x")
print(sum(x.endswith("entries") for x in listings))
"""
    assert 1 <= int(run_python(IMPORT + program)) <= 20
    assert 1400 <= len(entries(cache_folder)) <= 1600


def test_an_entry_that_would_crowd_out_the_rest_is_not_kept(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRY_BYTES", 10)
    cache.store("key", b"x" * 11)
    assert cache.load("key") is None


def test_a_read_only_folder_is_read_and_left_alone(cache_folder):
    cache.store("old", b"1")
    for path in [*cache_folder.rglob("*"), cache_folder]:
        path.chmod(0o500)
    program = "cache.store('new', b'2'); print(cache.load('old'), cache.load('new'))"
    assert run_unprivileged(IMPORT + program) == "b'1' None"


@pytest.mark.parametrize("place", ["file", "file/below", "loop"])
def test_a_folder_that_cannot_be_made_only_costs_time(tmp_path, monkeypatch, place):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setenv("FLOWEXEC_CACHE_DIR", str(tmp_path / place))
    cache.store("key", b"1")
    assert cache.load("key") is None


@pytest.mark.parametrize("access", [stat.S_IWGRP, stat.S_IWOTH])
@pytest.mark.parametrize("levels_up", range(4))
def test_nothing_is_loaded_that_other_users_can_write_to(cache_folder, levels_up, access):
    cache.store("key", b"1")
    (entry,) = entries(cache_folder)
    path = [entry, *entry.parents][levels_up]
    mode = path.stat().st_mode
    path.chmod(mode | access)
    assert cache.load("key") is None
    path.chmod(mode | access | stat.S_ISVTX)
    assert cache.load("key") == (b"1" if levels_up > 1 else None)


@pytest.mark.parametrize("levels_up", range(4))
def test_nothing_is_loaded_that_another_user_owns(cache_folder, levels_up, monkeypatch):
    cache.store("key", b"1")
    (entry,) = entries(cache_folder)
    if (user := os.geteuid()) == 0:
        os.chown([entry, *entry.parents][levels_up], 12345, -1)
    else:  # Only root can give a file away.
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    assert cache.load("key") is None


def test_links_are_judged_by_where_they_lead(cache_folder, tmp_path):
    (target := tmp_path / "shared" / "cache").mkdir(0o700, parents=True)
    target.parent.chmod(0o700)
    cache_folder.symlink_to(target)
    cache.store("key", b"1")
    assert cache.load("key") == b"1"
    target.parent.chmod(0o777)
    assert cache.load("key") is None
    target.parent.chmod(0o700)
    (entry,) = entries(cache_folder)
    entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    assert cache.load("key") is None


def test_nothing_is_written_to_a_shared_folder(cache_folder):
    cache_folder.mkdir()
    cache_folder.chmod(0o777)
    cache.store("key", b"1")
    assert not list(cache_folder.iterdir())


def test_what_it_creates_is_private_whatever_the_umask(cache_folder, monkeypatch):
    monkeypatch.setenv("FLOWEXEC_CACHE_DIR", str(cache_folder / "a" / "b"))
    run_python(IMPORT + "import os; os.umask(0); cache.store('key', b'1')")
    assert cache.load("key") == b"1"
    assert {x.stat().st_mode & 0o077 for x in [cache_folder, *cache_folder.rglob("*")]} == {0}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_it_is_in_the_users_cache_folder_unless_it_is_moved(tmp_path, monkeypatch):
    monkeypatch.delenv("FLOWEXEC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.store("key", b"1")
    assert len(entries(tmp_path / "flowexec")) == 1


def test_a_user_with_no_home_does_without_it(tmp_path, monkeypatch):
    for name in "FLOWEXEC_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # as for a container's arbitrary user
    monkeypatch.chdir(tmp_path)
    cache.store("key", b"1")
    assert cache.load("key") is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", ["np.__version__ += '1'", "import sys; sys.version += '1'"])
def test_another_python_or_numpy_has_its_own_entries(cache_folder, change):
    cache.store("key", b"1")
    assert run_python(f"{IMPORT}{change}\nprint(cache.load('key'))") == "None"


@pytest.fixture
def site(tmp_path):
    """A folder with a copy of flowexec, which a process that starts there imports."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(fx.__file__).parent, tmp_path / "site" / "flowexec", ignore=ignored)
    return tmp_path / "site"


def test_an_edit_to_flowexec_of_the_same_size_and_time_is_noticed(cache_folder, site):
    cache.store("key", b"1")
    assert run_python(IMPORT + "print(cache.load('key'))", cwd=site) == "b'1'"
    path = site / "flowexec" / "formats" / "onnx" / "rules" / "products.py"
    before = path.stat()
    path.write_text(path.read_text().swapcase())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run_python(IMPORT + "print(cache.load('key'))", cwd=site) == "None"


@pytest.mark.parametrize("earlier", ["", "cache.load('key')"])
def test_a_process_that_is_upgraded_as_it_runs_stores_nothing(cache_folder, site, earlier):
    program = f"""{IMPORT}{earlier}
with open("flowexec/core/types/templates.py", "a") as file:
    file.write("# A later release.")
import flowexec.session
cache.store("key", b"1")
"""
    run_python(program, cwd=site)
    assert not cache_folder.exists()
