//! Each case plays the API server's reports about one name in some order, and checks what the cache makes of them.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use thimble_model::{entitlements::Size, lenient::Lenient};

use self::Step::{
    DeleteSucceeded, ListBegan, ListEnded, Listed, NotFound, Reply, RequestSent, Watched, WatchedDeletion,
};
use super::{
    Cached, Key,
    state::{Observation, Origin, State, Update},
};

const NAMESPACE: &str = "sandboxes";
const NAME: &str = "only";

/// A cached kind whose value is its UID and version, as in `a1`. It is indexed by its UID.
struct Item<const KEEPS_LAST_READABLE: bool> {
    uid: String,
    value: String,
}

impl<const KEEPS_LAST_READABLE: bool> Cached for Item<KEEPS_LAST_READABLE> {
    type Source = ConfigMap;
    const KEEPS_LAST_READABLE: bool = KEEPS_LAST_READABLE;

    fn read(source: ConfigMap) -> Result<Self, String> {
        let mut data = source.data.unwrap_or_default();
        let value = data.remove("value").ok_or("invalid")?;
        Ok(Self { uid: source.metadata.uid.unwrap(), value })
    }

    fn is_gone(metadata: &ObjectMeta) -> bool {
        metadata.finalizers.is_some()
    }

    fn index(&self) -> Vec<String> {
        vec!["all".to_owned(), self.uid.clone()]
    }

    fn weight(&self) -> Option<Size> {
        Some(Size { processes: 10, ..Size::default() })
    }
}

/// An object as the API server sends it.
type Source = Lenient<ConfigMap>;

fn metadata(uid: &str, version: u64) -> ObjectMeta {
    ObjectMeta {
        namespace: Some(NAMESPACE.to_owned()),
        name: Some(NAME.to_owned()),
        uid: Some(uid.to_owned()),
        resource_version: Some(version.to_string()),
        ..ObjectMeta::default()
    }
}

fn config_map(uid: &str, version: u64) -> ConfigMap {
    let data = BTreeMap::from([("value".to_owned(), format!("{uid}{version}"))]);
    ConfigMap { metadata: metadata(uid, version), data: Some(data), ..ConfigMap::default() }
}

fn object(uid: &str, version: u64) -> Source {
    Lenient::Read(config_map(uid, version))
}

/// It is valid JSON for its kind, but [`Cached::read`] rejects it.
fn invalid(uid: &str, version: u64) -> Source {
    Lenient::Read(ConfigMap { data: None, ..config_map(uid, version) })
}

fn unparsable(uid: &str, version: u64) -> Source {
    Lenient::Unreadable { metadata: Box::new(metadata(uid, version)), error: "unparsable".to_owned() }
}

fn held_by_finalizer(mut source: Source) -> Source {
    kube::Resource::meta_mut(&mut source).finalizers = Some(vec!["example.com/hold".to_owned()]);
    source
}

