//! `cp`.

use std::{
    io::{BufRead, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use futures::{Stream, StreamExt};
use thimble_files::PackOptions;
use thimble_proto::{Reason, streams, v1};
use tokio::task::{JoinHandle, spawn_blocking};

use super::{
    Remote,
    connection::{Options, request},
    output::remark,
};

/// A path in a sandbox is THREAD:PATH. A directory's contents are copied into the destination. `-` is stdin or stdout.
#[derive(clap::Args)]
pub struct Copy {
    source: String,
    destination: String,
    /// Also upload .env files and private keys
    #[arg(long)]
    include_secrets: bool,
    /// Leave out .git, and what .gitignore files name
    #[arg(long)]
    skip_ignored: bool,
    #[command(flatten)]
    options: Options,
}

/// A local path with a colon in it is written with `./` or `/` first. A thread may have colons, and a path here may not.
fn in_sandbox(text: &str) -> Option<(String, String)> {
    let (thread, path) =
        text.rsplit_once(':').filter(|_| !["/", "./", "../"].iter().any(|start| text.starts_with(start)))?;
    Some((thread.to_owned(), path.to_owned()))
}

/// The pieces that `produce` writes and, only if it succeeds, a last one that says so.
fn pieces<T: Send + 'static>(
    produce: impl FnOnce(&mut dyn Write) -> anyhow::Result<T> + Send + 'static,
) -> (impl Stream<Item = streams::Piece> + Send + 'static, tokio::sync::oneshot::Receiver<anyhow::Result<T>>) {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    let parts = streams::download(
        |data| (data, false),
        move |out| {
            let produced = produce(out);
            let last = produced.is_ok().then(|| (bytes::Bytes::new(), true));
            let _ = sender.send(produced);
            Ok(last)
        },
    );
    (parts.filter_map(|part| std::future::ready(part.ok())), outcome)
}

/// A failure to read on our side says more than the gateway's report of a broken stream.
fn first_cause<T, R>(
    sent: tonic::Result<tonic::Response<R>>,
    mut produced: tokio::sync::oneshot::Receiver<anyhow::Result<T>>,
) -> anyhow::Result<(R, T)> {
    match (sent, produced.try_recv()) {
        (Err(status), Ok(Err(error)))
            if matches!(Reason::of(&status), Some(Reason::Interrupted | Reason::InvalidArgument)) =>
        {
            Err(error)
        }
        (sent, produced) => Ok((sent?.into_inner(), produced??)),
    }
}

