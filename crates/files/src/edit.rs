//! Edit: replacing literal text.

use std::{borrow::Cow, path::Path};

use memchr::{memchr, memmem, memrchr};
use thimble_proto::v1::{EditRequest, EditResponse};

use crate::{
    Error, Files, Guard, Operation, Result,
    confine::{FileMode, FinalLink, IfExists, Scope, StagedFile},
    error::At,
    path::show,
    stream::{Sha256, check_load_limit, load},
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
        let _write_lock = self.write_lock.lock();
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
    let resolved = scope.resolve(path, FinalLink::Follow, Operation::Write)?;
    scope.check(Operation::Read, &resolved.real_path, path)?;
    let (file, meta) = resolved.open_file()?;
    let content = load(&file, &meta, path)?;
    if !request.expected_sha256.is_empty() {
        Sha256::of(&content).verify(&request.expected_sha256, path)?;
    }
    let (edited, replacements) = replace(&content, request, path)?;
    let mut staged = StagedFile::new(scope, &resolved.dir, FileMode::Exactly(meta.mode)).at(path)?;
    staged.write(&edited).at(path)?;
    resolved.expect_unchanged(&meta)?;
    staged.persist(&resolved.dir, &resolved.name, IfExists::Replace).at(path)?;
    Ok(EditResponse { replacements: replacements as u64, sha256: Sha256::of(&edited).hex() })
}

/// Returns the edited content and the number of replacements.
///
/// If the old text contains a CR and occurs in the file byte for byte, it is replaced byte for byte, so that line
/// endings can be edited. Otherwise the search ignores the difference between LF and CRLF.
fn replace(content: &[u8], request: &EditRequest, path: &Path) -> Result<(Vec<u8>, usize)> {
    let has_cr = request.old_text.contains(&b'\r');
    let exact = has_cr && text::contains(content, &request.old_text);
    let comparable = |bytes| if exact { Cow::Borrowed(bytes) } else { text::to_lf(bytes) };
    let haystack = comparable(content);
    let old = comparable(&request.old_text);
    let new = if has_cr { comparable(&request.new_text) } else { Cow::Borrowed(&request.new_text[..]) };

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
        check_load_limit(edited.len(), path)?;
        cursor.advance(old.len());
        searched = start + old.len();
    }
    edited.extend_from_slice(&content[cursor.position..]);
    check_load_limit(edited.len(), path)?;
    Ok((edited, count))
}

/// A position in the original file. The search may run on a copy in which each CRLF is an LF, so its offsets have to be
/// translated.
struct Cursor<'a> {
    content: &'a [u8],
    position: usize,
    /// Whether the copy is shorter than the file, because it lost CRs.
    skips_cr: bool,
    /// Where the current line ends and whether in CRLF, so that many matches in one long line scan it once.
    line_end: Option<(usize, bool)>,
}

impl<'a> Cursor<'a> {
    /// Moves forward by `count` bytes of the copy, and returns the bytes of the file that were passed.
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

    /// Whether the current line ends in CRLF. A last line without an ending takes the answer of the line before it.
    fn on_crlf_line(&mut self) -> bool {
        if !self.skips_cr {
            return false;
        }
        if let Some((end, is_crlf)) = self.line_end
            && self.position <= end
        {
            return is_crlf;
        }
        let next_newline = memchr(b'\n', &self.content[self.position..]).map(|offset| self.position + offset);
        let newline = next_newline.or_else(|| memrchr(b'\n', self.content));
        let is_crlf = newline.is_some_and(|newline| self.content[..newline].ends_with(b"\r"));
        self.line_end = Some((next_newline.unwrap_or(self.content.len()), is_crlf));
        is_crlf
    }
}
