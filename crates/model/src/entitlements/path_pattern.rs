//! URL path patterns: `*` matches within a segment, and `**` across segments.

/// Whether `pattern` matches every path that `other` does. A literal path is a pattern that matches only itself.
///
/// Follows all positions of the pattern at once, so time grows with the product of the lengths at worst.
pub fn covers(pattern: &str, other: &str) -> bool {
    let pattern = tokens(pattern);
    let mut live = vec![false; pattern.len() + 1];
    live[0] = true;
    let skip_stars = |live: &mut Vec<bool>| {
        for (at, token) in pattern.iter().enumerate() {
            live[at + 1] |= live[at] && !matches!(token, Token::Byte(_));
        }
    };
    skip_stars(&mut live);
    for given in tokens(other) {
        let mut next = vec![false; live.len()];
        for (at, &token) in pattern.iter().enumerate().filter(|&(at, _)| live[at]) {
            match token {
                Token::Byte(_) => next[at + 1] |= token == given,
                Token::Segment => next[at] |= !matches!(given, Token::Byte(b'/') | Token::Any),
                Token::Any => next[at] = true,
            }
        }
        live = next;
        skip_stars(&mut live);
    }
    live[pattern.len()]
}

/// Whether a server will read the path as the patterns do, with nothing in it that could climb out of one.
pub fn is_plain_path(path: &str) -> bool {
    let decoded = ["%2e", "%2f", "%5c", "%3b"]
        .iter()
        .zip([".", "/", "/", ";"])
        .fold(path.to_ascii_lowercase().replace("%25", "%").replace('\\', "/"), |path, (escape, plain)| {
            path.replace(escape, plain)
        });
    path.starts_with('/') && !decoded.split('/').any(|segment| matches!(segment.split(';').next(), Some("." | "..")))
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Byte(u8),
    Segment,
    Any,
}

fn tokens(text: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    for byte in text.bytes() {
        match (byte, tokens.last_mut()) {
            (b'*', Some(last @ (Token::Segment | Token::Any))) => *last = Token::Any,
            (b'*', _) => tokens.push(Token::Segment),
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
