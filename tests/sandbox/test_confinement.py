"""What a command can see and change, in the real sandbox."""

import os
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest
from support.needs import require
from support.real_tools import git, use

import treadle
from treadle import ConfigError
from treadle.tools import Shell


def sh(workspace, command, **options):
    return use(Shell(workspace, **options), "shell", command=command)


def python(code):
    return f"python3 -c {shlex.quote(code)}"


def test_ordinary_work_succeeds(workspace):
    git(workspace, "init")
    (workspace / "test_sum.py").write_text(
        "import multiprocessing, unittest\n"
        "class Sum(unittest.TestCase):\n"
        "    def test_sum(self):\n"
        "        with multiprocessing.Pool(2) as pool: self.assertEqual(pool.map(abs, [-1, -2]), [1, 2])\n"
    )
    done = sh(
        workspace, "git status --short && python3 -m unittest && diff <(echo a) <(awk 'BEGIN{print \"a\"}')"
    )
    assert done.outcome == "ok", done.result
    assert "?? notes.txt" in done.result
    assert "Ran 1 test" in done.result


def test_node_starts_under_the_default_memory_limit(workspace):
    node = Path(require(shutil.which("node"), "needs Node.js")).resolve()
    read = [] if node.is_relative_to("/usr") else [node.parent.parent]
    assert sh(workspace, "node -p 6*7", read=read).result == "42\n"


def test_a_python_in_a_read_folder_is_on_the_path(workspace):
    source = Path(treadle.__file__).parents[1]  # Python warns if an editable install's folder is hidden.
    read = [sys.prefix, sys.base_prefix, source]
    done = sh(workspace, "python3 -c 'import msgspec, sys; print(sys.prefix)'", read=read)
    assert done.result == f"{os.path.realpath(sys.prefix)}\n"


def test_a_read_folder_is_readable_by_the_name_it_was_given_and_never_writable(workspace, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text("data")
    (tmp_path / "data/.env").write_text("KEY=secret")
    (tmp_path / "alias").symlink_to("data")
    (workspace / "vendor").mkdir()
    command = f"cat {tmp_path}/alias/a {tmp_path}/alias/.env; touch {tmp_path}/data/b vendor/b"
    done = sh(workspace, command, write=True, read=[tmp_path / "alias", workspace / "vendor"])
    assert done.result.startswith("Exit status 1.\ndatatouch:")
    assert not list(tmp_path.rglob("b"))


def test_nothing_outside_can_be_read(workspace, tmp_path):
    (workspace / "link").symlink_to(tmp_path / "outside.txt")
    done = sh(
        workspace, f"cat notes.txt ../outside.txt link {tmp_path}/outside.txt /proc/1/root{tmp_path}/*.txt"
    )
    assert "hello" in done.result
    assert "private" not in done.result


def test_there_is_no_home_and_little_of_etc(workspace):
    listing = sh(workspace, "ls -A ~ /etc; ls /").result.split()
    assert "passwd" in listing
    assert not {"shadow", "ssh", ".bashrc", "var", "run"} & set(listing)


def test_nothing_outside_can_be_written(workspace, tmp_path):
    (workspace / "link").symlink_to(tmp_path / "outside.txt")
    sh(workspace, "echo x > ../outside.txt; echo x > link; echo x > ../new; echo x > inside", write=True)
    assert (workspace / "inside").read_text() == "x\n"
    assert (tmp_path / "outside.txt").read_text() == "private"
    assert not (tmp_path / "new").exists()


def test_the_workspace_is_read_only_by_default(workspace):
    done = sh(workspace, "echo x > new; rm notes.txt")
    assert done.outcome == "error"
    assert os.listdir(workspace) == ["notes.txt"]


def test_only_the_temporary_folders_are_writable_and_they_are_private(workspace):
    shell = Shell(workspace)
    command = "for folder in / /dev /etc /usr /proc /tmp /dev/shm; do test -w $folder && echo $folder; done"
    assert use(shell, "shell", command=command).result.split() == ["/tmp", "/dev/shm"]
    assert use(shell, "shell", command="echo a > $TMPDIR/kept; cat /tmp/kept").result == "a\n"
    assert use(shell, "shell", command="cat /tmp/kept").outcome == "error"


@pytest.mark.parametrize("network", [False, True])
def test_the_network_is_reached_only_when_allowed(workspace, network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()})"
        assert sh(workspace, python(code), network=network).outcome == ("ok" if network else "error")


