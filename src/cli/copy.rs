//! `cp`.

use std::{
    io::{BufReader, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use futures::StreamExt;
use thimble_files::PackOptions;
use thimble_proto::{transport, v1};

use super::{
    Remote,
    connection::{Options, request},
    output::print_notice,
    streaming::{consume_download, copy_to_stdout, download_beside, finish_upload, produce_upload},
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

#[derive(Debug, PartialEq)]
struct SandboxPath {
    thread: String,
    path: String,
}

impl SandboxPath {
    /// Parses `THREAD:PATH`, and returns `None` for a local path. A local path with a colon in it must begin with `/`,
    /// `./` or `../`. The last colon is the separator, because a thread may have colons.
    fn parse(text: &str) -> Option<Self> {
        if ["/", "./", "../"].iter().any(|prefix| text.starts_with(prefix)) {
            return None;
        }
        let (thread, path) = text.rsplit_once(':')?;
        Some(Self { thread: thread.to_owned(), path: path.to_owned() })
    }
}

/// A local file or stdin, to upload.
struct LocalSource {
    reader: Box<dyn Read + Send>,
    /// The file's permission bits.
    mode: Option<u32>,
}

impl LocalSource {
    fn open(path: &str) -> anyhow::Result<Self> {
        if path == "-" {
            return Ok(Self { reader: Box::new(std::io::stdin()), mode: None });
        }
        let file = std::fs::File::open(path).with_context(|| format!("cannot read {path}"))?;
        let mode = file.metadata()?.permissions().mode() & 0o777;
        Ok(Self { reader: Box::new(file), mode: Some(mode) })
    }
}

impl Copy {
    pub async fn run(self, remote: &Remote) -> anyhow::Result<()> {
        match (SandboxPath::parse(&self.source), SandboxPath::parse(&self.destination)) {
            (None, Some(destination)) => {
                if Path::new(&self.source).is_dir() {
                    self.upload_directory(remote, destination).await
                } else {
                    self.upload_file(remote, destination).await
                }
            }
            (Some(source), None) => {
                if self.is_directory(remote, &source.thread, &source.path).await? {
                    self.download_directory(remote, source).await
                } else {
                    self.download_file(remote, source).await
                }
            }
            _ => bail!("exactly one of the source and the destination must be THREAD:PATH"),
        }
    }

    async fn is_directory(&self, remote: &Remote, thread: &str, path: &str) -> tonic::Result<bool> {
        let path = if path.is_empty() { "." } else { path };
        let options = Some(self.options.to_proto());
        let request = request!(remote, StatRequest { thread: thread.into(), path: path.into(), options });
        let response = remote.client.files().stat(request).await?.into_inner();
        Ok(response.info.is_some_and(|info| info.kind() == v1::FileKind::Directory))
    }

    async fn upload_file(self, remote: &Remote, destination: SandboxPath) -> anyhow::Result<()> {
        let SandboxPath { thread, mut path } = destination;
        let LocalSource { mut reader, mode } = LocalSource::open(&self.source)?;
        let is_into_directory = path.ends_with('/') || self.is_directory(remote, &thread, &path).await.unwrap_or(false);
        if is_into_directory {
            let name = if self.source == "-" { None } else { Path::new(&self.source).file_name() };
            let name = name.context("name the file to write")?;
            path = thimble_files::path::encode(Path::new(&path).join(name).as_os_str());
        }
        let first = request!(remote, UploadRequest { thread, path, mode, options: Some(self.options.to_proto()) });
        let (pieces, outcome) = produce_upload(move |out| {
            let mut buffered = BufReader::with_capacity(transport::CHUNK, &mut reader);
            Ok(std::io::copy(&mut buffered, out)?)
        });
        let rest = pieces.map(|(data, done)| v1::UploadRequest { data, done, ..Default::default() });
        let requests = futures::stream::iter([first]).chain(rest);
        let sent = remote.client.files().upload(requests).await;
        let (response, _) = finish_upload(sent, outcome)?;
        remote.output.json_only(&response)
    }

    async fn upload_directory(self, remote: &Remote, destination: SandboxPath) -> anyhow::Result<()> {
        let SandboxPath { thread, path } = destination;
        let first = request!(
            remote,
            UploadDirectoryRequest {
                thread,
                path,
                include_secrets: self.include_secrets,
                options: Some(self.options.to_proto())
            }
        );
        let options =
            PackOptions { skip_secrets: !self.include_secrets, skip_ignored: self.skip_ignored, ..Default::default() };
        let (pieces, outcome) = produce_upload(move |out| {
            let packed = thimble_files::pack(Path::new(&self.source), out, options)?;
            Ok(packed.transfer)
        });
        let rest = pieces.map(|(data, done)| v1::UploadDirectoryRequest { data, done, ..Default::default() });
        let requests = futures::stream::iter([first]).chain(rest);
        let sent = remote.client.files().upload_directory(requests).await;
        let (_, transfer) = finish_upload(sent, outcome)?;
        report_transfer(remote, &transfer)
    }

    async fn download_directory(self, remote: &Remote, source: SandboxPath) -> anyhow::Result<()> {
        let SandboxPath { thread, path } = source;
        anyhow::ensure!(self.destination != "-", "{path} is a directory, so the destination must be one too");
        let options = Some(self.options.to_proto());
        let request =
            request!(remote, DownloadDirectoryRequest { thread, path, options, skip_ignored: self.skip_ignored });
        let parts = remote.client.files().download_directory(request).await?.into_inner();
        let destination = PathBuf::from(self.destination);
        let unpack = move |tar| Ok(thimble_files::unpack(tar, &destination)?);
        let (unpacked, last) = consume_download(parts, |part| &part.data, unpack).await?;
        // Entries can be skipped both by the sandbox as it packs, and here as they are unpacked.
        let mut transfer = last.transfer.unwrap_or_default();
        transfer.files = unpacked.files;
        transfer.skipped_count += unpacked.skipped_count;
        transfer.skipped.extend(unpacked.skipped);
        report_transfer(remote, &transfer)
    }

    async fn download_file(self, remote: &Remote, source: SandboxPath) -> anyhow::Result<()> {
        let SandboxPath { thread, path } = source;
        let mut destination = PathBuf::from(&self.destination);
        if destination.is_dir() {
            let decoded = thimble_files::path::decode(&path);
            destination.push(decoded.file_name().context("name the file to read")?);
        }
        let request = request!(remote, DownloadRequest { thread, path, options: Some(self.options.to_proto()) });
        let parts = remote.client.files().download(request).await?.into_inner();
        if self.destination == "-" {
            consume_download(parts, |part| &part.data, copy_to_stdout).await?;
            return Ok(());
        }
        let (file, last) = download_beside(&destination, parts, |part| &part.data).await?;
        let written = file.as_file().metadata()?.len();
        anyhow::ensure!(written == last.size, "{} could not be written whole", destination.display());
        // The sandbox chose the mode, so it may neither set special bits nor let other users write.
        file.as_file().set_permissions(std::fs::Permissions::from_mode(last.mode & 0o755))?;
        file.persist(&destination).with_context(|| format!("cannot write {}", destination.display()))?;
        remote.output.json_only(&last)
    }
}

fn report_transfer(remote: &Remote, transfer: &v1::Transfer) -> anyhow::Result<()> {
    if transfer.secret_count > 0 {
        let count = transfer.secret_count;
        let paths = transfer.secrets.join(", ");
        print_notice(&format!("left out {count} that may hold secrets (--include-secrets sends them): {paths}"));
    }
    if transfer.skipped_count > 0 {
        let count = transfer.skipped_count;
        let paths = transfer.skipped.join(", ");
        print_notice(&format!("skipped {count} that cannot be copied safely: {paths}"));
    }
    remote.output.json_only(transfer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_in_a_sandbox_if_it_has_a_colon_and_no_local_prefix() {
        let remote = |thread: &str, path: &str| Some(SandboxPath { thread: thread.into(), path: path.into() });
        let cases = [
            ("t:src/a", remote("t", "src/a")),
            ("t:", remote("t", "")),
            ("chat:42:/tmp/a", remote("chat:42", "/tmp/a")),
            ("a", None),
            ("-", None),
            ("./a:b", None),
            ("../a:b", None),
            ("/a:b", None),
        ];
        for (text, expected) in cases {
            assert_eq!(SandboxPath::parse(text), expected, "{text}");
        }
    }
}
