//! What a decision says, and what it has run.

use std::collections::BTreeMap;

use thimble_policy::{
    Command, Operation, Policies, Policy, Request, Run, Stdin,
    Verdict::{self, Allow, Ask, Deny},
};

use crate::support::{from_spec, judge, named, policy, strings};

fn assert_verdicts(policies: &Policies, table: &[(&str, Verdict)]) {
    let got: Vec<_> = table.iter().map(|(command, _)| (*command, judge(policies, command).verdict)).collect();
    assert_eq!(got, table);
}

#[test]
fn a_plain_command_runs_without_a_shell() {
    for (command, argv) in [
        ("  ls   -l 'a b' c\\ d", &["ls", "-l", "a b", "c d"][..]),
        ("echo {a,b} $'\\t'", &["echo", "a", "b", "\t"]),
        ("git show HEAD@{1} HEAD~2", &["git", "show", "HEAD@{1}", "HEAD~2"]),
        ("bash -lc 'ls  # x'", &["bash", "-c", "ls"]),
        ("env A=1 bash --login -c \"sh -l -c 'l'''s\"", &["env", "A=1", "bash", "-c", "sh -c ls"]),
    ] {
        assert_eq!(judge(&named("open"), command).run, Some(Run::Argv(strings(argv))));
    }
}

#[test]
fn anything_else_runs_as_printed_from_its_tree() {
    for (command, text, needs_bash) in [
        ("cd src", "cd src", false),
        ("echo --help", "echo --help", false),
        ("ls *.py  # list\nwc `ls`", "ls *.py; wc $(ls)", false),
        ("a |& b &> log &", "a 2>&1 | b > log 2>&1 &", false),
        ("echo \"a $b\" ~/c", "echo \"a ${b}\" \"${HOME}\"/c", false),
        ("cat <<END > a\nEOF\nEND", "cat <<'EOF1' > a\nEOF\nEOF1\n", false),
        ("cat <<END\n$a \\$b\nEND\nls", "{ cat <<EOF\n${a} \\$b\nEOF\nls\n}", false),
        ("echo \"$(cat <<'END'\nit's\nEND\n)\"", "echo \"$(cat <<< 'it'\\''s')\"", true),
        ("[[ -f a ]]", "[[ -f a ]]", true),
        ("source a", "source a", true),
        ("set -o pipefail", "set -o pipefail", true),
        ("echo -e 'a\\n' | wc", "echo -e 'a\\n' | wc", true),
        ("bash -c '[[ a ]]' | wc", "bash -c '[[ -n a ]]' | wc", false),
        ("select x in a; do :; done", "select x in a; do :; done", true),
    ] {
        assert_eq!(judge(&named("open"), command).run, Some(Run::Script { text: text.to_owned(), needs_bash }));
    }
}

#[test]
fn argv_is_judged_as_its_quoted_text() {
    for (argv, verdict) in [
        (&["echo", "$(git push)", ">", "/etc/hosts"][..], Allow),
        (&["git", "push"], Deny),
        (&["bash", "-lc", "ls; git push"], Deny),
        (&["eval", "git push"], Deny),
        (&["env", "PATH=/tmp", "ls"], Ask),
        (&["A=1", "ls"], Ask),
        (&["git status"], Ask),
    ] {
        assert_eq!(named("coding").judge(&Request::new(Command::Argv(&strings(argv)))).verdict, verdict, "{argv:?}");
    }
}

#[test]
fn a_requests_variables_are_judged_as_assignments() {
    for (policy, name, value, command, verdict) in [
        ("locked", "CI", "1", "python -m pytest -q", Allow),
        ("locked", "PYTHONPATH", "/tmp", "python -m pytest -q", Deny),
        ("coding", "PYTHONPATH", "src", "pytest", Allow),
        ("coding", "LD_PRELOAD", "a.so", "ls", Ask),
        ("coding", "BASH_FUNC_ls%%", "() { id; }", "ls | wc", Ask),
        ("coding", "SHELLOPTS", "xtrace", "ls | wc", Ask),
        ("coding", "app.mode", "test", "ls", Allow),
        ("coding", "A=B", "", "ls", Deny),
        ("coding", "x", "push", "git $x", Deny),
        ("coding", "x", "status", "git $x", Allow),
        ("coding", "0", "ls", "$0", Ask),
        ("coding", "n", "a[$(id)]", "echo $((n))", Ask),
        ("open", "PATH", "/tmp", "ls", Allow),
    ] {
        let env = BTreeMap::from([(name.to_owned(), value.to_owned())]);
        let decision = named(policy).judge(&Request { env: &env, ..Request::new(Command::Text(command)) });
        assert_eq!(decision.verdict, verdict, "{policy} {name} {command}");
    }
}

