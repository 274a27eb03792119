//! What an archive says of itself. Manifests are stored, so fields are only ever added.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use thimble_model::text::{clip, visible};
use thimble_proto::v1;

use super::Sandbox;

pub const DAMAGED: &str = "The archive is damaged, or was written by a later version of Thimble.";
pub const TARS: u32 = 1;
pub const CHUNKS: u32 = 2;
const MAX_LEFT_OUT: usize = 3;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    /// Zero stands for one that cannot be read.
    pub format: u32,
    pub thread: String,
    pub description: String,
    pub created_at: Timestamp,
    pub image: String,
    /// The size of each tar, or of all the chunks together.
    pub bytes: Vec<u64>,
    /// The first few paths that could not be read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// The id of the checkpoint that the fields below count from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<Command>,
    #[serde(default)]
    pub earlier_commands: u64,
    /// `None` if they are not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Changes>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub id: String,
    pub command: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Changes {
    pub count: u64,
    /// Each with the number of its `ChangeKind`.
    pub paths: Vec<(String, i32)>,
}

impl Manifest {
    pub(super) fn new(format: u32, sandbox: &Sandbox, created_at: Timestamp) -> Self {
        let thread = sandbox.session.spec.thread.to_string();
        Self { format, thread, created_at, image: sandbox.claim.image.clone(), ..Self::default() }
    }

    /// One that cannot be read still gives a manifest, so that its archive can be listed and deleted.
    pub(super) fn parse(json: &[u8]) -> Self {
        let is_known =
            |manifest: &Self| manifest.format == CHUNKS || manifest.format == TARS && manifest.bytes.len() >= 2;
        let parsed = serde_json::from_slice(json).ok().filter(is_known);
        parsed.unwrap_or_else(|| Self { description: DAMAGED.into(), ..Self::default() })
    }

    pub fn is_damaged(&self) -> bool {
        self.format == 0
    }
}

/// A daemon's list of what it left out, made short and safe to show.
pub(super) fn left_out(paths: &[String]) -> Vec<String> {
    paths.iter().take(MAX_LEFT_OUT).map(|path| visible(&clip(path, 100))).collect()
}

impl From<v1::ChangedPaths> for Changes {
    fn from(changes: v1::ChangedPaths) -> Self {
        Self { count: changes.count, paths: changes.paths.into_iter().map(|one| (one.path, one.kind)).collect() }
    }
}

impl From<Changes> for v1::ChangedPaths {
    fn from(changes: Changes) -> Self {
        let paths = changes.paths.into_iter().map(|(path, kind)| v1::changed_paths::Path { path, kind });
        Self { count: changes.count, paths: paths.collect() }
    }
}

impl From<Command> for v1::HistoryCommand {
    fn from(Command { id, command }: Command) -> Self {
        Self { id, command }
    }
}
