//! Finding files by name and by content.

mod glob;
mod grep;
mod pattern;
