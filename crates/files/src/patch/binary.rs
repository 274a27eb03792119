//! Git's binary patches: content or a delta, deflated, in lines of base 85.

use std::{
    fmt,
    io::{self, Read, Write},
    ops::Range,
};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use flate2::read::ZlibDecoder;

use crate::{limits, stream::finish};

const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line begins with the letter for how many bytes it holds, from 1 to 52.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Git's object id for a file's content. Git refuses a binary patch that lacks it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BlobId(pub [u8; 20]);

impl BlobId {
    /// A hasher that has taken git's header for `size` bytes of content, and must now be given that content.
    pub fn hasher(size: u64) -> Context {
        let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        context.update(format!("blob {size}\0").as_bytes());
        context
    }

    pub fn of(content: &[u8]) -> Self {
        let mut hasher = Self::hasher(content.len() as u64);
        hasher.update(content);
        Self(finish(hasher))
    }
}

impl fmt::Display for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

pub(super) struct BinaryHunk {
    pub is_delta: bool,
    /// The size of the data once it is inflated.
    pub size: usize,
    pub deflated: Vec<u8>,
}

impl BinaryHunk {
    /// `None` if the data is damaged, is for other content, or makes too large a file.
    pub fn apply(&self, old: &[u8]) -> Option<Vec<u8>> {
        let mut data = Vec::new();
        let most = self.size.min(limits::LOADED_BYTES) as u64 + 1;
        ZlibDecoder::new(self.deflated.as_slice()).take(most).read_to_end(&mut data).ok()?;
        if data.len() != self.size {
            return None;
        }
        if self.is_delta { apply_delta(old, &data) } else { Some(data) }
    }
}

/// A delta is two sizes, then instructions to copy from the old content or to insert new bytes.
fn apply_delta(old: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    let old_size = take_size(&mut delta)?;
    let new_size = take_size(&mut delta)?;
    if old_size != old.len() || new_size > limits::LOADED_BYTES {
        return None;
    }
    let mut new = Vec::with_capacity(new_size);
    while let Some(&instruction) = delta.split_off_first() {
        let piece = if instruction & 0x80 == 0 {
            delta.split_off(..usize::from(instruction))?
        } else {
            let offset = take_copy_field(&mut delta, instruction, 0..4)?;
            let length = match take_copy_field(&mut delta, instruction, 4..7)? {
                0 => 0x10000,
                length => length,
            };
            old.get(offset..)?.get(..length)?
        };
        if piece.len() > new_size - new.len() {
            return None;
        }
        new.extend_from_slice(piece);
    }
    (new.len() == new_size).then_some(new)
}

/// Reads the offset or the length of a copy instruction, low byte first. Each of the instruction's `bits` says whether
/// one byte follows in the delta. A byte that does not is zero.
fn take_copy_field(delta: &mut &[u8], instruction: u8, bits: Range<u8>) -> Option<usize> {
    let mut value = 0;
    for (byte_index, bit) in bits.enumerate() {
        if instruction & (1 << bit) != 0 {
            let byte = *delta.split_off_first()?;
            value |= usize::from(byte) << (8 * byte_index);
        }
    }
    Some(value)
}

/// Reads a varint: seven bits in each byte, low bits first, with the high bit set on all but the last.
fn take_size(delta: &mut &[u8]) -> Option<usize> {
    let mut size = 0;
    for shift in (0..usize::BITS).step_by(7) {
        let byte = delta.split_off_first()?;
        size |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(size);
        }
    }
    None
}

/// Appends what one line of base 85 holds to `bytes`. `None` if the line is damaged.
pub(super) fn decode_line(line: &[u8], bytes: &mut Vec<u8>) -> Option<()> {
    let (letter, digits) = line.split_first()?;
    let length = memchr::memchr(*letter, LENGTHS)? + 1;
    if digits.len() != length.div_ceil(4) * 5 {
        return None;
    }
    let end = bytes.len() + length;
    for group in digits.chunks(5) {
        let mut value = 0_u32;
        for digit in group {
            let digit_value = u32::try_from(memchr::memchr(*digit, DIGITS)?).ok()?;
            value = value.checked_mul(85)?.checked_add(digit_value)?;
        }
        bytes.extend(value.to_be_bytes());
    }
    bytes.truncate(end);
    Some(())
}

/// Writes what it is given as lines of base 85.
pub(super) struct LineEncoder<W> {
    out: W,
    pending: Vec<u8>,
}

impl<W: Write> LineEncoder<W> {
    pub fn new(out: W) -> Self {
        Self { out, pending: Vec::new() }
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.write_line()?;
        Ok(self.out)
    }

    fn write_line(&mut self) -> io::Result<()> {
        let Some(last) = self.pending.len().checked_sub(1) else { return Ok(()) };
        // Room for the length letter, five digits for every four bytes, and the newline.
        let mut line = [b'\n'; 2 + LENGTHS.len() / 4 * 5];
        line[0] = LENGTHS[last];
        self.pending.resize(self.pending.len().next_multiple_of(4), 0);
        let (groups, _) = self.pending.as_chunks::<4>();
        for (group, digits) in groups.iter().zip(line[1..].chunks_mut(5)) {
            let mut value = u32::from_be_bytes(*group);
            for digit in digits.iter_mut().rev() {
                *digit = DIGITS[(value % 85) as usize];
                value /= 85;
            }
        }
        let length = 2 + groups.len() * 5;
        self.pending.clear();
        self.out.write_all(&line[..length])
    }
}

impl<W: Write> Write for LineEncoder<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(LENGTHS.len() - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        if self.pending.len() == LENGTHS.len() {
            self.write_line()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
