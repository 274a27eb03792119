use std::{fs, path::PathBuf, time::Duration};

use object_store::path::Path;
use thimble_audit::{Kind, Record};
use thimble_proto::Reason;

use super::*;
use crate::store::{Backend, Store};

struct Fixture {
    directory: tempfile::TempDir,
    spool: Spool,
    trail: Trail,
}

impl Fixture {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::local(&directory.path().join("store")).unwrap();
        let trail = Trail::new(store, &[7; 32], Duration::from_hours(24 * 30)).unwrap();
        let spool = Spool::open(&directory.path().join("spool"), 1 << 20).unwrap();
        Self { directory, spool, trail }
    }

    /// The same files, but kept as a bucket's are.
    fn into_bucket(mut self) -> Self {
        self.trail.store.backend = Backend::Bucket(std::sync::Arc::new(object_store::memory::InMemory::new()));
        self
    }

    async fn ship(&self, text: &str) {
        self.spool.record(command("t", text)).await.unwrap();
        self.trail.ship(&self.spool).await.unwrap();
    }

    /// The path and content of the one head that there must be.
    async fn only_head(&self) -> (PathBuf, Vec<u8>) {
        let [path] = <[_; 1]>::try_from(self.files("heads").await).unwrap();
        let content = fs::read(&path).unwrap();
        (path, content)
    }

    async fn with_commands(count: usize) -> Self {
        let fixture = Self::new();
        for number in 1..=count {
            fixture.spool.note(command("t", &number.to_string()));
        }
        fixture.trail.ship(&fixture.spool).await.unwrap();
        fixture
    }

    async fn files(&self, folder: &str) -> Vec<PathBuf> {
        let objects = self.trail.store.objects(&Store::path("demo", &["audit", folder])).await.unwrap();
        objects.iter().map(|object| self.on_disk(&object.location)).collect()
    }

    fn on_disk(&self, path: &Path) -> PathBuf {
        self.directory.path().join("store").join(path.as_ref())
    }

    /// The first words of each problem.
    async fn problems(&self) -> Vec<String> {
        let (_, problems) = self.trail.verify("demo").await.unwrap();
        let of_writer = format!(" of writer {}", self.spool.writer);
        let mut beginnings = Vec::new();
        for problem in problems {
            let problem = problem.replace(&of_writer, "");
            let first_clause = problem.split([',', '.', '(']).next().unwrap();
            beginnings.push(first_clause.trim().to_owned());
        }
        beginnings
    }

    async fn commands(&self, query: &Query, page_size: usize) -> Vec<String> {
        let mut all = Vec::new();
        let mut token = Some(String::new());
        while let Some(after) = token {
            let (page, next) = self.trail.page(query, &after, page_size).await.unwrap();
            all.extend(page.into_iter().map(|entry| entry.record.command));
            token = next;
        }
        all
    }
}

fn command(thread: &str, text: &str) -> Record {
    Record { thread: thread.into(), command: text.into(), ..Record::new(Kind::Command, "demo") }
}

async fn oldest_batch(spool: &Spool) -> spool_files::Batch {
    let (batch, _) = spool.oldest().await.unwrap().unwrap();
    batch
}

fn everything() -> Query {
    Query { tenant: "demo".into(), ..Query::default() }
}

