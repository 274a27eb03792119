//! What the operator, which builds a sandbox pod, and the daemon, which runs in it, agree on.

pub const DAEMON_PORT: u16 = 7411;
/// Where the first container has the pod's scratch volume and, if there is one, its volume claim.
pub const DATA_DIR: &str = "/data";
pub const VOLUME_DIR: &str = "/volume";
/// Holds the daemon's binary.
pub const BIN_DIR: &str = "/.thimble/bin";
/// Holds [`INTERNAL_CA`] and [`EGRESS_CA`].
pub const TRUST_DIR: &str = "/.thimble/trust";
pub const INTERNAL_CA: &str = "internal-ca.crt";
pub const EGRESS_CA: &str = "egress-ca.crt";
/// The daemon's own files, which outlive a restart of the container.
pub const STATE_DIR: &str = "/.thimble/state";
/// The daemon's files that are saved and restored with the session's, such as the request ids that have been used.
pub const KEPT_DIR: &str = "/.thimble/state/kept";
pub const UID_VARIABLE: &str = "THIMBLE_POD_UID";
pub const CONTEXT_HEADER: &str = "thimble-context-bin";
/// What the probe asks a proxy for. The answer's body is the UID of the pod that the proxy sees calling.
pub const WHOAMI_PATH: &str = "/.thimble/whoami";
/// With `ADDRESS:PORT` appended, asks a proxy whether the sandbox may connect there directly. 403 means no.
pub const DIRECT_PATH: &str = "/.thimble/direct?";
pub const PROXY_PORT: u16 = 3128;
/// The TCP ports of the proxies' Service.
pub const PROXY_SERVICE_PORTS: [u16; 4] = [53, 80, 443, PROXY_PORT];
