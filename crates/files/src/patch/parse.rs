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
    /// In git's terms.
    pub old_mode: Option<u32>,
    pub new_mode: Option<u32>,
    /// Git's name for the old content in hexadecimal, perhaps abbreviated.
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
        // An editor puts one before a patch, and so before each of several that were joined.
        parser.rest = parser.rest.strip_prefix(text::BYTE_ORDER_MARK).unwrap_or(parser.rest);
        if let Some(header) = parser.field("diff --git ") {
            files.push(parser.git_section(header)?);
        } else if let Some(sides) = parser.sides()? {
            files.push(parser.plain_section(&sides)?);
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
struct Side {
    /// `None` for /dev/null.
    name: Option<Vec<u8>>,
    /// `diff -N` dates a missing file to 1970, in local time.
    dated_at_epoch: bool,
}

impl Side {
    fn may_be(&self, expected: Option<&Vec<u8>>) -> bool {
        let names = self.name.as_ref().zip(expected);
        names.is_none_or(|(name, expected)| path::from_bytes(name).ends_with(path::from_bytes(expected)))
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
        self.rest.starts_with(label.as_bytes()).then(|| &text::without_ending(self.take())[label.len()..])
    }

    fn invalid(&self, cause: &str) -> Error {
        Error::Invalid(format!("the patch is not valid near its line {}: {cause}", self.line_number))
    }

    /// Skipping a change would make a patch seem applied when it is not.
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

    fn at_sides(&self) -> bool {
        self.rest.starts_with(b"--- ") && self.rest[self.peek().len()..].starts_with(b"+++ ")
    }

    fn sides(&mut self) -> Result<Option<[Side; 2]>> {
        if self.at_sides() { Ok(Some([self.side("--- ")?, self.side("+++ ")?])) } else { Ok(None) }
    }

    fn side(&mut self, label: &str) -> Result<Side> {
        let field = self.field(label).unwrap_or_default();
        let (name, date) = self.name(field)?;
        let dated_at_epoch = date.starts_with(b"\t1970-01-01 ") || date.starts_with(b"\t1969-12-31 ");
        Ok(Side { name: (name != b"/dev/null").then_some(name), dated_at_epoch })
    }

    fn name(&self, field: &'a [u8]) -> Result<(Vec<u8>, &'a [u8])> {
        let name = names::unquote(field).filter(|(name, _)| !name.is_empty());
        name.ok_or_else(|| self.invalid("a file's name is missing or badly quoted"))
    }

    fn plain_section(&mut self, sides: &[Side; 2]) -> Result<FilePatch> {
        let hunks = self.hunks()?;
        let [old, new] = sides;
        let created = old.name.is_none() || (old.dated_at_epoch && hunks.iter().all(|hunk| hunk.before.is_empty()));
        let deleted = new.name.is_none() || (new.dated_at_epoch && hunks.iter().all(|hunk| hunk.after.is_empty()));
        let name = name_in(sides).filter(|_| !(created && deleted)).ok_or_else(|| self.invalid("it names no file"))?;
        let path = path::from_bytes(name);
        let (old_path, new_path) = ((!created).then(|| path.into()), (!deleted).then(|| path.into()));
        Ok(FilePatch { old_path, new_path, hunks, ..FilePatch::default() })
    }

    fn git_section(&mut self, header: &[u8]) -> Result<FilePatch> {
        let mut patch = FilePatch::default();
        let (mut from, mut to) = (None, None);
        let (mut created, mut deleted) = (false, false);
        loop {
            if let Some(mode) = self.field("old mode ") {
                patch.old_mode = Some(self.mode(mode)?);
            } else if let Some(mode) = self.field("new mode ") {
                patch.new_mode = Some(self.mode(mode)?);
            } else if let Some(mode) = self.field("deleted file mode ") {
                (patch.old_mode, deleted) = (Some(self.mode(mode)?), true);
            } else if let Some(mode) = self.field("new file mode ") {
                (patch.new_mode, created) = (Some(self.mode(mode)?), true);
            } else if let Some(name) = self.field("rename from ") {
                from = Some(self.name(name)?.0);
            } else if let Some(name) = self.field("copy from ") {
                (from, patch.is_copy) = (Some(self.name(name)?.0), true);
            } else if let Some(name) = self.field("rename to ").or_else(|| self.field("copy to ")) {
                to = Some(self.name(name)?.0);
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
        let is_own = |[old, new]: &[Side; 2]| {
            old.may_be(from.as_ref().or(name.as_ref())) && new.may_be(to.as_ref().or(name.as_ref()))
        };
        if let Some(sides) = ahead.sides()?.filter(is_own) {
            *self = ahead;
            created |= sides[0].name.is_none();
            deleted |= sides[1].name.is_none();
            name = name.or_else(|| name_in(&sides).map(<[u8]>::to_vec));
            patch.hunks = self.hunks()?;
        } else if self.field("GIT binary patch").is_some() {
            patch.binary = Some(self.binary_hunk()?);
        }
        let to_path = |name: Vec<u8>| path::from_bytes(&name).to_owned();
        patch.old_path = from.or_else(|| name.clone()).filter(|_| !created).map(to_path);
        patch.new_path = to.or(name).filter(|_| !deleted).map(to_path);
        if patch.old_path.is_none() != created || patch.new_path.is_none() != deleted || (created && deleted) {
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
        // What looks like more of the hunk, unless it is the next file or the signature of a mailed patch.
        let mut after =
            text::lines(self.rest).map(text::without_ending).skip_while(|line| matches!(line, [] | [b' ', ..]));
        let (next, second) = (after.next().unwrap_or_default(), after.next().unwrap_or_default());
        let is_next_file = next.starts_with(b"--- ") && second.starts_with(b"+++ ");
        if matches!(next, [b'+' | b'-', ..]) && next != b"-- " && !is_next_file {
            return Err(self.invalid("the hunk has more lines than its `@@` line counts; count them again"));
        }
        Ok(hunks)
    }

    fn hunk(&mut self, header: &[u8]) -> Result<Hunk> {
        let mut words = header.split(|byte| *byte == b' ');
        let ranges = words.next().and_then(range).zip(words.next().and_then(|word| range(word.strip_prefix(b"+")?)));
        let ((start, mut old_left), (_, mut new_left)) =
            ranges.ok_or_else(|| self.invalid("a hunk begins with a line such as `@@ -1,3 +1,4 @@`"))?;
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
            (old_left, new_left) = (old_left.checked_sub(in_old.into()).zip(new_left.checked_sub(in_new.into())))
                .ok_or_else(|| self.invalid("the hunk's lines do not agree with its `@@` line; count them again"))?;
            self.take();
            let content = content.strip_suffix(b"\n").unwrap_or(content);
            let ending: &[u8] = if self.field("\\").is_some() { b"" } else { b"\n" };
            for (included, side) in [(in_old, &mut hunk.before), (in_new, &mut hunk.after)] {
                if included {
                    side.extend(content.iter().chain(ending));
                }
            }
        }
        Ok(hunk)
    }

    /// The reverse hunk that may follow passes for prose.
    fn binary_hunk(&mut self) -> Result<BinaryHunk> {
        let is_delta = self.rest.starts_with(b"delta ");
        let size = self.field(if is_delta { "delta " } else { "literal " }).and_then(|size| number(size, 10));
        let size = size.ok_or_else(|| self.invalid("a binary patch begins with `literal SIZE` or `delta SIZE`"))?;
        let mut deflated = Vec::new();
        while let line @ [_, ..] = text::without_ending(self.take()) {
            binary::decode_line(line, &mut deflated).ok_or_else(|| self.invalid("the binary data is damaged"))?;
        }
        Ok(BinaryHunk { is_delta, size, deflated })
    }
}

/// Of two unrelated names, such as `main.c.orig` and `main.c`, the new one is meant.
fn name_in([old, new]: &[Side; 2]) -> Option<&[u8]> {
    let (old, new) = (old.name.as_deref(), new.name.as_deref());
    let shared = old.zip(new).and_then(|(old, new)| names::shared_name(old, new));
    shared
        .or_else(|| new.map(|name| name.strip_prefix(b"b/").unwrap_or(name)))
        .or_else(|| old.map(|name| name.strip_prefix(b"a/").unwrap_or(name)))
}

fn number(text: &[u8], radix: u32) -> Option<usize> {
    usize::from_str_radix(str::from_utf8(text).ok()?, radix).ok()
}

/// `START,COUNT`, or `START` for one line.
fn range(text: &[u8]) -> Option<(usize, usize)> {
    let mut parts = text.splitn(2, |byte| *byte == b',');
    Some((number(parts.next()?, 10)?, parts.next().map_or(Some(1), |count| number(count, 10))?))
}
