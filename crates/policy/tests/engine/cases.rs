//! The tables in `tests/cases`.

use std::collections::BTreeMap;

use thimble_policy::{Run, Verdict};

use crate::{
    routine,
    support::{judge, named},
};

/// Commands by policy and by expected verdict.
type Table = BTreeMap<String, BTreeMap<String, Vec<String>>>;

const CORE: &str = include_str!("../cases/core.yaml");
const EVASIONS: &str = include_str!("../cases/evasions.yaml");

fn rows(table: &str) -> Vec<(String, String, String)> {
    let mut rows = Vec::new();
    for (policy, groups) in serde_saphyr::from_str::<Table>(table).unwrap() {
        for (expected, commands) in groups {
            rows.extend(commands.into_iter().map(|command| (policy.clone(), expected.clone(), command)));
        }
    }
    rows
}

pub fn all_commands() -> Vec<String> {
    [CORE, EVASIONS].into_iter().flat_map(rows).map(|(_, _, command)| command).chain(routine::commands()).collect()
}

fn assert_verdicts(table: &str) {
    let rows = rows(table);
    let mut wrong = Vec::new();
    for (policy, expected, command) in &rows {
        let decision = judge(&named(policy), command);
        let is_right = match expected.as_str() {
            "stopped" => decision.verdict != Verdict::Allow,
            verdict => verdict == decision.verdict.to_string(),
        };
        if !is_right {
            wrong.push(format!("{policy}: expected {expected}: {command:?}: {}", decision.reason));
        }
    }
    println!("{} cases", rows.len());
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn core_cases_get_their_verdicts() {
    assert_verdicts(CORE);
}

#[test]
fn evasions_are_stopped_and_their_harmless_twins_are_not() {
    assert_verdicts(EVASIONS);
}

#[test]
fn coding_lets_routine_commands_through_and_denies_none() {
    let coding = named("coding");
    let commands = routine::commands();
    let decisions = commands.iter().map(|command| (command, judge(&coding, command)));
    let stopped: Vec<_> = decisions.filter(|(_, decision)| decision.verdict != Verdict::Allow).collect();
    for (command, decision) in &stopped {
        println!("{command:?}: {}", decision.reason);
    }
    println!("{} of {} allowed", commands.len() - stopped.len(), commands.len());
    assert!(stopped.len() * 20 <= commands.len());
    assert!(stopped.iter().all(|(_, decision)| decision.verdict == Verdict::Ask));
}

#[test]
fn open_runs_every_case() {
    let open = named("open");
    let refused: Vec<_> = all_commands().into_iter().filter(|command| judge(&open, command).run.is_none()).collect();
    assert_eq!(refused, Vec::<String>::new());
}

#[test]
fn printing_settles_and_keeps_the_verdict() {
    let open = named("open");
    let coding = named("coding");
    for command in all_commands() {
        let Some(Run::Script { text, .. }) = judge(&open, &command).run else { continue };
        let again = judge(&open, &text).normalized;
        assert_eq!(judge(&open, &again).normalized, again, "{command:?}");
        assert_eq!(judge(&coding, &text).verdict, judge(&coding, &command).verdict, "{command:?} as {text:?}");
    }
}
