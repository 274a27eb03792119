//! How much of a request that needs approval is shown to whom.
//!
//! | Reader | Sees |
//! |---|---|
//! | kubectl and the webhook | The redacted command, and of `env` and stdin only what chooses the code that runs |
//! | The API | All of it, but for the secrets that can be recognized |
//! | An approver who asks to reveal it | All of it |

use std::collections::BTreeMap;

use prost::Message;
use thimble_audit::redact::{self, MARK};
use thimble_model::{
    resources::{AskingRule, SandboxApproval, SandboxApprovalSpec},
    text::{clip, visible},
};
use thimble_policy::{Command, Decision, HOME, Outline, Request, Stdin, WORKSPACE};
use thimble_proto::v1;

use crate::sealing::Sealer;

/// How many of the variables that a command names are tested for their effect. The others are withheld.
const MAX_TESTED: usize = 8;

/// The fields of a SandboxApproval that describe the request. `exact` is the request as it is.
pub fn for_object(exact: &v1::Approval, decision: &Decision) -> SandboxApprovalSpec {
    let command = redact::command(&exact.command).into_owned();
    let rules = decision.asks.iter().map(|ask| AskingRule {
        policy: ask.policy.clone(),
        rule: ask.rule.clone().unwrap_or_default(),
        reason: ask.summary.clone(),
    });
    let rules: Vec<_> = rules.collect();
    // A path or a host may have been expanded from a variable.
    let known = [&command, &exact.cwd, WORKSPACE, HOME].join(" ").to_lowercase();
    let is_written_out = |name: &&String| name.to_lowercase().split('/').all(|part| known.contains(part));
    let (env, stdin) = what_chooses_code(exact);
    SandboxApprovalSpec {
        kind: exact.kind.clone(),
        summary: clip(&visible(&clip(&command, 80)), 80),
        cwd: exact.cwd.clone(),
        rule_names: rules.iter().map(AskingRule::short_name).collect::<Vec<_>>().join(","),
        policy: decision.policy.clone(),
        rule: decision.rule.clone().unwrap_or_default(),
        reason: decision.summary.clone(),
        alternative: decision.alternative.clone().unwrap_or_default(),
        asking_rules: decision.asking_rules().unwrap_or_default(),
        files: exact.files.iter().filter(is_written_out).cloned().collect(),
        hosts: exact.hosts.iter().filter(is_written_out).cloned().collect(),
        intent: redact::prose(&exact.intent).into_owned(),
        command,
        env,
        stdin,
        rules,
        ..SandboxApprovalSpec::default()
    }
}

/// The variables and stdin, each withheld unless the command would run other code without it.
fn what_chooses_code(exact: &v1::Approval) -> (BTreeMap<String, String>, String) {
    let outline = |env: &BTreeMap<String, String>, stdin: &str| {
        let stdin = Stdin::Bytes(stdin.as_bytes());
        Outline::of(&Request { command: Command::Text(&exact.command), env, cwd: &exact.cwd, stdin })
    };
    let whole = std::cell::LazyCell::new(|| outline(&exact.env, &exact.stdin));
    let named = exact.env.keys().filter(|name| exact.command.contains(*name));
    let tested: Vec<_> = named.take(MAX_TESTED).collect();
    let chooses_code = |name: &String| {
        let without = || exact.env.clone().into_iter().filter(|(other, _)| other != name).collect();
        thimble_policy::can_change_what_runs(name)
            || tested.contains(&name) && outline(&without(), &exact.stdin) != *whole
    };
    let shown = |(name, value): (&String, &String)| {
        (name.clone(), if chooses_code(name) { redact::data(value).into_owned() } else { MARK.to_owned() })
    };
    let is_code = || whole.as_ref().is_some_and(|it| it.takes_code_from_stdin) || outline(&exact.env, "") != *whole;
    let stdin = if exact.stdin.is_empty() || is_code() {
        redact::data(&exact.stdin).into_owned()
    } else {
        format!("{MARK} ({} bytes)", exact.stdin.len())
    };
    (exact.env.iter().map(shown).collect(), stdin)
}

/// The request as its object shows it.
pub fn from_object(approval: &SandboxApproval) -> v1::Approval {
    let spec = approval.spec.clone();
    let rule = |AskingRule { policy, rule, reason }| v1::AskingRule { policy, rule, reason };
    v1::Approval {
        kind: spec.kind,
        command: spec.command,
        cwd: spec.cwd,
        env: spec.env,
        stdin: spec.stdin,
        reason: spec.reason,
        rules: approval.rules().into_iter().map(rule).collect(),
        files: spec.files,
        hosts: spec.hosts,
        intent: spec.intent,
        ..v1::Approval::default()
    }
}

