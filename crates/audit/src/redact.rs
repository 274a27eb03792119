//! Hides the secrets that can be recognized, and nothing that runs.
//!
//! Patterns find what looks like a secret. But whoever writes a command could make a part that runs look like one, to
//! keep it out of the audit trail. So in a command, a match is hidden only if the policy's parser sees the same
//! programs and words without it.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::Regex;
use thimble_policy::{Command, Outline, Request};

pub const MARK: &str = "[redacted]";
/// How many matches in one command are checked one by one, after they have failed the check together.
const MAX_CHECKED: usize = 6;

/// The formats of well-known tokens. The whole match is the secret.
const TOKEN_FORMATS: [&str; 17] = [
    r"gh[pousr]_[A-Za-z0-9]{20,}",
    r"github_pat_[A-Za-z0-9_]{20,}",
    r"gl(?:pat|rt|dt|ptt)-[A-Za-z0-9_-]{16,}",
    r"(?-u:\b)sk-[A-Za-z0-9_-]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"xox[abeprs]-[A-Za-z0-9-]{10,}",
    r"A[KS]IA[A-Z0-9]{16}",
    r"AIza[A-Za-z0-9_-]{30,}",
    r"(?:npm|hf)_[A-Za-z0-9]{30,}",
    r"pypi-[A-Za-z0-9_-]{40,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}(?:\.[A-Za-z0-9_-]*)?",
    r"thimble_[A-Za-z0-9_-]{40,}",
    r"ya29\.[A-Za-z0-9_-]{20,}",
    r"hv[sb]\.[A-Za-z0-9_-]{24,}",
    r"SG\.[A-Za-z0-9_-]{16,}\.[A-Za-z0-9_-]{16,}",
    r"(?:dckr_pat|do[opr]_v1|shp(?:at|ss))_[A-Za-z0-9_-]{20,}",
    r"AGE-SECRET-KEY-1[A-Z0-9]{50,}",
];

/// The end of a name that announces a secret.
const SECRET_NAME: &str = "(?:(?i-u:token|secret|passw(?:or)?d|passphrase|credentials?\
    |(?:api|access|private|signing|encryption|license)[_-]?key)[A-Za-z_]{0,12}|_(?:KEY|PASS|PWD|AUTH))";
/// Literal text that neither a shell nor quotes would end, expand or run.
const BARE: &str = r#"([^\s'"`$;&|<>()\\=][^\s'"`$;&|<>()\\]*)"#;
/// The literal start of what stands in quotes, which may themselves be escaped.
const QUOTED: &str = r#"(?:'([^'\n]+)'|\\?"([^"`$\\\n]+))"#;
/// Ends a line of a private key, as it is or as an escape.
const KEY_BREAK: &str = r"(?:\s|\\[rn])+";

