//! Checks a tenant's chains.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use thimble_audit::Record;
use thimble_model::names::sha256;

use super::{
    Trail,
    chain::{Head, Link, Signer},
    heads::{heads_folder, writer_of},
    segment::Segment,
    shipping::folder_of,
};
use crate::store::Store;

const MAX_PROBLEMS: usize = 1000;

/// What is kept of each record while the rest are read. Hashes are cut to 64 bits, to save memory.
struct Digest {
    /// Unset if the record's signature is wrong.
    hash: Option<u64>,
    previous_hash: u64,
    /// Whether the record before it is past its retention, and so may be missing.
    may_be_first: bool,
}

/// One writer's records by sequence number.
type Chain = BTreeMap<u64, Digest>;

struct CheckedRecord {
    writer: String,
    seq: u64,
    digest: Digest,
}

#[derive(Default)]
struct CheckedSegment {
    records: Vec<CheckedRecord>,
    problems: Vec<String>,
}

impl Trail {
    /// Returns the number of records, and what is wrong with them.
    pub async fn verify(&self, tenant: &str) -> anyhow::Result<(u64, Vec<String>)> {
        let first_retained_day = self.first_retained_day();
        let mut problems = Vec::new();

        // Heads are read first, so every record that they count is already there to be listed.
        let mut heads = HashMap::<String, Head>::new();
        let mut changed_heads = HashSet::new();
        for object in self.store.objects(&heads_folder(tenant)).await? {
            let writer = writer_of(tenant, &object.location).unwrap_or_default();
            let head = if let Some(line) = self.store.read(&object.location).await? {
                let head = self.parse_head(&line, tenant, &writer);
                if head.is_none() {
                    problems.push(format!("{} was changed.", object.location));
                    changed_heads.insert(writer.clone());
                }
                head
            } else {
                // The next head has replaced it since the listing.
                self.read_heads(tenant, &writer).await?.newest().cloned()
            };
            if let Some(head) = head
                && heads.get(&writer).is_none_or(|other| other.seq < head.seq)
            {
                heads.insert(writer, head);
            }
        }

        let paths = self.segment_paths(&Store::path(tenant, &["audit", "days"])).await?;
        let checks = stream::iter(paths).map(|path| self.read_and_check(path, first_retained_day.clone()));
        let mut segments = checks.buffered(4);
        let mut chains = BTreeMap::<String, Chain>::new();
        let mut count = 0;
        while let Some(segment) = segments.try_next().await? {
            problems.extend(segment.problems);
            for CheckedRecord { writer, seq, digest } in segment.records {
                count += 1;
                let duplicate = chains.entry(writer.clone()).or_default().insert(seq, digest);
                if duplicate.is_some() {
                    problems.push(format!("Record {seq} of writer {writer} is there twice."));
                }
            }
            problems.truncate(MAX_PROBLEMS);
        }

        // A head's chain is checked even if none of its records is left.
        for writer in heads.keys() {
            chains.entry(writer.clone()).or_default();
        }
        for (writer, chain) in &chains {
            if let Some(head) = heads.get(writer) {
                problems.extend(check_chain(head, chain, &first_retained_day));
                continue;
            }
            // A new chain's first segments are stored a moment before its head, so it may be there by now.
            let late_heads = self.read_heads(tenant, writer).await?;
            if late_heads.newest().is_none() && !changed_heads.contains(writer) {
                problems
                    .push(format!("The head of writer {writer} was removed, so its last records may have been too."));
            }
        }
        problems.truncate(MAX_PROBLEMS);
        Ok((count, problems))
    }

    async fn read_and_check(&self, path: Path, first_retained_day: String) -> anyhow::Result<CheckedSegment> {
        let text = self.store.read(&path).await?.unwrap_or_default();
        let signer = self.signer.clone();
        let check = move || check_segment(&signer, &path, &text, &first_retained_day);
        Ok(tokio::task::spawn_blocking(check).await?)
    }
}

fn first_64_bits(hash: &str) -> u64 {
    hash.get(..16).and_then(|start| u64::from_str_radix(start, 16).ok()).unwrap_or(0)
}

fn parse_line(line: &str) -> Option<(Record, Link)> {
    let record = serde_json::from_str(line).ok()?;
    let link = serde_json::from_str(line).ok()?;
    Some((record, link))
}

/// Whether a reader who looks for the record by its thread and time would open this segment.
fn belongs_in(segment: &Segment, record: &Record) -> bool {
    let time = record.time.timestamp_micros();
    segment.path.parent() == Some(folder_of(record)) && (segment.first..=segment.last).contains(&time)
}

/// Checks the signature, the place and the order of each record in one segment.
fn check_segment(signer: &Signer, path: &Path, text: &[u8], first_retained_day: &str) -> CheckedSegment {
    let segment = Segment::parse(path.clone());
    let mut checked = CheckedSegment::default();
    let mut previous_seq = 0;
    for (number, line) in (1..).zip(String::from_utf8_lossy(text).lines()) {
        let Some((record, link)) = parse_line(line) else {
            checked.problems.push(format!("Line {number} of {path} is not a record."));
            continue;
        };
        let Link { writer, seq, previous, previous_day } = link;
        let is_signed = signer.has_signed(line);
        let is_in_place = segment.as_ref().is_some_and(|segment| belongs_in(segment, &record));
        let fault = if !is_signed {
            Some("changed")
        } else if !is_in_place {
            Some("moved")
        } else if seq < previous_seq {
            Some("reordered")
        } else {
            None
        };
        if let Some(fault) = fault {
            checked.problems.push(format!("Record {seq} of writer {writer} was {fault} (line {number} of {path})."));
        }
        previous_seq = seq;
        let digest = Digest {
            hash: is_signed.then(|| first_64_bits(&sha256(line.as_bytes()))),
            previous_hash: first_64_bits(&previous),
            may_be_first: is_signed && previous_day.as_str() < first_retained_day,
        };
        checked.records.push(CheckedRecord { writer, seq, digest });
    }
    checked
}

/// Checks that no record up to the head is missing, and that each has the hash of the one before.
fn check_chain(head: &Head, chain: &Chain, first_retained_day: &str) -> Vec<String> {
    // The head is checked as one more record, after the last that it counts.
    let head_seq = head.seq + 1;
    let head_digest = Digest {
        hash: Some(0),
        previous_hash: first_64_bits(&head.hash),
        may_be_first: head.day.as_str() < first_retained_day,
    };
    let writer = &head.writer;
    let mut problems = Vec::new();
    let mut previous_seq = 0;
    let mut previous_hash = None;
    for (&seq, digest) in chain.range(..=head.seq).chain([(&head_seq, &head_digest)]) {
        let first_missing = previous_seq + 1;
        let last_missing = seq.saturating_sub(1);
        if first_missing > last_missing {
            // Nothing is missing. A record with a wrong signature has already been reported as changed.
            let is_signed = digest.hash.is_some();
            if is_signed && previous_hash.is_some_and(|hash| hash != digest.previous_hash) {
                problems.push(format!("Record {previous_seq} of writer {writer} was replaced."));
            }
        } else if !digest.may_be_first {
            problems.push(if first_missing == last_missing {
                format!("Record {first_missing} of writer {writer} was removed.")
            } else {
                format!("Records {first_missing} to {last_missing} of writer {writer} were removed.")
            });
        }
        previous_seq = seq;
        previous_hash = digest.hash;
    }
    problems
}
