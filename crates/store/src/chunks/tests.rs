use std::{collections::HashSet, time::Duration};

use futures::TryStreamExt;
use object_store::{
    ObjectStoreExt,
    memory::InMemory,
    throttle::{ThrottleConfig, ThrottledStore},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use thimble_files::chunked::chunks_of;
use thimble_proto::internal::{Part, Root};

use super::*;
use crate::store::Backend;

fn in_bucket() -> Store {
    let bucket = Arc::new(InMemory::new());
    Store { client: bucket.clone(), backend: Backend::Bucket(bucket) }
}

fn gateway(store: &Store) -> Chunks {
    Chunks::new(store, &Sightings::default(), "acme")
}

fn folder(id: &str) -> Path {
    Store::path("acme", &["snapshots", id])
}

/// The store does not look inside a chunk, so any text serves as one.
fn part(chunk: &str) -> Part {
    Part { root: Root::Workspace.into(), listing: ChunkId::of(chunk.as_bytes()).0.to_vec().into(), ..Part::default() }
}

/// Sends the chunks that the writer does not know.
async fn save_with(mut writer: Writer, chunks: &Chunks, id: &str, texts: &[&str]) -> Result<Base> {
    let known: HashSet<_> = writer.known().collect();
    for text in texts.iter().filter(|text| !known.contains(&ChunkId::of(text.as_bytes()))) {
        writer.add_listing(text.as_bytes());
    }
    let (tree, _) = writer.finish(texts.iter().copied().map(part).collect(), Check::Quick).await?;
    chunks.store.client.put(&folder(id).join(MANIFEST), "{}".into()).await?;
    Ok(Base { folder: folder(id), tree: tree.into() })
}

async fn save(chunks: &Chunks, id: &str, texts: &[&str]) -> Result<Base> {
    save_with(Writer::new(chunks, &folder(id), Vec::new()), chunks, id, texts).await
}

async fn read_with(reader: &Reader, chunks: &Chunks, id: &str) -> Result<Vec<String>> {
    let tree = chunks.read_tree(&folder(id)).await?;
    let wanted = tree.parts.iter().flat_map(chunks_of).map(|id| (id, tree.places[&id].clone())).collect();
    reader.read(wanted).map_ok(|chunk| String::from_utf8_lossy(&chunk).into_owned()).try_collect().await
}

async fn read(chunks: &Chunks, id: &str) -> Result<Vec<String>> {
    read_with(&Reader::new(chunks), chunks, id).await
}

async fn delete(chunks: &Chunks, id: &str) {
    chunks.store.delete_all(&folder(id)).await.unwrap();
}

/// How often a text stands in the tenant's packs.
async fn copies(chunks: &Chunks, text: &str) -> usize {
    let mut count = 0;
    for pack in chunks.store.objects(&chunks.folder(PACKS)).await.unwrap() {
        let stored = chunks.store.read(&pack.location).await.unwrap().unwrap();
        count += stored.windows(text.len()).filter(|window| *window == text.as_bytes()).count();
    }
    count
}

#[tokio::test]
async fn archives_of_one_tenant_share_a_chunk_which_goes_with_the_last_of_them() {
    let directory = tempfile::tempdir().unwrap();
    for store in [in_bucket(), Store::local(directory.path()).unwrap()] {
        let chunks = gateway(&store);
        save(&chunks, "a", &["private", "common"]).await.unwrap();
        save(&chunks, "b", &["common", "other"]).await.unwrap();
        let reader = Reader::new(&chunks);
        assert_eq!(read_with(&reader, &chunks, "b").await.unwrap(), ["common", "other"]);

        delete(&chunks, "a").await;
        chunks.sweep().await.unwrap();
        assert_eq!((copies(&chunks, "private").await, copies(&chunks, "common").await), (0, 1));
        // The reader still has the index from before the pack was written again.
        assert_eq!(read_with(&reader, &chunks, "b").await.unwrap(), ["common", "other"]);

        delete(&chunks, "b").await;
        chunks.sweep().await.unwrap();
        assert_eq!(store.objects(&Store::tenants()).await.unwrap(), []);
    }
}

#[tokio::test]
async fn a_chunk_cannot_be_named_unless_it_was_sent_or_a_base_has_it() {
    let chunks = gateway(&in_bucket());
    save(&chunks, "victim", &["secret"]).await.unwrap();
    for guess in ["secret", "no such chunk"] {
        let outcome = Writer::new(&chunks, &folder("thief"), Vec::new()).finish(vec![part(guess)], Check::Quick).await;
        assert!(matches!(outcome, Err(Error::UnknownChunk)), "{guess}");
    }
}

#[tokio::test]
async fn tenants_share_nothing() {
    let store = in_bucket();
    let sightings = Sightings::default();
    save(&Chunks::new(&store, &sightings, "acme"), "a", &["common"]).await.unwrap();
    let other = Chunks::new(&store, &sightings, "other");
    let mut writer = Writer::new(&other, &Store::path("other", &["snapshots", "b"]), Vec::new());
    writer.add_listing(b"common");
    writer.finish(vec![part("common")], Check::Quick).await.unwrap();
    assert_eq!(copies(&other, "common").await, 1);
}

#[tokio::test]
async fn a_sweep_spares_what_a_save_reused_after_it_had_looked() {
    let chunks = gateway(&in_bucket());
    save(&chunks, "old", &["reused", "unwanted"]).await.unwrap();
    delete(&chunks, "old").await;
    let (marks, wasteful) = chunks.find_waste().await.unwrap();
    save(&chunks, "new", &["reused"]).await.unwrap();
    chunks.remove_waste(marks, &wasteful).await.unwrap();
    assert_eq!(read(&chunks, "new").await.unwrap(), ["reused"]);
    assert_eq!((copies(&chunks, "reused").await, copies(&chunks, "unwanted").await), (1, 0));
}

#[tokio::test]
async fn a_save_fails_if_a_sweep_has_announced_or_made_the_end_of_what_it_reuses() {
    let chunks = gateway(&in_bucket());
    let base = save(&chunks, "old", &["reused"]).await.unwrap();
    let on_base = |id| Writer::new(&chunks, &folder(id), vec![base.clone()]);
    delete(&chunks, "old").await;
    let (marks, wasteful) = chunks.find_waste().await.unwrap();
    let announcement = chunks.announce(&marks, &wasteful).await.unwrap();
    assert!(matches!(save(&chunks, "new", &["reused"]).await, Err(Error::Swept)));
    assert!(matches!(save_with(on_base("new"), &chunks, "new", &["reused"]).await, Err(Error::Swept)));

    delete(&chunks, "new").await;
    chunks.store.delete(&announcement).await.unwrap();
    chunks.sweep().await.unwrap();
    assert!(matches!(save_with(on_base("new"), &chunks, "new", &["reused"]).await, Err(Error::Damaged { .. })));
}

#[tokio::test]
async fn a_sweep_spares_the_packs_of_a_save_that_has_no_tree_yet() {
    let chunks = gateway(&in_bucket());
    let mut writer = Writer::new(&chunks, &folder("long"), Vec::new());
    writer.add_listing(b"early");
    let pack = writer.make_pack().await.unwrap();
    writer.upload(pack).await.unwrap();
    writer.await_uploads(0).await.unwrap();
    chunks.sweep().await.unwrap();
    save_with(writer, &chunks, "long", &["early", "late"]).await.unwrap();
    assert_eq!(read(&chunks, "long").await.unwrap(), ["early", "late"]);
}

#[tokio::test]
async fn damage_to_any_byte_is_named_and_a_damaged_tree_stops_the_sweep() {
    let chunks = gateway(&in_bucket());
    save(&chunks, "a", &["one", "two"]).await.unwrap();
    for path in [chunks.pack_path("a.1"), folder("a").join(TREE)] {
        let intact = chunks.store.read(&path).await.unwrap().unwrap();
        for place in 0..intact.len() {
            let mut flipped = intact.to_vec();
            flipped[place] ^= 1;
            for damaged in [flipped, intact[..place].to_vec()] {
                chunks.store.client.put(&path, damaged.into()).await.unwrap();
                let error = read(&chunks, "a").await.unwrap_err();
                assert!(error.to_string().contains(path.as_ref()), "{place}: {error}");
                assert_eq!(chunks.sweep().await.is_err(), path.filename() == Some(TREE));
            }
        }
        chunks.store.client.put(&path, intact.into()).await.unwrap();
    }
    assert_eq!(read(&chunks, "a").await.unwrap(), ["one", "two"]);
}

/// Two gateways save and two sweep, each with delays of its own. Returns how many saves lost a race.
async fn race(seed: u64) -> usize {
    const TEXTS: [&str; 6] = ["a-a-a", "b-b-b", "c-c-c", "d-d-d", "e-e-e", "f-f-f"];
    let mut random = StdRng::seed_from_u64(seed);
    let store = in_bucket();
    let mut slow_gateway = || {
        let mut delay = || Duration::from_millis(random.random_range(1..20));
        let config = ThrottleConfig {
            wait_get_per_call: delay(),
            wait_put_per_call: delay(),
            wait_list_per_call: delay(),
            wait_delete_per_call: delay(),
            ..ThrottleConfig::default()
        };
        let client = Arc::new(ThrottledStore::new(store.client.clone(), config));
        gateway(&Store { client, ..store.clone() })
    };
    let sweepers = [slow_gateway(), slow_gateway()].map(|chunks| {
        tokio::spawn(async move {
            loop {
                chunks.sweep().await.unwrap();
            }
        })
    });
    let savers = [0, 1].map(|saver| {
        let chunks = slow_gateway();
        let mut random = StdRng::seed_from_u64(seed * 2 + saver);
        async move {
            let mut base = None::<Base>;
            let mut refused = 0;
            for round in 0..20 {
                let id = format!("{saver}-{round}");
                let texts: Vec<_> = TEXTS.into_iter().filter(|_| random.random_bool(0.4)).collect();
                let writer = Writer::new(&chunks, &folder(&id), base.clone().into_iter().collect());
                if let Some(old) = base.take() {
                    chunks.store.delete_all(&old.folder).await.unwrap();
                }
                base = save_with(writer, &chunks, &id, &texts).await.ok();
                if base.is_some() {
                    tokio::time::sleep(Duration::from_millis(random.random_range(0..200))).await;
                    assert_eq!(read(&chunks, &id).await.unwrap(), texts, "seed {seed}, archive {id}");
                } else {
                    refused += 1;
                    delete(&chunks, &id).await;
                }
            }
            refused
        }
    });
    let refused = futures::future::join_all(savers).await.iter().sum();
    for sweeper in sweepers {
        sweeper.abort();
        assert!(sweeper.await.unwrap_err().is_cancelled(), "seed {seed}");
    }
    refused
}

#[tokio::test]
async fn whatever_the_order_of_saves_and_sweeps_every_finished_archive_is_whole() {
    let refused: usize = futures::future::join_all((0..20).map(race)).await.iter().sum();
    assert!((1..700).contains(&refused), "{refused} of 800 saves lost a race");
}
