//! Keeps secrets that can be recognized out of records.

use std::{borrow::Cow, sync::LazyLock};

use regex::{Captures, Regex};

/// Each is a secret as a whole.
const SHAPES: [&str; 14] = [
    r"gh[pousr]_[A-Za-z0-9]{20,}",
    r"github_pat_[A-Za-z0-9_]{20,}",
    r"glpat-[A-Za-z0-9_-]{16,}",
    r"(?-u:\b)sk-[A-Za-z0-9_-]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"xox[abeprs]-[A-Za-z0-9-]{10,}",
    r"A[KS]IA[A-Z0-9]{16}",
    r"AIza[A-Za-z0-9_-]{30,}",
    r"(?:npm|hf)_[A-Za-z0-9]{30,}",
    r"pypi-[A-Za-z0-9_-]{40,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}(?:\.[A-Za-z0-9_-]*)?",
    r"thimble_[A-Za-z0-9_-]{40,}",
    r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$))",
    r"ya29\.[A-Za-z0-9_-]{20,}",
];

/// In each, the first group announces a secret and stays.
const ANNOUNCED: [&str; 4] = [
    r"(://[^/\s:@]*:)[^/\s@]+@",
    r#"((?i:authorization|x-api-key|private-token): *(?i:(?:bearer|basic|token) +)?)[^\s'"]+"#,
    r#"((?i:token|secret|passw(?:or)?d|api[_-]?key|access[_-]?key|credentials?)[A-Za-z_]{0,12}=)(?:'[^']*'|"[^"]*"|[^\s'";&|]+)"#,
    r#"(--(?:password|token|api-key) +)(?:'[^']*'|[^\s'"]+)"#,
];

#[expect(clippy::expect_used, reason = "the patterns are constants")]
static SECRETS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&[&ANNOUNCED[..], &SHAPES].concat().join("|")).expect("valid patterns"));

pub fn redact(text: &str) -> Cow<'_, str> {
    SECRETS.replace_all(text, |found: &Captures<'_>| {
        let announcement = found.iter().skip(1).flatten().next().map_or("", |group| group.as_str());
        format!("{announcement}[redacted]{}", if found.get(1).is_some() { "@" } else { "" })
    })
}

#[cfg(test)]
mod tests {
    use super::redact;

    #[test]
    fn hides_secrets_and_keeps_the_rest() {
        let filler = "a1".repeat(20);
        for (text, kept) in [
            (format!("echo ghp_{filler} done"), "echo [redacted] done"),
            (format!("git clone https://me:{filler}@git.test/a"), "git clone https://me:[redacted]@git.test/a"),
            (
                format!("curl -H 'Authorization: Bearer {filler}' a.test"),
                "curl -H 'Authorization: Bearer [redacted]' a.test",
            ),
            ("DB_PASSWORD='two words' make; ls".into(), "DB_PASSWORD=[redacted] make; ls"),
            (format!("echo '-----BEGIN PRIVATE KEY-----\n{filler}"), "echo '[redacted]"),
            (
                "pytest -k test_token task-runner-with-a-very-long-name".into(),
                "pytest -k test_token task-runner-with-a-very-long-name",
            ),
        ] {
            assert_eq!(redact(&text), kept);
        }
    }
}
