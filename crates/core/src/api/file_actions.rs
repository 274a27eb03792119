//! What each file request would do, as the policy judges it by its paths' text. The daemon judges where they lead.

use thimble_policy::Operation::{self, Delete, Read, Write};
use thimble_proto::v1;

use super::{Addressed, command::absolute, invalid};

pub trait FileAction: Addressed + prost::Message + Clone + Sync {
    const NAME: &str;

    fn touches(&self) -> tonic::Result<Vec<(Operation, String)>>;

    /// Replaces a leading `~` in its paths, so that the policy and the daemon see the same ones.
    fn expand_home(&mut self);

    /// The bytes that it brings.
    fn payload(&self) -> usize;

    /// What an approver is shown beside its paths.
    fn preview(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Without what may differ when the call is repeated.
    fn essence(&self) -> Self;
}

macro_rules! actions {
    ($($request:ident $name:literal [$($path:ident)*] |$it:ident| $touches:expr $(, $payload:ident)? $(=> $shown:expr)? $(; without $($skipped:ident)+)? ;;)+) => {$(
        impl FileAction for v1::$request {
            const NAME: &str = $name;

            fn touches(&self) -> tonic::Result<Vec<(Operation, String)>> {
                let $it = self;
                let touches: Vec<(Operation, &str)> = Vec::from($touches);
                Ok(touches.into_iter().map(|(operation, path)| (operation, absolute(path))).collect())
            }

            fn expand_home(&mut self) {
                $(expand_home(&mut self.$path);)*
            }

            fn payload(&self) -> usize {
                0 $(+ self.$payload.len())?
            }

            $(fn preview(&self) -> Vec<u8> {
                let $it = self;
                $shown
            })?

            fn essence(&self) -> Self {
                Self { tenant: String::new(), thread: String::new(), options: None, $($($skipped: Default::default(),)+)? ..self.clone() }
            }
        }
    )+};
}

actions! {
    StatRequest "stat" [path] |it| [(Read, &*it.path)];;
    ListRequest "list" [path] |it| [(Read, &*it.path)];;
    ReadRequest "read" [path] |it| [(Read, &*it.path)];;
    DownloadRequest "download" [path] |it| [(Read, &*it.path)];;
    DownloadDirectoryRequest "download directory" [path] |it| [(Read, &*it.path)];;
    GlobRequest "glob" [path] |it| [(Read, &*it.path)];;
    GrepRequest "grep" [path] |it| [(Read, &*it.path)];;
    MarkRequest "mark" [] |_it| [(Read, "")];;
    DiffRequest "diff" [] |_it| [(Read, "")];;
    WriteRequest "write" [path] |it| [(Write, &*it.path)], content => start_of(&it.content);;
    UploadRequest "upload" [path] |it| [(Write, &*it.path)], data; without data done;;
    UploadDirectoryRequest "upload directory" [path] |it| [(Write, &*it.path)], data; without data done;;
    EditRequest "edit" [path] |it| [(Read, &*it.path), (Write, &*it.path)], new_text
        => [b"replaces:\n", &start_of(&it.old_text)[..], b"\nwith:\n", &start_of(&it.new_text)].concat();;
    MakeDirectoryRequest "make directory" [path] |it| [(Write, &*it.path)];;
    ChmodRequest "chmod" [path] |it| [(Write, &*it.path)] => format!("mode {:04o}", it.mode()).into();;
    DeleteRequest "delete" [path] |it| [(Delete, &*it.path)];;
    // A move loses nothing, so it does not ask as a deletion does. The daemon still refuses it if deleting is denied.
    MoveRequest "move" [source destination] |it| [(Read, &*it.source), (Write, &*it.source), (Write, &*it.destination)];;
}

impl FileAction for v1::ApplyPatchRequest {
    const NAME: &str = "patch";

    fn touches(&self) -> tonic::Result<Vec<(Operation, String)>> {
        let targets = thimble_files::patch_targets(&self.patch).map_err(|error| invalid("patch", error))?;
        let directory = std::path::Path::new(&self.directory);
        Ok(targets
            .into_iter()
            .map(|(access, path)| (access, absolute(&directory.join(path).to_string_lossy())))
            .collect())
    }

    fn expand_home(&mut self) {
        expand_home(&mut self.directory);
    }

    fn payload(&self) -> usize {
        self.patch.len()
    }

    fn preview(&self) -> Vec<u8> {
        start_of(&self.patch)
    }

    fn essence(&self) -> Self {
        Self { patch: self.patch.clone(), directory: self.directory.clone(), ..Self::default() }
    }
}

fn expand_home(path: &mut String) {
    if let Some(expanded) = thimble_policy::expand_home(path) {
        *path = expanded;
    }
}

fn start_of(content: &[u8]) -> Vec<u8> {
    match content.split_at_checked(64 << 10) {
        Some((start, rest @ [_, ..])) => [start, format!("\n[and {} more bytes]", rest.len()).as_bytes()].concat(),
        _ => content.to_vec(),
    }
}
