//! Reading a patch. Text between the files' sections, such as a commit message, is skipped.

use std::path::PathBuf;

use super::{
    binary::{self, BinaryHunk},
    git_mode,
    hunks::Hunk,
    names,
};
use crate::{Error, Result, limits, path, text};

/// One file's section.
#[derive(Default)]
pub(super) struct FilePatch {
    /// `None` if the file is created.
    pub old_path: Option<PathBuf>,
    /// `None` if the file is deleted.
    pub new_path: Option<PathBuf>,
    pub is_copy: bool,
    /// One of the modes in [`git_mode`].
    pub old_mode: Option<u32>,
    pub new_mode: Option<u32>,
    /// Git's object id for the old content in hexadecimal, perhaps abbreviated.
    pub old_id: String,
    pub hunks: Vec<Hunk>,
    pub binary: Option<BinaryHunk>,
}

impl FilePatch {
    pub fn removes_old(&self) -> bool {
        self.old_path != self.new_path && !self.is_copy
    }

    /// Some programs write a new file as a change to an empty one of the same name.
    pub fn may_create(&self) -> bool {
        let from_nothing = matches!(&self.hunks[..], [hunk] if hunk.lines_before == 0 && hunk.before.is_empty());
        from_nothing && self.old_path == self.new_path
    }
}

pub(super) fn parse(patch: &[u8]) -> Result<Vec<FilePatch>> {
    let mut parser = Parser { rest: patch, line_number: 1 };
    let mut files = Vec::new();
    while !parser.rest.is_empty() {
        // An editor may put a byte-order mark before a patch, and so before each of several that were joined.
        parser.rest = parser.rest.strip_prefix(text::BYTE_ORDER_MARK).unwrap_or(parser.rest);
        if let Some(header) = parser.field("diff --git ") {
            files.push(parser.git_section(header)?);
        } else if let Some(name_lines) = parser.name_lines()? {
            files.push(parser.plain_section(&name_lines)?);
        } else {
            parser.skip_prose()?;
        }
        if files.len() > limits::PATCH_FILES {
            return Err(Error::Invalid(format!("the patch changes more than {} files; split it", limits::PATCH_FILES)));
        }
    }
    if files.is_empty() {
        return Err(Error::Invalid(
            "the patch changes no file; send a unified diff, with `--- a/PATH`, `+++ b/PATH` and `@@` lines".into(),
        ));
    }
    for named in files.iter().flat_map(|file| [&file.old_path, &file.new_path]).flatten() {
        path::validate(named)?;
    }
    Ok(files)
}

/// A `---` or `+++` line.
struct NameLine {
    /// `None` for /dev/null.
    name: Option<Vec<u8>>,
    /// `diff -N` dates a missing file to 1970, in local time.
    dated_at_epoch: bool,
}

impl NameLine {
    /// Whether this line could be about the `expected` file, under a prefix such as `a/`.
    fn may_be(&self, expected: Option<&Vec<u8>>) -> bool {
        let Some(name) = &self.name else { return true };
        let Some(expected) = expected else { return true };
        path::from_bytes(name).ends_with(path::from_bytes(expected))
    }
}

