//! Starts the core and a daemon, as the chart and the operator would, for one session.

use std::{process::Stdio, time::Duration};

use clap::Parser;
use k8s_openapi::ByteString;
use serde_json::json;
use tempfile::TempDir;
use thimble_core::{Caller, Config, Connection, Services};
use thimble_model::{
    entitlements::Size,
    install::{CONTAINER, annotation, key, secret},
    names::sha256,
    resources::Quantity,
    testing::from_yaml,
};
use thimble_proto::{
    internal::{Empty, daemon_service_client::DaemonServiceClient},
    pod::UID_VARIABLE,
    transport::Part,
};
use thimble_runtime::{
    cluster::{
        self, Cache, Kubernetes,
        sandbox::{Claim, Inspection},
    },
    link::{Dialer, Pin},
    pki::Authority,
};
use tokio::{
    process::{Child, Command},
    task::JoinSet,
};

use crate::api_server::ApiServer;

pub const NAMESPACE: &str = "thimble";
pub const THREAD: &str = "chat";
const DAEMON_ADDRESS: &str = "192.0.2.2";
const LIFETIME: Duration = Duration::from_hours(1);

/// The daemon refuses calls from its own address and from 127.0.0.1, so loopback gets two more addresses.
const NETWORK: &str = "ip link set lo up && ip address add 192.0.2.1 dev lo && ip address add 192.0.2.2 dev lo && \
                       ip route replace local 192.0.2.2 dev lo table local src 192.0.2.1 && exec \"$@\"";

pub struct Gateway {
    pub services: Services,
    _watches: JoinSet<()>,
    _daemon: Child,
    _directory: TempDir,
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    config: Config,
}

/// Runs the calling test again in user and network namespaces of its own, and there gives it a gateway.
pub fn with_gateway(policy: &str, test: impl AsyncFnOnce(&Gateway)) {
    const IS_INSIDE: &str = "THIMBLE_TEST_IS_IN_NAMESPACES";
    if std::env::var_os(IS_INSIDE).is_some() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        return runtime.block_on(async { test(&Gateway::start(policy).await).await });
    }
    let output = std::process::Command::new("unshare")
        .args(["--map-root-user", "--net", "sh", "-c", NETWORK, "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(IS_INSIDE, "1")
        .env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

impl Gateway {
    /// Each of the tenant's roles has an API key, which is the role's name.
    pub async fn caller(&self, key: &str) -> Caller {
        let buffers = self.services.buffers.open_call(Connection::default());
        self.services.authenticator.authenticate(Some(key.into()), String::new(), buffers).await.unwrap()
    }

    async fn start(policy: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let api = ApiServer::default();
        let ca = add_install(&api);
        let daemon = Command::new("unshare")
            .args(["--mount", "--pid", "--kill-child", "sh", "-c", include_str!("daemon.sh"), "daemon.sh"])
            .args([env!("CARGO_BIN_EXE_thimbled"), &ca, directory.path().to_str().unwrap()])
            .env(UID_VARIABLE, "pod")
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();

        let kubernetes = Kubernetes::new(api.client());
        let mut watches = JoinSet::new();
        let identity = Cache::named(&kubernetes, NAMESPACE, secret::GATEWAY);
        let dialer = Dialer(cluster::watch(identity, &mut watches).await);
        add_session(&api, policy, &inspect(&dialer).await);

        let data = directory.path().to_str().unwrap();
        let flags =
            Flags::parse_from(["", "--namespace", NAMESPACE, "--sandbox-namespaces", NAMESPACE, "--data-dir", data]);
        let core = thimble_core::start(&flags.config, &kubernetes, &dialer, &mut watches).await.unwrap();
        Self { services: core.services, _watches: watches, _daemon: daemon, _directory: directory }
    }
}

/// Returns the certificate of the authority that vouches for the gateway.
fn add_install(api: &ApiServer) -> String {
    let ca = Authority::create("test", None, LIFETIME).unwrap();
    let own = Authority::load(&ca).unwrap().issue(&[Part::Gateway.name().into()], LIFETIME).unwrap();
    let bytes = |text: &str| ByteString(text.into());
    let identity = json!({
        key::CA: bytes(&ca.certificate),
        key::CERTIFICATE: bytes(&own.certificate),
        key::PRIVATE: bytes(&own.key),
    });
    api.add("secrets", &json!({"metadata": {"name": secret::GATEWAY}, "data": identity}));
    let keys = json!({key::TOKENS: bytes(&"t".repeat(32)), key::AUDIT: bytes(&"a".repeat(32))});
    api.add("secrets", &json!({"metadata": {"name": secret::KEYS}, "data": keys}));
    api.add("services", &json!({"metadata": {"name": cluster::EGRESS_SERVICE}, "spec": {"clusterIP": "192.0.2.3"}}));
    ca.certificate
}

/// Waits for the daemon to listen, and notes its certificate.
async fn inspect(dialer: &Dialer) -> Inspection {
    let address = DAEMON_ADDRESS.parse().unwrap();
    let pin = Pin::default();
    let mut daemon = DaemonServiceClient::new(dialer.daemon(address, pin.clone()));
    let answers = async {
        while daemon.hello(Empty {}).await.is_err() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_mins(1), answers).await.expect("the daemon does not answer");
    Inspection { address, restarts: 0, certificate: pin.get().unwrap().clone(), valid: true, interrupted: false }
}

fn add_session(api: &ApiServer, policy: &str, inspection: &Inspection) {
    let add = |plural, name, spec| api.add(plural, &json!({"metadata": {"name": name}, "spec": spec}));
    let entry = |role: &str| json!({"role": role, "apiKey": {"name": role, "sha256": sha256(role.as_bytes())}});
    add("sandboxtenants", "acme", json!({"access": (["agent", "approver", "auditor"].map(entry))}));
    add("commandpolicies", "test", from_yaml(policy));
    add("sandboxtemplates", "default", json!({"image": "none", "policy": "test"}));
    add("sandboxsessions", "session", json!({"tenant": "acme", "thread": THREAD}));

    let ample = Quantity::mebibytes(1024);
    let claim = Claim {
        session: "session".into(),
        session_uid: "session".into(),
        tenant: "acme".into(),
        incarnation: "first".into(),
        size: Size { cpu: Quantity::millis(1000), memory: ample, disk: ample, processes: 1024 },
        ..Claim::default()
    };
    let annotations = json!({
        annotation::CLAIM: json!(claim).to_string(),
        annotation::INSPECTION: json!(inspection).to_string(),
    });
    let status = json!({"podIP": DAEMON_ADDRESS, "containerStatuses": [{"name": CONTAINER, "state": {"running": {}}}]});
    api.add("pods", &json!({"metadata": {"name": "pod", "annotations": annotations}, "status": status}));
}
