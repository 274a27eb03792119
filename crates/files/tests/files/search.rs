//! Glob and Grep.

use prost::Message;
use thimble_files::limits;
use thimble_proto::Reason;
use thimble_proto::v1::{GlobRequest, GrepLine, GrepMatch, GrepRequest, GrepResponse};

use crate::sandbox::{Sandbox, failure, request};

fn project() -> Sandbox {
    let names = [".env", ".github/ci.yml", "[id].ts", "hidden/x.py", "src/app/main.py", "src/lib.rs", "top.py", "é.c"];
    let sandbox = Sandbox::with(&names.map(|name| (name, "")));
    sandbox.link("out", "../outside");
    sandbox.link("src/link.rs", "lib.rs");
    sandbox
}

fn glob(sandbox: &Sandbox, request: &GlobRequest) -> String {
    let reply = sandbox.files.glob(&sandbox.guard, &GlobRequest { relative_paths: true, ..request.clone() }).unwrap();
    reply.matches.into_iter().map(|info| info.path).collect::<Vec<_>>().join(" ")
}

/// Each match as `PATH:LINE`.
fn grep(sandbox: &Sandbox, request: &GrepRequest) -> (String, bool) {
    let reply = sandbox.files.grep(&sandbox.guard, request).unwrap();
    let places = reply.matches.into_iter().map(|found| format!("{}:{}", found.path, found.line.unwrap().number));
    (places.collect::<Vec<_>>().join(" ").replace(&sandbox.shown(""), ""), reply.truncated)
}

#[test]
fn a_glob_at_any_depth_finds_files_by_their_names() {
    let sandbox = project();
    for (pattern, expected) in [
        ("*.py", "src/app/main.py top.py"),
        ("/*.py", "top.py"),
        ("src/**/*.py", "src/app/main.py"),
        ("*.yml", ".github/ci.yml"),
        ("**/*.yml", ""),
        (".env", ".env"),
        ("*env", ""),
        ("{top,src/{lib,app/main}}.{py,rs}", "src/app/main.py src/lib.rs top.py"),
        ("l[^a-h]*.rs", "src/lib.rs src/link.rs"),
        ("?.c", "é.c"),
        (r"\[id\].ts", "[id].ts"),
        ("secret", ""),
        (&sandbox.shown("src/*.rs"), "src/lib.rs src/link.rs"),
    ] {
        assert_eq!(glob(&sandbox, request!(GlobRequest { pattern: pattern, any_depth: true })), expected, "{pattern}");
    }
}

#[test]
fn a_plain_glob_goes_only_as_deep_as_it_says() {
    let sandbox = project();
    for (pattern, hidden, expected) in [
        ("*", false, "[id].ts out src top.py é.c"),
        ("*/", true, ".github src"),
        ("src/**", false, "src/app src/app/main.py src/lib.rs src/link.rs"),
        ("**/*.yml", true, ".github/ci.yml"),
        ("**/**/t**.py", false, "top.py"),
        ("out/*", false, ""),
    ] {
        let request = request!(GlobRequest { pattern: pattern, include_directories: true, include_hidden: hidden });
        assert_eq!(glob(&sandbox, request), expected, "{pattern}");
    }
}

#[test]
fn a_glob_says_when_there_is_more() {
    let sandbox = project();
    let reply = sandbox
        .files
        .glob(&sandbox.guard, request!(GlobRequest { pattern: "**", path: "src", max_matches: 1_u32 }))
        .unwrap();
    let paths: Vec<_> = reply.matches.into_iter().map(|info| info.path).collect();
    assert_eq!((paths, reply.truncated), (vec![sandbox.shown("src/app/main.py")], true));
}

#[test]
fn bad_patterns_are_refused() {
    let Sandbox { files, guard, .. } = &Sandbox::new();
    for pattern in ["", "../*", "[a-", &"{a,b}".repeat(30)] {
        assert_eq!(failure(files.glob(guard, request!(GlobRequest { pattern: pattern }))), Reason::InvalidArgument);
    }
    for pattern in ["(", "a\nb", r"(\w{1000}){1000}"] {
        assert_eq!(
            failure(files.grep(guard, request!(GrepRequest { pattern: pattern, regex: true }))),
            Reason::InvalidArgument
        );
    }
}

