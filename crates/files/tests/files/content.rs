//! Reading, writing and editing one file.

use std::{
    fs,
    io::{Read, Write},
    thread,
};

use prost::Message;
use thimble_files::limits;
use thimble_proto::Reason;
use thimble_proto::v1::{DownloadResponse, EditResponse, ReadResponse, UploadResponse, WriteResponse};

use crate::sandbox::{Broken, Sandbox, failure, noise, request, sha256, tree};

#[test]
fn a_read_describes_the_whole_file_and_keeps_its_bytes() {
    let content = "\u{FEFF}one\r\ntwo\r\nthree";
    let sandbox = Sandbox::with(&[("file", content)]);
    let expected = ReadResponse {
        content: "\u{FEFF}one\r\n".into(),
        truncated: false,
        binary: false,
        size: 18,
        next_offset: 8,
        total_lines: Some(3),
        sha256: sha256(content),
    };
    let reply = sandbox.files.read(&sandbox.guard, request!(ReadRequest { path: "file", line_limit: 1_u64 }));
    assert_eq!(reply.unwrap(), expected);
}

#[test]
fn a_read_pages_by_bytes_or_by_lines() {
    let sandbox = Sandbox::with(&[("file", "one\ntwo\nthree\n")]);
    for ([offset, max_bytes, line_offset, line_limit], content, truncated) in [
        ([4, 0, 0, 0], "two\nthree\n", false),
        ([4, 5, 0, 0], "two\nt", true),
        ([u64::MAX, u64::MAX, 0, 0], "", false),
        ([0, 0, 1, 1], "two\n", false),
        ([0, 0, 1, u64::MAX], "two\nthree\n", false),
        ([0, 0, u64::MAX, 1], "", false),
        ([0, 10, 0, 2], "one\ntwo\n", false),
        ([0, 10, 0, 3], "one\ntwo\n", true),
        ([0, 2, 2, 0], "th", true),
    ] {
        let request = request!(ReadRequest {
            path: "file",
            offset: offset,
            max_bytes: max_bytes,
            line_offset: line_offset,
            line_limit: line_limit
        });
        let reply = sandbox.files.read(&sandbox.guard, request).unwrap();
        assert_eq!((reply.content, reply.truncated), (content.into(), truncated), "{request:?}");
    }
}

#[test]
fn a_read_of_a_huge_file_fits_in_a_reply_and_does_not_scan_it() {
    let sandbox = Sandbox::new();
    fs::File::create(sandbox.at("sparse")).unwrap().set_len(1 << 40).unwrap();
    let Sandbox { files, guard, .. } = &sandbox;
    let reply = files.read(guard, request!(ReadRequest { path: "sparse", max_bytes: u64::MAX })).unwrap();
    assert!(reply.encoded_len() < 4 << 20);
    let expected =
        ReadResponse { truncated: true, binary: true, size: 1 << 40, next_offset: 3 << 20, ..Default::default() };
    assert_eq!(ReadResponse { content: Default::default(), ..reply }, expected);
    assert_eq!(failure(files.stat(guard, request!(StatRequest { path: "sparse", hash: true }))), Reason::TooLarge);
    assert_eq!(failure(files.edit(guard, request!(EditRequest { path: "sparse", old_text: "x" }))), Reason::TooLarge);
}

#[test]
fn a_write_makes_parents_and_keeps_the_mode() {
    let sandbox = Sandbox::new();
    let first =
        sandbox.files.write(&sandbox.guard, request!(WriteRequest { path: "a/b/run", content: "1", mode: 0o770 }));
    assert_eq!(first.unwrap(), WriteResponse { size: 1, sha256: sha256("1"), created: true });
    assert_eq!(sandbox.write("a/b/run", "22"), Ok(WriteResponse { size: 2, sha256: sha256("22"), created: false }));
    assert_eq!((sandbox.tree(), sandbox.mode("a/b/run")), (tree(&[("a/b/run", "*22")]), 0o770));
}

#[test]
fn a_write_holds_to_its_conditions() {
    let sandbox = Sandbox::with(&[("file", "old")]);
    let write = |request| sandbox.files.write(&sandbox.guard, request).map(drop).map_err(|error| error.reason());
    let requests = [
        request!(WriteRequest { path: "file", create_only: true }),
        request!(WriteRequest { path: "file", expected_sha256: sha256("other") }),
        request!(WriteRequest { path: "file", expected_sha256: "abc" }),
        request!(WriteRequest { path: "missing", expected_sha256: sha256("") }),
        request!(WriteRequest { path: "file", mode: 0o100_644 }),
        request!(WriteRequest { path: "frozen/file" }),
        request!(WriteRequest { path: "file", content: "new", expected_sha256: sha256("old") }),
    ];
    let expected = [
        Err(Reason::FileExists),
        Err(Reason::HashMismatch),
        Err(Reason::InvalidArgument),
        Err(Reason::FileNotFound),
        Err(Reason::InvalidArgument),
        Err(Reason::PolicyDenied),
        Ok(()),
    ];
    assert_eq!((requests.map(write), sandbox.tree()), (expected, tree(&[("file", "new")])));
}

