//! One span for each call, which continues the caller's `traceparent`.

use http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    propagation::{Extractor, TextMapPropagator},
    trace::{Span as _, SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};

#[derive(Clone)]
pub struct Traces(Option<SdkTracer>);

pub struct Span {
    parent: Context,
    own: Option<opentelemetry_sdk::trace::Span>,
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(http::HeaderName::as_str).collect()
    }
}

impl Traces {
    pub fn new(endpoint: Option<&str>) -> anyhow::Result<Self> {
        let Some(endpoint) = endpoint else { return Ok(Self(None)) };
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build()?;
        let resource = Resource::builder().with_service_name("thimble-gateway").build();
        let provider = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
        Ok(Self(Some(provider.tracer("thimble"))))
    }

    pub fn start(&self, path: &str, headers: &HeaderMap) -> Span {
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(headers));
        let own = self.0.as_ref().map(|tracer| {
            let name = thimble_model::text::clip(path.trim_start_matches('/'), 100);
            tracer.span_builder(name).with_kind(SpanKind::Server).start_with_context(tracer, &parent)
        });
        Span { parent, own }
    }
}

impl Span {
    /// Empty if the call is part of no trace.
    pub fn trace_id(&self) -> String {
        let parent = self.parent.span();
        let context = self.own.as_ref().map_or(parent.span_context(), |own| own.span_context());
        if context.is_valid() { context.trace_id().to_string() } else { String::new() }
    }

    /// A refusal has its status in the headers. The span of a stream ends when the stream begins.
    pub fn end(self, response: &HeaderMap) {
        let Some(mut span) = self.own else { return };
        let code = response.get("grpc-status").map_or(tonic::Code::Ok, |code| tonic::Code::from_bytes(code.as_bytes()));
        span.set_attribute(KeyValue::new("rpc.grpc.status_code", code as i64));
        if code != tonic::Code::Ok {
            span.set_status(Status::error(format!("{code:?}")));
        }
        span.end();
    }
}
