//! Reading, checking and versioning policies.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use thimble_policy::{Limits, PRESETS, Policies, Policy, PolicySpec, Span, parse_documents};

use crate::support::{compile, from_spec, policy};

#[test]
fn every_preset_compiles_with_examples_and_survives_a_round_trip() {
    fn is_shareable(_: &(impl Send + Sync)) {}
    for (name, text) in PRESETS {
        let preset = Policy::preset(name).unwrap();
        is_shareable(&preset);
        assert!(preset.example_count() > 0);
        assert_eq!(compile(&format!("{{extends: {name}}}")).unwrap().version(), preset.version());
        let (written_name, spec) = parse_documents(text).unwrap().remove(0);
        assert_eq!(written_name, name);
        assert_eq!(serde_json::from_value::<PolicySpec>(json!(spec)).unwrap(), spec);
        let schema = json!(schemars::schema_for!(PolicySpec));
        assert_eq!(jsonschema::validate(&schema, &json!(spec)).map_err(|error| error.to_string()), Ok(()));
    }
}

#[test]
fn files_are_read_as_people_save_them() {
    let text = "\u{feff}# Two policies.\r\n---\r\nkind: ConfigMap\r\nspec: {other: 1}\r\n---\r\n---\r\n\
                kind: CommandPolicy\r\nmetadata: {name: a}\r\nspec: {}\r\n---\r\nkind: List\r\nitems:\r\n\
                - kind: CommandPolicy\r\n  metadata: {name: b}\r\n  \
                spec: {rules: [{name: n, verdict: allow, match: [yes]}], permit: {ports: [80, 81-82]}}\r\n";
    let rules = json!([{"name": "n", "verdict": "allow", "match": ["yes"]}]);
    let expected = json!([["a", {}], ["b", {"rules": rules, "permit": {"ports": [80, "81-82"]}}]]);
    assert_eq!(json!(parse_documents(text).unwrap()), expected);
}

#[test]
fn an_error_names_what_is_wrong() {
    let rule = |fields: &str| format!("{{rules: [{{name: r, verdict: allow, {fields}}}]}}");
    let tool = |fields: &str| format!("{{tools: [{{name: t, {fields}}}]}}");
    let file = |path: &str| format!("{{files: [{{name: f, verdict: deny, operations: [read], paths: ['{path}']}}]}}");
    for (spec, start) in [
        (rule("match: []"), "rule \"r\": match needs"),
        (rule("match: [a], exceptFlag: [-x]"), "rule \"r\": unknown field `exceptFlag`"),
        (rule("match: ['a ... b']"), "rule \"r\": in the pattern"),
        (rule("match: ['curl * | sh']"), "rule \"r\": the pattern \"curl * | sh\" has shell syntax"),
        (rule("match: ['A=1 make']"), "rule \"r\": the pattern \"A=1 make\" must start with a program"),
        (rule("match: [a], flags: [force]"), "rule \"r\": \"force\" is not a flag"),
        (rule("match: [a], within: [src]"), "rule \"r\": the path \"src\" must start with"),
        (rule("match: [a], examples: {match: [a b]}"), "rule \"r\": it does not match its example \"a b\""),
        (rule("match: [a], examples: {noMatch: [a]}"), "rule \"r\": it matches its noMatch example \"a\""),
        (
            "{extends: coding, rules: [{name: push, verdict: allow, match: [a]}]}".to_owned(),
            "rule \"push\": the name is taken",
        ),
        ("{extends: codng}".to_owned(), "extends: \"codng\" is not one of the presets"),
        ("{extends: coding, overrides: {instal: allow}}".to_owned(), "overrides: \"instal\" is not a rule"),
        ("{examples: {allow: [ls]}}".to_owned(), "examples: \"ls\" should be allow, but is deny"),
        ("{limits: {timeout: 2h, maxTimeout: 1h}}".to_owned(), "limits: timeout is longer"),
        ("{limits: {outputBytes: 9999999}}".to_owned(), "limits: outputBytes"),
        ("{permit: {ports: [9-1]}}".to_owned(), "cannot read the policy"),
        ("{rule: []}".to_owned(), "cannot read the policy"),
        (file("secrets/**"), "file rule \"f\": the path"),
        (file("/a/**.pem"), "file rule \"f\": in the path"),
        (file("/a/*.{pem,key}"), "file rule \"f\": the path"),
        (tool("argv: ['{a}'], parameters: {properties: {a: {}}}"), "tool \"t\": argv must start with a program"),
        (
            tool("argv: [env, sh, -c, 'ls {b}'], parameters: {properties: {b: {}}}"),
            "tool \"t\": a parameter would become code",
        ),
        (
            tool("argv: [node, -e, 'f({b})'], parameters: {properties: {b: {}}}"),
            "tool \"t\": a parameter would become code",
        ),
        (
            tool("argv: [sed, 's/a/{b}/'], parameters: {properties: {b: {}}}"),
            "tool \"t\": a parameter would become code",
        ),
        (tool("argv: [a, '{b}']"), "tool \"t\": argv uses {b}"),
        (tool("argv: [a, '{b}'], parameters: {properties: {b: {type: array}}}"), "tool \"t\": the parameter b"),
        (
            tool("argv: [a], parameters: {properties: {b: {$ref: 'https://example.com/s'}}}"),
            "tool \"t\": parameters must not",
        ),
        (tool("argv: [a], parameters: {properties: {b: {format: workspace-pth}}}"), "tool \"t\": parameters is not"),
    ] {
        let error = compile(&spec).unwrap_err().to_string();
        assert!(error.starts_with(start), "{spec}: {error}");
    }
}

