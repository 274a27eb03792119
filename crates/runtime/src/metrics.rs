//! Every Prometheus metric. No label holds a thread, and tenants are named only up to a cap.

use std::{collections::HashSet, sync::LazyLock};

use parking_lot::Mutex;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    core::Collector,
};

const MAX_TENANT_LABELS: usize = 100;
const BUCKETS_IN_SECONDS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 15., 60., 300., 1800.];

/// Each line, `STATIC: Type = options(name, help) [labels];`, declares a metric that is registered at its first use.
macro_rules! metrics {
    ($($static:ident: $kind:ty = $options:ident($name:literal, $help:literal) $([$($label:literal),+])?;)+) => {$(
        pub static $static: LazyLock<$kind> = LazyLock::new(|| {
            register(metrics!(@new $kind, $options(concat!("thimble_", $name), $help) $(, [$($label),+])?))
        });
    )+};
    (@new $kind:ty, $options:expr) => { <$kind>::with_opts($options) };
    (@new $kind:ty, $options:expr, $labels:expr) => { <$kind>::new($options, &$labels) };
}

metrics! {
    API_WRITES: IntCounter = plain("api_writes_total", "Writes to the API server, the lease apart.");
    WATCH_ERRORS: IntCounterVec = plain("watch_errors_total", "Watches of the API server that failed.") ["kind"];
    CERTIFICATE_EXPIRY: Gauge = plain("certificate_expiry_timestamp_seconds", "When the first of the operator's certificates expires.");

    LEADER: IntGauge = plain("operator_leader", "1 on the operator that leads.");
    SESSIONS: IntGaugeVec = plain("sessions", "Sessions by phase.") ["phase"];
    WARM_PODS: IntGauge = plain("warm_pods", "Pods that are ready to be claimed.");
    CLAIMS: IntCounterVec = plain("claims_total", "Pods given to sessions, by whether they were ready.") ["start"];
    TIME_TO_READY: Histogram = timed("session_ready_seconds", "From a session's need of a pod until it is Ready.");
    QUOTA_USE: GaugeVec = plain("quota_used_ratio", "The fullest share of a tenant's quotas.") ["tenant"];
    RECONCILES: IntCounterVec = plain("reconciles_total", "Reconciles by outcome.") ["kind", "outcome"];
    UNISOLATED_PODS: IntGauge = plain("unisolated_pods", "Pods that reached an address their NetworkPolicy forbids.");
    SAVES: IntCounterVec = plain("saves_total", "Attempts to save a session's files.") ["cause", "outcome"];
    APPROVALS_WAITING: IntGauge = plain("approvals_waiting", "Approvals that await a decision.");

    DECISIONS: IntCounterVec = plain("decisions_total", "Policy decisions.") ["tenant", "kind", "verdict"];
    REFUSALS: IntCounterVec = plain("refusals_total", "Calls refused by authentication or a brake.") ["reason"];
    COMMANDS: IntCounterVec = plain("commands_total", "Finished commands by outcome.") ["outcome"];
    COMMAND_DURATION: Histogram = timed("command_duration_seconds", "How long commands ran.");
    COMMAND_OVERHEAD: Histogram = timed("command_overhead_seconds", "How much longer an Exec took than its command ran.");
    OPENS: HistogramVec = timed("open_seconds", "How long OpenSession took.") ["outcome"];
    CHECKPOINT_DURATION: Histogram = timed("checkpoint_seconds", "How long the checkpoints after calls took.");
    ANOMALIES: IntCounterVec = plain("command_anomalies_total", "Commands far above the usual for their rule.") ["measure"];
    IDENTITY_LOOKUPS: IntCounterVec = plain("identity_lookups_total", "Calls made to check credentials.") ["to"];
    AUDIT_LAG: Gauge = plain("audit_lag_seconds", "The age of the oldest record that is not yet in the store.");
    AUDIT_SPOOL: IntGauge = plain("audit_spool_bytes", "The size of the records that are not yet in the store.");
    AUDIT_DROPPED: IntCounterVec = plain("audit_dropped_total", "Records that did not reach a destination.") ["destination"];

    CONNECTIONS: IntCounterVec = plain("egress_connections_total", "Connections and requests through the proxy.") ["verdict"];
    EGRESS_BYTES: IntCounterVec = plain("egress_bytes_total", "Bytes through the proxy.") ["direction"];
    LOOKUPS: IntCounterVec = plain("egress_lookups_total", "Name lookups of sandboxes.") ["verdict"];
}

fn plain(name: &str, help: &str) -> Opts {
    Opts::new(name, help)
}

fn timed(name: &str, help: &str) -> HistogramOpts {
    HistogramOpts::new(name, help).buckets(BUCKETS_IN_SECONDS.to_vec())
}

#[expect(clippy::expect_used, reason = "the names above are constants")]
fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("a valid metric");
    prometheus::register(Box::new(metric.clone())).expect("a metric with a name of its own");
    metric
}

/// Makes counters appear at zero, without which `rate` misses their first event.
pub fn start_at_zero(counter: &IntCounterVec, values: &[&str]) {
    for value in values {
        counter.with_label_values(&[value]);
    }
}

/// The label value for a tenant: its id for the first tenants that are seen, and `_other` for the rest.
pub fn tenant_label(id: &str) -> &str {
    static NAMED: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
    let mut named = NAMED.lock();
    if named.contains(id) {
        return id;
    }
    if named.len() >= MAX_TENANT_LABELS {
        return "_other";
    }
    named.insert(id.to_owned());
    id
}
