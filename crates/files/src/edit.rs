//! Edit: replacing literal text.

use std::{borrow::Cow, path::Path};

use memchr::{memchr, memmem, memrchr};
use thimble_proto::v1::{EditRequest, EditResponse};

use crate::{
    Error, Files, Guard, Operation, Result,
    confine::{Existing, FileMode, Last, Scope, Staged},
    error::At,
    path::show,
    stream::{Sha256, load, within_load_limit},
    text,
};

/// How often an edit starts again because a command wrote to the file meanwhile.
const RETRIES: usize = 3;

impl Files {
    pub fn edit(&self, guard: &dyn Guard, request: &EditRequest) -> Result<EditResponse> {
        if request.old_text.is_empty() {
            return Err(Error::Invalid("the text to replace is empty; to make or extend a file, write to it".into()));
        }
        let path = self.absolute(&request.path)?;
        let scope = self.scope(guard)?;
        let _changing = self.changing.lock();
        for _ in 0..RETRIES {
            match edit_once(&scope, &path, request) {
                Err(Error::Changed { .. }) => {}
                outcome => return outcome,
            }
        }
        edit_once(&scope, &path, request)
    }
}

fn edit_once(scope: &Scope, path: &Path, request: &EditRequest) -> Result<EditResponse> {
    let place = scope.resolve(path, Last::Follow, Operation::Write)?;
    scope.check(Operation::Read, &place.real, path)?;
    let (file, meta) = place.open_file()?;
    let content = load(&file, &meta, path)?;
    if !request.expected_sha256.is_empty() {
        Sha256::of(&content).must_be(&request.expected_sha256, path)?;
    }
    let (edited, replacements) = replace(&content, request, path)?;
    let mut staged = Staged::new(scope, &place.dir, FileMode::Exactly(meta.mode)).at(path)?;
    staged.write(&edited).at(path)?;
    place.expect_unchanged(&meta)?;
    staged.put(&place.dir, &place.name, Existing::Replace).at(path)?;
    Ok(EditResponse { replacements: replacements as u64, sha256: Sha256::of(&edited).hex() })
}

/// Text that spells out a CR and is found as it stands is replaced as it stands, so that line endings can be edited.
/// Otherwise the search ignores the difference between LF and CRLF.
fn replace(content: &[u8], request: &EditRequest, path: &Path) -> Result<(Vec<u8>, usize)> {
    let spells_cr = request.old_text.contains(&b'\r');
    let exact = spells_cr && text::contains(content, &request.old_text);
    let comparable = |bytes| if exact { Cow::Borrowed(bytes) } else { text::to_lf(bytes) };
    let (haystack, old) = (comparable(content), comparable(&request.old_text));
    let new = if spells_cr { comparable(&request.new_text) } else { Cow::Borrowed(&request.new_text[..]) };

    let finder = memmem::Finder::new(&old);
    let first = finder.find(&haystack).ok_or_else(|| Error::NoMatch { path: show(path) })?;
    let count = finder.find_iter(&haystack).count();
    // Searching from the next byte also finds an occurrence that overlaps the first.
    if !request.replace_all && finder.find(&haystack[first + 1..]).is_some() {
        return Err(Error::AmbiguousMatch { path: show(path), count: count.max(2) });
    }

    let new_with_crlf = text::to_crlf(&new);
    let mut cursor = Cursor { content, position: 0, skips_cr: haystack.len() < content.len(), line_end: None };
    let mut edited = Vec::with_capacity(content.len());
    let mut searched = 0;
    for start in finder.find_iter(&haystack) {
        edited.extend_from_slice(cursor.advance(start - searched));
        edited.extend_from_slice(if cursor.on_crlf_line() { &new_with_crlf } else { &new });
        within_load_limit(edited.len(), path)?;
        cursor.advance(old.len());
        searched = start + old.len();
    }
    edited.extend_from_slice(&content[cursor.position..]);
    within_load_limit(edited.len(), path)?;
    Ok((edited, count))
}

/// Keeps pace in a file with a search that ran on a copy whose CRLFs are LFs.
struct Cursor<'a> {
    content: &'a [u8],
    position: usize,
    skips_cr: bool,
    /// Where the current line ends and whether in CRLF, so that many matches in one long line scan it once.
    line_end: Option<(usize, bool)>,
}

impl<'a> Cursor<'a> {
    /// Passes what `count` bytes of the copy stand for, and returns it.
    fn advance(&mut self, count: usize) -> &'a [u8] {
        let start = self.position;
        if self.skips_cr {
            for _ in 0..count {
                self.position += if self.content[self.position..].starts_with(b"\r\n") { 2 } else { 1 };
            }
        } else {
            self.position += count;
        }
        &self.content[start..self.position]
    }

    /// A last line without an ending goes by the line before it.
    fn on_crlf_line(&mut self) -> bool {
        match self.line_end {
            _ if !self.skips_cr => false,
            Some((end, crlf)) if self.position <= end => crlf,
            _ => {
                let next = memchr(b'\n', &self.content[self.position..]).map(|offset| self.position + offset);
                let newline = next.or_else(|| memrchr(b'\n', self.content));
                let crlf = newline.is_some_and(|newline| self.content[..newline].ends_with(b"\r"));
                self.line_end = Some((next.unwrap_or(self.content.len()), crlf));
                crlf
            }
        }
    }
}
