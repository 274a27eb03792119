//! Checks, from inside the pod, whether its NetworkPolicy is in force.
//!
//! A target has two addresses: the control, which the policy allows, and the canary, which it must block.

use std::{net::UdpSocket, time::Duration};

use futures::future::join_all;
use thimble_proto::{
    internal::{ProbeRequest, probe_request::Target, probe_response::Finding},
    pod::WHOAMI_PATH,
    transport::connect_with_fast_retries,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

const CONTROL_TIMEOUT: Duration = Duration::from_secs(3);
const CANARY_ATTEMPTS: u32 = 3;

pub async fn probe(request: &ProbeRequest, pod_uid: &str) -> Finding {
    if has_uncovered_family(&request.pod_addresses) {
        return Finding::UncoveredFamily;
    }
    let findings = join_all(request.targets.iter().map(|target| probe_one(target, pod_uid))).await;
    let worst_first = [Finding::CanaryReached, Finding::NoControl, Finding::Isolated];
    worst_first.into_iter().find(|finding| findings.contains(finding)).unwrap_or(Finding::NoControl)
}

/// Some network plugins give a pod a way out in the address family that the cluster lacks, and no policy covers it.
/// Connecting a UDP socket sends nothing, and succeeds if there is a route.
fn has_uncovered_family(pod_addresses: &[String]) -> bool {
    let lacks = |is_ipv6| !pod_addresses.is_empty() && pod_addresses.iter().all(|own| own.contains(':') != is_ipv6);
    let has_route = |local, remote| UdpSocket::bind(local).and_then(|socket| socket.connect(remote)).is_ok();
    let uncovered_ipv4 = lacks(false) && has_route("0.0.0.0:0", "192.0.2.1:9");
    let uncovered_ipv6 = lacks(true) && has_route("[::]:0", "[2001:db8::1]:9");
    uncovered_ipv4 || uncovered_ipv6
}

/// A canary that does not answer proves isolation only if the control, which is on the same pod, answers both before
/// and after. Otherwise the network may just be down.
async fn probe_one(target: &Target, pod_uid: &str) -> Finding {
    let Some(round_trip) = await_control(&target.control, pod_uid).await else { return Finding::NoControl };
    let attempts = (0..CANARY_ATTEMPTS).map(|attempt| async move {
        sleep(Duration::from_millis(5) * attempt).await;
        let wait = Duration::from_millis(30) + round_trip * 4;
        matches!(timeout(wait, TcpStream::connect(&target.canary)).await, Ok(Ok(_)))
    });
    if join_all(attempts).await.contains(&true) {
        return Finding::CanaryReached;
    }
    await_control(&target.control, pod_uid).await.map_or(Finding::NoControl, |_| Finding::Isolated)
}

/// The time of a round trip, once the proxy answers and knows this pod.
async fn await_control(address: &str, pod_uid: &str) -> Option<Duration> {
    let address = address.parse().ok()?;
    let attempts = async {
        loop {
            if let Ok((tcp, round_trip)) = connect_with_fast_retries(address).await
                && ask_proxy(tcp, WHOAMI_PATH).await.is_ok_and(|answer| answer.ends_with(pod_uid))
            {
                return round_trip;
            }
            sleep(Duration::from_millis(15)).await;
        }
    };
    timeout(CONTROL_TIMEOUT, attempts).await.ok()
}

/// Returns the whole reply, from its status line on.
pub async fn ask_proxy(mut tcp: TcpStream, path: &str) -> std::io::Result<String> {
    tcp.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    tcp.take(4096).read_to_string(&mut answer).await?;
    Ok(answer)
}

/// Prints whether a TCP connection to `address` succeeds, for `thimble doctor`.
pub fn reach(address: &str) -> std::io::Result<()> {
    let address = address.parse().map_err(std::io::Error::other)?;
    let connected = std::net::TcpStream::connect_timeout(&address, Duration::from_secs(1));
    println!("{}", if connected.is_ok() { "reached" } else { "blocked" });
    Ok(())
}
