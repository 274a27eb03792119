//! Where the head of a chain is kept.
//!
//! On a volume it is `heads/WRITER.json`, which is rewritten. Some buckets allow a key one write a second, and others
//! keep every version of it, so there each head is a new object, `heads/WRITER/SEQ.json`. The one before is then
//! deleted, since it would vouch for a chain that was cut back to it. Both places are read in both kinds of store.

use std::collections::HashMap;

use object_store::{Error, ObjectStoreExt, path::Path};

use super::{Trail, chain::Head};
use crate::store::{self, Backend, Store};

/// A head that is replaced between its listing and its reading is looked for again this often.
const MAX_LOOKS: usize = 10;
const MAX_REMEMBERED: usize = 10_000;

/// The only head of each tenant's and writer's chain, as this gateway last left it. It saves a listing for each batch.
pub(super) type LastWritten = parking_lot::Mutex<HashMap<(String, String), Path>>;

/// A chain's valid heads. There are several only after a crash, or while one replaces another.
#[derive(Default)]
pub(super) struct Heads(Vec<(Path, Head)>);

impl Heads {
    pub fn newest(&self) -> Option<&Head> {
        self.0.iter().map(|(_, head)| head).max_by_key(|head| head.seq)
    }
}

pub(super) fn heads_folder(tenant: &str) -> Path {
    Store::path(tenant, &["audit", "heads"])
}

fn rewritten_path(tenant: &str, writer: &str) -> Path {
    heads_folder(tenant).join(format!("{writer}.json"))
}

/// The writer that an object below `heads/` is named for.
pub(super) fn writer_of(tenant: &str, path: &Path) -> Option<String> {
    let name = path.prefix_match(&heads_folder(tenant))?.next()?;
    Some(name.as_ref().trim_end_matches(".json").to_owned())
}

impl Trail {
    /// `None` unless the head has our signature and is this tenant's and writer's.
    pub(super) fn parse_head(&self, line: &[u8], tenant: &str, writer: &str) -> Option<Head> {
        let line = std::str::from_utf8(line).ok().filter(|line| self.signer.has_signed(line))?;
        serde_json::from_str(line).ok().filter(|head: &Head| head.tenant == tenant && head.writer == writer)
    }

    pub(super) async fn read_heads(&self, tenant: &str, writer: &str) -> store::Result<Heads> {
        'look: for _ in 0..MAX_LOOKS {
            let mut heads = Vec::new();
            // First, since a numbered head is written before this one is deleted.
            let rewritten = rewritten_path(tenant, writer);
            if let Some(line) = self.store.read(&rewritten).await? {
                heads.extend(self.parse_head(&line, tenant, writer).map(|head| (rewritten, head)));
            }
            for object in self.store.objects(&heads_folder(tenant).join(writer)).await? {
                let Some(line) = self.store.read(&object.location).await? else { continue 'look };
                heads.extend(self.parse_head(&line, tenant, writer).map(|head| (object.location, head)));
            }
            return Ok(Heads(heads));
        }
        Err(Error::Generic { store: "trail", source: "the store lists a head that it does not have".into() })
    }

    /// For the one task that extends chains. The head is read even if its place is known, as a purge may have taken it.
    pub(super) async fn heads_to_extend(&self, tenant: &str, writer: &str) -> store::Result<Heads> {
        // Forgotten until the next head is in place, since a write that fails may still have happened.
        let known = self.last_written.lock().remove(&(tenant.to_owned(), writer.to_owned()));
        if let Some(path) = known
            && let Some(line) = self.store.read(&path).await?
            && let Some(head) = self.parse_head(&line, tenant, writer)
        {
            return Ok(Heads(vec![(path, head)]));
        }
        self.read_heads(tenant, writer).await
    }

    pub(super) async fn replace_heads(&self, mut heads: Heads, new: Head) -> anyhow::Result<()> {
        let path = match self.store.backend {
            Backend::Volume(..) => rewritten_path(&new.tenant, &new.writer),
            // Padded, so that a listing that misses a head because it was deleted comes to the next one later.
            Backend::Bucket(_) => heads_folder(&new.tenant).join(&*new.writer).join(format!("{:020}.json", new.seq)),
        };
        let line = self.signer.sign(&serde_json::to_string(&new)?);
        self.store.client.put(&path, line.into()).await?;
        let chain = (new.tenant.clone(), new.writer.clone());
        heads.0.retain(|(old_path, _)| *old_path != path);
        heads.0.push((path.clone(), new));
        self.delete_older_heads(&heads).await?;
        let mut last_written = self.last_written.lock();
        if last_written.len() >= MAX_REMEMBERED {
            last_written.clear();
        }
        last_written.insert(chain, path);
        Ok(())
    }

    pub(super) async fn delete_older_heads(&self, heads: &Heads) -> store::Result<()> {
        let Some(newest) = heads.newest() else { return Ok(()) };
        for (path, _) in heads.0.iter().filter(|(_, head)| head.seq < newest.seq) {
            match self.store.client.delete(path).await {
                Ok(()) | Err(Error::NotFound { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
