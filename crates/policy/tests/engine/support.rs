use std::sync::{Arc, LazyLock};

use thimble_policy::{Command, Decision, PRESETS, Policies, Policy, PolicyError, Request, parse_documents};

const FILES: [&str; 3] = [
    include_str!("../cases/locked.policy.yaml"),
    include_str!("../cases/review.policy.yaml"),
    include_str!("../cases/blocklist.policy.yaml"),
];

/// A preset, or a policy from `tests/cases`.
pub fn policy(name: &str) -> Arc<Policy> {
    static ALL: LazyLock<Vec<Arc<Policy>>> = LazyLock::new(|| {
        let texts = PRESETS.iter().map(|(_, text)| *text).chain(FILES);
        let specs = texts.flat_map(|text| parse_documents(text).unwrap());
        specs.map(|(name, spec)| Arc::new(Policy::compile(&name, &spec).unwrap())).collect()
    });
    ALL.iter().find(|policy| policy.name() == name).unwrap().clone()
}

pub fn named(name: &str) -> Policies {
    Policies::new(policy(name), Vec::new())
}

/// Compiles a spec written as a YAML flow mapping.
pub fn compile(spec: &str) -> Result<Policy, PolicyError> {
    let text = format!("{{kind: CommandPolicy, metadata: {{name: test}}, spec: {spec}}}");
    Policy::compile("test", &parse_documents(&text)?[0].1)
}

/// One policy, from a spec in the form that `compile` takes.
pub fn from_spec(spec: &str) -> Policies {
    Policies::new(Arc::new(compile(spec).unwrap()), Vec::new())
}

pub fn judge(policies: &Policies, command: &str) -> Decision {
    policies.judge(&Request::new(Command::Text(command)))
}

pub fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}