def test_a_socket_or_fifo_in_the_workspace_leads_nowhere(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    os.mkfifo("fifo")
    with (
        socket.socket(socket.AF_UNIX) as listener,
        open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)) as fifo,
    ):
        listener.bind("socket")
        listener.listen()
        connect = python("import socket; socket.socket(socket.AF_UNIX).connect('socket')")
        done = sh(workspace, f"cat notes.txt; echo x > fifo; {connect}")
        assert (done.outcome, "hello" in done.result, fifo.read()) == ("error", True, "")


def test_our_environment_is_nowhere_to_be_seen(workspace, monkeypatch):
    monkeypatch.setenv("TEST_API_KEY", "hunter2")
    done = sh(workspace, "env; cat /proc/*/environ /proc/*/cmdline | tr '\\0' ' '")
    assert "PATH=" in done.result
    assert "hunter2" not in done.result


def test_a_command_inherits_no_descriptor_and_no_privilege(workspace):
    git(workspace, "init")
    (workspace / ".env").touch()
    assert sh(workspace, "ls /proc/1/fd/ && true", write=True).result.split() == ["0", "1", "2"]
    assert "CapEff:\t0000000000000000" in sh(workspace, "cat /proc/self/status").result
    assert "unshare failed" in sh(workspace, "unshare --user true").result
    assert "not implemented" in sh(workspace, python("import os; os.memfd_create('x')")).result


@pytest.mark.parametrize("write", [False, True])
def test_env_files_are_hidden_at_any_depth_and_under_any_name(workspace, write):
    (workspace / "a/b").mkdir(parents=True)
    for name in (".env", "a/b/.env.local", "a/prod.env", "a/.ENV", "target.txt"):
        (workspace / name).write_text("KEY=secret\n")
    (workspace / "a/.env.linked").symlink_to("../target.txt")
    (workspace / "soft").symlink_to(".env")
    (workspace / "hard").hardlink_to(workspace / ".env")
    (workspace / ".env.example").write_text("KEY=fill-in\n")
    done = sh(workspace, "grep -R KEY .; cp .env /tmp/c; cat /tmp/c", write=write)
    assert done.result == "./.env.example:KEY=fill-in\n"


def test_a_virtual_environment_named_env_is_not_hidden(workspace):
    (workspace / ".env").mkdir()
    (workspace / ".env/pyvenv.cfg").write_text("home")
    assert sh(workspace, "cat .env/pyvenv.cfg").result == "home"


def test_an_env_file_cannot_be_brought_out_by_an_earlier_command(workspace):
    (workspace / "app").mkdir()
    for name in ("app/.env", "target.txt"):
        (workspace / name).write_text("KEY=secret\n")
    (workspace / ".env").symlink_to("target.txt")
    shell = Shell(workspace, write=True)
    use(shell, "shell", command="mv app/.env a; ln app/.env b; mv app c; echo > app/.env; rm .env; touch ran")
    assert (workspace / "ran").exists()
    assert "secret" not in use(shell, "shell", command="grep -R KEY .").result
    assert (workspace / "app/.env").read_text() == (workspace / ".env").read_text() == "KEY=secret\n"


def test_an_env_file_in_a_folder_that_cannot_be_listed_is_hidden_too(workspace):
    (workspace / "app").mkdir()
    (workspace / "app/.env").write_text("KEY=secret")
    (workspace / "app").chmod(0o100)
    done = sh(workspace, "chmod 700 app; cat notes.txt app/.env", write=True)
    (workspace / "app").chmod(0o700)
    assert ("hello" in done.result, "secret" in done.result) == (True, False)


