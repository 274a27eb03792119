"""Reading, changing and searching files. The image has few programs, as the daemon needs none."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import BUSYBOX, Refused, refused, run
from harness.files import download_tree, joined, local_tree, names, read, upload, upload_tree, write_tree
from harness.values import fields, sha256
from thimble.v1.files_pb2 import (
    CHANGE_KIND_CREATED,
    CHANGE_KIND_DELETED,
    CHANGE_KIND_MODIFIED,
    FILE_KIND_DIRECTORY,
    FILE_KIND_FILE,
    FILE_KIND_OTHER,
    FILE_KIND_SYMLINK,
)

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def tenant(new_tenant):
    return new_tenant(template={"image": BUSYBOX})


def test_files_are_written_described_and_read_by_bytes_or_lines(box):
    text = b"one\ntwo\nthree\nfour"
    written = box.Write(path="new/dir/text", content=text[:8], mode=0o640)
    assert fields(written, "size", "sha256", "created") == {"size": 8, "sha256": sha256(text[:8]), "created": True}
    assert box.Write(path="new/dir/text", content=text[8:12], append=True).size == 12
    assert upload(box, "new/dir/text", text[12:], append=True).size == len(text)
    with refused("FILE_EXISTS"):
        box.Write(path="new/dir/text", create_only=True)

    found = box.Stat(path="new/dir/text", hash=True)
    assert (found.info.kind, found.info.size, found.info.mode) == (FILE_KIND_FILE, len(text), 0o640)
    assert (found.real_path, found.sha256) == ("/workspace/new/dir/text", sha256(text))
    lines = box.Read(path="new/dir/text", line_offset=1, line_limit=2)
    assert (lines.content, lines.total_lines, lines.sha256) == (b"two\nthree\n", 4, sha256(text))
    part = box.Read(path="/workspace/new/dir/text", offset=2, max_bytes=4)
    assert (part.content, part.truncated, part.next_offset) == (b"e\ntw", True, 6)
    assert joined(box.Download(path="new/dir/text", offset=14)) == b"four"
    for reason, path in {"FILE_NOT_FOUND": "missing", "NOT_A_FILE": "new", "NOT_A_DIRECTORY": "new/dir/text/x"}.items():
        with refused(reason):
            box.Read(path=path)


def test_files_are_listed_moved_and_deleted(box):
    upload_tree(box, {"b": b"", ".hidden": b"", "link": "b", "dir/file": b"content"})
    assert [(entry.path, entry.kind) for entry in box.List().entries] == [
        ("/workspace/.hidden", FILE_KIND_FILE),
        ("/workspace/b", FILE_KIND_FILE),
        ("/workspace/dir", FILE_KIND_DIRECTORY),
        ("/workspace/link", FILE_KIND_SYMLINK),
    ]
    page = box.List(start_after="b", max_entries=1)
    assert ([entry.path for entry in page.entries], page.truncated) == (["/workspace/dir"], True)
    assert [box.MakeDirectory(path="made/deep").created for _ in range(2)] == [True, False]

    box.Chmod(path="dir/file", mode=0o700)
    box.Move(source="dir", destination="/tmp/moved/dir")
    assert (read(box, "/tmp/moved/dir/file"), box.Stat(path="/tmp/moved/dir/file").info.mode) == (b"content", 0o700)
    with refused("FILE_EXISTS"):
        box.Move(source="/tmp/moved/dir/file", destination="b")
    box.Move(source="/tmp/moved/dir/file", destination="b", overwrite=True)

    with refused("DIRECTORY_NOT_EMPTY"):
        box.Delete(path="made")
    assert [box.Delete(path="made", recursive=True).deleted, box.Delete(path="link").deleted] == [2, 1]
    assert (names(box), read(box, "b")) == ([".hidden", "b"], b"content")


def test_an_edit_is_literal_and_can_name_the_hash_that_it_expects(box):
    before = box.Write(path="app.py", content=b"a.*b = 1\nx = 1\nx = 1\n", mode=0o755).sha256
    with refused("AMBIGUOUS_MATCH"):
        box.Edit(path="app.py", old_text=b"x = 1", new_text=b"")
    with refused("NO_MATCH"):
        box.Edit(path="app.py", old_text=b"x.*1", new_text=b"")
    box.Edit(path="app.py", old_text=b"a.*b", new_text=rb"\1 $0", expected_sha256=before)
    with refused("HASH_MISMATCH"):
        box.Edit(path="app.py", old_text=b"$0", new_text=b"", expected_sha256=before)
    with refused("HASH_MISMATCH"):
        box.Write(path="app.py", expected_sha256=before)
    edit = box.Edit(path="app.py", old_text=b"x = 1", new_text=b"y", replace_all=True)
    after = b"\\1 $0 = 1\ny\ny\n"
    assert (edit.replacements, edit.sha256, read(box, "app.py")) == (2, sha256(after), after)
    assert box.Stat(path="app.py").info.mode == 0o755


def test_concurrent_edits_lose_nothing(box):
    slots = range(48)
    box.Write(path="slots", content=b"".join(b"<%d>\n" % slot for slot in slots))
    box.Write(path="counter", content=b"0")

    def work(slot):
        box.Edit(path="slots", old_text=b"<%d>" % slot, new_text=b"done %d" % slot)
        box.Write(path="log", content=b"%d\n" % slot, append=True)
        while slot % 4 == 0:
            seen = box.Read(path="counter")
            try:
                return box.Write(path="counter", content=b"%d" % (int(seen.content) + 1), expected_sha256=seen.sha256)
            except grpc.RpcError as error:
                if Refused.of(error).reason != "HASH_MISMATCH":
                    raise

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, slots))
    assert read(box, "slots") == b"".join(b"done %d\n" % slot for slot in slots)
    assert sorted(map(int, read(box, "log").split())) == list(slots)
    assert (read(box, "counter"), names(box)) == (b"12", ["counter", "log", "slots"])


def test_a_patch_applies_whole_or_not_at_all(box):
    tree = {"changed": b"moved down\none\ntwo\n", "deleted": b"old\n"}
    upload_tree(box, tree)
    patch = (
        b"--- a/changed\n+++ b/changed\n@@ -1,2 +1,2 @@\n one\n-two\n+three\n"
        b"--- /dev/null\n+++ b/dir/created\n@@ -0,0 +1 @@\n+new\n"
        b"--- a/deleted\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n"
    )
    with refused("PATCH_FAILED"):
        box.ApplyPatch(patch=patch.replace(b"-old", b"-other"))
    assert download_tree(box) == tree
    assert [(change.path, change.kind) for change in box.ApplyPatch(patch=patch).files] == [
        ("changed", CHANGE_KIND_MODIFIED),
        ("deleted", CHANGE_KIND_DELETED),
        ("dir/created", CHANGE_KIND_CREATED),
    ]
    assert download_tree(box) == {"changed": b"moved down\none\nthree\n", "dir/created": b"new\n"}


def test_glob_finds_names_and_grep_finds_lines(box):
    tree = {
        ".gitignore": b"build/\n",
        "top.py": b"before\nneedle(a)\nafter\n",
        "src/app.py": b"NEEDLE\n",
        "src/data.bin": b"\0needle(a)\n",
        "build/out.py": b"needle(a)\n",
    }
    upload_tree(box, tree)

    def glob(pattern, **options):
        return [match.path for match in box.Glob(pattern=pattern, relative_paths=True, **options).matches]

    def grep(pattern, **options):
        return [(match.path, match.line.number) for match in box.Grep(pattern=pattern, **options).matches]

    assert glob("*.py") == ["top.py"]
    assert glob("**/*.py") == glob("*.py", any_depth=True) == ["build/out.py", "src/app.py", "top.py"]
    assert glob("**/*.{py,bin}", skip_ignored=True) == ["src/app.py", "src/data.bin", "top.py"]
    assert grep("needle(a)") == [("/workspace/build/out.py", 1), ("/workspace/top.py", 2)]
    assert grep("^ne+dle$", regex=True, ignore_case=True, glob="*.py") == [("/workspace/src/app.py", 1)]
    (match,) = box.Grep(pattern="needle", context_lines=1, skip_ignored=True).matches
    assert [line.text for line in (*match.before, match.line, *match.after)] == [b"before", b"needle(a)", b"after"]
    assert box.Grep(pattern="needle", max_matches=1).truncated
    with refused("INVALID_ARGUMENT"):
        box.Grep(pattern="(", regex=True)


def test_awkward_names_come_through_unharmed(box):
    # As the API spells each name, and as Python does.
    spellings = {name: name for name in ("two words ", "line\nbreak", "-rf", "ünï\\*'\"")}
    spellings |= {"caf\ufffdE9": "caf\udce9", "\ufffdEF\ufffdBF\ufffdBD": "\ufffd"}
    for name in spellings:
        box.Write(path=f"in/{name}", content=b"old\n")
        box.Edit(path=f"in/{name}", old_text=b"old", new_text=b"new")
        box.Move(source=f"in/{name}", destination=f"out/{name}")
    real = sorted(name.encode(errors="surrogateescape") for name in spellings.values())
    assert sorted(box.Exec(command=r"printf '%s\0' *", cwd="out").stdout.split(b"\0")[:-1]) == real
    assert sorted(names(box, "out")) == sorted(spellings)
    paths = sorted(f"/workspace/out/{name}" for name in spellings)
    assert sorted(match.path for match in box.Glob(pattern="out/*").matches) == paths
    assert sorted(match.path for match in box.Grep(pattern="new").matches) == paths

    tree = download_tree(box, "out")
    assert tree == dict.fromkeys(spellings.values(), b"new\n")
    upload_tree(box, tree, "again")
    assert {name: read(box, f"again/{name}") for name in spellings} == dict.fromkeys(spellings, b"new\n")


def test_crlf_and_a_byte_order_mark_come_through_unharmed(box):
    box.Write(path="dos.txt", content=BOM + b"one\r\ntwo\r\nthree\r\n")
    assert box.Read(path="dos.txt", line_limit=2).content == BOM + b"one\r\ntwo\r\n"
    box.Edit(path="dos.txt", old_text=b"one\ntwo", new_text=b"1\n2\n2.5")
    assert read(box, "dos.txt") == BOM + b"1\r\n2\r\n2.5\r\nthree\r\n"
    box.ApplyPatch(patch=b"--- a/dos.txt\n+++ b/dos.txt\n@@ -1,2 +1,2 @@\n-1\n+first\n 2\n")
    assert read(box, "dos.txt") == BOM + b"first\r\n2\r\n2.5\r\nthree\r\n"
    assert [match.line.text for match in box.Grep(pattern="three$", regex=True).matches] == [b"three"]


def test_fifos_and_devices_do_not_hang_a_call(box):
    box.sh("mkfifo fifo; ln -s /dev/zero zero; echo text > plain")
    for path in ("fifo", "zero", "/dev/zero"):
        assert box.Stat(path=path, hash=True, deadline=20).info.kind == FILE_KIND_OTHER
        for call, more in [
            (box.Read, {}),
            (box.Write, {"content": b"x"}),
            (box.Write, {"content": b"x", "append": True}),
            (box.Edit, {"old_text": b"x"}),
            (lambda **request: list(box.Download(**request)), {}),
        ]:
            with refused("NOT_A_FILE"):
                call(path=path, deadline=20, **more)
    box.sh("mkdir ignoring; mkfifo ignoring/.gitignore")
    found = box.Grep(pattern="text", skip_ignored=True, deadline=20)
    assert [match.path for match in found.matches] == ["/workspace/plain"]
    assert list(list(box.DownloadDirectory(deadline=20))[-1].transfer.skipped) == ["fifo", "ignoring/.gitignore"]
    assert box.Mark(deadline=20).files == 2
    assert box.Delete(path="fifo", deadline=20).deleted == 1


def test_a_result_carries_evidence_of_what_the_command_changed(tenant, box):
    assert box.Exec(argv=["git"]).exit_code == 127
    upload_tree(box, {".gitignore": b"*.log\n", "changed": b"one\n", "deleted": b"old\n", "same": b"same\n"})
    command = "echo two > changed; rm deleted; echo new > created; touch same; echo noise | tee a.log > /tmp/a"
    changes = box.Exec(command=command, report_changes=True).changes
    assert [(change.path, change.kind, change.sha256_before, change.sha256_after) for change in changes.files] == [
        ("changed", CHANGE_KIND_MODIFIED, sha256(b"one\n"), sha256(b"two\n")),
        ("created", CHANGE_KIND_CREATED, "", sha256(b"new\n")),
        ("deleted", CHANGE_KIND_DELETED, sha256(b"old\n"), ""),
    ]
    hunks = [line for line in changes.diff.decode().splitlines() if line[0] in "+-@"]
    assert hunks == [
        *("--- a/changed", "+++ b/changed", "@@ -1 +1 @@", "-one", "+two"),
        *("--- /dev/null", "+++ b/created", "@@ -0,0 +1 @@", "+new"),
        *("--- a/deleted", "+++ /dev/null", "@@ -1 +0,0 @@", "-old"),
    ]
    assert not box.Exec(command="touch unasked").HasField("changes")
    assert list(box.Exec(command="cat changed", report_changes=True).changes.files) == []
    assert box.Exec(command="seq 200000 > long", report_changes=True).changes.diff_truncated
    assert "deleted long" in tenant.cli("exec", box.thread, "--changes", "--", "rm", "long").stderr


def test_the_diff_since_a_mark_is_whole_and_fit_for_git_apply(tenant, box, tmp_path):
    start = {
        ".gitignore": b"build/\n",
        "edited": b"one\ntwo\n",
        "dos": b"one\r\ntwo\r\n",
        "renamed": b"moves\n",
        "run.sh": b"true\n",
        "image": b"\0\1\2",
        "link": "edited",
    }
    upload_tree(box, start)
    tenant.cli("files", "mark", box.thread, "task")
    box.Edit(path="dos", old_text=b"two", new_text=b"2")
    box.Write(path="new/two words\nand caf\ufffdE9", content=b"no final newline")
    box.sh(r"""
        echo three >> edited; mv renamed new/; chmod +x run.sh; printf '\0\3' >> image; ln -sf dos link; : > empty
        seq 700000 > long; mkdir build .git; echo ignored > build/out; echo ignored > .git/HEAD
    """)
    patch = tenant.cli("files", "diff", box.thread, "task", text=False).stdout
    assert len(patch) > 4 << 20

    write_tree(tmp_path, start)
    run("git", "apply", input=patch, text=False, cwd=tmp_path)
    expected = download_tree(box, skip_ignored=True)
    assert "build/out" not in expected
    assert local_tree(tmp_path) == expected
    assert (tmp_path / "run.sh").stat().st_mode & 0o100
    with refused("FILE_NOT_FOUND"):
        list(box.Diff(mark="another"))


def test_the_cli_has_every_file_operation(tenant, box):
    def files(verb, *args, **options):
        return tenant.cli("files", verb, box.thread, *args, **options).stdout

    def listed(text):
        return [(line.split()[0], line.split()[1], line.split()[-1]) for line in text.splitlines()[1:]]

    files("mkdir", "src")
    files("write", "draft", input="one\ntwo\n")
    files("write", "draft", "--append", input="three\n")
    files("edit", "draft", "two", "-2")
    files("patch", input="--- a/draft\n+++ b/draft\n@@ -2,2 +2,2 @@\n -2\n-three\n+3\n")
    files("mv", "draft", "src/final")
    files("chmod", "src/final", "750")
    assert files("read", "src/final") == "one\n-2\n3\n"
    assert files("read", "src/final", "--offset", "1", "--limit", "1") == "-2\n"
    for args in (("stat", "src/final"), ("ls", "src"), ("glob", "**/fin*")):
        assert listed(files(*args)) == [("0750", "9", "/workspace/src/final")]
    assert files("grep", "-E", "-i", "^O") == "/workspace/src/final:1:one\n"
    files("rm", "-r", "src")
    missing = tenant.cli("files", "read", box.thread, "src/final", check=False)
    assert (missing.returncode, missing.stdout, "does not exist" in missing.stderr) == (1, "", True)


def test_a_leading_tilde_is_the_home_directory(box):
    box.Write(path="~/notes.md", content=b"a\n")
    upload(box, "~/sent", b"b\n")
    box.Move(source="~/sent", destination="~/moved")
    box.ApplyPatch(directory="~", patch=b"--- a/notes.md\n+++ b/notes.md\n@@ -1 +1 @@\n-a\n+c\n")
    assert (names(box, "~"), read(box, "~/moved")) == (["moved", "notes.md"], b"b\n")
    assert box.sh("pwd; cat notes.md; ls /workspace", cwd="~") == "/home/sandbox\nc\n"
    for literal in ("./~/a", "~a"):
        box.Write(path=literal)
    assert names(box) == ["~", "~a"]


def test_a_patch_that_starts_with_a_byte_order_mark_applies_whole(box):
    box.sh("echo a > file; touch old")
    rename = "diff --git a/old b/new\nrename from old\nrename to new\n"
    edit = "diff --git a/file b/file\n--- a/file\n+++ b/file\n@@ -1 +1 @@\n-a\n+b\n"
    box.ApplyPatch(patch=(rename + edit).encode("utf-8-sig"))
    assert box.sh("ls; cat file") == "file\nnew\nb\n"
