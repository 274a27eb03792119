//! Writing the parts of a patch in git's format.

use std::{
    io::{self, Write},
    ops::Range,
};

use flate2::{Compression, write::ZlibEncoder};
use imara_diff::{Algorithm, Diff, InternedInput};

use super::{BlobId, binary::LineEncoder, names::quote};

const CONTEXT_LINES: u32 = 3;

/// One file's section. A side without a mode does not exist.
#[derive(Clone, Copy)]
pub(crate) struct Section<'a> {
    pub path: &'a [u8],
    pub old_mode: Option<u32>,
    pub new_mode: Option<u32>,
}

impl Section<'_> {
    /// `ids` is `None` if only the mode changed.
    pub fn header(&self, out: &mut impl Write, ids: Option<[BlobId; 2]>) -> io::Result<()> {
        out.write_all(&[b"diff --git ", &*quote("a/", self.path), b" ", &quote("b/", self.path), b"\n"].concat())?;
        let mut same_mode = String::new();
        match (self.old_mode, self.new_mode) {
            (Some(old), Some(new)) if old == new => same_mode = format!(" {old:o}"),
            (Some(old), Some(new)) => writeln!(out, "old mode {old:o}\nnew mode {new:o}")?,
            (None, Some(new)) => writeln!(out, "new file mode {new:o}")?,
            (Some(old), None) => writeln!(out, "deleted file mode {old:o}")?,
            (None, None) => {}
        }
        if let Some([old, new]) = ids {
            writeln!(out, "index {old}..{new}{same_mode}")?;
        }
        Ok(())
    }

    /// The names of the old and the new side.
    fn labels(&self) -> [Vec<u8>; 2] {
        let label = |prefix, exists| if exists { quote(prefix, self.path) } else { b"/dev/null".to_vec() };
        [label("a/", self.old_mode.is_some()), label("b/", self.new_mode.is_some())]
    }

    /// Says that a binary file differs, without its content. Such a patch can be read but not applied.
    pub fn binary_notice(&self, out: &mut impl Write) -> io::Result<()> {
        let [old, new] = self.labels();
        out.write_all(&[b"Binary files ", &*old, b" and ", &new, b" differ\n"].concat())
    }

    pub fn text_hunks(&self, out: &mut impl Write, old: &[u8], new: &[u8]) -> io::Result<()> {
        if old == new {
            return Ok(());
        }
        for (marker, label) in [b"--- ", b"+++ "].into_iter().zip(self.labels()) {
            // The tab shows where a name with spaces ends.
            let ending: &[u8] = if label.contains(&b' ') { b"\t\n" } else { b"\n" };
            out.write_all(&[marker, &*label, ending].concat())?;
        }
        let input = InternedInput::new(old, new);
        let mut diff = Diff::compute(Algorithm::Myers, &input);
        diff.postprocess_lines(&input);
        let edits: Vec<_> = diff.hunks().collect();
        // Edits whose lines of context would touch share a hunk.
        for nearby in edits.chunk_by(|edit, next| next.before.start - edit.before.end <= 2 * CONTEXT_LINES) {
            hunk(out, &input, nearby)?;
        }
        Ok(())
    }
}

fn hunk(out: &mut impl Write, input: &InternedInput<&[u8]>, edits: &[imara_diff::Hunk]) -> io::Result<()> {
    let Some(first) = edits.first() else { return Ok(()) };
    let last = edits.last().unwrap_or(first);
    let leading = first.before.start.min(CONTEXT_LINES);
    let old_lines = u32::try_from(input.before.len()).unwrap_or(u32::MAX);
    let trailing = (old_lines - last.before.end).min(CONTEXT_LINES);
    let old = first.before.start - leading..last.before.end + trailing;
    let new = first.after.start - leading..last.after.end + trailing;
    writeln!(out, "@@ -{} +{} @@", span(&old), span(&new))?;

    let mut lines = |marker: u8, range: Range<u32>| {
        let side = if marker == b'+' { &input.after } else { &input.before };
        side[range.start as usize..range.end as usize].iter().try_for_each(|token| {
            let line = input.interner[*token];
            out.write_all(&[marker])?;
            out.write_all(line)?;
            if line.ends_with(b"\n") { Ok(()) } else { out.write_all(b"\n\\ No newline at end of file\n") }
        })
    };
    let mut position = old.start;
    for edit in edits {
        lines(b' ', position..edit.before.start)?;
        lines(b'-', edit.before.clone())?;
        lines(b'+', edit.after.clone())?;
        position = edit.before.end;
    }
    lines(b' ', position..old.end)
}

/// A range as an `@@` line gives it. Lines count from 1, and an empty range names the line before it.
fn span(lines: &Range<u32>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.end),
        count => format!("{},{count}", lines.start + 1),
    }
}

/// A binary hunk that holds the whole of the new content, which is written to it.
pub(crate) struct BinaryHunkWriter<W: Write>(ZlibEncoder<LineEncoder<W>>);

impl<W: Write> BinaryHunkWriter<W> {
    pub fn begin(mut out: W, size: u64) -> io::Result<Self> {
        writeln!(out, "GIT binary patch\nliteral {size}")?;
        Ok(Self(ZlibEncoder::new(LineEncoder::new(out), Compression::fast())))
    }

    pub fn write(&mut self, content: &[u8]) -> io::Result<()> {
        self.0.write_all(content)
    }

    pub fn finish(self) -> io::Result<()> {
        let line_encoder = self.0.finish()?;
        let mut out = line_encoder.finish()?;
        out.write_all(b"\n")
    }
}
