//! URL path patterns: `*` matches within a segment, and `**` across segments.

/// Whether `pattern` matches every path that `other` does. A literal path is a pattern that matches only itself.
///
/// Follows all positions of the pattern at once, so time grows with the product of the lengths at worst.
pub fn covers(pattern: &str, other: &str) -> bool {
    let pattern = tokens(pattern);
    // `reachable[n]` says that the first `n` tokens of the pattern can match what has been read of `other`.
    let mut reachable = vec![false; pattern.len() + 1];
    reachable[0] = true;
    skip_stars(&pattern, &mut reachable);
    for given in tokens(other) {
        let mut next = vec![false; reachable.len()];
        for (at, &token) in pattern.iter().enumerate() {
            if !reachable[at] {
                continue;
            }
            match token {
                Token::Byte(_) => next[at + 1] |= token == given,
                Token::Star => next[at] |= !matches!(given, Token::Byte(b'/') | Token::DoubleStar),
                Token::DoubleStar => next[at] = true,
            }
        }
        reachable = next;
        skip_stars(&pattern, &mut reachable);
    }
    reachable[pattern.len()]
}

/// A star can match nothing, so the position after a reachable star is reachable too.
fn skip_stars(pattern: &[Token], reachable: &mut [bool]) {
    for (at, token) in pattern.iter().enumerate() {
        if reachable[at] && matches!(token, Token::Star | Token::DoubleStar) {
            reachable[at + 1] = true;
        }
    }
}

/// Whether the path is absolute and has no `.` or `..` segment in any spelling that a server might accept. Such a
/// segment could match a pattern and yet lead the server outside of it.
pub fn is_plain_path(path: &str) -> bool {
    // `%25` comes first, to undo double encoding.
    const SPELLINGS: [(&str, &str); 6] =
        [("%25", "%"), ("\\", "/"), ("%2e", "."), ("%2f", "/"), ("%5c", "/"), ("%3b", ";")];
    let mut decoded = path.to_ascii_lowercase();
    for (spelling, plain) in SPELLINGS {
        decoded = decoded.replace(spelling, plain);
    }
    // Some servers ignore what follows a `;` in a segment.
    let is_dot_segment = |segment: &str| matches!(segment.split(';').next(), Some("." | ".."));
    path.starts_with('/') && !decoded.split('/').any(is_dot_segment)
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Byte(u8),
    Star,
    DoubleStar,
}

fn tokens(text: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    for byte in text.bytes() {
        match (byte, tokens.last_mut()) {
            (b'*', Some(last @ (Token::Star | Token::DoubleStar))) => *last = Token::DoubleStar,
            (b'*', _) => tokens.push(Token::Star),
            _ => tokens.push(Token::Byte(byte)),
        }
    }
    tokens
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn stars_keep_to_their_segments() {
        let paths = ["/a/x.git/info/refs", "/a/b/x.git/info/refs", "/a/*/info/refs", "/a/**", "/ab"];
        assert_eq!(paths.map(|path| covers("/a/*/info/refs", path)), [true, false, true, false, false]);
        assert_eq!(paths.map(|path| covers("/a/**", path)), [true, true, true, true, false]);
    }

    #[test]
    fn paths_that_climb_are_not_plain() {
        assert!(is_plain_path("/@scope%2fname/a..b/.well-known"));
        for path in ["/a/../b", "/a/%2E%2e/b", "/a/..%2fb", "/a/..;x/b", "/a/..\\b", "/a/%252e%252e/b", "*"] {
            assert!(!is_plain_path(path), "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 20_000, ..Default::default() })]

        #[test]
        fn a_covered_pattern_never_matches_more(wide in "[a/*]{0,5}", narrow in "[a/*]{0,5}", path in "[ab/]{0,5}") {
            prop_assert!(!(covers(&wide, &narrow) && covers(&narrow, &path)) || covers(&wide, &path));
        }
    }
}