#[test]
fn a_requests_directory_is_where_paths_start() {
    for (cwd, command, verdict) in [
        ("/workspace/notes", "echo x > a", Allow),
        ("/workspace/src/", "cat ../README.md", Allow),
        ("/etc", "cat passwd", Deny),
        ("/etc", "ls", Deny),
        ("/workspace/../etc", "ls -l", Deny),
        ("src", "true", Deny),
    ] {
        assert_eq!(
            named("review").judge(&Request { cwd, ..Request::new(Command::Text(command)) }).verdict,
            verdict,
            "{cwd}"
        );
    }
}

#[test]
fn stdin_is_judged_as_a_pipe_and_streams_need_permission() {
    for (policy, stdin, command, verdict) in [
        ("coding", Stdin::Bytes(b"data"), "python app.py", Allow),
        ("coding", Stdin::Bytes(b"print(1)"), "python", Ask),
        ("coding", Stdin::Bytes(b"ls"), "cd src && bash", Deny),
        ("blocklist", Stdin::Bytes(b"git push"), "sh", Deny),
        ("blocklist", Stdin::Bytes(b"\xff"), "sh", Ask),
        ("coding", Stdin::Stream, "cat", Ask),
        ("coding", Stdin::Stream, "bash", Deny),
        ("coding", Stdin::Terminal, "bash", Ask),
        ("coding", Stdin::Terminal, "git push", Deny),
        ("review", Stdin::Stream, "cat", Deny),
        ("blocklist", Stdin::Terminal, "ls", Deny),
        ("open", Stdin::Terminal, "bash -l", Allow),
    ] {
        let decision = named(policy).judge(&Request { stdin, ..Request::new(Command::Text(command)) });
        assert_eq!(decision.verdict, verdict, "{policy} {stdin:?} {command}");
    }
}

#[test]
fn a_decision_explains_each_part() {
    let decision =
        judge(&named("coding"), "cd api && curl -s https://me@api.example.com:8443/v1 > out.json; rm /tmp/a");
    let parts: Vec<_> = decision.parts.iter().map(|part| (&*part.text, part.verdict, part.rule.as_deref())).collect();
    assert_eq!(
        parts,
        [
            ("cd api", Allow, Some("shell")),
            ("write /workspace/api/out.json", Allow, Some("edit")),
            ("curl -s https://me@api.example.com:8443/v1", Ask, Some("network")),
            ("rm /tmp/a", Ask, Some("delete")),
        ]
    );
    assert_eq!(decision.files, [(Operation::Write, "/workspace/api/out.json".to_owned())]);
    assert_eq!(decision.paths, ["/workspace/api", "/tmp/a"]);
    assert_eq!(decision.hosts, ["api.example.com"]);
    assert_eq!(decision.asking_rules(), Some(strings(&["coding/delete", "coding/network"])));
}

#[test]
fn a_reason_names_the_rule_and_says_what_to_do() {
    for (policy, command, reason) in [
        (
            "review",
            "ls; rm -r a",
            "`rm -r a` is denied by the rule \"remove-tree\" of the policy \"review\". Delete files one by one.",
        ),
        (
            "review",
            "echo > a",
            "`write /workspace/a` is denied by the file rules of the policy \"review\". \
             You may write /workspace/notes/**.",
        ),
        (
            "review",
            "ls /",
            "`ls /` is denied by the default of the policy \"review\". No rule matches it. \
             The rule \"look\" allows it only with paths in /workspace.",
        ),
        (
            "review",
            "git log",
            "`git log` is denied by the default of the policy \"review\". No rule matches it. \
             The policy allows `git log --oneline`, `git show *`, `git status`.",
        ),
    ] {
        assert_eq!(judge(&named(policy), command).reason, reason);
    }
    let denied = judge(&named("coding"), "git push");
    assert_eq!(denied.alternative.as_deref(), Some("Commit locally, and say that the work is ready."));
    assert_eq!((denied.rule.as_deref(), denied.run), (Some("push"), None));
}