#[test]
fn a_file_of_many_chunks_round_trips() {
    let sandbox = Sandbox::new();
    let Sandbox { files, guard, .. } = &sandbox;
    let content = noise(3 * limits::CHUNK_BYTES + 1);
    let size = content.len() as u64;
    let uploaded = files.upload(guard, request!(UploadRequest { path: "blob", mode: 0o600 }), &content[..]);
    assert_eq!(uploaded.unwrap(), UploadResponse { size, sha256: sha256(&content), created: true });
    let mut received = Vec::new();
    let last = files.download(guard, request!(DownloadRequest { path: "blob", offset: 1_u64 }), &mut received);
    let expected =
        DownloadResponse { size: size - 1, sha256: sha256(&content[1..]), mode: 0o600, ..Default::default() };
    assert_eq!((last.unwrap(), sha256(received)), (expected, sha256(&content[1..])));
}

#[test]
fn an_upload_that_breaks_or_fills_the_disk_changes_nothing() {
    let sandbox = Sandbox::with(&[("file", "old")]);
    let content = noise(3 * limits::CHUNK_BYTES);
    for (path, append) in [("file", false), ("file", true), ("new/file", false)] {
        let request = request!(UploadRequest { path: path, append: append });
        sandbox.leave_room(u64::MAX);
        assert_eq!(failure(sandbox.files.upload(&sandbox.guard, request, content.chain(Broken))), Reason::Interrupted);
        // For an append, the room runs out after the content has arrived and part of it is in the file.
        sandbox.leave_room(limits::CHUNK_BYTES as u64 * if append { 4 } else { 1 });
        assert_eq!(failure(sandbox.files.upload(&sandbox.guard, request, &content[..])), Reason::DiskFull);
        assert_eq!(sandbox.tree(), tree(&[("file", "old")]));
    }
}

#[test]
fn concurrent_edits_and_appends_lose_nothing() {
    let sandbox = Sandbox::with(&[("file", "<0><1><2><3>")]);
    let Sandbox { files, guard, .. } = &sandbox;
    thread::scope(|threads| {
        for editor in 0..4 {
            threads.spawn(move || {
                for _ in 0..50 {
                    let old = format!("<{editor}>");
                    let new = format!("e<{editor}>");
                    files.edit(guard, request!(EditRequest { path: "file", old_text: old, new_text: new })).unwrap();
                    for path in ["file", "new/log"] {
                        files.write(guard, request!(WriteRequest { path: path, content: "a", append: true })).unwrap();
                    }
                }
            });
        }
    });
    let edits = "e".repeat(50);
    let appends = "a".repeat(200);
    let file = format!("{edits}<0>{edits}<1>{edits}<2>{edits}<3>{appends}");
    assert_eq!(sandbox.tree(), tree(&[("file", &file), ("new/log", &appends)]));
}

#[test]
fn an_append_keeps_the_file_that_a_command_has_open() {
    let sandbox = Sandbox::with(&[("log", "1")]);
    let mut command = fs::File::options().append(true).open(sandbox.at("log")).unwrap();
    sandbox.files.write(&sandbox.guard, request!(WriteRequest { path: "log", content: "2", append: true })).unwrap();
    command.write_all(b"3").unwrap();
    assert_eq!(sandbox.tree(), tree(&[("log", "123")]));
}

#[test]
fn an_edit_replaces_literal_text_and_respects_line_endings() {
    for (content, old, new, all, expected) in [
        ("a.*b", ".*", "$1", false, Ok(("a$1b", 1))),
        ("x x x", "x", "xx", true, Ok(("xx xx xx", 3))),
        ("a\r\nb\r\nc\r\n", "a\nb", "1\n2\n3", false, Ok(("1\r\n2\r\n3\r\nc\r\n", 1))),
        ("a\r\nb", "b", "b\nc", false, Ok(("a\r\nb\r\nc", 1))),
        ("a\r\nb\r\n", "\nb", "", false, Ok(("a\r\n", 1))),
        ("a\nb\na\r\nb\r\n", "a\nb", "1\n2", true, Ok(("1\n2\n1\r\n2\r\n", 2))),
        ("a\r\nb\r\n", "\r\n", "\n", true, Ok(("a\nb\n", 2))),
        ("a\nb\n", "a\r\nb", "1\r\n2", false, Ok(("1\n2\n", 1))),
        ("a\nb\n", "\n", "\r\n", true, Ok(("a\r\nb\r\n", 2))),
        ("\u{FEFF}a\r\n", "a\n", "b\n", false, Ok(("\u{FEFF}b\r\n", 1))),
        ("x x", "x", "y", false, Err(Reason::AmbiguousMatch)),
        ("aaa", "aa", "y", false, Err(Reason::AmbiguousMatch)),
        ("x", "y", "z", true, Err(Reason::NoMatch)),
        ("x", "", "z", true, Err(Reason::InvalidArgument)),
    ] {
        let sandbox = Sandbox::with(&[("file", content)]);
        let request = request!(EditRequest { path: "file", old_text: old, new_text: new, replace_all: all });
        let reply = sandbox.files.edit(&sandbox.guard, request).map_err(|error| error.reason());
        let after = tree(&[("file", expected.map_or(content, |(text, _)| text))]);
        let expected = expected.map(|(text, replacements)| EditResponse { replacements, sha256: sha256(text) });
        assert_eq!((sandbox.tree(), reply), (after, expected), "{content:?}");
    }
}

#[test]
fn an_edit_of_a_file_that_has_changed_says_so() {
    let sandbox = Sandbox::with(&[("file", "new")]);
    let request = request!(EditRequest { path: "file", old_text: "e", expected_sha256: sha256("old") });
    let message = format!(
        "{:?} has changed: its hash is {}, not {}; read it again and redo the change",
        sandbox.shown("file"),
        sha256("new"),
        sha256("old")
    );
    assert_eq!(sandbox.files.edit(&sandbox.guard, request).unwrap_err().to_string(), message);
}
