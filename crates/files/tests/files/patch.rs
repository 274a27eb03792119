//! Applying patches.

use std::fs;

use proptest::{collection::vec, prelude::*, sample::select};
use thimble_files::{Operation, patch_targets};
use thimble_proto::Reason;
use thimble_proto::v1::{ChangeKind, FileChange};

use crate::sandbox::{Sandbox, noise, request, seeded, sha256, tree};

pub fn apply(sandbox: &Sandbox, patch: impl AsRef<[u8]>) -> Result<Vec<FileChange>, Reason> {
    let reply =
        sandbox.files.apply_patch(&sandbox.guard, request!(ApplyPatchRequest { patch: patch.as_ref().to_vec() }));
    reply.map(|reply| reply.files).map_err(|error| error.reason())
}

#[test]
fn hunks_apply_where_their_context_is() {
    for (content, hunks, expected) in [
        ("a\nb\nc\n", "@@ -2 +2 @@\n-b\n+B\n", Ok("a\nB\nc\n")),
        ("new\nnew\na\nb\n", "@@ -1,2 +1,2 @@ fn main\n a\n-b\n+B", Ok("new\nnew\na\nB\n")),
        ("a\nb\n", "@@ -90 +90 @@\n-a\n+A\n", Ok("A\nb\n")),
        ("x\n1\n2\n3\nx\n", "@@ -4 +4 @@\n-x\n+y\n", Ok("x\n1\n2\n3\ny\n")),
        ("x\n1\n2\n3\nx\n", "@@ -2 +2 @@\n-x\n+y\n", Ok("y\n1\n2\n3\nx\n")),
        ("a\nb\n", "@@ -1,0 +2 @@\n+between\n", Ok("a\nbetween\nb\n")),
        ("a\n\nb\n", "@@ -1,3 +1,2 @@\n a\n\n-b\n", Ok("a\n\n")),
        ("a", "@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+a\n", Ok("a\n")),
        ("\u{FEFF}a\r\nb\r\n", "@@ -1,2 +1,2 @@\n-a\n+A\n b\n", Ok("\u{FEFF}A\r\nb\r\n")),
        ("a\n", "@@ -1 +1 @@\r\n-a\r\n+A\r\n", Ok("A\n")),
        ("-- a\n", "@@ -1 +1 @@\n--- a\n+++ b\n-- \n2.39.5\n", Ok("++ b\n")),
        ("data\n", "@@ -1 +1 @@\n-a\n+A\n", Err(Reason::PatchFailed)),
        ("a\n", "@@ -1 +1 @@\n-a\n+A\n+uncounted\n", Err(Reason::InvalidArgument)),
        ("a\n-- b\n", "@@ -1 +1 @@\n-a\n+A\n--- b\n+B\n", Err(Reason::InvalidArgument)),
        ("a\nb\n", "@@ -1,2 +1,2 @@\n-a\n+A\n", Err(Reason::InvalidArgument)),
        ("a\nb\n", "@@ -1 +1 @@\n-a\n+A\nprose\n@@ -2 +2 @@\n-b\n+B\n", Err(Reason::InvalidArgument)),
        ("a\n", "@@\n-a\n+A\n", Err(Reason::InvalidArgument)),
    ] {
        let sandbox = Sandbox::with(&[("file", content)]);
        let outcome = apply(&sandbox, format!("--- a/file\n+++ b/file\n{hunks}")).map(drop);
        assert_eq!(
            (outcome, sandbox.tree()),
            (expected.map(drop), tree(&[("file", expected.unwrap_or(content))])),
            "{hunks}"
        );
    }
}

#[test]
fn a_patch_reports_its_changes_and_names_its_targets_beforehand() {
    let patch = "diff --git a/old b/new name\nrename from old\nrename to new name\n\
                 --- link.orig\t2020-01-01\n+++ link\t2020-01-02\n@@ -1 +1 @@\n-a\n+b\n\
                 --- x/made\t1970-01-01 00:00:00 +0000\n+++ y/made\t2020-01-02\n@@ -0,0 +1 @@\n+c\n";
    let targets = [
        (Operation::Read, "link"),
        (Operation::Read, "old"),
        (Operation::Write, "link"),
        (Operation::Write, "made"),
        (Operation::Write, "new name"),
        (Operation::Delete, "old"),
    ];
    assert_eq!(patch_targets(patch.as_bytes()).unwrap(), targets.map(|(access, path)| (access, path.to_owned())));

    let sandbox = Sandbox::with(&[("repo/old", "o"), ("repo/file", "a\n")]);
    sandbox.link("repo/link", "file");
    let change = |path: &str, kind: ChangeKind, before: Option<&str>, after: Option<&str>| FileChange {
        path: path.into(),
        kind: kind.into(),
        sha256_before: before.map(sha256).unwrap_or_default(),
        sha256_after: after.map(sha256).unwrap_or_default(),
    };
    let expected = [
        change("link", ChangeKind::Modified, Some("a\n"), Some("b\n")),
        change("made", ChangeKind::Created, None, Some("c\n")),
        change("new name", ChangeKind::Created, None, Some("o")),
        change("old", ChangeKind::Deleted, Some("o"), None),
    ];
    let reply =
        sandbox.files.apply_patch(&sandbox.guard, request!(ApplyPatchRequest { patch: patch, directory: "repo" }));
    assert_eq!(reply.unwrap().files, expected);
    let after = [("repo/file", "b\n"), ("repo/link", "-> file"), ("repo/made", "c\n"), ("repo/new name", "o")];
    assert_eq!(sandbox.tree(), tree(&after));
}