impl Copy {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        match (in_sandbox(&self.source), in_sandbox(&self.destination)) {
            (None, Some((thread, path))) if Path::new(&self.source).is_dir() => {
                self.upload_directory(remote, thread, path).await
            }
            (None, Some((thread, path))) => self.upload(remote, thread, path).await,
            (Some((thread, path)), None) => self.download(remote, thread, path).await,
            _ => bail!("exactly one of the source and the destination must be THREAD:PATH"),
        }
    }

    async fn is_directory(&self, remote: &Remote, thread: &str, path: &str) -> tonic::Result<bool> {
        let stat = request!(
            remote,
            StatRequest {
                thread: thread.into(),
                path: if path.is_empty() { ".".into() } else { path.into() },
                options: Some(self.options.wire())
            }
        );
        Ok(remote
            .client
            .files()
            .stat(stat)
            .await?
            .into_inner()
            .info
            .is_some_and(|info| info.kind() == v1::FileKind::Directory))
    }

    async fn upload(self, remote: &Remote, thread: String, mut path: String) -> anyhow::Result<()> {
        let (mut source, mode): (Box<dyn Read + Send>, _) = if self.source == "-" {
            (Box::new(std::io::stdin()), None)
        } else {
            let file = std::fs::File::open(&self.source).with_context(|| format!("cannot read {}", self.source))?;
            let mode = file.metadata()?.permissions().mode() & 0o777;
            (Box::new(file), Some(mode))
        };
        if path.ends_with('/') || self.is_directory(remote, &thread, &path).await.unwrap_or(false) {
            let name =
                Path::new(&self.source).file_name().filter(|_| self.source != "-").context("name the file to write")?;
            path = thimble_files::path::encode(Path::new(&path).join(name).as_os_str());
        }
        let first = request!(remote, UploadRequest { thread, path, mode, options: Some(self.options.wire()) });
        let (parts, produced) = pieces(move |out| {
            Ok(std::io::copy(
                &mut std::io::BufReader::with_capacity(thimble_proto::transport::CHUNK, &mut source),
                out,
            )?)
        });
        let parts = futures::stream::iter([first]).chain(parts.map(|(data, done)| v1::UploadRequest {
            data,
            done,
            ..Default::default()
        }));
        remote.output.message(&first_cause(remote.client.files().upload(parts).await, produced)?.0, |_| String::new())
    }

    async fn upload_directory(self, remote: &Remote, thread: String, path: String) -> anyhow::Result<()> {
        let first = request!(
            remote,
            UploadDirectoryRequest {
                thread,
                path,
                include_secrets: self.include_secrets,
                options: Some(self.options.wire())
            }
        );
        let options =
            PackOptions { skip_secrets: !self.include_secrets, skip_ignored: self.skip_ignored, ..Default::default() };
        let (parts, produced) =
            pieces(move |out| Ok(thimble_files::pack(Path::new(&self.source), out, options)?.transfer));
        let parts = futures::stream::iter([first]).chain(parts.map(|(data, done)| v1::UploadDirectoryRequest {
            data,
            done,
            ..Default::default()
        }));
        let (_, transfer) = first_cause(remote.client.files().upload_directory(parts).await, produced)?;
        report(remote, &transfer)
    }

    async fn download(self, remote: &Remote, thread: String, path: String) -> anyhow::Result<()> {
        let (options, mut destination) = (Some(self.options.wire()), PathBuf::from(&self.destination));
        if self.is_directory(remote, &thread, &path).await? {
            anyhow::ensure!(self.destination != "-", "{path} is a directory, so the destination must be one too");
            let parts = remote
                .client
                .files()
                .download_directory(request!(
                    remote,
                    DownloadDirectoryRequest { thread, path, options, skip_ignored: self.skip_ignored }
                ))
                .await?;
            let (unpacked, last) = consume(
                parts.into_inner(),
                |part| &part.data,
                move |tar| Ok(thimble_files::unpack(tar, &destination)?),
            )
            .await?;
            let mut transfer = last.transfer.unwrap_or_default();
            (transfer.skipped_count, transfer.files) =
                (transfer.skipped_count + unpacked.skipped_count, unpacked.files);
            transfer.skipped.extend(unpacked.skipped);
            return report(remote, &transfer);
        }
        if destination.is_dir() {
            destination.push(thimble_files::path::decode(&path).file_name().context("name the file to read")?);
        }
        let parts = remote
            .client
            .files()
            .download(request!(remote, DownloadRequest { thread, path, options }))
            .await?
            .into_inner();
        if self.destination == "-" {
            return consume(parts, |part| &part.data, |data| pour(data, std::io::stdout())).await.map(drop);
        }
        // Beside the destination, which stays as it is unless all of the file arrives.
        let folder = destination.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file =
            tempfile::NamedTempFile::new_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        let write = move |data| pour(data, file.as_file()).map(|()| file);
        let (file, last) = consume(parts, |part| &part.data, write).await?;
        anyhow::ensure!(
            file.as_file().metadata()?.len() == last.size,
            "{} could not be written whole",
            destination.display()
        );
        file.as_file().set_permissions(std::fs::Permissions::from_mode(last.mode & 0o755))?;
        file.persist(&destination).with_context(|| format!("cannot write {}", destination.display()))?;
        remote.output.message(&last, |_| String::new())
    }
}

pub type Reader = Box<dyn BufRead + Send>;

/// Writes each piece as it came, where `io::copy` would copy it once more.
pub fn pour(mut data: Reader, mut out: impl Write) -> anyhow::Result<()> {
    while let piece @ [_, ..] = data.fill_buf()? {
        let length = piece.len();
        out.write_all(piece)?;
        data.consume(length);
    }
    Ok(out.flush()?)
}

/// Gives a download's data to blocking code. Returns what that made, and the stream's last message.
pub async fn consume<M: Default, T: Send + 'static>(
    mut parts: tonic::Streaming<M>,
    data_of: fn(&M) -> &bytes::Bytes,
    work: impl FnOnce(Reader) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<(T, M)> {
    let (sender, data) = tokio::sync::mpsc::channel::<std::io::Result<bytes::Bytes>>(4);
    let reader = tokio_util::io::SyncIoBridge::new(tokio_util::io::StreamReader::new(
        tokio_stream::wrappers::ReceiverStream::new(data),
    ));
    let worker: JoinHandle<_> = spawn_blocking(move || work(Box::new(reader)));
    let mut last = M::default();
    let received = async {
        while let Some(part) = parts.message().await? {
            if sender.send(Ok(data_of(&part).clone())).await.is_err() && !data_of(&part).is_empty() {
                break;
            }
            last = part;
        }
        Ok::<_, tonic::Status>(())
    }
    .await;
    drop(sender);
    // Waited for in any case, so that it has cleaned up before we exit.
    let made = worker.await?;
    received?;
    Ok((made?, last))
}

fn report(remote: &Remote, transfer: &v1::Transfer) -> anyhow::Result<()> {
    if transfer.secret_count > 0 {
        remark(&format!(
            "left out {} that may hold secrets (--include-secrets sends them): {}",
            transfer.secret_count,
            transfer.secrets.join(", ")
        ));
    }
    if transfer.skipped_count > 0 {
        remark(&format!(
            "skipped {} that cannot be copied safely: {}",
            transfer.skipped_count,
            transfer.skipped.join(", ")
        ));
    }
    remote.output.message(transfer, |_| String::new())
}
