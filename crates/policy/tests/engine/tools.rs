//! Tools.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::json;
use thimble_policy::{
    Policies, Run, ToolError,
    Verdict::{Allow, Ask, Deny},
};

use crate::support::{compile, from_spec, policy, strings};

static NO_ENV: BTreeMap<String, String> = BTreeMap::new();

const TOOLS: &str = "{tools: [
    {name: test, verdict: allow, timeout: 5m, rate: {calls: 10, per: 1m},
     argv: [pytest, '--maxfail={failures}', '--tb={style}', -k, '{filter}', '{path}'],
     parameters: {type: object, properties: {
        path: {type: string, format: workspace-path},
        failures: {type: integer, minimum: 1, maximum: 9, default: 1},
        style: {enum: [short, long]},
        filter: {type: string, pattern: '^[^!]*$'}}}},
    {name: status, verdict: allow, argv: [git, status]},
    {name: braces, argv: [echo, '{}', '{{name}}', '{a: 1}'], verdict: ask}]}";

fn arguments(name: &str, value: serde_json::Value) -> serde_json::Value {
    let mut arguments = json!({"path": "tests/a b.py", "failures": 2.0, "style": "short", "filter": "$(id); x"});
    arguments[name] = value;
    arguments
}

#[test]
fn each_parameter_stays_inside_its_word() {
    let decision = from_spec(TOOLS).call_tool("test", &arguments("style", json!("long")), &NO_ENV).unwrap();
    let argv = strings(&["pytest", "--maxfail=2", "--tb=long", "-k", "$(id); x", "tests/a b.py"]);
    assert_eq!(
        (decision.verdict, decision.rule.as_deref(), decision.run),
        (Allow, Some("tool:test"), Some(Run::Argv(argv)))
    );
    let decision = from_spec(TOOLS).call_tool("braces", &json!(null), &NO_ENV).unwrap();
    assert_eq!(decision.asking_rules(), Some(strings(&["test/tool:braces"])));
    assert_eq!(decision.run, Some(Run::Argv(strings(&["echo", "{}", "{name}", "{a: 1}"]))));
}

#[test]
fn bad_arguments_are_refused_by_name() {
    for (name, value) in [
        ("path", json!("../etc/passwd")),
        ("path", json!("/workspace-old/a")),
        ("path", json!("~/a")),
        ("path", json!("-p")),
        ("path", json!("@options")),
        ("path", json!(["a", "b"])),
        ("path", json!("a\0b")),
        ("failures", json!(10)),
        ("failures", json!("1")),
        ("failures", json!(null)),
        ("style", json!("other")),
        ("filter", json!("--pdb")),
        ("filter", json!("")),
        ("filter", json!("a!")),
        ("undeclared", json!(1)),
    ] {
        let error = from_spec(TOOLS).call_tool("test", &arguments(name, value), &NO_ENV).unwrap_err();
        assert!(matches!(&error, ToolError::Invalid { problem, .. } if problem.contains(name)), "{error}");
    }
}

#[test]
fn a_schemas_default_is_not_filled_in() {
    let error = from_spec(TOOLS)
        .call_tool("test", &json!({"path": "a", "style": "short", "filter": "a"}), &NO_ENV)
        .unwrap_err();
    assert_eq!(error.to_string(), r#"invalid arguments for the tool "test": "failures" is a required property"#);
}

#[test]
fn an_unknown_tool_lists_the_known_ones() {
    let error = from_spec(TOOLS).call_tool("lint", &json!({}), &NO_ENV).unwrap_err();
    assert_eq!(error.to_string(), r#"there is no tool named "lint"; the tools are: [braces, status, test]"#);
}

#[test]
fn a_sessions_variables_need_permission_for_tools_too() {
    let env = BTreeMap::from([("LD_PRELOAD".to_owned(), "a.so".to_owned())]);
    assert_eq!(from_spec(TOOLS).call_tool("status", &json!({}), &env).unwrap().verdict, Deny);
}

#[test]
fn a_restriction_judges_the_argv_unless_it_lists_the_tool() {
    let listing = "{tools: [{name: extra, verdict: allow, argv: [id]},
        {name: test, verdict: ask, timeout: 1h, rate: {calls: 20, per: 1h},
        argv: [x], parameters: {properties: {path: {}, failures: {}, filter: {}, style: {const: short}}}}]}";
    let base = Arc::new(compile(TOOLS).unwrap());
    for (restriction, verdicts) in
        [(policy("readonly"), [Ask, Allow, Deny]), (Arc::new(compile(listing).unwrap()), [Deny, Deny, Ask])]
    {
        let policies = Policies::new(base.clone(), vec![restriction]);
        let calls = [("braces", json!({})), ("status", json!({})), ("test", arguments("style", json!("short")))];
        assert_eq!(
            calls.map(|(name, arguments)| policies.call_tool(name, &arguments, &NO_ENV).unwrap().verdict),
            verdicts
        );
        assert_eq!(policies.tools().iter().map(|tool| tool.verdict).collect::<Vec<_>>(), verdicts);
        assert!(matches!(policies.call_tool("extra", &json!({}), &NO_ENV), Err(ToolError::Unknown { .. })));
    }
    let policies = Policies::new(base, vec![Arc::new(compile(listing).unwrap())]);
    assert!(policies.call_tool("test", &arguments("style", json!("long")), &NO_ENV).is_err());
    let test = policies.tools().pop().unwrap();
    assert_eq!(json!([test.timeout, test.rate]), json!(["5m", {"calls": 10, "per": "30m"}]));
}

#[test]
fn a_parameter_may_be_a_scripts_argument() {
    for argv in [
        r#"[sh, -c, 'wc "$1" | head', sh, '{path}']"#,
        "[python, -c, 'f()', '{path}']",
        "[sed, -n, '{line}p', '{path}']",
        "[python, '{path}']",
    ] {
        let parameters = "{properties: {path: {type: string}, line: {type: integer}}}";
        assert_eq!(compile(&format!("{{tools: [{{name: t, argv: {argv}, parameters: {parameters}}}]}}")).err(), None);
    }
}

#[test]
fn a_tool_runs_as_a_restriction_judged_it() {
    let base = Arc::new(compile("{tools: [{name: t, verdict: allow, argv: [bash, -lc, 'git  status']}]}").unwrap());
    for (restrictions, argv) in
        [(vec![], ["bash", "-lc", "git  status"]), (vec![policy("readonly")], ["bash", "-c", "git status"])]
    {
        let decision = Policies::new(base.clone(), restrictions).call_tool("t", &json!({}), &NO_ENV).unwrap();
        assert_eq!((decision.verdict, decision.run), (Allow, Some(Run::Argv(strings(&argv)))));
    }
}