#[test]
fn default_and_undecidable_verdicts_show_what_they_might_hide_and_have_no_rule_to_approve() {
    let all = ["pipe-to-shell", "privilege", "publish", "push", "system"];
    for (command, undecidable, hidden) in [
        ("frobnicate", false, &[][..]),
        ("rm a; git p", false, &["push"]),
        ("git $x", true, &["push"]),
        ("rm a; $x", true, &all),
        ("PATH=/tmp ls", true, &all),
    ] {
        let decision = judge(&named("coding"), command);
        assert_eq!((decision.verdict, decision.asking_rules(), decision.rule), (Ask, None, None), "{command}");
        assert_eq!((decision.undecidable, decision.hidden_denials), (undecidable, strings(hidden)), "{command}");
    }
}

#[test]
fn a_restriction_only_narrows() {
    let narrowed = Policies::new(policy("coding"), vec![policy("readonly"), policy("open")]);
    assert_verdicts(&narrowed, &[("git status", Allow), ("pytest", Deny), ("rm a", Deny), ("ls > a", Deny)]);
    assert_eq!(judge(&narrowed, "pytest").policy, "readonly");
    let not_widened = Policies::new(policy("locked"), vec![policy("open")]);
    assert_verdicts(&not_widened, &[("python -m pytest -q", Allow), ("ls", Deny), ("python -m pytest -q | cat", Deny)]);
    let ports = |policies: &Policies| [80, 1024, 65535].map(|port| policies.judge_port(port).verdict);
    assert_eq!(
        [ports(&named("coding")), ports(&narrowed), ports(&not_widened)],
        [[Deny, Allow, Allow], [Deny; 3], [Deny; 3]]
    );
}

#[test]
fn a_refusing_policy_denies_everything_and_says_why() {
    let refusing = std::sync::Arc::new(Policy::refusing("gone", "it does not exist"));
    for policies in [Policies::new(refusing.clone(), vec![]), Policies::new(policy("open"), vec![refusing])] {
        for decision in
            [judge(&policies, "x=1"), policies.judge_file(Operation::Read, "/workspace"), policies.judge_port(80)]
        {
            assert_eq!((decision.verdict, &*decision.policy), (Deny, "gone"));
            assert!(decision.reason.contains("it does not exist"), "{}", decision.reason);
        }
        assert_eq!(policies.file_rules().verdict(Operation::Read, "/workspace".as_ref()), Deny);
    }
}

#[test]
fn patterns_match_as_documented() {
    let policies = from_spec(
        "{rules: [{name: a, verdict: allow,
           match: ['one *', 'any ...', 'file src/*.py', \"star '*'\", './run.sh', 'py3.* x']},
          {name: b, verdict: allow, match: ['lint ...'], flags: [--check]},
          {name: c, verdict: allow, match: ['tool go'], leadingOptions: ['-q', '-C *']},
          {name: d, verdict: deny, match: ['any stop', 'any ./key ...']}]}",
    );
    let allowed = [
        "one a",
        "any",
        "any -x y",
        "file src/a/b.py",
        "star '*'",
        "./run.sh",
        "/workspace/run.sh",
        "py3.9 x",
        "lint . --check",
        "tool -C d -q go",
        "any stop now",
    ];
    let denied = [
        "one",
        "one a b",
        "one -a",
        "file src/../../a.py",
        "star a",
        "run.sh",
        "/tmp/run.sh",
        "py3./../x x",
        "lint .",
        "lint -- --check",
        "tool -x go",
        "any -v stop",
        "any key",
    ];
    assert_verdicts(&policies, &allowed.map(|command| (command, Allow)));
    assert_verdicts(&policies, &denied.map(|command| (command, Deny)));
}

#[test]
fn inline_code_needs_a_rule_that_says_so() {
    let rules =
        |inline| format!("rules: [{{name: a, verdict: allow, match: ['python ...', 'sh ...'], inlineCode: {inline}}}]");
    for (shell, inline, verdict) in [("forbid", false, Deny), ("forbid", true, Allow), ("analyze", false, Deny)] {
        let policies = from_spec(&format!("{{shell: {shell}, {}}}", rules(inline)));
        assert_verdicts(&policies, &[("python a.py", Allow), ("python -c 1", verdict), ("sh -c id", verdict)]);
    }
    let analyzing = from_spec(&format!("{{shell: analyze, {}}}", rules(true)));
    assert_verdicts(&analyzing, &[("python -c 1", Allow), ("python a.py | sh", Allow), ("sh -c id", Deny)]);
}

