//! An API server in memory. Its watches report nothing, since the core's caches see their own writes.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use http::{Method, Request, Response, request::Parts};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<Objects>>);

#[derive(Default)]
struct Objects {
    /// By plural and name. Namespaces are not told apart.
    stored: BTreeMap<(String, String), Value>,
    version: u64,
}

impl ApiServer {
    /// A cache sees only what was added before its watch began.
    pub fn add(&self, plural: &str, object: &Value) {
        self.0.lock().put(plural, object);
    }

    pub fn client(&self) -> Client {
        let server = self.clone();
        Client::new(tower::service_fn(move |request| server.clone().serve(request)), "default")
    }

    async fn serve(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        if head.uri.query().is_some_and(|query| query.contains("watch=true")) {
            return std::future::pending().await;
        }
        let body = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
        let answer = self.0.lock().answer(&head, &body);
        let code = *answer.as_ref().err().unwrap_or(&200);
        let object = answer.unwrap_or_else(|code| json!({"kind": "Status", "status": "Failure", "code": code}));
        Ok(Response::builder().status(code).body(object.to_string().into_bytes().into()).unwrap())
    }
}

impl Objects {
    /// The error is an HTTP status.
    fn answer(&mut self, request: &Parts, body: &Value) -> Result<Value, u16> {
        let after_version = request.uri.path().split('/').skip_while(|segment| !segment.starts_with("v1")).skip(1);
        let segments: Vec<_> = after_version.collect();
        let resource = if segments[0] == "namespaces" { &segments[2..] } else { &segments[..] };
        match (&request.method, resource) {
            (&Method::GET, [plural]) => Ok(self.list(plural, request.uri.query().unwrap_or_default())),
            (&Method::GET, [plural, name]) => self.get(plural, name),
            (&Method::POST, [plural]) if self.get(plural, name_of(body)).is_ok() => Err(409),
            (&Method::POST, [plural]) => Ok(self.put(plural, body)),
            (&Method::PATCH, [plural, name, ..]) => {
                let mut object = self.get(plural, name)?;
                let precondition = &body["metadata"]["resourceVersion"];
                if !precondition.is_null() && *precondition != object["metadata"]["resourceVersion"] {
                    return Err(409);
                }
                json_patch::merge(&mut object, body);
                Ok(self.put(plural, &object))
            }
            _ => Err(405),
        }
    }

    fn get(&self, plural: &str, name: &str) -> Result<Value, u16> {
        self.stored.get(&(plural.to_owned(), name.to_owned())).cloned().ok_or(404)
    }

    fn list(&self, plural: &str, query: &str) -> Value {
        let is_selected = |name: &str| !query.contains("fieldSelector") || query.contains(name);
        let listed = self.stored.iter().filter(|((kind, name), _)| kind == plural && is_selected(name));
        let items: Vec<_> = listed.map(|(_, object)| object).collect();
        json!({"metadata": {"resourceVersion": self.version.to_string()}, "items": items})
    }

    fn put(&mut self, plural: &str, object: &Value) -> Value {
        self.version += 1;
        let name = name_of(object).to_owned();
        let defaults = json!({"uid": name, "creationTimestamp": jiff::Timestamp::now()});
        let mut stored = json!({"metadata": defaults});
        if plural != "sandboxtenants" {
            stored["metadata"]["namespace"] = crate::gateway::NAMESPACE.into();
        }
        json_patch::merge(&mut stored, object);
        stored["metadata"]["resourceVersion"] = self.version.to_string().into();
        self.stored.insert((plural.to_owned(), name), stored.clone());
        stored
    }
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}
