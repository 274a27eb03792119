//! Changes, marks and diffs.

use std::{collections::BTreeMap, fs};

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::select,
};
use thimble_files::{Files, limits, path::decode};
use thimble_proto::Reason;
use thimble_proto::v1::{ChangeKind, Changes, FileChange};

use crate::{
    patch::apply,
    sandbox::{Sandbox, failure, noise, request, seeded, sha256, tree_of},
};

fn mark(sandbox: &Sandbox) {
    sandbox.files.mark(&sandbox.guard, request!(MarkRequest { name: "start" })).unwrap();
}

fn diff(sandbox: &Sandbox) -> Vec<u8> {
    let mut patch = Vec::new();
    sandbox.files.diff(&sandbox.guard, request!(DiffRequest { mark: "start" }), &mut patch).unwrap();
    patch
}

fn changes(sandbox: &Sandbox, max_diff_bytes: usize, command: impl FnOnce()) -> Changes {
    let before = sandbox.files.observe().unwrap();
    command();
    sandbox.files.changes(&sandbox.guard, before, max_diff_bytes).unwrap()
}

fn changed_paths(sandbox: &Sandbox, command: impl FnOnce()) -> Vec<String> {
    changes(sandbox, 0, command).files.into_iter().map(|change| change.path).collect()
}

/// Both `git apply` and `ApplyPatch` must turn what `set_up` makes into what `sandbox` now holds.
fn assert_diff_reproduces(sandbox: &Sandbox, set_up: impl Fn(&Sandbox)) {
    let patch = diff(sandbox);
    let by_git = Sandbox::new();
    let by_us = Sandbox::new();
    set_up(&by_git);
    set_up(&by_us);
    if !patch.is_empty() {
        by_git.run(&["git", "apply"], &patch);
        assert_eq!(apply(&by_us, &patch).map(drop), Ok(()), "{}", String::from_utf8_lossy(&patch));
    }
    assert_eq!((by_git.tree(), by_us.tree()), (sandbox.tree(), sandbox.tree()));
}

#[test]
fn evidence_has_paths_hashes_and_a_diff() {
    let sandbox = Sandbox::with(&[("edited", "one\ntwo\n"), ("touched", "same")]);
    let found = changes(&sandbox, 1000, || {
        sandbox.put("edited", "one\n2\n");
        sandbox.put("touched", "same");
        sandbox.put("blob", "\0");
        sandbox.put("hidden/file", "denied");
    });
    let change = |path: &str, kind: ChangeKind, sha256_before, sha256_after| FileChange {
        path: path.into(),
        kind: kind.into(),
        sha256_before,
        sha256_after,
    };
    let id =
        |content: &str| String::from_utf8(sandbox.run(&["git", "hash-object", "--stdin"], content.as_bytes())).unwrap();
    let diff = format!(
        "diff --git a/blob b/blob\nnew file mode 100644\nindex {:040}..{}Binary files /dev/null and b/blob differ\n\
         diff --git a/edited b/edited\nindex {}..{} 100644\n--- a/edited\n+++ b/edited\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n",
        0,
        id("\0"),
        id("one\ntwo\n").trim(),
        id("one\n2\n").trim(),
    );
    let files = vec![
        change("blob", ChangeKind::Created, String::new(), sha256("\0")),
        change("edited", ChangeKind::Modified, sha256("one\ntwo\n"), sha256("one\n2\n")),
    ];
    assert_eq!(found, Changes { files, diff: diff.into(), ..Default::default() });
}

#[test]
fn a_diff_over_the_cap_is_cut_after_a_line() {
    let sandbox = Sandbox::new();
    let found = changes(&sandbox, 30, || sandbox.put("a", "x"));
    assert_eq!((found.diff, found.diff_truncated, found.files.len()), ("diff --git a/a b/a\n".into(), true, 1));
}

#[test]
fn gitignore_is_honoured_but_cannot_hide_a_file_that_was_there() {
    let sandbox = Sandbox::with(&[(".gitignore", "*.log\n/build/\n"), ("sub/.gitignore", "!keep.log\n"), ("src", "1")]);
    let created = changed_paths(&sandbox, || {
        for path in ["a.log", "build/out", ".git/HEAD", "sub/.git", "sub/b.log", "sub/build/out", "sub/keep.log"] {
            sandbox.put(path, "x");
        }
    });
    assert_eq!(created, ["sub/build/out", "sub/keep.log"]);
    let hidden = changed_paths(&sandbox, || {
        sandbox.put(".gitignore", "*\n");
        sandbox.put("src", "2");
    });
    assert_eq!(hidden, [".gitignore", "src"]);
}

#[test]
fn a_change_that_keeps_size_and_time_is_seen() {
    let sandbox = Sandbox::with(&[("file", "000")]);
    let time = fs::metadata(sandbox.at("file")).unwrap().modified().unwrap();
    for round in 100..300 {
        let paths = changed_paths(&sandbox, || {
            sandbox.put("file", round.to_string());
            fs::File::open(sandbox.at("file")).unwrap().set_modified(time).unwrap();
        });
        assert_eq!(paths, ["file"]);
    }
}

/// A file that is read is offered to the store again, so an emptied store shows whether it was.
#[test]
fn a_file_that_has_settled_is_not_read_again() {
    let sandbox = Sandbox::with(&[("file", "text")]);
    let copy = sandbox.root.join("state/store").join(sha256("text"));
    let was_read = || {
        sandbox.files.observe().unwrap();
        fs::remove_file(&copy).is_ok()
    };
    assert!(was_read());
    assert!((0..1_000_000).any(|_| !was_read()));
}