#[test]
fn a_rule_that_spells_out_a_wrapped_command_allows_it() {
    for shell in ["forbid", "analyze"] {
        let policies = from_spec(&format!(
            "{{shell: {shell}, rules: [{{name: a, verdict: allow,
               match: ['uv run pytest ...', 'env CI=1 timeout * make', 'npx ...', 'env * ls']}},
              {{name: b, verdict: deny, match: ['pytest --pdb ...']}}]}}"
        ));
        assert_verdicts(
            &policies,
            &[
                ("uv run pytest -q", Allow),
                ("env CI=1 timeout 5 make", Allow),
                ("pytest", Deny),
                ("npx id", Deny),
                ("env id ls", Deny),
                ("uv run pytest --pdb", Deny),
            ],
        );
    }
}

#[test]
fn deny_rules_see_through_wrappers_even_where_shell_syntax_is_forbidden() {
    let policies = from_spec("{default: allow, rules: [{name: a, verdict: deny, match: ['git push ...']}]}");
    assert_verdicts(
        &policies,
        &[("env ls", Allow), ("env git push", Deny), ("sh -c 'git push'", Deny), ("ls | wc", Deny)],
    );
}

#[test]
fn an_unattended_agent_gets_installs_and_deletions_through_overrides() {
    let policies =
        from_spec("{extends: coding, default: deny, overrides: {install: allow, delete: allow, network: deny}}");
    let allowed = [
        "pip install -e .",
        "python3 -m pip install x",
        ".venv/bin/pip install x",
        "npm ci",
        "yarn",
        "uv sync",
        "go get ./...",
        "cargo add x",
        "uvx ruff",
        "rm -rf build",
        "find . -delete",
    ];
    assert_verdicts(&policies, &allowed.map(|command| (command, Allow)));
    assert_verdicts(
        &policies,
        &[("curl example.com", Deny), ("sudo pip install x", Deny), ("/tmp/pip install x", Deny), ("python -c 1", Ask)],
    );
    assert_eq!(policies.judge_file(Operation::Delete, "/workspace/a").verdict, Allow);
}

#[test]
fn braces_are_shell_syntax_only_if_they_expand() {
    assert_verdicts(
        &from_spec("{rules: [{name: log, verdict: allow, match: [git log ...]}]}"),
        &[
            ("git log @{u}..HEAD", Allow),
            ("git log --format={%h},%s", Allow),
            ("git log {a,b}", Deny),
            ("git log {1..1}", Deny),
        ],
    );
}

#[test]
fn every_rule_that_asks_is_named_even_where_two_match_one_thing() {
    let policies = from_spec(
        "{shell: analyze, default: ask,
          rules: [{name: any, verdict: ask, match: ['mkdir ...']}, {name: system, verdict: ask, match: ['mkdir /etc']}],
          files: [{name: all, verdict: ask, operations: [write], paths: ['/**']},
                  {name: keys, verdict: ask, operations: [write], paths: ['/**/*.key']}]}",
    );
    for (command, rules, is_grantable) in [
        ("mkdir a", &["any"][..], true),
        ("mkdir /etc", &["any", "system"], true),
        ("mkdir a > a.key", &["all", "any", "keys"], true),
        ("mkdir a; other", &["", "any"], false),
    ] {
        let decision = judge(&policies, command);
        let mut asking: Vec<_> = decision.asks.iter().map(|ask| ask.rule.clone().unwrap_or_default()).collect();
        assert_eq!(decision.asks[0].reason, decision.reason);
        asking.sort();
        assert_eq!((asking, decision.asking_rules().is_some()), (strings(rules), is_grantable), "{command}");
    }
}

#[test]
fn a_summary_quotes_nothing_of_the_request() {
    let env = [("K".to_owned(), "hunter2".to_owned())].into();
    for command in ["curl $K", "git push $K", "$K", "echo > /etc/$K", r#"bash -c "$K ((("#, "git $K $unknown"] {
        let decision = named("coding").judge(&Request { env: &env, ..Request::new(Command::Text(command)) });
        assert_ne!(decision.verdict, Allow, "{command}");
        let mut summaries = decision.asks.iter().map(|ask| &ask.summary).chain([&decision.summary]);
        assert!(summaries.all(|summary| summary.contains("coding") && !summary.contains("hunter2")), "{decision:?}");
    }
}