#[derive(Clone)]
enum Step {
    ListBegan,
    Listed(Source),
    /// With the newest version in the list.
    ListEnded(u64),
    Watched(Source),
    WatchedDeletion(u64),
    /// Starts the request that a later `NotFound` answers.
    RequestSent,
    NotFound,
    Reply(Source),
    DeleteSucceeded(&'static str),
}

/// Returns the state after the steps, and each update that listeners would have got, as in `a1>a2` or `a2>none`.
fn play<const KEEPS_LAST_READABLE: bool>(steps: Vec<Step>) -> (State<Item<KEEPS_LAST_READABLE>>, String) {
    let key = Key::new(NAMESPACE, NAME);
    let mut state = State::new();
    let mut updates = Vec::new();
    let mut now = Instant::now();
    let mut call_began = now;
    for step in steps {
        now += Duration::from_secs(1);
        let update = match step {
            ListBegan | RequestSent => {
                call_began = now;
                None
            }
            Listed(source) => state.store(&Observation::new(source), Origin::List { began: call_began }, now),
            ListEnded(newest_version) => {
                let update = state.remove_missing(&key, call_began);
                state.mark_listed(NAMESPACE, newest_version);
                update
            }
            Watched(source) => state.store(&Observation::new(source), Origin::Watch, now),
            WatchedDeletion(version) => state.apply_watched_deletion(NAMESPACE, &key, version),
            NotFound => state.remove_missing(&key, call_began),
            Reply(source) => state.store(&Observation::new(source), Origin::Reply, now),
            DeleteSucceeded(uid) => state.mark_deleted(&key, uid),
        };
        updates.extend(update.as_ref().map(describe));
    }
    (state, updates.join(" "))
}

fn describe<const KEEPS_LAST_READABLE: bool>(update: &Update<Item<KEEPS_LAST_READABLE>>) -> String {
    let old = update.old.as_ref().map_or("none", |item| item.value.as_str());
    let new = update.new.as_ref().map_or("none", |item| item.value.as_str());
    format!("{old}>{new}")
}

/// What readers get in the end: the value, the read error, and whether a finalizer holds the name.
fn visible<const KEEPS_LAST_READABLE: bool>(state: &State<Item<KEEPS_LAST_READABLE>>) -> (&str, Option<&str>, bool) {
    let Some(entry) = state.entries.get(&Key::new(NAMESPACE, NAME)) else { return ("none", None, false) };
    let value = entry.object.as_ref().map_or("none", |item| item.value.as_str());
    (value, entry.read_error.as_deref(), entry.is_held)
}

/// Each case has a name, its steps, and the updates that they cause.
fn check_updates(cases: Vec<(&str, Vec<Step>, &str)>) {
    for (name, steps, expected) in cases {
        let (state, updates) = play::<false>(steps);
        assert_eq!(updates, expected, "{name}");
        let last_announced = expected.rsplit_once('>').map_or("none", |(_, new)| new);
        assert_eq!(visible(&state).0, last_announced, "{name}");
    }
}

#[test]
fn the_latest_version_wins_whether_the_watch_or_a_reply_brings_it() {
    check_updates(vec![
        ("watch events in order", vec![Watched(object("a", 1)), Watched(object("a", 2))], "none>a1 a1>a2"),
        ("a stale watch event", vec![Watched(object("a", 2)), Watched(object("a", 1))], "none>a2"),
        ("versions compare as numbers", vec![Watched(object("a", 9)), Watched(object("a", 10))], "none>a9 a9>a10"),
        ("the watch repeats our write", vec![Reply(object("a", 1)), Watched(object("a", 1))], "none>a1"),
        ("the watch is faster than our reply", vec![Watched(object("a", 1)), Reply(object("a", 1))], "none>a1"),
        (
            "the watch lags behind two of our writes",
            vec![Reply(object("a", 1)), Reply(object("a", 2)), Watched(object("a", 1)), Watched(object("a", 2))],
            "none>a1 a1>a2",
        ),
        ("someone writes after us", vec![Reply(object("a", 1)), Watched(object("a", 2))], "none>a1 a1>a2"),
        ("our reply comes after their write", vec![Watched(object("a", 2)), Reply(object("a", 1))], "none>a2"),
        ("our replies cross", vec![Reply(object("a", 2)), Reply(object("a", 1))], "none>a2"),
    ]);
}

#[test]
fn a_deleted_object_does_not_come_back() {
    check_updates(vec![
        (
            "a reply comes after the watch's deletion",
            vec![Watched(object("a", 1)), WatchedDeletion(3), Reply(object("a", 2))],
            "none>a1 a1>none",
        ),
        (
            "a reply has the version of the deletion",
            vec![Watched(object("a", 1)), WatchedDeletion(2), Reply(object("a", 2))],
            "none>a1 a1>none",
        ),
        (
            "the deletion has the version of our last reply",
            vec![Reply(object("a", 2)), WatchedDeletion(2)],
            "none>a2 a2>none",
        ),
        (
            "an edit from before our deletion comes after it",
            vec![Watched(object("a", 1)), DeleteSucceeded("a"), Watched(object("a", 2)), Reply(object("a", 2))],
            "none>a1 a1>none",
        ),
        (
            "a list from before our deletion comes after it",
            vec![Watched(object("a", 1)), ListBegan, DeleteSucceeded("a"), Listed(object("a", 2))],
            "none>a1 a1>none",
        ),
        ("a request finds it gone", vec![Watched(object("a", 1)), RequestSent, NotFound], "none>a1 a1>none"),
        ("it was never known", vec![WatchedDeletion(1), DeleteSucceeded("a"), RequestSent, NotFound], ""),
    ]);
}

#[test]
fn a_tombstone_lasts_until_the_watch_or_a_list_confirms_the_deletion() {
    let cases = [(vec![], 1), (vec![WatchedDeletion(2)], 0), (vec![ListBegan, ListEnded(0)], 0)];
    for (confirmation, entries) in cases {
        let steps = [vec![Watched(object("a", 1)), DeleteSucceeded("a")], confirmation].concat();
        let (state, _) = play::<false>(steps);
        assert_eq!(state.entries.len(), entries);
    }
}

#[test]
fn the_deletion_of_an_object_spares_a_new_one_of_its_name() {
    check_updates(vec![
        (
            "the watch brings both in order",
            vec![Watched(object("a", 1)), WatchedDeletion(2), Watched(object("b", 3))],
            "none>a1 a1>none none>b3",
        ),
        (
            "we create it after the watch's deletion",
            vec![Watched(object("a", 1)), WatchedDeletion(2), Reply(object("b", 3))],
            "none>a1 a1>none none>b3",
        ),
        (
            "we delete and create it ahead of the watch",
            vec![
                Watched(object("a", 1)),
                DeleteSucceeded("a"),
                Reply(object("b", 4)),
                Watched(object("a", 2)),
                WatchedDeletion(3),
                Watched(object("b", 4)),
            ],
            "none>a1 a1>none none>b4",
        ),
        (
            "the reply to our deletion comes after the new object",
            vec![Watched(object("a", 1)), Watched(object("b", 3)), DeleteSucceeded("a")],
            "none>a1 a1>b3",
        ),
        (
            "it is created while a request fails to find it",
            vec![RequestSent, Watched(object("b", 3)), NotFound],
            "none>b3",
        ),
    ]);
}

#[test]
fn a_list_replaces_what_was_stored_before_it_began() {
    check_updates(vec![
        ("the first list", vec![ListBegan, Listed(object("a", 1)), ListEnded(1)], "none>a1"),
        (
            "it is unchanged",
            vec![Watched(object("a", 1)), ListBegan, Listed(object("a", 1)), ListEnded(1)],
            "none>a1 a1>a1",
        ),
        ("its deletion was missed", vec![Watched(object("a", 1)), ListBegan, ListEnded(0)], "none>a1 a1>none"),
        (
            "its replacement was missed",
            vec![Watched(object("a", 1)), ListBegan, Listed(object("b", 3)), ListEnded(3)],
            "none>a1 a1>b3",
        ),
        (
            "etcd was restored",
            vec![Watched(object("a", 9)), ListBegan, Listed(object("a", 2)), ListEnded(2), Watched(object("a", 3))],
            "none>a9 a9>a2 a2>a3",
        ),
        (
            "we write during the list",
            vec![ListBegan, Reply(object("a", 2)), Listed(object("a", 1)), ListEnded(1)],
            "none>a2",
        ),
        (
            "the list is newer than our write during it",
            vec![ListBegan, Reply(object("a", 1)), Listed(object("a", 2)), ListEnded(2)],
            "none>a1 a1>a2",
        ),
        ("we create it during the list", vec![ListBegan, Reply(object("a", 1)), ListEnded(0)], "none>a1"),
        ("a reply is older than a list that lacks it", vec![ListBegan, ListEnded(5), Reply(object("a", 4))], ""),
        ("a reply is newer than a list that lacks it", vec![ListBegan, ListEnded(5), Reply(object("a", 6))], "none>a6"),
    ]);
}

#[test]
fn a_list_or_watch_says_nothing_about_another_namespace() {
    let mut state = State::<Item<false>>::new();
    state.mark_listed("other", 9);
    assert!(state.store(&Observation::new(object("a", 1)), Origin::Reply, Instant::now()).is_some());
    assert_eq!(state.keys_in(NAMESPACE), [Key::new(NAMESPACE, NAME)]);
    assert!(state.keys_in("other").is_empty());
}

#[test]
fn an_unreadable_version_hides_the_last_good_one_unless_its_kind_outlives_bad_edits() {
    // What follows a good first version, the value for a kind that does not and does outlive it, and the error.
    let cases = [
        ("an invalid edit", vec![Watched(invalid("a", 3))], "none", "a2", Some("invalid")),
        ("an unparsable edit", vec![Watched(unparsable("a", 3))], "none", "a2", Some("unparsable")),
        ("two bad edits", vec![Watched(invalid("a", 3)), Reply(unparsable("a", 4))], "none", "a2", Some("unparsable")),
        ("a relist", vec![ListBegan, Listed(invalid("a", 3)), ListEnded(3)], "none", "a2", Some("invalid")),
        ("a repair", vec![Watched(invalid("a", 3)), Watched(object("a", 4))], "a4", "a4", None),
        ("a stale bad version", vec![Reply(invalid("a", 1))], "a2", "a2", None),
        ("a stale good version", vec![Watched(invalid("a", 4)), Reply(object("a", 3))], "none", "a2", Some("invalid")),
        ("the watch's deletion", vec![Watched(invalid("a", 3)), WatchedDeletion(4)], "none", "none", None),
        ("our deletion", vec![Watched(invalid("a", 3)), DeleteSucceeded("a")], "none", "none", None),
        ("a bad replacement", vec![ListBegan, Listed(invalid("b", 4))], "none", "none", Some("invalid")),
        ("a bad new object", vec![WatchedDeletion(3), Watched(invalid("b", 4))], "none", "none", Some("invalid")),
    ];
    for (name, later_steps, value, outliving_value, error) in cases {
        let steps = [vec![Watched(object("a", 2))], later_steps].concat();
        let (state, _) = play::<false>(steps.clone());
        assert_eq!(visible(&state), (value, error, false), "{name}");
        let (state, _) = play::<true>(steps);
        assert_eq!(visible(&state), (outliving_value, error, false), "{name}");
    }
}

#[test]
fn an_object_that_a_finalizer_holds_is_gone_but_keeps_its_name() {
    let cases = [
        ("readable", vec![Watched(held_by_finalizer(object("a", 2)))], true),
        ("unreadable", vec![Watched(held_by_finalizer(unparsable("a", 2)))], true),
        ("a stale event", vec![Reply(held_by_finalizer(object("a", 3))), Watched(object("a", 2))], true),
        ("released", vec![Watched(held_by_finalizer(object("a", 2))), WatchedDeletion(3)], false),
    ];
    for (name, later_steps, is_held) in cases {
        let (state, _) = play::<true>([vec![Watched(object("a", 1))], later_steps].concat());
        assert_eq!(visible(&state), ("none", None, is_held), "{name}");
    }
}

#[test]
fn the_index_and_its_weights_count_only_what_readers_can_get() {
    let neighbour = || {
        let mut neighbour = config_map("n", 1);
        neighbour.metadata.name = Some("neighbour".to_owned());
        Watched(Lenient::Read(neighbour))
    };
    // What follows a first version, and then each term with its count and weight.
    let cases = [
        ("an edit", vec![Watched(object("a", 3))], vec![("a", 1, 10), ("all", 2, 20), ("n", 1, 10)]),
        ("a replacement", vec![Watched(object("b", 4))], vec![("all", 2, 20), ("b", 1, 10), ("n", 1, 10)]),
        ("a bad edit", vec![Watched(invalid("a", 3))], vec![("all", 1, 10), ("n", 1, 10)]),
        ("a deletion told twice", vec![DeleteSucceeded("a"), WatchedDeletion(3)], vec![("all", 1, 10), ("n", 1, 10)]),
    ];
    for (name, later_steps, expected) in cases {
        let (state, _) = play::<false>([vec![neighbour(), Watched(object("a", 2))], later_steps].concat());
        let mut tallies = Vec::new();
        for (term, objects) in &state.index {
            tallies.push((term.as_str(), objects.len(), state.weights[term].processes));
        }
        tallies.sort_unstable();
        assert_eq!(tallies, expected, "{name}");
        assert_eq!(state.weights.len(), state.index.len(), "{name}");
    }
}
