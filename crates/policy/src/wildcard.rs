//! Matching with a wildcard that stands for any run of items.

/// Whether `text` fits `pattern`, in which `*` matches any run of bytes.
pub fn matches(pattern: &str, text: impl AsRef<[u8]>) -> bool {
    matches_by(pattern.as_bytes(), text.as_ref(), |byte| *byte == b'*', |wanted, byte| wanted == byte)
}

/// Only the latest wildcard is ever retried, so the time is at most the product of the two lengths.
pub fn matches_by<P, T>(
    pattern: &[P],
    items: &[T],
    is_wildcard: impl Fn(&P) -> bool,
    fits: impl Fn(&P, &T) -> bool,
) -> bool {
    let (mut wanted, mut at) = (0, 0);
    let mut retry = None;
    while let Some(item) = items.get(at) {
        match (pattern.get(wanted), retry) {
            (Some(next), _) if is_wildcard(next) => {
                wanted += 1;
                if wanted == pattern.len() {
                    return true;
                }
                retry = Some((wanted, at + 1));
            }
            (Some(next), _) if fits(next, item) => (wanted, at) = (wanted + 1, at + 1),
            (_, Some(resume)) => {
                (wanted, at) = resume;
                retry = Some((wanted, at + 1));
            }
            (_, None) => return false,
        }
    }
    pattern[wanted..].iter().all(is_wildcard)
}