#[test]
fn a_tree_that_is_too_deep_is_reported() {
    let sandbox = Sandbox::with(&[(&("d/".repeat(limits::DEPTH) + "file"), "")]);
    let reply = sandbox.files.glob(&sandbox.guard, request!(GlobRequest { pattern: "**/file" })).unwrap();
    assert_eq!((reply.matches, reply.unreadable.len()), (vec![], 1));
}

#[test]
fn grep_is_literal_unless_asked_and_reads_only_allowed_text() {
    let sandbox = Sandbox::with(&[
        (".gitignore", "*.log\n"),
        ("a.rs", "a.c\r\nabc\r\nA.C\r\n"),
        ("binary", "\0a.c"),
        ("hidden/file", "a.c"),
        ("sub/b.py", "\u{FEFF}a.c"),
        ("sub/c.log", "a.c"),
    ]);
    sandbox.link("out", "../outside/secret");
    for (request, expected) in [
        (request!(GrepRequest { pattern: "a.c" }), "a.rs:1 sub/b.py:1 sub/c.log:1"),
        (request!(GrepRequest { pattern: "^a.c$", regex: true, skip_ignored: true }), "a.rs:1 a.rs:2 sub/b.py:1"),
        (request!(GrepRequest { pattern: "a.c", ignore_case: true, path: "a.rs" }), "a.rs:1 a.rs:3"),
        (request!(GrepRequest { pattern: "a.c", glob: "*.py" }), "sub/b.py:1"),
        (request!(GrepRequest { pattern: "a.c", path: "sub", skip_ignored: true }), "sub/b.py:1"),
        (request!(GrepRequest { pattern: "classified" }), ""),
    ] {
        assert_eq!(grep(&sandbox, request), (expected.into(), false), "{request:?}");
    }
}

#[test]
fn grep_gives_each_line_of_context_once() {
    let sandbox = Sandbox::with(&[("file", "1\n2\nx\n4\nx\r\n6\n7\n")]);
    let line = |number, text: &'static str| GrepLine { number, text: text.into(), truncated: false };
    let found =
        |number, before, after| GrepMatch { path: sandbox.shown("file"), line: Some(line(number, "x")), before, after };
    let matches = vec![found(3, vec![line(2, "2")], vec![line(4, "4")]), found(5, vec![], vec![line(6, "6")])];
    let reply = sandbox.files.grep(&sandbox.guard, request!(GrepRequest { pattern: "x", context_lines: 1_u32 }));
    assert_eq!(reply.unwrap(), GrepResponse { matches, ..Default::default() });
}

#[test]
fn grep_returns_the_first_matches_and_is_truncated_only_if_there_are_more() {
    let sandbox = Sandbox::new();
    (100..200).for_each(|name| sandbox.put(name.to_string(), "x\nx\n"));
    let capped = |count: u32| grep(&sandbox, request!(GrepRequest { pattern: "x", max_matches: count }));
    assert_eq!(capped(3), ("100:1 100:2 101:1".into(), true));
    assert_eq!((capped(199).1, capped(200).1), (true, false));
}

#[test]
fn grep_cuts_long_lines_around_the_match_and_fits_in_a_reply() {
    let padding = "-".repeat(3000);
    let sandbox = Sandbox::with(&[("file", &format!("{padding}x{padding}\n").repeat(2000))]);
    let reply = sandbox.files.grep(&sandbox.guard, request!(GrepRequest { pattern: "x" })).unwrap();
    assert!(reply.truncated && reply.encoded_len() < 4 << 20);
    let text = format!("{}x{}", &padding[..512], &padding[..1535]).into();
    assert_eq!(reply.matches[0].line, Some(GrepLine { number: 1, text, truncated: true }));
}
