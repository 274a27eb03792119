//! Calls to the API server whose answers go into the cache.

use std::{sync::Arc, time::Instant};

use kube::{
    Resource,
    api::{DeleteParams, GetParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde::Serialize;
use serde_json::Value;
use thimble_model::lenient::Lenient;

use super::{Cache, Cached, Key, Origin};
use crate::cluster::ApiError;

impl<T: Cached> Cache<T> {
    pub async fn create(&self, namespace: &str, object: &impl Serialize) -> Result<Arc<T>, ApiError> {
        let body = serde_json::to_vec(object).map_err(|error| ApiError::Unreadable(error.to_string()))?;
        let request = Self::requests(namespace).create(&PostParams::default(), body)?;
        self.send(request).await
    }

    /// A merge patch. A `metadata.uid` or `metadata.resourceVersion` in it is a precondition.
    pub async fn patch(&self, key: &Key, patch: &Value) -> Result<Arc<T>, ApiError> {
        let request = Self::requests(&key.0).patch(&key.1, &PatchParams::default(), &Patch::Merge(patch))?;
        self.send_to(key, request).await
    }

    pub async fn patch_status(&self, key: &Key, patch: &Value) -> Result<Arc<T>, ApiError> {
        let params = PatchParams::default();
        let request = Self::requests(&key.0).patch_subresource("status", &key.1, &params, &Patch::Merge(patch))?;
        self.send_to(key, request).await
    }

    /// Patches the object if it still has this version. Otherwise `None`, and the cache then has what is there now.
    pub async fn patch_unchanged(
        &self,
        key: &Key,
        version: &str,
        mut patch: Value,
    ) -> Result<Option<Arc<T>>, ApiError> {
        patch["metadata"]["resourceVersion"] = version.into();
        let is_status = patch.get("status").is_some();
        let outcome = if is_status { self.patch_status(key, &patch).await } else { self.patch(key, &patch).await };
        match outcome {
            Err(error) if error.is_conflict() || error.is_not_found() => self.refresh(key).await.map(|_| None),
            outcome => outcome.map(Some),
        }
    }

    /// Server-side apply.
    pub async fn apply(&self, key: &Key, object: &Value) -> Result<Arc<T>, ApiError> {
        let params = PatchParams::apply("thimble").force();
        let request = Self::requests(&key.0).patch(&key.1, &params, &Patch::Apply(object))?;
        self.send(request).await
    }

    /// Reads the object afresh, as after a conflict.
    pub async fn refresh(&self, key: &Key) -> Result<Option<Arc<T>>, ApiError> {
        let request = Self::requests(&key.0).get(&key.1, &GetParams::default())?;
        match self.send_to(key, request).await {
            Err(error) if error.is_not_found() => Ok(None),
            _ if self.is_held(key) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Like [`Self::refresh`], for callers that only need the cache to be current. An unreadable object is no error.
    pub async fn catch_up(&self, key: &Key) -> Result<(), ApiError> {
        match self.refresh(key).await {
            Ok(_) | Err(ApiError::Unreadable(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Deletes the object that has this UID. One that is already gone is no error.
    pub async fn delete(&self, key: &Key, uid: &str, grace_seconds: Option<u32>) -> Result<(), ApiError> {
        let preconditions = Some(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
        let params = DeleteParams { preconditions, grace_period_seconds: grace_seconds, ..DeleteParams::background() };
        self.delete_with(key, uid, params).await
    }

    /// Deletes the object with a grace period of one second, if it still has this version.
    pub async fn delete_unchanged(&self, key: &Key, uid: &str, version: &str) -> Result<(), ApiError> {
        let preconditions =
            Some(Preconditions { uid: Some(uid.to_owned()), resource_version: Some(version.to_owned()) });
        let params = DeleteParams { preconditions, grace_period_seconds: Some(1), ..DeleteParams::background() };
        self.delete_with(key, uid, params).await
    }

    async fn delete_with(&self, key: &Key, uid: &str, params: DeleteParams) -> Result<(), ApiError> {
        let request = Self::requests(&key.0).delete(&key.1, &params)?;
        match self.kubernetes.send::<Lenient<T::Source>>(request).await {
            Ok(reply) if is_terminating(reply.meta()) => {
                let _ = self.store(reply, Origin::Reply);
            }
            Err(error) if error.is_conflict() => self.catch_up(key).await?,
            Err(error) if !error.is_not_found() => return Err(error),
            // It is gone now, or was already.
            _ => {
                self.update(key, |state| state.mark_deleted(key, uid));
            }
        }
        Ok(())
    }

    fn requests(namespace: &str) -> Request {
        let namespace = if namespace.is_empty() { None } else { Some(namespace) };
        Request::new(T::Source::url_path(&(), namespace))
    }

    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Arc<T>, ApiError> {
        let reply = self.kubernetes.send(request).await?;
        self.store(reply, Origin::Reply).map_err(ApiError::Unreadable)
    }

    /// Sends a request about an existing object, and drops that object from the cache if it is not found.
    async fn send_to(&self, key: &Key, request: http::Request<Vec<u8>>) -> Result<Arc<T>, ApiError> {
        let began = Instant::now();
        let outcome = self.send(request).await;
        if outcome.as_ref().is_err_and(ApiError::is_not_found) {
            self.update(key, |state| state.remove_missing(key, began));
        }
        outcome
    }
}

/// Whether a deleted object still waits for its grace period or a finalizer.
fn is_terminating(metadata: &ObjectMeta) -> bool {
    metadata.deletion_grace_period_seconds > Some(0) || metadata.finalizers.is_some()
}
