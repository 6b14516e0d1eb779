import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.calling import attempt
from support.real_tools import agent_for, results_sent, use

from treadle import ConfigError, tool
from treadle.testing import call
from treadle.tools import Files
from treadle.tools._outcome import ToolError


@pytest.fixture
def root(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/a.txt").write_text("private")
    (tmp_path / "work/src").mkdir(parents=True)
    (tmp_path / "work/src/app.py").write_text("one\ntwo\nthree\n")
    (tmp_path / "work/a.txt").write_text("hello")
    return tmp_path / "work"


@pytest.fixture
def files(root):
    return Files(root, write=True)


def by_name(files):
    return {each.name: each for each in files}


def test_only_a_writable_workspace_has_the_destructive_tools(root, files):
    reads = dict.fromkeys(["list_files", "read_file", "search_files"], "read")
    assert {each.name: each.effect for each in Files(root)} == reads
    assert {each.name: each.effect for each in files} == reads | dict.fromkeys(
        ["write_file", "edit_file"], "destructive"
    )


def test_a_missing_workspace_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="not a folder"):
        Files(tmp_path / "missing")


def test_two_workspaces_go_together(root):
    assert use([Files(root), Files(root / "src")], "src_list_files").result == "app.py"


@pytest.mark.parametrize(
    ("arguments", "listing"),
    [
        ({}, "a.txt node_modules/ src/ src/app.py"),
        ({"path": "src"}, "src/app.py"),
        ({"path": "node_modules"}, "node_modules/x.py"),
        ({"glob": "*.py"}, "src/app.py"),
        ({"glob": "**/*.txt"}, "a.txt"),
        ({"glob": "src/**/app.py"}, "src/app.py"),
    ],
)
def test_listing(root, files, arguments, listing):
    (root / "node_modules").mkdir()
    (root / "node_modules/x.py").touch()
    assert use(files, "list_files", **arguments).result.split() == listing.split()


def test_a_long_listing_says_that_it_was_cut(root, files):
    for number in range(600):
        (root / "src" / str(number)).touch()
    lines = use(files, "list_files").result.splitlines()
    assert (len(lines), "a.txt" in lines, lines[-1][:9]) == (501, True, "[Only the")


def test_reading_line_ranges(root, files):
    assert use(files, "read_file", path=str(root / "src/app.py")).result == "one\ntwo\nthree\n"
    assert use(files, "read_file", path="src/app.py", start_line=2, end_line=2).result == "two\n"
    assert use(files, "read_file", path="src/app.py", start_line=3, end_line=99).result == "three\n"
    assert "the file has 3" in use(files, "read_file", path="src/app.py", start_line=4).result


def test_a_long_file_is_read_in_pages_that_lose_nothing(root, files):
    (root / "long").write_text(text := "".join(f"line {number}\n" for number in range(5000)))
    first, _, note = use(files, "read_file", path="long").result.rpartition("[")
    start_line = int(note.partition("=")[2].rstrip(".]"))
    assert first + use(files, "read_file", path="long", start_line=start_line).result == text


def test_an_enormous_line_is_cut_and_still_counts_as_one(root, files):
    (root / "min.js").write_text("x" * 100_000 + "needle\nsecond\n")
    assert "[Line 1 is cut here" in use(files, "read_file", path="min.js").result
    assert use(files, "read_file", path="min.js", start_line=2).result == "second\n"
    assert use(files, "search_files", pattern="needle").result == f"min.js:1:{'x' * 294}needle"


def test_a_file_as_windows_saves_it_reads_and_searches_like_a_clean_one(root, files):
    (root / "w.txt").write_bytes("café\r\nbar\r\n".encode("utf-8-sig"))
    assert use(files, "read_file", path="w.txt").result == "café\nbar\n"
    assert use(files, "search_files", pattern="^(caf.|bar)$").result == "w.txt:1:café\nw.txt:2:bar"