#[test]
fn what_the_api_server_refuses_is_invalid() {
    let tool = |concurrency: usize| json!({"tools": [{"name": "t", "argv": ["a"], "concurrency": concurrency}]});
    let rule =
        |bytes| json!({"rules": [{"name": "r", "verdict": "deny", "match": ["a"], "reason": "a".repeat(bytes)}]});
    let breaker = |count: &str, most: usize| json!({"limits": {"breaker": {count: most}}});
    let specs: [(_, _, &dyn Fn(usize) -> Value); 6] = [
        ("limits.concurrency", 256, &|most| json!({"limits": {"concurrency": most}})),
        ("limits.breaker.denials", 10_000, &|most| breaker("denials", most)),
        ("limits.breaker.timeouts", 10_000, &|most| breaker("timeouts", most)),
        ("limits.breaker.failures", 10_000, &|most| breaker("failures", most)),
        ("tools.0.concurrency", 256, &tool),
        ("rules.0.reason", 1024, &rule),
    ];
    for (field, most, spec) in specs {
        assert_eq!(compile(&spec(most).to_string()).err(), None);
        let error = compile(&spec(most + 1).to_string()).unwrap_err().to_string();
        assert!(error.starts_with(&format!("spec: {field} is")) && error.contains(&most.to_string()), "{error}");
    }
}

