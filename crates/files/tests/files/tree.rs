//! Listing and rearranging.

use std::{fs, time::SystemTime};

use thimble_proto::Reason;
use thimble_proto::v1::{FileInfo, FileKind, StatResponse};

use crate::sandbox::{Sandbox, failure, request, sha256, tree, tree_of};

#[test]
fn stat_describes_a_link_or_what_it_leads_to() {
    let sandbox = Sandbox::with(&[("file", "abc")]);
    sandbox.set_mode("file", 0o640);
    sandbox.link("link", "file");
    fs::File::open(sandbox.at("file")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let stat = |no_follow: bool| {
        sandbox
            .files
            .stat(&sandbox.guard, request!(StatRequest { path: "./link", hash: true, no_follow: no_follow }))
            .unwrap()
    };
    let info = FileInfo {
        path: sandbox.shown("link"),
        kind: FileKind::File.into(),
        size: 3,
        mode: 0o640,
        modified_at: Some(Default::default()),
        ..Default::default()
    };
    assert_eq!(stat(false), StatResponse { info: Some(info), real_path: sandbox.shown("file"), sha256: sha256("abc") });
    let link = stat(true).info.unwrap();
    assert_eq!((link.kind(), &*link.link_target, link.target_kind()), (FileKind::Symlink, "file", FileKind::File));
}

#[test]
fn a_listing_pages_and_shows_nothing_that_is_denied() {
    let sandbox = Sandbox::with(&[(".dot", ""), ("dir/file", ""), ("hidden/file", "")]);
    sandbox.link("out", "../outside");
    let list = |after: &str| {
        let reply = sandbox
            .files
            .list(&sandbox.guard, request!(ListRequest { max_entries: 2_u32, start_after: after }))
            .unwrap();
        (
            reply.entries.iter().map(|info| (info.path.clone(), info.kind(), info.target_kind())).collect(),
            reply.truncated,
        )
    };
    let entry = |name, kind| (sandbox.shown(name), kind, FileKind::Unspecified);
    assert_eq!(list(""), (vec![entry(".dot", FileKind::File), entry("dir", FileKind::Directory)], true));
    assert_eq!(list(&sandbox.shown("dir")), (vec![entry("out", FileKind::Symlink)], false));
}

#[test]
fn directories_are_made_once_and_modes_are_set() {
    let sandbox = Sandbox::with(&[("file", "")]);
    let Sandbox { files, guard, .. } = &sandbox;
    let make = |path: &str| {
        let reply = files.make_directory(guard, request!(MakeDirectoryRequest { path: path, mode: 0o775 }));
        reply.map(|reply| reply.created).map_err(|error| error.reason())
    };
    let expected = [Ok(true), Ok(false), Err(Reason::FileExists), Err(Reason::PolicyDenied)];
    assert_eq!(["a/b", "a/b", "file", "a/frozen/c"].map(make), expected);
    for mode in [0, 0o751] {
        files.chmod(guard, request!(ChmodRequest { path: "file", mode: mode })).unwrap();
        assert_eq!((sandbox.mode("file"), sandbox.mode("a/b")), (mode, 0o775));
    }
    assert_eq!(failure(files.chmod(guard, request!(ChmodRequest { path: "file" }))), Reason::InvalidArgument);
}

#[test]
fn a_deletion_takes_links_themselves_and_spares_trees_with_protected_files() {
    let sandbox = Sandbox::with(&[("a/b/file", ""), ("kept/early", ""), ("kept/frozen", "")]);
    sandbox.link("a/out", "../../outside");
    sandbox.link("out", "../outside");
    for (path, recursive, expected) in [
        ("a", false, Err(Reason::DirectoryNotEmpty)),
        ("a", true, Ok(4)),
        ("a", true, Err(Reason::FileNotFound)),
        ("out/", true, Ok(1)),
        ("kept", true, Err(Reason::PolicyDenied)),
        ("", true, Err(Reason::InvalidArgument)),
        ("kept/..", true, Err(Reason::InvalidArgument)),
    ] {
        let reply = sandbox.files.delete(&sandbox.guard, request!(DeleteRequest { path: path, recursive: recursive }));
        assert_eq!(reply.map(|reply| reply.deleted).map_err(|error| error.reason()), expected, "{path}");
    }
    assert_eq!(sandbox.tree(), tree(&[("kept/early", ""), ("kept/frozen", "")]));
    sandbox.assert_outside_untouched();
}

#[test]
fn a_move_is_judged_for_everything_that_it_carries() {
    let sandbox = Sandbox::with(&[("a", "1"), ("b", "2"), ("dir/file", "3"), ("x/hidden", ""), ("y/frozen", "")]);
    for (source, destination, overwrite, expected) in [
        ("a", "b", false, Err(Reason::FileExists)),
        ("a", "b", true, Ok(())),
        ("dir", "dir/below", false, Err(Reason::InvalidArgument)),
        ("dir", "new/place", false, Ok(())),
        ("b", "../outside/b", false, Err(Reason::PolicyDenied)),
        ("../outside/secret", "taken", false, Err(Reason::PolicyDenied)),
        ("x", "z", false, Err(Reason::PolicyDenied)),
        ("y", "z", false, Err(Reason::PolicyDenied)),
    ] {
        let request = request!(MoveRequest { source: source, destination: destination, overwrite: overwrite });
        assert_eq!(
            sandbox.files.move_path(&sandbox.guard, request).map(drop).map_err(|error| error.reason()),
            expected
        );
    }
    assert_eq!(sandbox.tree(), tree(&[("b", "1"), ("new/place/file", "3"), ("x/hidden", ""), ("y/frozen", "")]));
}

/// /dev/shm is a file system of its own wherever the temporary directory is.
#[test]
fn a_move_to_another_file_system_is_whole_or_not_at_all() {
    let other = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut sandbox = Sandbox::with(&[("dir/a", "first"), ("dir/sub/run", "second")]);
    sandbox.guard.allowed.push(other.path().canonicalize().unwrap());
    sandbox.set_mode("dir/sub/run", 0o755);
    sandbox.link("dir/link", "a");
    let before = sandbox.tree();
    let request = request!(MoveRequest { source: "dir", destination: other.path().join("dir").to_str().unwrap() });
    sandbox.leave_room(7);
    assert_eq!(failure(sandbox.files.move_path(&sandbox.guard, request)), Reason::DiskFull);
    assert_eq!((sandbox.tree(), tree_of(other.path())), (before.clone(), tree(&[])));
    sandbox.leave_room(u64::MAX);
    sandbox.files.move_path(&sandbox.guard, request).unwrap();
    assert_eq!((sandbox.tree(), tree_of(other.path())), (tree(&[]), before));
}
