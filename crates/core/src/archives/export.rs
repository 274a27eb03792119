//! Turns an archive into plain tar: for a caller, or for a daemon that is older than format 2.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use thimble_files::chunked::{FILE_ROOTS, TarWriter};
use thimble_proto::{Replies, Result, internal::Root, streams};
use thimble_store::chunks::{Reader, Tree};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Archive, Archives, commit::read_blocking, manifest::TARS, tars::Tars};

/// The directory of an exported tar that each of [`FILE_ROOTS`] goes in.
const DIRECTORIES: [&str; 2] = ["workspace", "home"];

impl Archives {
    /// The stream ends with an error, and without tar's end marker, if the archive turns out to be damaged.
    pub async fn export(&self, tenant: &str, snapshot: &Archive) -> Result<Replies<Bytes>> {
        let slot = self.export_slots.wait(tenant).await;
        let created_at = snapshot.manifest.created_at.as_second();
        if snapshot.manifest.format == TARS {
            let tars = self.stored_tars(snapshot).await?;
            return Ok(write_tar(move |writer| {
                let _slot = slot;
                for (directory, (_, tar)) in DIRECTORIES.into_iter().zip(tars) {
                    writer.enter(directory, created_at)?;
                    writer.add_tar(SyncIoBridge::new(StreamReader::new(tar.map_err(io::Error::other))))?;
                }
                Ok(())
            }));
        }
        let tree = self.read_base(tenant, &snapshot.folder).await?.tree;
        let reader = Reader::new(&self.chunks(tenant));
        reader.check_present(tree.places.iter()).await?;
        Ok(write_tar(move |writer| {
            let _slot = slot;
            for (directory, root) in DIRECTORIES.into_iter().zip(FILE_ROOTS) {
                writer.enter(directory, created_at)?;
                add_root(writer, &reader, &tree, root)?;
            }
            Ok(())
        }))
    }
}

/// A tar of each root that the tree has. None is begun before it is read.
pub(super) fn as_tars(reader: &Reader, tree: &Arc<Tree>) -> Tars {
    let tar_of = |root| {
        let reader = reader.clone();
        let tree = tree.clone();
        let tar = async move { write_tar(move |writer| add_root(writer, &reader, &tree, root)) };
        (root, futures::stream::once(tar).flatten().boxed())
    };
    tree.roots().into_iter().map(tar_of).collect()
}

fn add_root(writer: &mut TarWriter<'_>, reader: &Reader, tree: &Tree, root: Root) -> Result<()> {
    writer.add_parts(tree.parts_of(root), &|ids| read_blocking(reader, &[tree], ids))
}

fn write_tar(fill: impl FnOnce(&mut TarWriter<'_>) -> Result<()> + Send + 'static) -> Replies<Bytes> {
    streams::download(std::convert::identity, |out| {
        let mut writer = TarWriter::new(out);
        fill(&mut writer)?;
        writer.finish().map(|()| None)
    })
}