#[tokio::test]
async fn names_each_record_that_was_tampered_with() {
    type Tamper = fn(&mut Vec<String>);
    let cases: [(Tamper, &[&str]); 7] = [
        (|_| {}, &[]),
        (|lines| lines[1] = lines[1].replace(r#""command":"2""#, r#""command":"x""#), &["Record 2 was changed"]),
        (|lines| drop(lines.remove(2)), &["Record 3 was removed"]),
        (|lines| drop(lines.remove(0)), &["Record 1 was removed"]),
        (|lines| lines.truncate(3), &["Records 4 to 5 were removed"]),
        (|lines| lines.swap(1, 2), &["Record 2 was reordered"]),
        (|lines| lines.push(lines[4].clone()), &["Record 5 is there twice"]),
    ];
    for (tamper, expected) in cases {
        let fixture = Fixture::with_commands(5).await;
        let segment = &fixture.files("days").await[0];
        let mut lines = fs::read_to_string(segment).unwrap().lines().map(str::to_owned).collect();
        tamper(&mut lines);
        fs::write(segment, lines.join("\n")).unwrap();
        assert_eq!(fixture.problems().await, expected);
    }
    let fixture = Fixture::with_commands(5).await;
    fs::remove_file(&fixture.files("heads").await[0]).unwrap();
    assert_eq!(fixture.problems().await, ["The head was removed"]);
}

#[tokio::test]
async fn in_a_bucket_each_head_has_a_new_key_and_a_cut_off_chain_still_shows() {
    // The chain begins with a head that is rewritten, as an earlier version or a copied volume leaves it.
    let fixture = Fixture::with_commands(1).await.into_bucket();
    let mut keys = std::collections::HashSet::from([fixture.only_head().await.0]);
    for text in ["2", "3", "4"] {
        fixture.ship(text).await;
        assert!(keys.insert(fixture.only_head().await.0));
    }
    assert_eq!(fixture.trail.verify("demo").await.unwrap(), (4, vec![]));

    fs::remove_file(fixture.files("days").await.into_iter().max().unwrap()).unwrap();
    assert_eq!(fixture.problems().await, ["Record 4 was removed"]);
    fs::remove_file(fixture.only_head().await.0).unwrap();
    assert_eq!(fixture.problems().await, ["The head was removed"]);
}

#[tokio::test]
async fn a_head_that_was_not_deleted_neither_forks_its_chain_nor_stays() {
    let mut fixture = Fixture::new().into_bucket();
    fixture.ship("1").await;
    let (old_path, old_head) = fixture.only_head().await;
    fixture.spool.record(command("t", "2")).await.unwrap();
    let batch = fixture.spool.path_of(&oldest_batch(&fixture.spool).await);
    let content = fs::read(&batch).unwrap();
    fixture.trail.ship(&fixture.spool).await.unwrap();

    // A crash just after the new head was written.
    fs::write(&old_path, &old_head).unwrap();
    fs::write(&batch, content).unwrap();
    fixture.spool = Spool::open(batch.parent().unwrap(), 1 << 20).unwrap();
    fixture.trail.last_written.lock().clear();
    assert_eq!(fixture.trail.verify("demo").await.unwrap(), (2, vec![]));
    fixture.trail.ship(&fixture.spool).await.unwrap();
    assert_ne!(fixture.only_head().await.0, old_path);

    // A write that landed late.
    fixture.ship("3").await;
    fs::write(&old_path, &old_head).unwrap();
    fixture.trail.merge("demo", &fixture.spool.writer, jiff::Timestamp::now()).await.unwrap();
    assert_ne!(fixture.only_head().await.0, old_path);
    assert_eq!(fixture.trail.verify("demo").await.unwrap(), (3, vec![]));
}

#[tokio::test]
async fn another_writers_head_does_not_stand_in_for_a_chains_own() {
    let fixture = Fixture::with_commands(1).await;
    let (path, _) = fixture.only_head().await;
    let other = Spool::open(&fixture.directory.path().join("other"), 1 << 20).unwrap();
    other.record(command("t", "2")).await.unwrap();
    fixture.trail.ship(&other).await.unwrap();
    fs::copy(path.with_file_name(format!("{}.json", other.writer)), &path).unwrap();
    let (_, problems) = fixture.trail.verify("demo").await.unwrap();
    assert_eq!(problems, [format!("v1/tenants/demo/audit/heads/{}.json was changed.", fixture.spool.writer)]);
}

#[tokio::test]
async fn a_crash_at_any_point_of_shipping_neither_loses_nor_repeats_a_record() {
    for head_was_written in [false, true] {
        let mut fixture = Fixture::new();
        fixture.spool.record(command("t", "1")).await.unwrap();
        let batch = fixture.spool.path_of(&oldest_batch(&fixture.spool).await);
        let content = fs::read_to_string(&batch).unwrap();
        fixture.trail.ship(&fixture.spool).await.unwrap();
        if !head_was_written {
            fs::remove_file(&fixture.files("heads").await[0]).unwrap();
        }
        fs::write(&batch, content + r#"{"half a li"#).unwrap();
        fixture.spool = Spool::open(batch.parent().unwrap(), 1 << 20).unwrap();
        fixture.spool.record(command("t", "2")).await.unwrap();
        fixture.trail.ship(&fixture.spool).await.unwrap();
        assert_eq!(fixture.commands(&everything(), 10).await, ["1", "2"]);
        assert_eq!(fixture.trail.verify("demo").await.unwrap(), (2, vec![]));
    }
}

#[tokio::test]
async fn a_spool_that_is_handed_on_twice_neither_loses_nor_repeats_a_record() {
    for head_was_written in [false, true] {
        let fixture = Fixture::new();
        let second = Spool::open(&fixture.directory.path().join("second"), 1).unwrap();
        let third = Spool::open(&fixture.directory.path().join("third"), 1).unwrap();
        // The first file reaches the store, but its spool never learns that.
        fixture.spool.record(command("t", "1")).await.unwrap();
        let tried = fixture.spool.pack_for_adoption(&oldest_batch(&fixture.spool).await, true).await.unwrap();
        fixture.trail.ship(&fixture.spool).await.unwrap();
        if !head_was_written {
            fs::remove_file(&fixture.files("heads").await[0]).unwrap();
        }
        fixture.spool.record(command("t", "2")).await.unwrap();
        second.adopt(tried.clone()).await.unwrap();
        let untried = fixture.spool.pack_for_adoption(&oldest_batch(&fixture.spool).await, false).await.unwrap();
        second.adopt(untried).await.unwrap();
        second.note(command("t", "3"));
        second.close();
        assert!(second.adopt(tried).await.is_err());
        while let Some((batch, _)) = second.oldest().await.unwrap() {
            third.adopt(second.pack_for_adoption(&batch, false).await.unwrap()).await.unwrap();
            second.remove(batch).await.unwrap();
        }
        fixture.trail.ship(&Spool::open(&fixture.directory.path().join("third"), 1).unwrap()).await.unwrap();
        assert_eq!(fixture.commands(&everything(), 10).await, ["1", "2", "3"]);
        assert_eq!(fixture.trail.verify("demo").await.unwrap(), (3, vec![]));
    }
}

#[tokio::test]
async fn the_records_of_two_writers_come_in_order_of_time() {
    let fixture = Fixture::new();
    let other = Spool::open(&fixture.directory.path().join("other"), 1 << 20).unwrap();
    for number in 0..6 {
        let time = chrono::Utc::now() + chrono::Duration::milliseconds(number);
        let spool = if number % 2 == 0 { &fixture.spool } else { &other };
        spool.record(Record { time, ..command("t", &number.to_string()) }).await.unwrap();
    }
    fixture.trail.ship(&fixture.spool).await.unwrap();
    fixture.trail.ship(&other).await.unwrap();
    let mut seen = String::new();
    fixture.trail.for_each(&everything(), |record| seen += &record.command).await.unwrap();
    assert_eq!(seen, "012345");
}

#[tokio::test]
async fn pages_give_every_record_once_and_in_order_whatever_their_size() {
    use rand::{RngExt, SeedableRng};
    let fixture = Fixture::new();
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    let mut written: Vec<_> =
        (0..200).map(|number| command(["a", "b", "c"][number % 3], &number.to_string())).collect();
    for record in &mut written {
        record.time -= Duration::from_hours(random.random_range(0..72));
        fixture.spool.record(record.clone()).await.unwrap();
        if random.random_bool(0.1) {
            fixture.trail.ship(&fixture.spool).await.unwrap();
        }
    }
    fixture.trail.ship(&fixture.spool).await.unwrap();
    written.sort_by_key(|record| record.time.timestamp_micros());
    for (thread, page_size) in [(None, 7), (None, 1000), (Some("b"), 1), (Some("c"), 30)] {
        let wanted = written.iter().filter(|record| thread.is_none_or(|thread| record.thread == thread));
        let query = Query { thread: thread.map(str::to_owned), ..everything() };
        assert_eq!(
            fixture.commands(&query, page_size).await,
            wanted.map(|record| record.command.clone()).collect::<Vec<_>>()
        );
    }
}

#[tokio::test]
async fn the_end_of_retention_is_not_taken_for_tampering() {
    let fixture = Fixture::new();
    let mut old = command("t", "old");
    old.time -= Duration::from_hours(24 * 40);
    for record in [old, command("t", "new")] {
        fixture.spool.record(record).await.unwrap();
    }
    fixture.trail.ship(&fixture.spool).await.unwrap();
    fixture.trail.enforce_retention("demo").await.unwrap();
    assert_eq!(fixture.trail.verify("demo").await.unwrap(), (1, vec![]));
}

#[tokio::test]
async fn a_full_spool_refuses_work_until_it_is_shipped() {
    let fixture = Fixture::new();
    let mut refusal = None;
    for _ in 0..1000 {
        refusal = refusal.or(fixture.spool.record(command("t", &"x ".repeat(5000))).await.err());
    }
    assert_eq!(refusal.map(|refusal| refusal.reason), Some(Reason::AuditUnavailable));
    fixture.trail.ship(&fixture.spool).await.unwrap();
    assert!(fixture.spool.record(command("t", "again")).await.is_ok());
}

#[test]
fn a_line_is_plain_text_that_reads_back_whole() {
    let record = command("t", "a\n\x1b[2J\u{9b}\u{202e}\u{e0041}é");
    let line = record.clone().into_line();
    assert!(!line.contains(thimble_model::text::is_hidden), "{line}");
    assert_eq!(serde_json::from_str::<Record>(&line).unwrap(), record);
}

#[tokio::test]
async fn merging_segments_changes_nothing_that_a_reader_sees() {
    let fixture = Fixture::new();
    for number in 0..6 {
        fixture.spool.record(command(["a", "b"][number % 2], &number.to_string())).await.unwrap();
        fixture.trail.ship(&fixture.spool).await.unwrap();
    }
    let later = jiff::Timestamp::now() + Duration::from_hours(3);
    for objects in [8, 2, 2] {
        fixture.trail.merge("demo", &fixture.spool.writer, later).await.unwrap();
        assert_eq!(fixture.files("days").await.len(), objects);
        assert_eq!(fixture.commands(&everything(), 4).await, ["0", "1", "2", "3", "4", "5"]);
        assert_eq!(fixture.trail.verify("demo").await.unwrap(), (6, vec![]));
    }
}

#[tokio::test]
async fn records_from_before_a_purge_do_not_reach_the_store_after_it() {
    let fixture = Fixture::new();
    let late = command("t", "before");
    let mut new = command("t", "after");
    new.time += Duration::from_secs(1);
    fixture.trail.mark_purged_until("demo", late.timestamp()).await.unwrap();
    fixture.spool.note(late.clone());
    fixture.trail.ship(&fixture.spool).await.unwrap();
    assert!(fixture.files("heads").await.is_empty());
    fixture.spool.note(new);
    fixture.spool.note(late);
    fixture.trail.ship(&fixture.spool).await.unwrap();
    assert_eq!(fixture.commands(&everything(), 10).await, ["after"]);
}

#[test]
fn a_report_says_none_changed_only_if_every_command_reported_its_changes() {
    let files_changed = |changes_complete| {
        let mut report = Report::new("t");
        report.add(&command("t", "make"));
        report.add(&Record { exit_code: Some(0), changes_complete, ..Record::new(Kind::Result, "demo") });
        report.finish().to_string().split_once("Files changed:").unwrap().1.to_owned()
    };
    assert_eq!(files_changed(true), " none\n");
    assert!(files_changed(false).starts_with("\n  (not recorded in full for 1 of the calls"));
}
