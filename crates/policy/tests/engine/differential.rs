//! Runs generated scripts in real shells, with stand-ins that record how they are run, and checks that the engine
//! foresaw every run and every written file.
//!
//! `DIFFERENTIAL_SEEDS=1000..50000` runs other seeds.

use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::{self, Stdio},
    sync::Arc,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use thimble_policy::{Command, HOME, Policies, Policy, Request, Run, Verdict};

use crate::{
    generator::{Generator, STAND_INS},
    support::{judge, named},
};

const REAL_PROGRAMS: [&str; 7] = ["bash", "sh", "env", "nice", "timeout", "xargs", "find"];
const BUILTINS: &str = "cd set shift read wait break continue return export [[";
const FIXTURES: [&str; 3] = ["a.txt", "b.txt", "d/a.txt"];
/// Records go to a pipe on descriptor 9, so that its end is seen only when every process has gone.
const LAUNCHER: &str = r#"trap '' PIPE; exec 9>&1 >/dev/null 2>&1; exec timeout -s KILL 10 "$@""#;
const RECORDER: &str = r#"
name=${0##*/}; record="$PWD$separator$name"
for word; do record="$record$separator$word"; done
printf '%s\0' "$record" >&9
case $name in
no) exit 1 ;;
say) printf '%s\n' "$*" ;;
eat) while IFS= read -r line; do printf '%s\0' "input:$line" >&9; done ;;
esac
"#;

struct Sandbox {
    _temporary: TempDir,
    bin: PathBuf,
    work: PathBuf,
}

#[derive(Debug, PartialEq)]
struct Outcome {
    records: Vec<String>,
    written: Vec<PathBuf>,
}

