//! What each file request would do, and how it is sent. A new file call needs one `impl` here.

use thimble_policy::Operation::{Delete, Read, Write};
use thimble_proto::{Result, v1};
use tonic::Response;

use super::{DaemonStream, FileAction, UploadParts, absolute, file::Touch, links::Daemon};
use crate::fields::invalid;

impl FileAction for v1::StatRequest {
    const NAME: &str = "stat";
    type Sent = Self;
    type Reply = v1::StatResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().stat(request).await
    }
}

impl FileAction for v1::ListRequest {
    const NAME: &str = "list";
    type Sent = Self;
    type Reply = v1::ListResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().list(request).await
    }
}

impl FileAction for v1::ReadRequest {
    const NAME: &str = "read";
    type Sent = Self;
    type Reply = v1::ReadResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().read(request).await
    }
}

impl FileAction for v1::GlobRequest {
    const NAME: &str = "glob";
    type Sent = Self;
    type Reply = v1::GlobResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().glob(request).await
    }
}

impl FileAction for v1::GrepRequest {
    const NAME: &str = "grep";
    type Sent = Self;
    type Reply = v1::GrepResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().grep(request).await
    }
}

impl FileAction for v1::MarkRequest {
    const NAME: &str = "mark";
    const CHANGES_MARKS: bool = true;
    type Sent = Self;
    type Reply = v1::MarkResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        Vec::new()
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(""))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().mark(request).await
    }
}

impl FileAction for v1::DownloadRequest {
    const NAME: &str = "download";
    type Sent = Self;
    type Reply = DaemonStream<v1::DownloadResponse>;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        Ok(daemon.files().download(request).await?.map(DaemonStream))
    }
}

impl FileAction for v1::DownloadDirectoryRequest {
    const NAME: &str = "download directory";
    type Sent = Self;
    type Reply = DaemonStream<v1::DownloadDirectoryResponse>;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        Ok(daemon.files().download_directory(request).await?.map(DaemonStream))
    }
}

impl FileAction for v1::DiffRequest {
    const NAME: &str = "diff";
    type Sent = Self;
    type Reply = DaemonStream<v1::DiffResponse>;

    fn paths(&mut self) -> Vec<&mut String> {
        Vec::new()
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(""))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        Ok(daemon.files().diff(request).await?.map(DaemonStream))
    }
}

impl FileAction for v1::WriteRequest {
    const NAME: &str = "write";
    type Sent = Self;
    type Reply = v1::WriteResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Write, absolute(&self.path))])
    }

    fn payload(&self) -> usize {
        self.content.len()
    }

    fn preview(&self) -> Vec<u8> {
        start_of(&self.content)
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().write(request).await
    }
}

impl FileAction for v1::UploadRequest {
    const NAME: &str = "upload";
    type Sent = UploadParts<Self>;
    type Reply = v1::UploadResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Write, absolute(&self.path))])
    }

    fn payload(&self) -> usize {
        self.data.len()
    }

    fn clear_varying(&mut self) {
        self.data.clear();
        self.done = false;
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().upload(request).await
    }
}

impl FileAction for v1::UploadDirectoryRequest {
    const NAME: &str = "upload directory";
    const NAMES_ALL_CHANGES: bool = false;
    type Sent = UploadParts<Self>;
    type Reply = v1::UploadDirectoryResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Write, absolute(&self.path))])
    }

    fn payload(&self) -> usize {
        self.data.len()
    }

    fn clear_varying(&mut self) {
        self.data.clear();
        self.done = false;
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().upload_directory(request).await
    }
}

impl FileAction for v1::EditRequest {
    const NAME: &str = "edit";
    type Sent = Self;
    type Reply = v1::EditResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.path)), (Write, absolute(&self.path))])
    }

    fn payload(&self) -> usize {
        self.new_text.len()
    }

    fn preview(&self) -> Vec<u8> {
        [b"replaces:\n", &start_of(&self.old_text)[..], b"\nwith:\n", &start_of(&self.new_text)].concat()
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().edit(request).await
    }
}

impl FileAction for v1::ApplyPatchRequest {
    const NAME: &str = "patch";
    type Sent = Self;
    type Reply = v1::ApplyPatchResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.directory]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        let targets = thimble_files::patch_targets(&self.patch).map_err(|error| invalid("patch", error))?;
        let directory = std::path::Path::new(&self.directory);
        Ok(targets
            .into_iter()
            .map(|(access, path)| (access, absolute(&directory.join(path).to_string_lossy())))
            .collect())
    }

    fn payload(&self) -> usize {
        self.patch.len()
    }

    fn preview(&self) -> Vec<u8> {
        start_of(&self.patch)
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().apply_patch(request).await
    }
}

impl FileAction for v1::MakeDirectoryRequest {
    const NAME: &str = "make directory";
    type Sent = Self;
    type Reply = v1::MakeDirectoryResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Write, absolute(&self.path))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().make_directory(request).await
    }
}

impl FileAction for v1::ChmodRequest {
    const NAME: &str = "chmod";
    type Sent = Self;
    type Reply = v1::ChmodResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Write, absolute(&self.path))])
    }

    fn preview(&self) -> Vec<u8> {
        format!("mode {:04o}", self.mode()).into()
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().chmod(request).await
    }
}

impl FileAction for v1::DeleteRequest {
    const NAME: &str = "delete";
    type Sent = Self;
    type Reply = v1::DeleteResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.path]
    }

    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Delete, absolute(&self.path))])
    }

    fn detail(&self) -> &'static str {
        if self.recursive { " recursively" } else { "" }
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().delete(request).await
    }
}

impl FileAction for v1::MoveRequest {
    const NAME: &str = "move";
    const MOVES: bool = true;
    type Sent = Self;
    type Reply = v1::MoveResponse;

    fn paths(&mut self) -> Vec<&mut String> {
        vec![&mut self.source, &mut self.destination]
    }

    /// A move loses nothing, so it does not ask as a deletion does.
    fn touches(&self) -> Result<Vec<Touch>> {
        Ok(vec![(Read, absolute(&self.source)), (Write, absolute(&self.source)), (Write, absolute(&self.destination))])
    }

    async fn send(daemon: Daemon, request: Self::Sent) -> tonic::Result<Response<Self::Reply>> {
        daemon.files().r#move(request).await
    }
}

/// As much of the content as an approver is shown.
fn start_of(content: &[u8]) -> Vec<u8> {
    match content.split_at_checked(64 << 10) {
        Some((start, rest @ [_, ..])) => [start, format!("\n[and {} more bytes]", rest.len()).as_bytes()].concat(),
        _ => content.to_vec(),
    }
}