/// In each, the secret is the last group that took part, or else the whole match.
fn patterns() -> Vec<String> {
    let value = format!("(?:{QUOTED}|{BARE})");
    let flag_of = |programs: &str, flag: &str| format!(r"(?-u:\b)(?:{programs})(?:[ \t][^\n;|&]*?)?[ \t](?:{flag})");
    let key_line = "(?:[A-Za-z0-9+/=]{16,}|(?:Proc-Type|DEK-Info): [A-Za-z0-9,-]+)";
    let key_end = format!("(?:{KEY_BREAK}[A-Za-z0-9+/=]+){{0,2}}{KEY_BREAK}-----END [A-Z ]*-----");
    vec![
        TOKEN_FORMATS.join("|"),
        // A private key in PEM.
        format!("-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:{KEY_BREAK}{key_line})*(?:{key_end})?"),
        // The password in a URL.
        r#"://[^/\s:@]*:([^/\s@'"`$]+)@"#.to_owned(),
        // An HTTP header.
        format!("(?i-u:authorization|cookie|x-api-key|[a-z]-token): *(?i-u:(?:bearer|basic|token) +)?{BARE}"),
        // An assignment: in a shell, quoted as in JSON or code, and on a line of its own as in YAML or INI.
        format!("{SECRET_NAME}={value}"),
        format!(r#"{SECRET_NAME}(?:\\?["'][ \t]*:|[ \t]*[:=])[ \t]*{QUOTED}"#),
        format!(r"(?m:^)[ \t-]*[A-Za-z_-]*{SECRET_NAME}(?::| =)[ \t]+{BARE}[ \t\r]*(?m:$)"),
        // A long flag of any program, and then the flags of particular programs.
        format!("--[a-z-]*(?:password|passwd|passphrase|token|secret|(?:api|access|secret)-key) +{value}"),
        format!(r#"{}[ =]?['"]?[^\s:'"]*:{BARE}"#, flag_of("curl", "-[a-zA-Z]*[uU]|--user|--proxy-user")),
        format!("{}{value}", flag_of("mysql[a-z]*|mariadb[a-z-]*", "-p")),
        format!("{} ?{value}", flag_of("sshpass|(?:docker|podman|helm registry) login", "-p")),
        format!("{} {value}", flag_of("redis-cli", "-a")),
    ]
}

#[expect(clippy::expect_used, reason = "the patterns are constants")]
fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

/// The byte ranges that look like secrets, in order and without overlaps.
fn find_secrets(text: &str) -> Vec<Range<usize>> {
    // Nearly every text has none, and one combined pattern tells that in a single pass.
    static ANY: LazyLock<Regex> = LazyLock::new(|| compile(&patterns().join("|")));
    static EACH: LazyLock<Vec<Regex>> = LazyLock::new(|| patterns().iter().map(|pattern| compile(pattern)).collect());
    if !ANY.is_match(text) {
        return Vec::new();
    }
    let matches = EACH.iter().flat_map(|pattern| pattern.captures_iter(text));
    let last_groups = matches.filter_map(|groups| groups.iter().flatten().last());
    // In `Authorization: Bearer $TOKEN` the pattern takes `Bearer` for the value, since a variable is not literal text.
    let is_no_secret =
        |found: &str| [MARK, "bearer", "basic", "token"].iter().any(|word| word.eq_ignore_ascii_case(found));
    let secrets = last_groups.filter(|group| !is_no_secret(group.as_str()));
    merge_overlapping(secrets.map(|group| group.range()).collect())
}

fn merge_overlapping(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    let mut merged: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start < last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}

fn replace<'a>(text: &'a str, secrets: &[Range<usize>], with: &str) -> Cow<'a, str> {
    if secrets.is_empty() {
        return text.into();
    }
    let mut replaced = String::with_capacity(text.len());
    let mut copied_until = 0;
    for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
        replaced.push_str(&text[copied_until..secret.start]);
        replaced.push_str(with);
        copied_until = secret.end;
    }
    replaced.push_str(&text[copied_until..]);
    replaced.into()
}

/// A secret up to its first space or shell metacharacter. That much lies within one word, however it is quoted.
fn first_word(text: &str, secret: &Range<usize>) -> Range<usize> {
    let ends_word = |c: char| c.is_whitespace() || "'\"`$;&|<>()\\".contains(c);
    let length = text[secret.clone()].find(ends_word).unwrap_or(secret.len());
    secret.start..secret.start + length
}

/// Redacts text that nothing runs, such as a message.
pub fn prose(text: &str) -> Cow<'_, str> {
    replace(text, &find_secrets(text), MARK)
}

/// Redacts what may be code in any language, such as stdin. Only a private key is hidden beyond its first word.
pub fn data(text: &str) -> Cow<'_, str> {
    let mut secrets = find_secrets(text);
    for secret in &mut secrets {
        let is_private_key = text[secret.start..].starts_with("-----");
        if !is_private_key {
            *secret = first_word(text, secret);
        }
    }
    replace(text, &secrets, MARK)
}

/// Redacts a shell command.
pub fn command(text: &str) -> Cow<'_, str> {
    let secrets = find_secrets(text);
    if secrets.is_empty() {
        return text.into();
    }
    // A contrived script takes long to analyze, which other tenants' calls must not wait for.
    let hidden = thimble_runtime::service::without_stalling(|| safe_to_hide(text, secrets));
    replace(text, &hidden, MARK)
}