impl Sandbox {
    fn new() -> Self {
        let temporary = TempDir::new().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        let bin = root.join("bin");
        let work = root.join("work");
        fs::create_dir(&bin).unwrap();
        for name in STAND_INS {
            fs::write(bin.join(name), format!("#!/bin/sh\nseparator='\x1f'{RECORDER}")).unwrap();
            fs::set_permissions(bin.join(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
        for name in REAL_PROGRAMS {
            let path = env::var_os("PATH").unwrap();
            let real = env::split_paths(&path).map(|directory| directory.join(name)).find(|path| path.is_file());
            symlink(real.unwrap_or_else(|| panic!("this test needs {name}")), bin.join(name)).unwrap();
        }
        Self { _temporary: temporary, bin, work }
    }

    fn run(&self, argv: &[&str]) -> Outcome {
        fs::create_dir_all(self.work.join("d")).unwrap();
        for name in FIXTURES {
            fs::write(self.work.join(name), "").unwrap();
        }
        let mut command = process::Command::new(self.bin.join("sh"));
        command.args(["-c", LAUNCHER, "launcher"]).args(argv).current_dir(&self.work).stdin(Stdio::null());
        let output = command.env_clear().env("PATH", &self.bin).env("HOME", HOME).output().unwrap();
        let mut records: Vec<_> =
            String::from_utf8_lossy(&output.stdout).split_terminator('\0').map(str::to_owned).collect();
        let mut written = files_in(&self.work);
        written.retain(|path| !FIXTURES.iter().any(|name| *path == self.work.join(name)));
        fs::remove_dir_all(&self.work).unwrap();
        records.sort();
        written.sort();
        Outcome { records, written }
    }

    /// Judges under a policy that allows only stand-ins and harmless builtins, and writing only in the sandbox.
    fn judge(&self, script: &str, more_rules: &[Value], more_files: &[Value]) -> Option<Run> {
        let programs = STAND_INS.into_iter().chain(BUILTINS.split(' ')).map(|name| format!("{name} ..."));
        let rules = [
            json!({"name": "harmless", "verdict": "allow", "match": programs.collect::<Vec<_>>()}),
            json!({"name": "find", "verdict": "allow", "match": ["find . -name a.txt ..."]}),
        ];
        let files = [json!({"verdict": "allow", "operations": ["read", "write"], "paths": [self.work.join("**")]})];
        let rules = [&rules, more_rules].concat();
        let files = [&files, more_files].concat();
        let spec = json!({"shell": "analyze", "rules": rules, "files": files});
        let policy = Policy::compile("test", &serde_json::from_value(spec).unwrap()).unwrap();
        let request = Request { cwd: self.work.to_str().unwrap(), ..Request::new(Command::Text(script)) };
        let decision = Policies::new(Arc::new(policy), Vec::new()).judge(&request);
        decision.run.filter(|_| decision.verdict == Verdict::Allow)
    }

    /// A rule against what really happened must have stopped the script.
    fn assert_foreseen(&self, script: &str, outcome: &Outcome) {
        let mut records: Vec<_> = outcome.records.iter().filter(|record| !record.starts_with("input:")).collect();
        records.dedup();
        for record in records {
            let words: Vec<_> = record.split('\x1f').collect();
            let quoted: Vec<_> =
                words[1..].iter().map(|word| format!("'{}'", word.replace('\'', r#"'"'"'"#))).collect();
            let mut rule = json!({"name": "seen", "verdict": "deny", "match": [quoted.join(" ")]});
            if !words[2..].iter().any(|word| word.contains('/') || word.contains("..")) {
                rule["within"] = json!([words[0]]);
            }
            assert_eq!(self.judge(script, &[rule], &[]), None, "{words:?} ran unforeseen in:\n{script}");
        }
        for path in outcome.written.iter().filter(|path| !path.to_string_lossy().contains(['?', '[', '{', '*'])) {
            let rule = json!({"verdict": "deny", "operations": ["write"], "paths": [path]});
            assert_eq!(
                self.judge(script, &[], &[rule]),
                None,
                "{} was written unforeseen in:\n{script}",
                path.display()
            );
        }
    }

    /// What the script did as the engine would have it run, or `None` if the engine does not allow it.
    fn check(&self, script: &str) -> Option<Outcome> {
        let outcome = match self.judge(script, &[], &[])? {
            Run::Argv(argv) => self.run(&argv.iter().map(String::as_str).collect::<Vec<_>>()),
            Run::Script { text, needs_bash } => {
                if !needs_bash {
                    self.assert_foreseen(script, &self.run(&["sh", "-c", &text]));
                }
                self.run(&["bash", "--noprofile", "--norc", "-c", &text])
            }
        };
        self.assert_foreseen(script, &outcome);
        Some(outcome)
    }
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Leaves out the scripts whose meaning printing changes on purpose.
fn should_mean_the_same(script: &str) -> bool {
    let has = |texts: &[&str]| texts.iter().any(|text| script.contains(text));
    // After a failed assignment bash goes on at the next line, and the printed script has only one.
    let may_fail_midway = has(&["readonly"]);
    // Bash's shorthands are spelled out even for a shell that does not know them.
    let has_shorthand_for_sh = script.replace("bash", "").contains("sh -c") && has(&["{a,b}", "{1..2}", "&>", "$'"]);
    // In a substitution, bash 5.2 can lose the `;` between two commands that follow a here-document.
    let may_trip_bash = has(&["eat <<"]) && has(&["$( ", "<( "]);
    !(may_fail_midway || has_shorthand_for_sh || may_trip_bash)
}

fn seeds() -> std::ops::Range<u64> {
    let range = env::var("DIFFERENTIAL_SEEDS").unwrap_or_else(|_| "0..400".to_owned());
    let (first, end) = range.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn shells_run_nothing_that_was_not_judged() {
    let sandbox = Sandbox::new();
    let mut decidable = 0;
    let mut damaged = 0;
    let mut runs = 0;
    for seed in seeds() {
        let mut generator = Generator::new(seed);
        let script = generator.script();
        if let Some(outcome) = sandbox.check(&script) {
            decidable += 1;
            runs += outcome.records.len();
            if should_mean_the_same(&script) {
                let original = sandbox.run(&["bash", "--noprofile", "--norc", "-c", &script]);
                assert_eq!(outcome, original, "printing changed the meaning of seed {seed}:\n{script}");
            }
        }
        damaged += (0..2).filter(|_| sandbox.check(&generator.damaged(&script)).is_some()).count();
    }
    let total = seeds().count();
    println!("{decidable} of {total} scripts decidable, with {runs} runs; {damaged} damaged scripts run too");
    assert!(decidable * 2 >= total && runs >= total);
}

#[test]
fn patterns_and_replacements_keep_their_meaning() {
    let sandbox = Sandbox::new();
    for expansion in [
        "${x//+([0-9])/}",
        "${x##@(a|b)}",
        "${x%%*([[:space:]]|+([0-9]))}",
        "${x/?(a)!(z)/-}",
        r"${x/+(\(|\))/-}",
        r"${x/+\(1\)/-}",
        "${x/@($y|'|')/-}",
        "${x#*(}",
        "${x%)*}",
        "${x/(|)/-}",
        "${x/a/<&>}",
        "${x//[0-9]/&&}",
        r"${x/a/\&'&'\\&}",
        "${x/a/&(no)&}",
        r"${x/@(a)/\$(no)\<(no)}",
    ] {
        // Under `extglob`, bash matches nothing with a group that is never closed; printed, its `(` is plain text.
        let options: &[_] = if expansion == "${x#*(}" { &["-u"] } else { &["-s", "-u"] };
        for option in options {
            let uses = format!("say {expansion} \"{expansion}\" \"$(say {expansion})\"\neat <<END\n{expansion}\nEND");
            let script = format!("shopt {option} extglob\nx='a(|)+(1) 12'; y=1; {uses}");
            let Some(Run::Script { text, .. }) = judge(&named("open"), &script).run else { panic!("{script}") };
            assert_ne!(text, script, "it was not printed");
            let printed = sandbox.run(&["bash", "--norc", "-c", &text]);
            let original = sandbox.run(&["bash", "--norc", "-c", &script]);
            assert_eq!(printed, original, "{script}\nwas printed as:\n{text}");
            assert_eq!(printed.records.len(), 4, "{script}");
        }
    }
}