#[test]
fn a_change_to_nothing_makes_a_missing_file() {
    let sandbox = Sandbox::new();
    apply(&sandbox, "--- a/new\n+++ b/new\n@@ -0,0 +1 @@\n+line\n").unwrap();
    assert_eq!(sandbox.tree(), tree(&[("new", "line\n")]));
}

#[test]
fn what_git_writes_is_applied() {
    let lines = |tag: &str| (0..40).map(|line| format!("{tag} {line}\n")).collect::<Vec<_>>().concat();
    let project = || {
        let sandbox = Sandbox::with(&[("moved", &lines("m")), ("copied", &lines("c")), ("run", ""), ("dir/gone", "x")]);
        sandbox.put("blob", noise(100_000));
        sandbox
    };
    let from = project();
    let to = project();
    from.run(&["git", "init"], b"");
    from.run(&["git", "add", "."], b"");
    let base = String::from_utf8(from.run(&["git", "write-tree"], b"")).unwrap();
    fs::remove_file(from.at("moved")).unwrap();
    fs::remove_dir_all(from.at("dir")).unwrap();
    from.put("sub/é \"moved\"", lines("m") + "more");
    from.put("copy", lines("c"));
    from.put("copied", lines("c") + "changed\n");
    from.put("blob", [&noise(100_000)[..90_000], b"inserted"].concat());
    from.put("new blob", noise(100));
    from.set_mode("run", 0o755);
    from.link("link", "run");
    from.run(&["git", "add", "--all"], b"");
    let patch = from.run(&["git", "diff", "--cached", "--binary", "-C", base.trim()], b"");
    for feature in ["rename from", "copy from", "delta ", "literal ", "new mode"] {
        assert!(String::from_utf8_lossy(&patch).contains(feature), "{feature}");
    }
    apply(&to, &patch).unwrap();
    assert_eq!(to.tree(), from.tree());
    assert_eq!(apply(&to, &patch), Err(Reason::PatchFailed));
}

#[test]
fn a_patch_that_fails_anywhere_changes_nothing() {
    let good = "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-1\n+2\n\
                --- a/dir/b\n+++ /dev/null\n@@ -1 +0,0 @@\n-1\n\
                --- /dev/null\n+++ b/made/c\n@@ -0,0 +1 @@\n+1\n";
    let create = |path: &str| format!("--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+content\n");
    let link_out = "diff --git a/sly b/sly\nnew file mode 120000\n--- /dev/null\n+++ b/sly\n@@ -0,0 +1 @@\n+../outside\n\\ No newline\n";
    for (bad, room, expected) in [
        ("--- a/missing\n+++ b/missing\n@@ -1 +1 @@\n-1\n+2\n".into(), u64::MAX, Reason::PatchFailed),
        ("diff --git a/z/file b/z/file\ndeleted file mode 100644\n".into(), u64::MAX, Reason::PatchFailed),
        ("Binary files a/x and b/x differ\n".into(), u64::MAX, Reason::InvalidArgument),
        (create("z/file"), u64::MAX, Reason::PatchFailed),
        (create("z"), u64::MAX, Reason::PatchFailed),
        (create("../outside/new"), u64::MAX, Reason::PolicyDenied),
        (create("out/new"), u64::MAX, Reason::PolicyDenied),
        (create("frozen"), u64::MAX, Reason::PolicyDenied),
        (link_out.to_owned() + &create("sly/new"), u64::MAX, Reason::PolicyDenied),
        (create("new/deep/last"), 5, Reason::DiskFull),
        (String::new(), 0, Reason::DiskFull),
    ] {
        let sandbox = Sandbox::with(&[("a", "1\n"), ("dir/b", "1\n"), ("z/file", "1\n")]);
        sandbox.link("out", "../outside");
        sandbox.leave_room(room);
        let before = sandbox.tree();
        assert_eq!((apply(&sandbox, format!("{good}{bad}")), sandbox.tree()), (Err(expected), before), "{bad}");
        sandbox.assert_outside_untouched();
    }
}

const FRAGMENTS: &[&str] = &[
    "diff --git a/f b/f\n",
    "diff --git \"a/\\",
    "--- a/f\n+++ b/f\n",
    "--- a/f\n+++ b/f\n@@ -1 +1 @@\n",
    "--- /dev/null\n+++ b/g\n@@ -0,0 +1 @@\n",
    "@@ -18446744073709551615,1 +1,0 @@\n",
    "rename from f\n",
    "rename to g\n",
    "new file mode 120000\n",
    "deleted file mode 100644\n",
    "GIT binary patch\ndelta 0\nHcmV?d00001\n\n",
    "-a\n",
    "+b\n",
    " a\n",
    "\\\n",
    "\n",
];

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_jumbled_patch_applies_or_changes_nothing(fragments in vec(select(FRAGMENTS), 1..7)) {
        let sandbox = Sandbox::with(&[("f", "a\n")]);
        if apply(&sandbox, fragments.concat()).is_err() {
            prop_assert_eq!(sandbox.tree(), tree(&[("f", "a\n")]));
        }
    }
}

#[test]
fn a_byte_order_mark_before_a_patch_changes_nothing() {
    let rename = "diff --git a/old b/new\nrename from old\nrename to new\n";
    let edit = "--- a/file\n+++ b/file\n@@ -1 +1 @@\n-a\n+b\n";
    for parts in [&[edit][..], &[rename], &[rename, edit], &[edit, rename]] {
        let outcome = |mark: &str| {
            let patch: String = parts.iter().flat_map(|part| [mark, part]).collect();
            (patch_targets(patch.as_bytes()).ok(), apply(&Sandbox::with(&[("old", "o"), ("file", "a\n")]), &patch))
        };
        assert!(outcome("").1.is_ok());
        assert_eq!(outcome("\u{FEFF}"), outcome(""), "{parts:?}");
    }
}