#[test]
fn a_file_too_large_to_hash_is_reported_as_unreadable() {
    let sandbox = Sandbox::new();
    let found = changes(&sandbox, 100, || fs::File::create(sandbox.at("sparse")).unwrap().set_len(1 << 40).unwrap());
    assert_eq!(found, Changes { unreadable: vec!["sparse".into()], ..Default::default() });
}

#[test]
fn what_cannot_be_read_is_reported_and_not_taken_for_deleted() {
    if rustix::process::geteuid().is_root() {
        return eprintln!("skipped: modes do not stop root");
    }
    let sandbox = Sandbox::with(&[("dir/file", "x"), ("file", "x")]);
    let set_modes = |mode| ["dir", "file"].into_iter().for_each(|path| sandbox.set_mode(path, mode));
    let found = changes(&sandbox, 100, || set_modes(0));
    assert_eq!(["dir/file", "file"].map(|path| sandbox.read(path)), [const { Err(Reason::FilePermission) }; 2]);
    set_modes(0o700);
    assert_eq!(found, Changes { unreadable: vec!["dir".into(), "file".into()], ..Default::default() });
}

#[test]
fn marks_are_bounded_and_can_be_forgotten() {
    let Sandbox { files, guard, .. } = &Sandbox::new();
    let mark = |name: usize, forget: bool| {
        files.mark(guard, request!(MarkRequest { name: format!("../{name}"), forget: forget }))
    };
    for name in (0..limits::MARKS).chain([0]) {
        mark(name, false).unwrap();
    }
    assert_eq!(failure(mark(limits::MARKS, false)), Reason::InvalidArgument);
    mark(0, true).unwrap();
    mark(limits::MARKS, false).unwrap();
    assert_eq!(failure(files.diff(guard, request!(DiffRequest { mark: "../0" }), Vec::new())), Reason::FileNotFound);
}

#[test]
fn the_store_stays_within_its_limit_and_keeps_what_is_still_needed() {
    let mut sandbox = Sandbox::with(&[("file", "marked\n")]);
    sandbox.files = Files::new(sandbox.workspace.clone(), sandbox.root.join("state"));
    sandbox.files.limit_store(8 * 4096);
    mark(&sandbox);
    sandbox.put("file", "observed\n");
    let long_command = changes(&sandbox, 1000, || {
        for round in 0..50 {
            changed_paths(&sandbox, || sandbox.put("file", format!("{round}\n")));
            assert!(tree_of(&sandbox.root.join("state/store")).len() <= 8);
        }
    });
    assert!(long_command.diff.ends_with(b"-observed\n+49\n"));
    sandbox.restart();
    assert!(diff(&sandbox).ends_with(b"-marked\n+49\n"));
}

#[test]
fn a_large_file_is_in_the_diff() {
    let set_up = |sandbox: &Sandbox| sandbox.put("gone", "line\n".repeat(limits::TEXT_BYTES / 5 + 1));
    let sandbox = Sandbox::new();
    set_up(&sandbox);
    mark(&sandbox);
    fs::remove_file(sandbox.at("gone")).unwrap();
    sandbox.put("blob", noise(2 * limits::CHUNK_BYTES + 3));
    assert_diff_reproduces(&sandbox, set_up);
}

#[derive(Clone, Debug)]
enum Node {
    File { content: Vec<u8>, executable: bool },
    Link(&'static str),
}

type Layout = BTreeMap<&'static str, Node>;

fn layout() -> impl Strategy<Value = Layout> {
    const PATHS: &[&str] = &["a", "a/b", "a/b/c", "d", "two words", "end ", "q\"\\\t\n", "é", "caf\u{FFFD}E9/x"];
    const PIECES: &[&str] = &["a\n", "b\n", "c\n", "1\n2\n3\n4\n5\n6\n7\n", "a\r\n", "\n", "-- x\n", "\\", "\u{FEFF}"];
    let text = vec(select(PIECES), 0..12).prop_map(|pieces| pieces.concat().into_bytes());
    let content = prop_oneof![5 => text, 1 => (1..200_usize).prop_map(noise)];
    let file =
        (content, prop::bool::weighted(0.2)).prop_map(|(content, executable)| Node::File { content, executable });
    btree_map(select(PATHS), prop_oneof![5 => file, 1 => select(&["d", "/nowhere"][..]).prop_map(Node::Link)], 0..7)
}

fn lay_out(sandbox: &Sandbox, layout: &Layout) {
    fs::remove_dir_all(&sandbox.workspace).unwrap();
    fs::create_dir(&sandbox.workspace).unwrap();
    let is_below_another = |path: &str| layout.keys().any(|other| path.starts_with(&format!("{other}/")));
    for (path, node) in layout.iter().filter(|(path, _)| !is_below_another(path)) {
        match node {
            Node::Link(target) => sandbox.link(decode(path), target),
            Node::File { content, executable } => {
                sandbox.put(decode(path), content);
                sandbox.set_mode(decode(path), if *executable { 0o755 } else { 0o644 });
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_diff_turns_the_marked_tree_into_the_current_one(
        before in layout(),
        after in layout(),
        store_limit in select(&[0, limits::STORE_BYTES, limits::STORE_BYTES][..]),
    ) {
        let mut sandbox = Sandbox::new();
        sandbox.files = Files::new(sandbox.workspace.clone(), sandbox.root.join("state"));
        sandbox.files.limit_store(store_limit);
        lay_out(&sandbox, &before);
        mark(&sandbox);
        sandbox.restart();
        lay_out(&sandbox, &after);
        assert_diff_reproduces(&sandbox, |copy| lay_out(copy, &before));
    }
}