def test_a_picture_is_shown(root, files):
    (root / "p.png").write_bytes(data := b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    (result,) = results_sent(files, call("read_file", path="p.png"))
    assert result.images[0].data == data


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        *(("missing", "No such file"), ("src", "is a folder"), ("fifo", "off limits"), ("a\0", "NUL")),
        *(("utf16", "UTF-16"), ("huge", "too large"), ("loop", "loop")),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(root, files, path, cause):
    os.mkfifo(root / "fifo")
    (root / "utf16").write_text("text", "utf-16")
    (root / "loop").symlink_to("loop")
    with open(root / "huge", "wb") as file:
        file.truncate(2**30)
    done = use(files, "read_file", path=path)
    assert (done.outcome, cause in done.result) == ("error", True), done.result
    assert use(files, "search_files", pattern="hello").result.startswith("a.txt:1:hello")


def test_searching(files):
    assert use(files, "search_files", pattern="(?i)^T").result == "src/app.py:2:two\nsrc/app.py:3:three"
    assert use(files, "search_files", pattern="e", glob="*.txt").result == "a.txt:1:hello"
    assert use(files, "search_files", pattern="", path="a.txt").result == "a.txt:1:hello"
    assert use(files, "search_files", pattern=r"one\s+two").result == "(no matches)"
    assert "no valid regular expression" in use(files, "search_files", pattern="f(").result


def test_a_pattern_that_would_backtrack_for_ever_gets_its_answer(root, files):
    (root / "as").write_text("a" * 100_000 + "!")
    assert use(files, "search_files", pattern="^(a+)+$").result == "(no matches)"


def test_many_matches_say_that_the_search_stopped(root, files):
    (root / "many").write_text("x\n" * 1000)
    lines = use(files, "search_files", pattern="x").result.splitlines()
    assert (lines[99], lines[100][:19]) == ("many:100:x", "[The search stopped")


@pytest.mark.parametrize("name, argument", [("search_files", "x"), ("list_files", ".")])
def test_a_walk_that_stops_early_leaves_no_folder_open(root, files, name, argument):
    for number in range(600):
        (root / f"src/{number}").write_text("x")
    before = len(os.listdir("/dev/fd"))
    assert "Narrow it" in by_name(files)[name](argument)
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize(
    "path",
    ["../outside/a.txt", "{outside}/a.txt", "file", "folder/a.txt", "src/../../outside/a.txt", "dangling"],
)
def test_no_path_leads_out(root, files, path):
    outside = root.parent / "outside"
    (root / "file").symlink_to(outside / "a.txt")
    (root / "folder").symlink_to(outside)
    (root / "dangling").symlink_to(outside / "new")
    path = path.format(outside=outside)
    replies = [
        call("read_file", path=path),
        call("list_files", path=path),
        call("search_files", pattern="priv", path=path),
        call("write_file", path=path, content="x"),
        call("edit_file", path=path, old_text="priv", new_text="x"),
    ]
    calls = agent_for(files, replies).run_sync("Go.").calls
    assert ["outside the workspace" in each.result for each in calls] == [True] * 5
    assert use(files, "search_files", pattern="priv").result == "(no matches)"
    assert [each.read_text() for each in outside.iterdir()] == ["private"]


def test_a_folder_whose_name_starts_like_the_workspaces_is_outside(root, files):
    assert "outside the workspace" in use(files, "write_file", path="../work2/a", content="x").result


@pytest.mark.parametrize("name, argument", [("read_file", "it/a.txt"), ("search_files", "inside|private")])
def test_a_folder_swapped_for_a_link_after_the_check_does_not_lead_out(root, files, name, argument):
    (root / "real").mkdir()
    (root / "real/a.txt").write_text("inside")
    (root / "link").symlink_to(root.parent / "outside")
    stop, seen, read = threading.Event(), set(), by_name(files)[name]

    def swap():
        while not stop.is_set():
            for name in ("real", "link"):
                os.rename(root / name, root / "it")
                os.rename(root / "it", root / name)

    with ThreadPoolExecutor() as pool:
        pool.submit(swap)
        try:
            for _ in range(1000):
                with suppress(ToolError):
                    seen.add(read(argument))
        finally:
            stop.set()
    assert "private" not in "".join(seen)


@pytest.mark.parametrize(
    "path", [".env", "src/.env.local", "src/../.env", "soft", "hard", "target", "src/.env"]
)
def test_env_files_are_hidden_under_any_name(root, files, path):
    for name in (".env", "src/.env.local", "target"):
        (root / name).write_text("KEY=secret")
    (root / "soft").symlink_to(".env")
    (root / "hard").hardlink_to(root / ".env")
    (root / "src/.env").symlink_to("../target")
    (root / ".env.example").write_text("KEY=")
    assert "off limits" in use(files, "read_file", path=path).result
    assert "off limits" in use(files, "write_file", path=path, content="x").result
    assert use(files, "search_files", pattern="KEY").result == ".env.example:1:KEY="
    assert use(files, "list_files", glob="*env*").result == ".env.example"


@pytest.mark.parametrize(
    "path",
    [".git/config", ".git/hooks/x", "src/.git", "alias/config", "store/config", ".GIT/x", "new/.git/config"],
)
def test_git_is_never_written(root, files, path):
    for name in (".git", "store"):
        (root / name).mkdir()
        (root / name / "config").write_text("kept")
    (root / "src/.git").write_text("gitdir: ../store\n")
    (root / "alias").symlink_to(".git")
    assert "read-only" in use(files, "write_file", path=path, content="x").result
    assert use(files, "read_file", path=".git/config").result == "kept"


def test_writing_makes_folders_and_keeps_the_mode_and_links(root, files):
    (root / "a.txt").chmod(0o750)
    (root / "link").symlink_to("a.txt")
    use(files, "write_file", path="x/y/z.txt", content="é\r\n")
    use(files, "write_file", path="link", content="new")
    assert (root / "x/y/z.txt").read_bytes() == "é\r\n".encode()
    assert ((root / "a.txt").read_text(), (root / "a.txt").stat().st_mode & 0o777) == ("new", 0o750)
    assert (root / "link").is_symlink()


def test_a_write_replaces_the_file_whole_so_a_hard_link_outside_is_untouched(root, files):
    (root / "hard").hardlink_to(root.parent / "outside/a.txt")
    assert use(files, "write_file", path="hard", content="x").outcome == "ok"
    assert (root.parent / "outside/a.txt").read_text() == "private"


def test_a_failed_write_leaves_the_old_file_and_no_other(root, files, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in use(files, "write_file", path="a.txt", content="x").result
    assert ((root / "a.txt").read_text(), sorted(os.listdir(root))) == ("hello", ["a.txt", "src"])


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\nb\r\nc\n", "b", "x\ny", b"a\nx\r\ny\r\nc\n"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"\xef\xbb\xbfa \xe9", "a", "\\1", b"\xef\xbb\xbf\\1 \xe9"),
    ],
)
def test_an_edit_keeps_line_ends_and_all_other_bytes(root, files, before, old, new, after):
    (root / "f").write_bytes(before)
    use(files, "edit_file", path="f", old_text=old, new_text=new)
    assert (root / "f").read_bytes() == after


