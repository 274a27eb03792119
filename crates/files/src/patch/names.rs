//! File names in a patch's headers: C-style quoting, and the `a/` and `b/` in front.

use std::io::Write;

/// The letter after a backslash, and the byte that it stands for.
const ESCAPES: [(u8, u8); 9] = [
    (b'a', 7),
    (b'b', 8),
    (b't', b'\t'),
    (b'n', b'\n'),
    (b'v', 11),
    (b'f', 12),
    (b'r', b'\r'),
    (b'"', b'"'),
    (b'\\', b'\\'),
];

/// Quotes a name only if it needs it. Valid UTF-8 stays readable.
pub(super) fn quote(prefix: &str, name: &[u8]) -> Vec<u8> {
    let is_utf8 = str::from_utf8(name).is_ok();
    let mut text = Vec::from(prefix);
    for &byte in name {
        if let Some((letter, _)) = ESCAPES.iter().find(|(_, escaped)| *escaped == byte) {
            text.extend([b'\\', *letter]);
        } else if byte.is_ascii_control() || !(byte.is_ascii() || is_utf8) {
            let _ = write!(text, "\\{byte:03o}");
        } else {
            text.push(byte);
        }
    }
    let has_escapes = text.len() != prefix.len() + name.len();
    if has_escapes || name.ends_with(b" ") { [b"\"", &*text, b"\""].concat() } else { text }
}

/// Splits a name from what follows it: after the closing quote, or else from the first tab.
pub(super) fn unquote(text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let Some(mut rest) = text.strip_prefix(b"\"") else {
        let (name, rest) = text.split_at(memchr::memchr(b'\t', text).unwrap_or(text.len()));
        return Some((name.to_vec(), rest));
    };
    let mut name = Vec::new();
    loop {
        let (byte, after) = match rest {
            [] | [b'\\'] => return None,
            [b'"', rest @ ..] => return Some((name, rest)),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), rest)
            }
            [b'\\', letter, rest @ ..] => {
                let (_, byte) = ESCAPES.iter().find(|(known, _)| known == letter)?;
                (*byte, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        name.push(byte);
        rest = after;
    }
}

/// The file that a `diff --git` line names twice. `None` if its two names differ, as those of a rename do.
pub(super) fn from_git_header(text: &[u8]) -> Option<Vec<u8>> {
    // Names can contain spaces, but two that are the same meet in the middle of the line.
    let (first_half, second_half) = text.split_at(text.len() / 2);
    let (old, _) = unquote(first_half)?;
    let (new, _) = unquote(second_half.strip_prefix(b" ")?)?;
    shared_name(&old, &new).map(<[u8]>::to_vec)
}

/// The file that both sides of a patch mean, if they differ in no more than their first directory.
pub(super) fn shared_name<'a>(old: &'a [u8], new: &[u8]) -> Option<&'a [u8]> {
    if old == new {
        return Some(old);
    }
    let old = without_first_directory(old)?;
    let new = without_first_directory(new)?;
    (old == new).then_some(old)
}

/// `None` for a name that is absolute or has no directory.
fn without_first_directory(name: &[u8]) -> Option<&[u8]> {
    let slash = memchr::memchr(b'/', name)?;
    if slash == 0 { None } else { Some(&name[slash + 1..]) }
}
