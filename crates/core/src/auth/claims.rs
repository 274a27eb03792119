//! Reads values from a token's claims.

use std::borrow::Cow;

use serde_json::Value;

/// The texts and whole numbers of a claim, whether it holds one or a list.
pub fn values<'a>(claims: &'a Value, name: &str) -> impl Iterator<Item = Cow<'a, str>> + use<'a> {
    let claim = find(claims, name).unwrap_or(&Value::Null);
    let items = claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice);
    items.iter().filter_map(|item| match item {
        Value::String(text) => Some(Cow::from(text)),
        // A fraction, or a number beyond 64 bits, has been rounded, and so could pass for another.
        Value::Number(number) if !number.is_f64() => Some(number.to_string().into()),
        _ => None,
    })
}

/// Dots lead into objects. Names have dots of their own too, as URLs and client ids do, so the longest that fits wins.
fn find<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    if let Some(claim) = object.get(name) {
        return Some(claim);
    }
    name.rmatch_indices('.').find_map(|(dot, _)| find(object.get(&name[..dot])?, &name[dot + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_may_be_nested_and_hold_texts_or_whole_numbers() {
        let claims = serde_json::json!({
            "org": 42,
            "mixed": ["a", -7, 1.5, 1e30, true, null, ["b"], {"c": "d"}],
            "realm_access": {"roles": ["sre", "dev"]},
            "resource_access": {"app.example.com": {"roles": ["admin"]}},
            "https://example.com/org": "acme",
            "a.b": "whole",
            "a": {"b": "nested"},
        });
        let cases: [(&str, &[&str]); 10] = [
            ("org", &["42"]),
            ("mixed", &["a", "-7"]),
            ("realm_access.roles", &["sre", "dev"]),
            ("resource_access.app.example.com.roles", &["admin"]),
            ("https://example.com/org", &["acme"]),
            ("a.b", &["whole"]),
            ("realm_access", &[]),
            ("realm_access.roles.0", &[]),
            ("org.", &[]),
            ("", &[]),
        ];
        for (name, expected) in cases {
            assert_eq!(values(&claims, name).collect::<Vec<_>>(), expected, "{name}");
        }
    }
}
