//! Read and Download.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::Path,
};

use memchr::{memchr_iter, memrchr};
use thimble_proto::v1::{DownloadRequest, DownloadResponse, ReadRequest, ReadResponse};

use crate::{
    Error, Files, Guard, Operation, Result,
    confine::FinalLink,
    error::At,
    limits,
    stream::{check_transfer_limit, hash_chunks},
    text,
};

impl Files {
    pub fn read(&self, guard: &dyn Guard, request: &ReadRequest) -> Result<ReadResponse> {
        let by_lines = request.line_offset > 0 || request.line_limit > 0;
        if by_lines && request.offset > 0 {
            return Err(Error::Invalid("a read goes by bytes or by lines; set offset or the line fields".into()));
        }
        let path = self.absolute(&request.path)?;
        let (file, meta) = self.scope(guard)?.resolve(&path, FinalLink::Follow, Operation::Read)?.open_file()?;
        let size = meta.size();
        let mut reply = ReadResponse { size, ..ReadResponse::default() };
        if size <= limits::LOADED_BYTES as u64 {
            summarize(&file, &path, &mut reply)?;
        }
        let head = read_range(&file, 0, text::SNIFFED_BYTES as u64).at(&path)?;
        reply.binary = text::is_binary(&head);

        let start = if by_lines {
            check_transfer_limit(size, &path)?;
            start_of_line(&file, size, request.line_offset).at(&path)?
        } else {
            request.offset.min(size)
        };
        let ceiling = limits::REPLY_BYTES as u64;
        let cap = if request.max_bytes == 0 { ceiling } else { request.max_bytes.min(ceiling) };
        let mut content = read_range(&file, start, cap.min(size - start)).at(&path)?;
        reply.truncated = size - start > cap;
        if let Some(end) = end_of_lines(&content, request.line_limit) {
            content.truncate(end);
            reply.truncated = false;
        } else if by_lines
            && reply.truncated
            && let Some(newline) = memrchr(b'\n', &content)
        {
            // A read by lines that reaches the byte limit ends with its last whole line.
            content.truncate(newline + 1);
        }
        reply.next_offset = start + content.len() as u64;
        reply.content = content.into();
        Ok(reply)
    }

    /// Writes the content to `out`, and returns the last message of the stream.
    pub fn download(
        &self,
        guard: &dyn Guard,
        request: &DownloadRequest,
        mut out: impl Write,
    ) -> Result<DownloadResponse> {
        let path = self.absolute(&request.path)?;
        let (file, meta) = self.scope(guard)?.resolve(&path, FinalLink::Follow, Operation::Read)?.open_file()?;
        let start = request.offset.min(meta.size());
        check_transfer_limit(meta.size() - start, &path)?;
        let content = range(&file, start, meta.size() - start).at(&path)?;
        let interrupted = |error| Error::interrupted(&path, error);
        let send = |chunk: &[u8]| out.write_all(chunk).map_err(interrupted);
        let (size, hash) = hash_chunks(content, &path, Error::from_io, send)?;
        out.flush().map_err(interrupted)?;
        Ok(DownloadResponse { size, sha256: hash.hex(), mode: meta.mode, ..DownloadResponse::default() })
    }
}

/// Fills in the file's hash and line count.
///
/// Call it before reading the content. If the file changes in between, an edit that expects this hash then fails. In
/// the other order, an edit based on stale content would succeed.
fn summarize(file: &File, path: &Path, reply: &mut ReadResponse) -> Result<()> {
    let mut newlines = 0;
    let mut unfinished_line = false;
    let (_, hash) = hash_chunks(file.take(reply.size), path, Error::from_io, |chunk| {
        newlines += memchr_iter(b'\n', chunk).count() as u64;
        unfinished_line = !chunk.ends_with(b"\n");
        Ok(())
    })?;
    reply.total_lines = Some(newlines + u64::from(unfinished_line));
    reply.sha256 = hash.hex();
    Ok(())
}

fn range(mut file: &File, start: u64, length: u64) -> io::Result<io::Take<&File>> {
    file.seek(SeekFrom::Start(start))?;
    Ok(file.take(length))
}

fn read_range(file: &File, start: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut content = Vec::with_capacity(length.try_into().unwrap_or_default());
    range(file, start, length)?.read_to_end(&mut content)?;
    Ok(content)
}

fn start_of_line(file: &File, size: u64, lines_before: u64) -> io::Result<u64> {
    let mut reader = BufReader::with_capacity(limits::CHUNK_BYTES, range(file, 0, size)?);
    let mut offset = 0;
    for _ in 0..lines_before {
        match reader.skip_until(b'\n')? {
            0 => break,
            skipped => offset += skipped as u64,
        }
    }
    Ok(offset)
}

/// Where the first `count` lines end, if `content` has that many whole ones and `count` is not zero.
fn end_of_lines(content: &[u8], count: u64) -> Option<usize> {
    let last = usize::try_from(count.checked_sub(1)?).ok()?;
    memchr_iter(b'\n', content).nth(last).map(|newline| newline + 1)
}
