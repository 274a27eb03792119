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
    let mut pattern_index = 0;
    let mut item_index = 0;
    // Where to resume after a mismatch, with the latest wildcard taking one more item.
    let mut retry = None;
    while let Some(item) = items.get(item_index) {
        match (pattern.get(pattern_index), retry) {
            (Some(next), _) if is_wildcard(next) => {
                pattern_index += 1;
                if pattern_index == pattern.len() {
                    return true;
                }
                retry = Some((pattern_index, item_index + 1));
            }
            (Some(next), _) if fits(next, item) => {
                pattern_index += 1;
                item_index += 1;
            }
            (_, Some((after_wildcard, next_item))) => {
                pattern_index = after_wildcard;
                item_index = next_item;
                retry = Some((pattern_index, item_index + 1));
            }
            (_, None) => return false,
        }
    }
    pattern[pattern_index..].iter().all(is_wildcard)
}