/// The request as it is. `None` if it was sealed with a key that is gone.
pub fn exact(approval: &SandboxApproval, sealer: &Sealer) -> Option<v1::Approval> {
    let spec = &approval.spec;
    if spec.sealed.is_empty() {
        return Some(from_object(approval));
    }
    v1::Approval::decode(&*sealer.open(&spec.fingerprint, &spec.sealed)?).ok()
}

/// The command that an approver gave instead, which is empty if there is none.
pub fn exact_edit(approval: &SandboxApproval, sealer: &Sealer) -> Option<String> {
    let status = approval.decision();
    if status.sealed_edit.is_empty() {
        return Some(status.edited_command);
    }
    String::from_utf8(sealer.open(&approval.spec.fingerprint, &status.sealed_edit)?).ok()
}

/// What the API shows by default.
pub fn without_secrets(exact: v1::Approval, in_object: v1::Approval) -> v1::Approval {
    let shown = |(name, value): (&String, &String)| {
        let is_withheld = redact::is_secret_name(name) && in_object.env.get(name).is_none_or(|value| value == MARK);
        (name.clone(), if is_withheld { MARK.to_owned() } else { redact::data(value).into_owned() })
    };
    let env: BTreeMap<_, _> = exact.env.iter().map(shown).collect();
    let stdin = redact::data(&exact.stdin).into_owned();
    let command = redact::command(&in_object.command).into_owned();
    let intent = redact::prose(&exact.intent).into_owned();
    // Reasons, files and hosts quote the request with its variables expanded.
    let is_quotable = env == exact.env && stdin == exact.stdin && command == exact.command;
    let rest = if is_quotable { exact } else { in_object };
    v1::Approval { command, env, stdin, intent, ..rest }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use thimble_policy::{PRESETS, Policies, Policy, parse_documents};

    use super::*;

    /// The request in its object, and through the API.
    fn views(command: &str, env: &[(&str, &str)], stdin: &str) -> [v1::Approval; 2] {
        let preset = PRESETS.iter().find(|(name, _)| *name == "coding").unwrap().1;
        let policy = Policy::compile("coding", &parse_documents(preset).unwrap()[0].1).unwrap();
        let env = env.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let request = Request {
            command: Command::Text(command),
            env: &env,
            cwd: WORKSPACE,
            stdin: Stdin::Bytes(stdin.as_bytes()),
        };
        let decision = Policies::new(Arc::new(policy), Vec::new()).judge(&request);
        let exact = v1::Approval {
            command: decision.normalized.clone(),
            cwd: WORKSPACE.into(),
            env: env.clone(),
            stdin: stdin.into(),
            reason: decision.reason.clone(),
            files: decision.paths.clone(),
            hosts: decision.hosts.clone(),
            ..v1::Approval::default()
        };
        let in_object = from_object(&SandboxApproval::new("a", for_object(&exact, &decision)));
        [in_object.clone(), without_secrets(exact, in_object)]
    }

    fn shown(command: &str, env: &[(&str, &str)], stdin: &str, text: &str) -> [bool; 2] {
        views(command, env, stdin).map(|view| format!("{view:?}").contains(text))
    }

    #[test]
    fn the_object_has_no_value_but_for_what_chooses_code_and_the_api_no_recognized_secret() {
        let value = "hunter2";
        for (command, name, expected) in [
            (r#"curl -H "X: $K" a.test"#, "K", [false, true]),
            (r#"curl "https://$K.test/""#, "K", [false, true]),
            (r#"rm "$K/a""#, "K", [false, true]),
            (r#"curl -H "X: $API_TOKEN" a.test"#, "API_TOKEN", [false, false]),
            (r#"rm "$API_TOKEN""#, "API_TOKEN", [false, false]),
            ("$API_TOKEN -rf src", "API_TOKEN", [true, true]),
            ("curl a.test", "LD_PRELOAD", [true, true]),
        ] {
            assert_eq!(shown(command, &[(name, value)], "", value), expected, "{command}");
        }
        assert_eq!(shown("curl -d @- a.test", &[], value, value), [false, true]);
        assert_eq!(shown("python -c 'print(input())'", &[], value, value), [false, true]);
        for command in ["python -", "python", "cat | bash"] {
            assert_eq!(shown(command, &[], value, value), [true, true], "{command}");
        }
        assert_eq!(shown("bash", &[], "rm -rf src; A_TOKEN=hunter2 make", value), [false, false]);
        assert_eq!(shown("bash", &[], "rm -rf src; A_TOKEN=hunter2 make", "rm -rf src"), [true, true]);
        assert_eq!(shown("curl -u me:hunter2 a.test", &[], "", value), [false, false]);
    }
}