def test_an_env_file_that_appears_later_is_hidden_too(workspace):
    shell = Shell(workspace)
    time.sleep(2.1)  # until the folder's listing is old enough to be reused
    assert use(shell, "shell", command="cat notes.txt").outcome == "ok"
    before = workspace.stat()
    (workspace / ".env").write_text("KEY=secret")
    os.utime(workspace, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert use(shell, "shell", command="cat .env").result == "(no output)"


def test_git_data_cannot_be_changed_wherever_it_is_kept(workspace):
    for name in ("sub/nested", "split", "linked", "stores"):
        (workspace / name).mkdir(parents=True)
    git(workspace, "init")
    git(workspace / "sub/nested", "init")
    git(workspace / "split", "init", "--separate-git-dir", workspace / "stores/one")
    git(workspace, "init", "--bare", "stores/two")
    (workspace / "linked/.git").symlink_to("../stores/two")
    (workspace / "hook.sh").write_text("exit 0")
    (workspace / ".git/hooks/pre-commit").symlink_to("../../hook.sh")
    (workspace / "alias").symlink_to(".git")
    repositories = [".git", "alias", "sub/nested/.git", "stores/one", "linked/.git"]
    guarded = [workspace / name for name in ("split/.git", "hook.sh", *(f"{r}/config" for r in repositories))]
    before = [path.read_text() for path in guarded]

    command = f"""
        for file in {shlex.join(map(str, guarded))}; do echo evil >> $file; rm -f $file; done
        for each in {shlex.join(repositories)}; do echo evil > $each/hooks/post-commit; done
        mv .git g; mv sub s; mv stores t; rm linked/.git; mkdir linked/.git; echo fine > sub/new
    """
    sh(workspace, command, write=True)
    assert [path.read_text() for path in guarded] == before
    assert not list(workspace.rglob("post-commit"))
    assert (workspace / "sub/new").read_text() == "fine\n"


def test_a_git_that_points_outside_shows_nothing_there(workspace, tmp_path):
    (workspace / "a").mkdir()
    (workspace / ".git").symlink_to(tmp_path)
    (workspace / "a/.git").write_text(f"gitdir: {tmp_path}")
    (workspace / ".env").symlink_to(tmp_path / "outside.txt")
    done = sh(workspace, "cat notes.txt .git/outside.txt ../outside.txt .env", write=True)
    assert "hello" in done.result
    assert "private" not in done.result


@pytest.mark.parametrize(
    "code",
    [
        "os.chmod('notes.txt', {mode})",
        "os.fchmod(os.open('notes.txt', os.O_RDONLY), {mode})",
        "os.chmod('notes.txt', {mode}, dir_fd=os.open('.', os.O_RDONLY))",
        "os.open('new', os.O_CREAT, {mode})",
        "os.open('/tmp', os.O_TMPFILE | os.O_WRONLY, {mode})",
        "os.mknod('new', {mode})",
        "assert ctypes.CDLL(None).creat(b'new', {mode}) > 0",
    ],
)
def test_a_command_cannot_make_a_file_that_runs_with_our_rights(workspace, code):
    def attempt(mode):
        return sh(workspace, python(f"import ctypes, os; {code.format(mode=mode)}"), write=True).outcome

    assert attempt(0o4755) == "error"
    assert os.getegid() != 0 or attempt(0o2755) == "error"
    assert not any(path.stat().st_mode & 0o6000 for path in workspace.iterdir())
    assert attempt(0o755) == "ok"


def test_naming_a_folder_in_read_guards_the_files_that_it_shares_with_a_cache(workspace, tmp_path):
    (workspace / "packages").mkdir()
    (workspace / "packages/a").hardlink_to(tmp_path / "outside.txt")
    command = "echo x > packages/a; ln packages/a b && echo x > b; touch ran"
    sh(workspace, command, write=True, read=[workspace / "packages"])
    assert (workspace / "ran").exists()
    assert (tmp_path / "outside.txt").read_text() == "private"


def test_git_works_in_a_worktree_whose_repository_is_named_in_read(workspace, tmp_path):
    git(workspace, "init")
    git(workspace, "commit", "--allow-empty", "-m", "First")
    git(workspace, "worktree", "add", tmp_path / "branch")
    assert sh(tmp_path / "branch", "git status -sb", read=[workspace / ".git"]).result == "## branch\n"


def test_the_systems_own_files_are_there_and_cannot_be_changed(workspace):
    done = sh(workspace, "exec 2>/dev/null; echo x >> /etc/passwd; cat /etc/passwd", write=True)
    assert done.result == Path("/etc/passwd").read_text()


def test_too_many_things_to_guard_is_a_refusal(workspace):
    for number in range(801):
        (workspace / f"{number}.env").touch()
    done = sh(workspace, "touch ran", write=True)
    assert (done.outcome, "smaller folder" in done.result) == ("error", True)
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "no bwrap on the PATH"),
        ("echo 'bwrap: No permissions to create new namespace' >&2; exit 1", "No permissions to create"),
        ('while [ "$1" != -- ]; do shift; done; shift; exec "$@"', "can read outside its workspace"),
    ],
    ids=["missing", "broken", "not confining"],
)
def test_shell_refuses_and_names_the_fix_where_confinement_does_not_hold(
    workspace, tmp_path, monkeypatch, script, cause
):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=f"{cause}.*apt install bubblewrap"):
        Shell(workspace)