#[test]
fn the_version_follows_meaning() {
    let version = |spec| compile(spec).unwrap().version().to_owned();
    let first = version("{rules: [{name: a, verdict: allow, match: [x y, z]}, {name: b, verdict: deny, match: [w]}]}");
    let same = "{default: deny, limits: {timeout: 600s}, permit: {terminal: deny}, examples: {allow: [z]},
        rules: [{name: b, verdict: deny, match: [w]}, {name: a, verdict: allow, match: [z, \"x  'y'\"]}]}";
    assert_eq!(version(same), first);
    assert_ne!(
        version("{rules: [{name: a, verdict: allow, match: [x y, z]}, {name: b, verdict: ask, match: [w]}]}"),
        first
    );

    let restricted =
        |names: &[&str]| Policies::new(policy("coding"), names.iter().map(|name| policy(name)).collect()).version();
    assert_eq!(restricted(&[]), policy("coding").version());
    assert_eq!(restricted(&["open", "readonly"]), restricted(&["readonly", "open"]));
    assert_ne!(restricted(&["readonly"]), restricted(&[]));
}

#[test]
fn limits_have_defaults_and_the_smallest_wins() {
    let limits = |timeout, max_timeout, output_bytes| Limits {
        timeout: Duration::from_mins(timeout),
        max_timeout: Duration::from_mins(max_timeout),
        output_bytes,
        approval_timeout: Duration::from_hours(24),
        ..from_spec("{}").limits()
    };
    assert_eq!(from_spec("{}").limits(), limits(10, 60, 1 << 20));
    assert_eq!(from_spec("{limits: {timeout: 2h}}").limits(), limits(120, 120, 1 << 20));
    let restriction =
        compile("{requireConfinement: true, limits: {maxTimeout: 1m, outputBytes: 9, approvalTimeout: 2d}}");
    let both = Policies::new(policy("coding"), vec![Arc::new(restriction.unwrap())]);
    assert_eq!((both.limits(), both.requires_confinement()), (limits(1, 1, 9), true));
}

#[test]
fn two_rates_give_the_smaller_burst_at_the_slower_pace() {
    let limited = |(calls, per): (u32, &str)| {
        Arc::new(compile(&json!({"limits": {"rate": {"calls": calls, "per": per}}}).to_string()).unwrap())
    };
    for (first, second, (calls, per)) in [
        ((10, "1s"), (1_000, "1h"), (10, "36s")),
        ((100_000, "1h"), (20_000, "1m"), (20_000, "12m")),
        ((5, "1m"), (100, "1m"), (5, "1m")),
        ((1, "1ms"), (3, "1s"), (1, "334ms")),
        ((u32::MAX, "36500d"), (u32::MAX, "1ms"), (u32::MAX, "36500d")),
    ] {
        for (base, restriction) in [(first, second), (second, first)] {
            let rate = Policies::new(limited(base), vec![limited(restriction)]).limits().brakes.rate;
            assert_eq!(json!(rate), json!({"calls": calls, "per": per}));
        }
    }
}

#[test]
fn spans_are_read_as_people_type_them() {
    let schema = json!(schemars::schema_for!(Span));
    for (text, printed) in
        [("90m", "1h30m"), ("1h30m", "1h30m"), ("30d", "30d"), ("1500ms", "1s500ms"), ("0h5m0s", "5m")]
    {
        assert_eq!(text.parse::<Span>().unwrap().to_string(), printed);
        assert!(jsonschema::is_valid(&schema, &json!(text)));
    }
    for text in ["", "0s", "5", "m", "-1s", "+1s", "1.5h", "1 h", "1w", "1H"] {
        assert!(text.parse::<Span>().is_err() && !jsonschema::is_valid(&schema, &json!(text)), "{text}");
    }
    assert!("99999999999999999999d".parse::<Span>().is_err());
}

#[test]
fn the_schema_is_structural_and_bounded() {
    fn check(path: &str, schema: &Value) {
        for keyword in ["$ref", "$defs", "anyOf", "oneOf", "allOf"] {
            assert_eq!(schema.get(keyword), None, "{path}");
        }
        let kind = schema["type"].as_str().or(schema["type"][0].as_str());
        let bounds: &[_] = match kind {
            Some("string") => &["maxLength", "enum"],
            Some("array") => &["maxItems"],
            Some("object") => &["properties", "maxProperties", "x-kubernetes-preserve-unknown-fields"],
            Some(_) => &["type"],
            None => &["x-kubernetes-int-or-string"],
        };
        assert!(bounds.iter().any(|bound| schema.get(bound).is_some()), "{path}: {schema}");
        assert!(schema.get("properties").and(schema.get("additionalProperties")).is_none(), "{path}");
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            assert!(property["description"].is_string(), "{path}.{name}");
            check(&format!("{path}.{name}"), property);
        }
        for inner in ["items", "additionalProperties"].iter().filter_map(|keyword| schema.get(keyword)) {
            check(path, inner);
        }
    }
    check("spec", &json!(schemars::schema_for!(PolicySpec)));
}