/// The secrets, or the first words of them, that can be hidden without hiding a program or another word.
fn safe_to_hide(text: &str, secrets: Vec<Range<usize>>) -> Vec<Range<usize>> {
    let outline = |text: &str| Outline::of(&Request::new(Command::Text(text)));
    let original = outline(text);
    let keeps_outline = |hidden: &[Range<usize>]| outline(&replace(text, hidden, "x")) == original;
    if keeps_outline(&secrets) {
        return secrets;
    }
    let mut hidden = Vec::new();
    for secret in secrets.iter().take(MAX_CHECKED) {
        for candidate in [secret.clone(), first_word(text, secret)] {
            hidden.push(candidate);
            if keeps_outline(&hidden) {
                break;
            }
            hidden.pop();
        }
    }
    hidden.extend(secrets.iter().skip(MAX_CHECKED).map(|secret| first_word(text, secret)));
    hidden
}

/// Whether a variable's name says that its value is a secret.
pub fn is_secret_name(name: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| compile(&format!("{SECRET_NAME}$")));
    NAME.is_match(name)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    #[test]
    fn hides_secrets_and_keeps_the_rest() {
        let secret = "a1".repeat(20);
        for kept in [
            "echo ghp_{} done",
            "git clone https://me:{}@git.test/a",
            "curl -H 'Authorization: Bearer {}' a.test",
            "curl -sS -H 'Accept: */*' -u me:{} a.test && ls",
            "curl --user=me:{} a.test",
            r#"curl -d '{"user": "me", "password": "{}"}' a.test"#,
            r#"curl -d "{\"api_key\":\"{}\"}" a.test"#,
            "mysql -h db -p{} shop",
            "sshpass -p {} ssh host",
            "SOME_KEY={} make; ls",
            "DB_PASSWORD='{}' make; ls",
            "deploy --secret {} --fast",
            "cat > a.yaml <<EOF\nuser: me\npassword: {}\nEOF",
        ] {
            assert_eq!(command(&kept.replace("{}", &secret)), kept.replace("ghp_{}", "{}").replace("{}", MARK));
        }
        assert_eq!(command("DB_PASSWORD='two words; $1' make"), "DB_PASSWORD='[redacted]' make");
        for line_break in ["\n", r"\n"] {
            let key = ["-----BEGIN PRIVATE KEY-----", &secret, &secret, "YQ==", "-----END PRIVATE KEY-----"];
            assert_eq!(command(&format!("echo '{}' > key; ls", key.join(line_break))), "echo '[redacted]' > key; ls");
        }
    }

    #[test]
    fn leaves_ordinary_commands_alone() {
        for text in [
            "pytest -k test_token task-runner-with-a-very-long-name",
            "mkdir -p build && sort -u a:b && date -u +%H:%M",
            r#"curl -H "Authorization: Bearer $TOKEN" a.test"#,
            "mysql -p -h db",
            "python -c 'assert token == other'",
        ] {
            assert_eq!(command(text), text);
        }
    }

    #[test]
    fn hides_nothing_that_runs() {
        for text in [
            r#"TOKEN="$(rm -rf src)""#,
            "TOKEN=`rm -rf src`",
            "TOKEN=$(rm -rf src)",
            "echo '-----BEGIN PRIVATE KEY-----'; rm -rf src; echo '-----END PRIVATE KEY-----'",
            "echo 'TOKEN='; rm -rf src; echo ''",
            "env 'TOKEN='a rm -rf src b''",
            r#"bash -c "env 'TOKEN='a rm -rf src b''""#,
            r#"echo "TOKEN='$(rm -rf src)'""#,
            "X_TOKEN=rm; $X_TOKEN -rf src",
            "echo https://a:`rm -rf src`@b",
        ] {
            let shown = command(text);
            assert!(shown.contains("rm") && shown.contains("-rf src"), "{shown}");
        }
        assert_eq!(data("a = 'token='; run('evil'); b = ''"), "a = 'token='; run('evil'); b = ''");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_redacted_command_has_the_same_programs_and_words(
            pieces in vec(select(&["TOKEN=", "'", "\"", " ", "; ", "\n", "a", "$(", ")", "--secret ", "env ", "evil "][..]), 1..14),
        ) {
            let text = pieces.concat();
            let outline = |text: &str| Outline::of(&Request::new(Command::Text(text)));
            prop_assert_eq!(outline(&command(&text).replace(MARK, "x")), outline(&text));
        }
    }
}
