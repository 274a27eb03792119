//! File rules.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use thimble_policy::{
    FileRules,
    Operation::{Delete, Read, Write},
    Policies,
    Verdict::{Allow, Ask, Deny},
    WriteScope,
};

use crate::support::{from_spec, judge, named, policy};

const GUARDED: &str = "{shell: analyze, default: allow, files: [
    {verdict: allow, operations: [read, write], paths: ['/workspace/**', '/workspace/src/**', '~/.cache/*/index']},
    {verdict: ask, operations: [write], paths: ['/workspace/*.lock', '/srv/one']},
    {name: task, verdict: deny, operations: [write], paths: ['/workspace/TASK.md', '/workspace/tests/**', '/etc/**']},
    {name: keys, verdict: deny, operations: [read, write], paths: ['**/.env', '/workspace/keys/**/*.pem']}]}";

#[test]
fn the_gateway_and_the_daemon_reach_the_same_verdicts() {
    let policies = from_spec(GUARDED);
    let sent = FileRules::from_json(&policies.file_rules().to_json()).unwrap();
    for (operation, path, verdict) in [
        (Read, "/workspace", Allow),
        (Write, "/workspace//a/./b/", Allow),
        (Write, "/home/sandbox/.cache/pip/index", Allow),
        (Write, "/home/sandbox/.cache/pip/a/index", Deny),
        (Write, "/workspace/Cargo.lock", Ask),
        (Write, "/workspace/a/Cargo.lock", Allow),
        (Write, "/workspace/TASK.md", Deny),
        (Write, "/workspace/tests", Deny),
        (Read, "/workspace/a/.env", Deny),
        (Read, "/workspace/keys/a.pem", Deny),
        (Read, "/workspace/keys/a/b/c.pem", Deny),
        (Delete, "/workspace/a", Deny),
        (Read, "/workspace-old/a", Deny),
        (Read, "/workspace/../etc/passwd", Deny),
        (Read, "workspace/a", Deny),
        (Read, "/workspace/a\0", Deny),
        (Read, "/", Deny),
        (Read, "", Deny),
    ] {
        assert_eq!(
            [policies.judge_file(operation, path).verdict, sent.verdict(operation, path.as_ref())],
            [verdict; 2],
            "{path}"
        );
    }
}

#[test]
fn names_need_not_be_utf8() {
    let verdict = |path: &[u8]| from_spec(GUARDED).file_rules().verdict(Read, OsStr::from_bytes(path).as_ref());
    assert_eq!([verdict(b"/workspace/\xff\n"), verdict(b"/workspace/keys/\xff.pem")], [Allow, Deny]);
}

#[test]
fn omitted_rules_open_the_usual_directories_and_empty_ones_open_nothing() {
    let paths = ["/workspace/a", "/tmp/a", "/home/sandbox/a", "/etc/hosts"];
    assert_eq!(paths.map(|path| from_spec("{}").judge_file(Delete, path).verdict), [Allow, Allow, Allow, Deny]);
    assert_eq!(paths.map(|path| from_spec("{files: []}").judge_file(Read, path).verdict), [Deny; 4]);
}

#[test]
fn damaged_rules_fail_closed() {
    assert!(FileRules::from_json("{}").is_err());
    let empty = FileRules::from_json(r#"{"policies": []}"#).unwrap();
    assert_eq!(empty.verdict(Read, "/workspace".as_ref()), Deny);
    assert_eq!(empty.write_scopes(), [scope(&[], &[])]);
}

#[test]
fn only_named_file_rules_can_be_approved_for_a_session() {
    assert_eq!(
        named("coding").judge_file(Delete, "/workspace/a").asking_rules(),
        Some(vec!["coding/delete".to_owned()])
    );
    assert_eq!(from_spec(GUARDED).judge_file(Write, "/srv/one").asking_rules(), None);
}

#[test]
fn a_redirection_to_an_unknown_name_needs_every_possible_name_allowed() {
    assert_eq!(judge(&named("coding"), "echo > /tmp/log.$$").verdict, Allow);
    let decision = judge(&from_spec(GUARDED), "echo > log.$$");
    assert_eq!((decision.verdict, decision.hidden_denials), (Ask, vec!["keys".to_owned(), "task".to_owned()]));
    assert_eq!(judge(&named("coding"), "echo > /etc/log.$$").verdict, Deny);
}

fn scope(allow: &[&str], except: &[&str]) -> WriteScope {
    WriteScope { allow: allow.iter().map(PathBuf::from).collect(), except: except.iter().map(PathBuf::from).collect() }
}

#[test]
fn write_scopes_reach_the_nearest_literal_directory() {
    let coding = scope(&["/home/sandbox", "/tmp", "/workspace"], &[]);
    for (policies, scopes) in [
        (named("open"), vec![]),
        (named("review"), vec![scope(&["/workspace/notes"], &[])]),
        (Policies::new(policy("coding"), vec![policy("open"), policy("readonly")]), vec![coding, scope(&[], &[])]),
        (
            from_spec(GUARDED),
            vec![scope(
                &["/home/sandbox/.cache", "/srv/one", "/workspace"],
                &["/workspace/TASK.md", "/workspace/tests"],
            )],
        ),
        (
            from_spec("{extends: open, files: [{verdict: deny, operations: [write], paths: ['/etc/**']}]}"),
            vec![scope(&["/"], &["/etc"])],
        ),
        (
            from_spec("{extends: coding, files: [{verdict: deny, operations: [write], paths: ['/**']}]}"),
            vec![scope(&[], &[])],
        ),
    ] {
        assert_eq!(policies.file_rules().write_scopes(), scopes);
    }
}

#[test]
fn text_that_does_not_parse_could_write_anywhere() {
    assert_eq!(judge(&from_spec("{shell: analyze, default: allow}"), "coproc echo > /etc/hosts").verdict, Ask);
}
