//! Applying text hunks. A hunk's old lines must all match, at the place nearest to where it says they are.

use std::borrow::Cow;

use memchr::{memchr_iter, memmem};

use crate::text::{self, BYTE_ORDER_MARK};

pub(super) struct Hunk {
    /// How many lines of the old file the patch says come first.
    pub lines_before: usize,
    pub old_lines: usize,
    /// Context and removed lines.
    pub before: Vec<u8>,
    /// Context and added lines.
    pub after: Vec<u8>,
}

type LineEndingConversion = fn(&[u8]) -> Cow<'_, [u8]>;

/// A hunk is tried as it is written, and then with the other line ending.
const LINE_ENDING_CONVERSIONS: [LineEndingConversion; 3] =
    [|lines| lines.into(), |lines| text::to_crlf(lines).into(), text::to_lf];

/// The error says which hunk does not fit.
pub(super) fn apply(content: &[u8], hunks: &[Hunk]) -> Result<Vec<u8>, String> {
    let mut patched = Vec::with_capacity(content.len());
    let mut rest = content;
    if let Some(unmarked) = content.strip_prefix(BYTE_ORDER_MARK)
        && !hunks.first().is_some_and(|hunk| hunk.before.starts_with(BYTE_ORDER_MARK))
    {
        patched.extend_from_slice(BYTE_ORDER_MARK);
        rest = unmarked;
    }
    // Counting from the end of the last hunk lets the later hunks follow one that was found elsewhere.
    let mut lines_passed = 0;
    for (index, hunk) in hunks.iter().enumerate() {
        let expected = start_of_line(rest, hunk.lines_before.saturating_sub(lines_passed));
        let fit = LINE_ENDING_CONVERSIONS.iter().find_map(|convert| {
            let before = convert(&hunk.before);
            let after = convert(&hunk.after);
            let start = locate(rest, &before, &after, expected)?;
            Some((start, before.len(), after))
        });
        let (start, length, after) = fit.ok_or_else(|| {
            let line = hunk.lines_before.saturating_add(1);
            format!("the context and removed lines of hunk {}, for line {line}, are not in the file", index + 1)
        })?;
        patched.extend_from_slice(&rest[..start]);
        patched.extend_from_slice(&after);
        rest = &rest[start + length..];
        lines_passed = hunk.lines_before.saturating_add(hunk.old_lines);
    }
    patched.extend_from_slice(rest);
    Ok(patched)
}

fn start_of_line(content: &[u8], lines_before: usize) -> usize {
    let Some(last) = lines_before.checked_sub(1) else { return 0 };
    memchr_iter(b'\n', content).nth(last).map_or(content.len(), |newline| newline + 1)
}

/// The offset of the lines `before` in `content`: the occurrence nearest to `expected` that starts a line.
fn locate(content: &[u8], before: &[u8], after: &[u8], expected: usize) -> Option<usize> {
    let fits = |start: usize| (start == 0 || content[start - 1] == b'\n') && content[start..].starts_with(before);
    // Only the last line of a file can lack a newline.
    let ends_the_file = [before, after].iter().any(|lines| lines.last().is_some_and(|last| *last != b'\n'));
    if ends_the_file {
        return content.len().checked_sub(before.len()).filter(|start| fits(*start));
    }
    if fits(expected) {
        return Some(expected);
    }
    if before.is_empty() {
        return None;
    }
    let needle = [b"\n", before].concat();
    let end_of_match_at = |start: usize| content.len().min(start + before.len());
    let earlier = match memmem::rfind(&content[..end_of_match_at(expected)], &needle) {
        Some(newline) => Some(newline + 1),
        None => fits(0).then_some(0),
    };
    // A later match wins only if it is no further away than the earlier one.
    let search_end = match earlier {
        Some(earlier) => end_of_match_at(expected + (expected - earlier)),
        None => content.len(),
    };
    let later = memmem::find(&content[expected..search_end], &needle).map(|newline| expected + newline + 1);
    later.or(earlier)
}
