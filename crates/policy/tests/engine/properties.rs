//! What must hold for any command. The seed is fixed.

use std::sync::{Arc, LazyLock};

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use thimble_policy::{Command, PRESETS, Policies, Policy, Request, Run, Span, Verdict, parse_documents};

use crate::{
    cases::all_commands,
    support::{judge, named, policy},
};

/// Places for a command, at `@`, where it runs.
const CONTEXTS: [&str; 12] = [
    "true && @",
    "@ | cat",
    "( @ )",
    "{ @\n} 2>&1",
    "echo \"$( @ )\"",
    "x=${y:-$( @ )}",
    "cat <( @ )",
    "if false; then :; else @\nfi",
    "for i in 1 2; do @\ndone",
    "case a in b) @ ;; esac",
    "bash -c '@'",
    "find . -exec env bash -c '@' ';'",
];

fn known_command() -> impl Strategy<Value = String> {
    static COMMANDS: LazyLock<Vec<String>> = LazyLock::new(all_commands);
    select(&COMMANDS[..])
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "'\\''"))
}

fn config() -> ProptestConfig {
    ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn no_nesting_hides_a_denied_command(contexts in prop::collection::vec(select(&CONTEXTS[..]), 1..5)) {
        let nest = |inner: String, context: &&str| {
            if context.contains("'@'") { context.replace("'@'", &quoted(&inner)) } else { context.replace('@', &inner) }
        };
        let decision = judge(&named("coding"), &contexts.iter().fold("git push".to_owned(), nest));
        prop_assert_eq!(decision.rule.as_deref(), Some("push"));
        let decision = judge(&named("coding"), &contexts.iter().fold("git status".to_owned(), nest));
        prop_assert_eq!(decision.verdict, Verdict::Allow);
    }

    #[test]
    fn any_argv_survives_quoting(argv in prop::collection::vec("[ -~\n\té]{0,8}", 0..5)) {
        let argv = [vec!["tool".to_owned()], argv].concat();
        let decision = named("open").judge(&Request::new(Command::Argv(&argv)));
        prop_assert_eq!(judge(&named("open"), &decision.normalized).run, Some(Run::Argv(argv)));
    }

    #[test]
    fn a_command_is_judged_the_same_inside_bash(command in known_command()) {
        let inside = judge(&named("coding"), &format!("bash -lc {}", quoted(&command)));
        prop_assert_eq!(inside.verdict, judge(&named("coding"), &command).verdict);
    }

    #[test]
    fn several_policies_give_the_strictest_verdict(
        command in known_command(),
        names in prop::array::uniform2(select(&["coding", "readonly", "open", "review", "locked", "blocklist"][..])),
    ) {
        let together = judge(&Policies::new(policy(names[0]), vec![policy(names[1])]), &command);
        prop_assert_eq!(Some(together.verdict), names.iter().map(|name| judge(&named(name), &command).verdict).max());
    }

    #[test]
    fn the_order_of_rules_means_nothing(command in known_command()) {
        static REVERSED: LazyLock<Policies> = LazyLock::new(|| {
            let (name, mut spec) = parse_documents(PRESETS[0].1).unwrap().remove(0);
            spec.rules.reverse();
            spec.files.iter_mut().for_each(|files| files.reverse());
            Policies::new(Arc::new(Policy::compile(&name, &spec).unwrap()), Vec::new())
        });
        prop_assert_eq!(judge(&REVERSED, &command), judge(&named("coding"), &command));
    }

    #[test]
    fn spliced_commands_have_something_to_run_unless_denied(
        first in known_command(),
        second in known_command(),
        at in 0..40_usize,
    ) {
        let command: String = first.chars().take(at).chain(second.chars().skip(at / 2)).collect();
        let decision = judge(&named("coding"), &command);
        prop_assert_eq!(decision.run.is_none(), decision.verdict == Verdict::Deny);
    }

    #[test]
    fn spans_survive_printing(millis in 1..3_000_000_000_000_u64) {
        let span: Span = format!("{millis}ms").parse().unwrap();
        prop_assert_eq!((span.to_string().parse(), span.get().as_millis()), (Ok(span), millis.into()));
    }
}
