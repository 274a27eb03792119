//! Prints for people or for programs. Text that others wrote is never given to a terminal as it is.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    sync::LazyLock,
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde::Serialize;
use thimble_model::text::{escape_json, visible};
use tonic::metadata::MetadataMap;

/// A longer cell is printed whole, but does not widen its column for the other rows.
const MAX_COLUMN_WIDTH: usize = 60;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Output {
    #[default]
    Text,
    /// One JSON object for each line
    Json,
}

pub fn write(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes)?;
    stdout.flush()
}

pub fn json_line(value: &impl Serialize) -> String {
    escape_json(serde_json::to_string(value).unwrap_or_default())
}

/// Prints to stderr, so that stdout holds only the result.
pub fn print_notice(text: &str) {
    eprintln!("thimble: {}", visible(text));
}

/// Prints the notices in a response's headers. A copy makes several calls, so each notice is printed only once.
pub fn print_response_notices(response: http::Response<tonic::body::Body>) -> http::Response<tonic::body::Body> {
    static SHOWN: Mutex<BTreeSet<Bytes>> = Mutex::new(BTreeSet::new());
    let headers = MetadataMap::from_headers(response.headers().clone());
    for value in headers.get_all_bin(thimble_proto::NOTICE_HEADER) {
        let Ok(notice) = value.to_bytes() else { continue };
        let is_new = SHOWN.lock().insert(notice.clone());
        if is_new {
            print_notice(&String::from_utf8_lossy(&notice));
        }
    }
    response
}

impl Output {
    /// Prints `value` as JSON, or else what `text` returns. Empty text prints nothing.
    pub fn value(self, value: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let line = if self == Self::Json { json_line(value) } else { text() };
        if !line.is_empty() {
            let line = format!("{}\n", line.trim_end_matches('\n'));
            write(line.as_bytes())?;
        }
        Ok(())
    }

    /// Prints a message of the API in protobuf's standard JSON mapping, or else what `text` returns.
    pub fn message<M: prost::Message + prost::Name>(
        self,
        message: &M,
        text: impl FnOnce(&M) -> String,
    ) -> anyhow::Result<()> {
        static POOL: LazyLock<Option<DescriptorPool>> =
            LazyLock::new(|| DescriptorPool::decode(thimble_proto::DESCRIPTORS).ok());
        if self == Self::Text {
            return self.value(&(), || text(message));
        }
        let descriptor = POOL
            .as_ref()
            .and_then(|pool| pool.get_message_by_name(&M::full_name()))
            .ok_or_else(|| anyhow::anyhow!("no such message"))?;
        let options = SerializeOptions::new().skip_default_fields(false).stringify_64_bit_integers(false);
        let dynamic = DynamicMessage::decode(descriptor, &*message.encode_to_vec())?;
        let json = dynamic.serialize_with_options(serde_json::value::Serializer, &options)?;
        self.value(&json, String::new)
    }

    /// Prints a message as JSON, and nothing as text.
    pub fn json_only<M: prost::Message + prost::Name>(self, message: &M) -> anyhow::Result<()> {
        self.message(message, |_| String::new())
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut all_rows = vec![header.map(str::to_owned)];
    for row in rows {
        all_rows.push(row.map(|cell| visible(&cell)));
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        let longest = all_rows.iter().map(|row| row[column].chars().count()).max();
        longest.unwrap_or(0).min(MAX_COLUMN_WIDTH)
    });
    let mut lines = Vec::new();
    for row in &all_rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        lines.push(cells.join("  ").trim_end().to_owned());
    }
    lines.join("\n")
}

/// RFC 3339 to the second, or nothing if there is no time.
pub fn time(time: Option<prost_types::Timestamp>) -> String {
    let timestamp = time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok());
    timestamp.map(|timestamp| timestamp.to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_aligned_and_cells_are_escaped() {
        let cases =
            [(["one", "x"], "A    B\none  x"), (["é", ""], "A  B\né"), (["a\nb", "\x1b"], "A     B\na\\nb  \\u{1b}")];
        for (row, expected) in cases {
            assert_eq!(table(["A", "B"], [row.map(str::to_owned)]), expected);
        }
    }

    #[test]
    fn a_very_long_cell_is_kept_whole_but_does_not_widen_its_column() {
        let long = "x".repeat(100);
        assert_eq!(table(["A", "B"], [[long.clone(), "y".into()]]), format!("{:60}  B\n{long}  y", "A"));
    }

    #[test]
    fn times_are_shown_to_the_second() {
        let cases = [(None, ""), (Some(86_400), "1970-01-02T00:00:00Z"), (Some(i64::MAX), "")];
        for (seconds, expected) in cases {
            assert_eq!(time(seconds.map(|seconds| prost_types::Timestamp { seconds, nanos: 5 })), expected);
        }
    }
}