#[derive(Clone)]
struct Parser<'a> {
    rest: &'a [u8],
    line_number: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &'a [u8] {
        text::lines(self.rest).next().unwrap_or_default()
    }

    fn take(&mut self) -> &'a [u8] {
        let line = self.peek();
        self.rest = &self.rest[line.len()..];
        self.line_number += 1;
        line
    }

    /// Takes the next line if it begins with `label`, and returns the rest of it.
    fn field(&mut self, label: &str) -> Option<&'a [u8]> {
        if !self.rest.starts_with(label.as_bytes()) {
            return None;
        }
        let line = text::without_ending(self.take());
        Some(&line[label.len()..])
    }

    fn invalid(&self, cause: &str) -> Error {
        Error::Invalid(format!("the patch is not valid near its line {}: {cause}", self.line_number))
    }

    /// Skips a line outside any file's section. One that looks like a change is an error, since skipping it would make
    /// the patch seem applied when it is not.
    fn skip_prose(&mut self) -> Result<()> {
        if self.rest.starts_with(b"@@ -") {
            return Err(self.invalid("this hunk follows no `---` and `+++` lines, or the hunk before it is miscounted"));
        }
        if self.rest.starts_with(b"Binary files ") {
            return Err(self.invalid("it names a binary file without its content; use `git diff --binary`"));
        }
        self.take();
        Ok(())
    }

    fn at_name_lines(&self) -> bool {
        self.rest.starts_with(b"--- ") && self.rest[self.peek().len()..].starts_with(b"+++ ")
    }

    fn name_lines(&mut self) -> Result<Option<[NameLine; 2]>> {
        if !self.at_name_lines() {
            return Ok(None);
        }
        let old = self.name_line("--- ")?;
        let new = self.name_line("+++ ")?;
        Ok(Some([old, new]))
    }

    fn name_line(&mut self, label: &str) -> Result<NameLine> {
        let field = self.field(label).unwrap_or_default();
        let (name, date) = self.name_and_rest(field)?;
        let dated_at_epoch = date.starts_with(b"\t1970-01-01 ") || date.starts_with(b"\t1969-12-31 ");
        Ok(NameLine { name: (name != b"/dev/null").then_some(name), dated_at_epoch })
    }

    fn name(&self, field: &'a [u8]) -> Result<Vec<u8>> {
        let (name, _) = self.name_and_rest(field)?;
        Ok(name)
    }

    fn name_and_rest(&self, field: &'a [u8]) -> Result<(Vec<u8>, &'a [u8])> {
        let name = names::unquote(field).filter(|(name, _)| !name.is_empty());
        name.ok_or_else(|| self.invalid("a file's name is missing or badly quoted"))
    }

    fn plain_section(&mut self, name_lines: &[NameLine; 2]) -> Result<FilePatch> {
        let hunks = self.hunks()?;
        let [old, new] = name_lines;
        let created = old.name.is_none() || (old.dated_at_epoch && hunks.iter().all(|hunk| hunk.before.is_empty()));
        let deleted = new.name.is_none() || (new.dated_at_epoch && hunks.iter().all(|hunk| hunk.after.is_empty()));
        let path = match name_in(name_lines) {
            Some(name) if !(created && deleted) => path::from_bytes(name),
            Some(_) | None => return Err(self.invalid("it names no file")),
        };
        let old_path = if created { None } else { Some(path.to_owned()) };
        let new_path = if deleted { None } else { Some(path.to_owned()) };
        Ok(FilePatch { old_path, new_path, hunks, ..FilePatch::default() })
    }

    fn git_section(&mut self, header: &[u8]) -> Result<FilePatch> {
        let mut patch = FilePatch::default();
        // The two names of a rename or a copy.
        let mut from = None;
        let mut to = None;
        let mut created = false;
        let mut deleted = false;
        loop {
            if let Some(mode) = self.field("old mode ") {
                patch.old_mode = Some(self.mode(mode)?);
            } else if let Some(mode) = self.field("new mode ") {
                patch.new_mode = Some(self.mode(mode)?);
            } else if let Some(mode) = self.field("deleted file mode ") {
                patch.old_mode = Some(self.mode(mode)?);
                deleted = true;
            } else if let Some(mode) = self.field("new file mode ") {
                patch.new_mode = Some(self.mode(mode)?);
                created = true;
            } else if let Some(name) = self.field("rename from ") {
                from = Some(self.name(name)?);
            } else if let Some(name) = self.field("copy from ") {
                from = Some(self.name(name)?);
                patch.is_copy = true;
            } else if let Some(name) = self.field("rename to ").or_else(|| self.field("copy to ")) {
                to = Some(self.name(name)?);
            } else if let Some(index) = self.field("index ") {
                let id = index.iter().take_while(|byte| byte.is_ascii_hexdigit());
                patch.old_id = id.copied().map(char::from).collect();
                if let Some(mode) = index.split(|byte| *byte == b' ').nth(1) {
                    patch.old_mode = Some(self.mode(mode)?);
                }
            } else if self.field("similarity index ").or_else(|| self.field("dissimilarity index ")).is_none() {
                break;
            }
        }

        let mut name = names::from_git_header(header);
        // A section without hunks may be followed by a plain one for another file.
        let mut ahead = self.clone();
        let is_own = |[old, new]: &[NameLine; 2]| {
            old.may_be(from.as_ref().or(name.as_ref())) && new.may_be(to.as_ref().or(name.as_ref()))
        };
        if let Some(name_lines) = ahead.name_lines()?.filter(is_own) {
            *self = ahead;
            let [old, new] = &name_lines;
            created |= old.name.is_none();
            deleted |= new.name.is_none();
            name = name.or_else(|| name_in(&name_lines).map(<[u8]>::to_vec));
            patch.hunks = self.hunks()?;
        } else if self.field("GIT binary patch").is_some() {
            patch.binary = Some(self.binary_hunk()?);
        }
        let to_path = |name: Vec<u8>| path::from_bytes(&name).to_owned();
        if !created {
            patch.old_path = from.or_else(|| name.clone()).map(to_path);
        }
        if !deleted {
            patch.new_path = to.or(name).map(to_path);
        }
        let lacks_old_name = !created && patch.old_path.is_none();
        let lacks_new_name = !deleted && patch.new_path.is_none();
        if lacks_old_name || lacks_new_name || (created && deleted) {
            return Err(self.invalid("the file's header does not say which file it changes"));
        }
        Ok(patch)
    }

    fn mode(&self, text: &[u8]) -> Result<u32> {
        match number(text.trim_ascii(), 8).and_then(|mode| u32::try_from(mode).ok()) {
            Some(git_mode::LINK) => Ok(git_mode::LINK),
            Some(mode @ 0o100_000..=0o107_777) if mode & 0o100 == 0 => Ok(git_mode::FILE),
            Some(0o100_000..=0o107_777) => Ok(git_mode::EXECUTABLE),
            _ => Err(self.invalid("only files and links can be patched, with mode 100644, 100755 or 120000")),
        }
    }

    fn hunks(&mut self) -> Result<Vec<Hunk>> {
        let mut hunks = Vec::new();
        while let Some(header) = self.field("@@ -") {
            hunks.push(self.hunk(header)?);
        }
        if hunks.is_empty() {
            return Err(self.invalid("a line such as `@@ -1,3 +1,4 @@` must follow the file's names"));
        }
        // A `+` or `-` line after the last hunk means that the hunk was miscounted, unless the line starts the next
        // file or the signature of a mailed patch.
        let mut after =
            text::lines(self.rest).map(text::without_ending).skip_while(|line| matches!(line, [] | [b' ', ..]));
        let next = after.next().unwrap_or_default();
        let second = after.next().unwrap_or_default();
        let is_next_file = next.starts_with(b"--- ") && second.starts_with(b"+++ ");
        if matches!(next, [b'+' | b'-', ..]) && next != b"-- " && !is_next_file {
            return Err(self.invalid("the hunk has more lines than its `@@` line counts; count them again"));
        }
        Ok(hunks)
    }

    fn hunk(&mut self, header: &[u8]) -> Result<Hunk> {
        let mut words = header.split(|byte| *byte == b' ');
        let bad_header = || self.invalid("a hunk begins with a line such as `@@ -1,3 +1,4 @@`");
        let old_range = words.next();
        let new_range = words.next().and_then(|word| word.strip_prefix(b"+"));
        let (start, mut old_left) = old_range.and_then(range).ok_or_else(bad_header)?;
        let (_, mut new_left) = new_range.and_then(range).ok_or_else(bad_header)?;
        // An empty range names the line before it.
        let lines_before = if old_left == 0 { start } else { start.saturating_sub(1) };
        let mut hunk = Hunk { lines_before, old_lines: old_left, before: Vec::new(), after: Vec::new() };
        while old_left > 0 || new_left > 0 {
            let (in_old, in_new, content) = match self.peek() {
                [b' ', content @ ..] => (true, true, content),
                [b'-', content @ ..] => (true, false, content),
                [b'+', content @ ..] => (false, true, content),
                // Editors strip the space from an empty line of context.
                empty @ (b"\n" | b"\r\n") => (true, true, empty),
                _ => return Err(self.invalid("the hunk has fewer lines than its `@@` line counts; count them again")),
            };
            if (in_old && old_left == 0) || (in_new && new_left == 0) {
                return Err(self.invalid("the hunk's lines do not agree with its `@@` line; count them again"));
            }
            self.take();
            let content = content.strip_suffix(b"\n").unwrap_or(content);
            // The next line may be `\ No newline at end of file`.
            let ending: &[u8] = if self.field("\\").is_some() { b"" } else { b"\n" };
            if in_old {
                old_left -= 1;
                hunk.before.extend(content.iter().chain(ending));
            }
            if in_new {
                new_left -= 1;
                hunk.after.extend(content.iter().chain(ending));
            }
        }
        Ok(hunk)
    }

    /// Reads the forward hunk of a binary patch. A reverse hunk after it is later skipped, like any text between files.
    fn binary_hunk(&mut self) -> Result<BinaryHunk> {
        let is_delta = self.rest.starts_with(b"delta ");
        let size = self.field(if is_delta { "delta " } else { "literal " }).and_then(|size| number(size, 10));
        let size = size.ok_or_else(|| self.invalid("a binary patch begins with `literal SIZE` or `delta SIZE`"))?;
        let mut deflated = Vec::new();
        loop {
            let line = text::without_ending(self.take());
            if line.is_empty() {
                break;
            }
            binary::decode_line(line, &mut deflated).ok_or_else(|| self.invalid("the binary data is damaged"))?;
        }
        Ok(BinaryHunk { is_delta, size, deflated })
    }
}

/// The file that the `---` and `+++` lines mean.
/// Of two unrelated names, such as `main.c.orig` and `main.c`, the new one is meant.
fn name_in([old, new]: &[NameLine; 2]) -> Option<&[u8]> {
    if let Some(old) = &old.name
        && let Some(new) = &new.name
        && let Some(shared) = names::shared_name(old, new)
    {
        return Some(shared);
    }
    if let Some(name) = new.name.as_deref() {
        return Some(name.strip_prefix(b"b/").unwrap_or(name));
    }
    let name = old.name.as_deref()?;
    Some(name.strip_prefix(b"a/").unwrap_or(name))
}

fn number(text: &[u8], radix: u32) -> Option<usize> {
    usize::from_str_radix(str::from_utf8(text).ok()?, radix).ok()
}

/// `START,COUNT`, or `START` for one line.
fn range(text: &[u8]) -> Option<(usize, usize)> {
    let mut parts = text.splitn(2, |byte| *byte == b',');
    let start = number(parts.next()?, 10)?;
    let count = match parts.next() {
        Some(count) => number(count, 10)?,
        None => 1,
    };
    Some((start, count))
}
