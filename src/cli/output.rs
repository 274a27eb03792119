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

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Output {
    #[default]
    Text,
    /// One JSON object for each line
    Json,
}

pub fn write(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush())
}

pub fn json_line(value: &impl Serialize) -> String {
    escape_json(serde_json::to_string(value).unwrap_or_default())
}

pub fn remark(text: &str) {
    eprintln!("thimble: {}", visible(text));
}

/// Prints the notices of a file call, each once, though a copy makes several calls.
pub fn remark_notices(response: http::Response<tonic::body::Body>) -> http::Response<tonic::body::Body> {
    static SHOWN: Mutex<BTreeSet<Bytes>> = Mutex::new(BTreeSet::new());
    let headers = MetadataMap::from_headers(response.headers().clone());
    for notice in headers.get_all_bin(thimble_proto::NOTICE_HEADER).iter().filter_map(|value| value.to_bytes().ok()) {
        if SHOWN.lock().insert(notice.clone()) {
            remark(&String::from_utf8_lossy(&notice));
        }
    }
    response
}

impl Output {
    pub fn value(self, value: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let line = if self == Self::Json { json_line(value) } else { text() };
        Ok(if line.is_empty() { Ok(()) } else { write(format!("{}\n", line.trim_end_matches('\n')).as_bytes()) }?)
    }

    /// A message of the API, in the standard JSON mapping of protobuf.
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
        let json = DynamicMessage::decode(descriptor, &*message.encode_to_vec())?
            .serialize_with_options(serde_json::value::Serializer, &options)?;
        self.value(&json, String::new)
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned))
        .chain(rows.into_iter().map(|row| row.map(|cell| visible(&cell))))
        .collect();
    // A cell that is far longer than the rest, or the last, takes what it needs and no more.
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60));
    let line = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn time(time: Option<prost_types::Timestamp>) -> String {
    time.and_then(|time| jiff::Timestamp::from_second(time.seconds).ok())
        .map(|time| time.to_string())
        .unwrap_or_default()
}