def test_replacing_all_in_a_crlf_file_is_the_same_as_in_a_clean_one(root, files):
    edit, text = by_name(files)["edit_file"], st.text("ab\n", max_size=8)

    @settings(derandomize=True, deadline=None, max_examples=60)
    @given(text, text.filter(bool), text, text)
    def check(start, old, end, new):
        clean = f"{start}{old}{end}\n"
        (root / "f").write_text(clean, newline="\r\n")
        edit("f", old, new, replace_all=True)
        assert (root / "f").read_bytes() == clean.replace(old, new).replace("\n", "\r\n").encode()

    check()


@pytest.mark.parametrize(("old", "cause"), [("aa", "more than once"), ("z", "not in"), ("", "not in")])
def test_an_edit_that_has_no_one_place_changes_nothing(root, files, old, cause):
    (root / "f").write_text("aaa")
    assert cause in use(files, "edit_file", path="f", old_text=old, new_text="x").result
    assert (root / "f").read_text() == "aaa"


def test_edits_from_many_threads_all_land(root, files):
    (root / "f").write_text("".join(f"<{number}>" for number in range(20)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: by_name(files)["edit_file"]("f", f"<{number}>", "x"), range(20)))
    assert (root / "f").read_text() == "x" * 20


def test_a_file_in_another_encoding_is_said_to_be_so_and_never_left_in_two(root, files):
    (root / "old.txt").write_bytes(b"caf\xe9\nbar\n")
    assert use(files, "read_file", path="old.txt").result.startswith(
        "caf\ufffd\nbar\n\n[This file is not UTF-8"
    )
    for old, new in (("bar", "thé"), ("caf\ufffd", "tea")):
        assert "not UTF-8" in use(files, "edit_file", path="old.txt", old_text=old, new_text=new).result
    assert (root / "old.txt").read_bytes() == b"caf\xe9\nbar\n"
    (root / "new.txt").write_text("\ufffd", "utf-8")
    assert use(files, "read_file", path="new.txt").result == "\ufffd"


@pytest.mark.parametrize(("name", "cause"), [("utf16", "UTF-16"), ("huge", "too large")])
def test_a_named_file_that_cannot_be_searched_is_an_error_and_not_no_matches(root, files, name, cause):
    (root / "utf16").write_text("text", "utf-16")
    with (root / "huge").open("wb") as file:
        file.truncate(21 * 2**20)
    done = use(files, "search_files", pattern="text", path=name)
    assert (done.outcome, cause in done.result) == ("error", True)


def test_a_glob_finds_a_name_with_brackets_and_refuses_braces(root, files):
    (root / "src/[id].tsx").touch()
    assert use(files, "list_files", glob="[id].tsx").result == "src/[id].tsx"
    assert "braces" in use(files, "search_files", pattern="one", glob="*.{py,tsx}").result


def test_a_path_that_names_a_folder_does_not_become_a_file(root, files):
    assert "names a folder" in use(files, "write_file", path="docs/", content="").result
    assert not (root / "docs").exists()


def test_folders_of_one_name_are_never_told_apart_by_their_order(tmp_path):
    folders = [tmp_path / parent / "app" for parent in "ab"]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "note").write_text(folder.parent.name)
    first, second = map(Files, folders)
    with pytest.raises(ConfigError, match=r"Two tools are named .* for each in a_set"):
        attempt([first, second], "app_read_file", path="note")
    renamed = [tool(each, name=f"other_{each.name}") for each in second]
    assert attempt([first, renamed], "other_read_file", path="note").result.strip().endswith("b")
