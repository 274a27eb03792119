//! Fails a TCP connection at once if the pod's network policy would drop it. It would otherwise hang for minutes.
//!
//! This is a convenience, not a security boundary: a command can get around it, and whatever is in doubt goes on to
//! the network. The egress proxy is asked about each address, as it knows the current rules and records its refusals.

use std::{
    collections::HashMap,
    fs::File,
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::unix::fs::FileExt,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use thimble_proto::pod::{DIRECT_PATH, PROXY_PORT, PROXY_SERVICE_PORTS};
use tokio::{net::TcpStream, runtime::Handle, sync::Semaphore, time::timeout};

use crate::{
    probe::ask_proxy,
    sys::{ConnectListener, PendingConnect},
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_QUERIES: usize = 64;
/// An address that was let through is not asked about again for this long.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 1024;

struct ConnectFilter {
    listener: ConnectListener,
    proxy: IpAddr,
    /// Bounds the queries to the proxy that are under way.
    query_slots: Arc<Semaphore>,
    /// When each address was last let through.
    allowed_at: Mutex<HashMap<SocketAddr, Instant>>,
}

/// Call it on the thread that starts commands. Where the kernel cannot hold a call, connections just time out.
pub fn start(proxy: IpAddr) -> io::Result<()> {
    // Started first, so that no call is ever held with nobody to release it.
    let (sender, receiver) = mpsc::channel::<Arc<ConnectFilter>>();
    let runtime = Handle::current();
    thread::Builder::new().name("connections".into()).spawn(move || {
        let Ok(filter) = receiver.recv() else { return };
        loop {
            if let Some(call) = filter.listener.next() {
                filter.judge(call, &runtime);
            }
        }
    })?;
    if let Ok(listener) = ConnectListener::install() {
        let query_slots = Arc::new(Semaphore::new(MAX_QUERIES));
        let _ = sender.send(Arc::new(ConnectFilter { listener, proxy, query_slots, allowed_at: Mutex::default() }));
    }
    Ok(())
}

impl ConnectFilter {
    fn judge(self: &Arc<Self>, call: PendingConnect, runtime: &Handle) {
        let Some(to) = self.destination_to_check(call) else { return self.listener.allow(call) };
        let Ok(permit) = self.query_slots.clone().try_acquire_owned() else { return self.listener.allow(call) };
        let filter = self.clone();
        runtime.spawn(async move {
            let answer = timeout(QUERY_TIMEOUT, filter.is_refused(to)).await;
            if matches!(answer, Ok(Ok(true))) {
                filter.listener.refuse(call);
            } else {
                filter.remember(to);
                filter.listener.allow(call);
            }
            drop(permit);
        });
    }

    /// Where the call connects to, if the proxy has to be asked about it.
    fn destination_to_check(&self, call: PendingConnect) -> Option<SocketAddr> {
        // The daemon's own probe tests the network policy, so it has to reach the network.
        if call.thread == std::process::id() {
            return None;
        }
        let to = destination(call)?;
        if self.is_known_open(to) || !is_tcp(call) || is_own(to.ip()) {
            return None;
        }
        Some(to)
    }

    fn is_known_open(&self, to: SocketAddr) -> bool {
        to.ip().is_loopback()
            || (to.ip() == self.proxy && PROXY_SERVICE_PORTS.contains(&to.port()))
            || self.allowed_at.lock().get(&to).is_some_and(|since| since.elapsed() < REMEMBERED_FOR)
    }

    fn remember(&self, to: SocketAddr) {
        let mut allowed_at = self.allowed_at.lock();
        if allowed_at.len() >= MAX_REMEMBERED {
            allowed_at.clear();
        }
        allowed_at.insert(to, Instant::now());
    }

    async fn is_refused(&self, to: SocketAddr) -> io::Result<bool> {
        let tcp = TcpStream::connect((self.proxy, PROXY_PORT)).await?;
        let response = ask_proxy(tcp, &format!("{DIRECT_PATH}{to}")).await?;
        let status_code = response.split(' ').nth(1);
        Ok(status_code == Some("403"))
    }
}

fn destination(call: PendingConnect) -> Option<SocketAddr> {
    let mut address = [0; 24];
    let memory = File::open(format!("/proc/{}/mem", call.thread)).ok()?;
    let length = memory.read_at(&mut address, call.address_at).ok()?;
    parse_address(&address[..length])
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (&family, rest) = bytes.split_first_chunk()?;
    let (&port, rest) = rest.split_first_chunk()?;
    let address = match i32::from(u16::from_ne_bytes(family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        // Four bytes of flow information come before the address.
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(port)))
}

/// Programs connect UDP sockets just to learn their own address.
fn is_tcp(call: PendingConnect) -> bool {
    let socket = format!("/proc/{}/fd/{}", call.thread, call.socket);
    let mut protocol = [0; 32];
    rustix::fs::getxattr(socket, "system.sockprotoname", &mut protocol).is_ok() && protocol.starts_with(b"TCP")
}

/// Whether the pod itself has this address: only then can a socket be bound to it.
fn is_own(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_of_both_families_and_no_other() {
        let parsed = |family: i32, rest: &[u8]| {
            let start = [u16::try_from(family).unwrap().to_ne_bytes(), 443u16.to_be_bytes()].concat();
            parse_address(&[&start, rest].concat()).map(|address| address.to_string())
        };
        let v6 = |text: &str| [&[0; 4][..], &text.parse::<std::net::Ipv6Addr>().unwrap().octets()].concat();
        assert_eq!(parsed(libc::AF_INET, &[203, 0, 113, 7, 0, 0]).unwrap(), "203.0.113.7:443");
        assert_eq!(parsed(libc::AF_INET6, &v6("2001:db8::1")).unwrap(), "[2001:db8::1]:443");
        assert_eq!(parsed(libc::AF_INET6, &v6("::ffff:203.0.113.7")).unwrap(), "203.0.113.7:443");
        assert_eq!(parsed(libc::AF_UNIX, &[1; 20]), None);
        assert_eq!(parsed(libc::AF_INET6, &[1; 19]), None);
    }
}
