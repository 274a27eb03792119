//! Judges arbitrary text. Nothing is run.
#![no_main]

use std::sync::{Arc, LazyLock};

use thimble_policy::{Command, Policies, Policy, Request, Stdin, Verdict};

static POLICIES: LazyLock<[Policies; 2]> = LazyLock::new(|| {
    ["coding", "readonly"].map(|name| Policies::new(Arc::new(Policy::preset(name).unwrap()), Vec::new()))
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [coding, readonly] = &*POLICIES;
    let decision = coding.judge(&Request::new(Command::Text(text)));
    assert_eq!(decision.run.is_none(), decision.verdict == Verdict::Deny);
    if decision.verdict == Verdict::Allow {
        // What is printed from an allowed command must not read as one that a rule stops.
        let printed = coding.judge(&Request::new(Command::Text(&decision.normalized)));
        assert!(printed.verdict == Verdict::Allow || printed.rule.is_none(), "{:?}", decision.normalized);
    }
    let argv: Vec<_> = text.split(' ').map(str::to_owned).collect();
    readonly.judge(&Request { stdin: Stdin::Bytes(text.as_bytes()), ..Request::new(Command::Argv(&argv)) });
});
