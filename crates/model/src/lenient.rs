//! Reads the objects of a list or a watch one by one, so that one which cannot be read spoils only itself.
//!
//! The API server accepts objects that are nested deeper than `serde_json` reads. So each is first taken as raw text,
//! which has no such limit, and only then parsed.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Resource;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

#[derive(Clone, Debug)]
pub enum Lenient<K> {
    Read(K),
    Unreadable { metadata: Box<ObjectMeta>, error: String },
}

#[derive(Deserialize)]
struct Envelope {
    metadata: FlatMetadata,
}

/// The metadata that says which object it is. `managedFields` is left out, as it is as deep as the object.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FlatMetadata {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    deletion_timestamp: Option<Time>,
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Option<Vec<String>>,
}

impl<K> Lenient<K> {
    pub fn into_result(self) -> Result<K, String> {
        match self {
            Self::Read(object) => Ok(object),
            Self::Unreadable { error, .. } => Err(error),
        }
    }
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let error = match serde_json::from_str(raw.get()) {
            Ok(object) => return Ok(Self::Read(object)),
            Err(error) => describe(&error),
        };
        let flat = serde_json::from_str::<Envelope>(raw.get()).map_err(serde::de::Error::custom)?.metadata;
        let metadata = ObjectMeta {
            name: flat.name,
            namespace: flat.namespace,
            uid: flat.uid,
            resource_version: flat.resource_version,
            generation: flat.generation,
            deletion_timestamp: flat.deletion_timestamp,
            deletion_grace_period_seconds: flat.deletion_grace_period_seconds,
            finalizers: flat.finalizers,
            ..ObjectMeta::default()
        };
        Ok(Self::Unreadable { metadata: Box::new(metadata), error })
    }
}

/// The error without its line and column. It is written to the object's status, and that write moves the position, so
/// a message with the position would cause one status update after another.
fn describe(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    match error.to_string().trim_end_matches(&position) {
        "recursion limit exceeded" => "it is nested more than 120 levels deep".to_owned(),
        cause => cause.to_owned(),
    }
}

impl<K: Resource> Resource for Lenient<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &K::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        match self {
            Self::Read(object) => object.meta(),
            Self::Unreadable { metadata, .. } => metadata,
        }
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        match self {
            Self::Read(object) => object.meta_mut(),
            Self::Unreadable { metadata, .. } => metadata,
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::{
        ResourceExt,
        core::{ObjectList, WatchEvent},
    };

    use super::*;
    use crate::resources::SandboxTemplate;

    fn template(name: &str, depth: usize) -> String {
        let nested = format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
        format!(
            r#"{{"metadata": {{"name": "{name}", "managedFields": [{{"fieldsV1": {nested}}}]}},
                "spec": {{"image": "i", "podTemplate": {{"spec": {nested}}}}}}}"#
        )
    }

    #[test]
    fn an_object_of_any_depth_spoils_neither_its_list_nor_its_watch() {
        let outcome = |item: Lenient<SandboxTemplate>| (item.name_any(), item.into_result().err());
        let too_deep = ("deep".to_owned(), Some("it is nested more than 120 levels deep".to_owned()));

        let list = format!(r#"{{"metadata": {{}}, "items": [{}, {}]}}"#, template("deep", 10_000), template("fine", 9));
        let list: ObjectList<_> = serde_json::from_str(&list).unwrap();
        assert_eq!(list.into_iter().map(outcome).collect::<Vec<_>>(), [too_deep.clone(), ("fine".into(), None)]);

        let event = format!(r#"{{"type": "ADDED", "object": {}}}"#, template("deep", 200));
        let Ok(WatchEvent::Added(item)) = serde_json::from_str(&event) else { panic!("the event was not read") };
        assert_eq!(outcome(item), too_deep);
    }
}
