//! Checks a tenant's chains.

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use thimble_audit::Record;
use thimble_model::names::sha256;

use super::{
    Trail,
    chain::{Head, Link, Signer},
    segment::Segment,
    shipping::folder_of,
};
use crate::store::Store;

const MAX_PROBLEMS: usize = 1000;

/// What is kept of each record while the rest are read.
struct Seen {
    /// Unset if the record's signature is wrong.
    hash: Option<u64>,
    previous: u64,
    /// Whether the record before it is past its retention.
    may_be_first: bool,
}

impl Trail {
    /// Returns the number of records, and what is wrong with them.
    pub async fn verify(&self, tenant: &str) -> anyhow::Result<(u64, Vec<String>)> {
        // Heads are read first, so every record that they count is already there to be listed.
        let (mut heads, mut problems, horizon) = (HashMap::new(), Vec::new(), self.horizon());
        for object in self.store.objects(&Store::path(tenant, &["audit", "heads"])).await? {
            match self.store.read(&object.location).await?.and_then(|line| self.read_head(&line, tenant)) {
                Some(head) => drop(heads.insert(head.writer.clone(), head)),
                None => problems.push(format!("{} was changed.", object.location)),
            }
        }
        let objects = stream::iter(self.segment_paths(&Store::path(tenant, &["audit", "days"])).await?);
        let read = |path: Path| {
            let (trail, horizon) = (self.clone(), horizon.clone());
            async move {
                let text = trail.store.read(&path).await?.unwrap_or_default();
                anyhow::Ok(
                    tokio::task::spawn_blocking(move || check_segment(&trail.signer, &path, &text, &horizon)).await?,
                )
            }
        };
        let mut segments = objects.map(read).buffered(4);
        let (mut chains, mut count) = (BTreeMap::<String, BTreeMap<u64, Seen>>::new(), 0);
        while let Some((records, found)) = segments.try_next().await? {
            problems.extend(found);
            for (writer, seq, seen) in records {
                count += 1;
                if chains.entry(writer.clone()).or_default().insert(seq, seen).is_some() {
                    problems.push(format!("Record {seq} of writer {writer} is there twice."));
                }
            }
            problems.truncate(MAX_PROBLEMS);
        }
        for writer in heads.keys() {
            chains.entry(writer.clone()).or_default();
        }
        for (writer, chain) in &chains {
            // A new chain's first segments are stored a moment before its head.
            let late_head = || async {
                self.store.read(&Store::path(tenant, &["audit", "heads", &format!("{writer}.json")])).await
            };
            match heads.get(writer) {
                Some(head) => problems.extend(check_chain(head, chain, &horizon)),
                None if late_head().await?.is_some() => {}
                None => problems
                    .push(format!("The head of writer {writer} was removed, so its last records may have been too.")),
            }
        }
        problems.truncate(MAX_PROBLEMS);
        Ok((count, problems))
    }
}

fn prefix(hash: &str) -> u64 {
    hash.get(..16).and_then(|start| u64::from_str_radix(start, 16).ok()).unwrap_or(0)
}

fn check_segment(signer: &Signer, path: &Path, text: &[u8], horizon: &str) -> (Vec<(String, u64, Seen)>, Vec<String>) {
    let (mut records, mut problems, mut last_seq) = (Vec::new(), Vec::new(), 0);
    let segment = Segment::at(path.clone());
    for (number, line) in (1..).zip(String::from_utf8_lossy(text).lines()) {
        let (Ok(record), Ok(Link { writer, seq, previous, previous_day })) =
            (serde_json::from_str::<Record>(line), serde_json::from_str(line))
        else {
            problems.push(format!("Line {number} of {path} is not a record."));
            continue;
        };
        let is_signed = signer.has_signed(line);
        let is_in_place = path.parent() == Some(folder_of(&record))
            && segment
                .as_ref()
                .is_some_and(|segment| (segment.first..=segment.last).contains(&record.time.timestamp_micros()));
        let fault = [(!is_signed, "changed"), (!is_in_place, "moved"), (seq < last_seq, "reordered")]
            .into_iter()
            .find(|(holds, _)| *holds);
        problems.extend(
            fault.map(|(_, what)| format!("Record {seq} of writer {writer} was {what} (line {number} of {path}).")),
        );
        last_seq = seq;
        let hash = is_signed.then(|| prefix(&sha256(line.as_bytes())));
        records.push((
            writer,
            seq,
            Seen { hash, previous: prefix(&previous), may_be_first: is_signed && *previous_day < *horizon },
        ));
    }
    (records, problems)
}

fn check_chain(head: &Head, chain: &BTreeMap<u64, Seen>, horizon: &str) -> Vec<String> {
    let end = Seen { hash: Some(0), previous: prefix(&head.hash), may_be_first: *head.day < *horizon };
    let (mut problems, mut before, writer) = (Vec::new(), (0, None), &head.writer);
    for (&seq, seen) in chain.range(..=head.seq).chain([(&(head.seq + 1), &end)]) {
        let (first, last) = (before.0 + 1, seq.saturating_sub(1));
        if first <= last && !seen.may_be_first {
            let which = if first == last { format!("Record {first}") } else { format!("Records {first} to {last}") };
            problems
                .push(format!("{which} of writer {writer} {} removed.", if first == last { "was" } else { "were" }));
        } else if first > last && seen.hash.is_some() && before.1.is_some_and(|hash| hash != seen.previous) {
            problems.push(format!("Record {} of writer {writer} was replaced.", before.0));
        }
        before = (seq, seen.hash);
    }
    problems
}
