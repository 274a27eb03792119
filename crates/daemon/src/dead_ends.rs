//! Fails at once a TCP connection that the pod's network policy would drop, and that would wait minutes for its timeout.
//!
//! This is a courtesy and no boundary: a command can get around it, and whatever is in doubt goes on to the network.
//! The egress proxy decides, as it knows the rules of this moment, and records what it refuses.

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
    sys::{Connect, Connects},
};

const PATIENCE: Duration = Duration::from_secs(1);
const MAX_QUESTIONS: usize = 64;
/// An address that was let through is not asked about again for this long.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 1024;

struct Lookout {
    connects: Connects,
    proxy: IpAddr,
    questions: Arc<Semaphore>,
    passed: Mutex<HashMap<SocketAddr, Instant>>,
}

/// Call it on the thread that starts commands. Where the kernel cannot hold a call, connections just time out.
pub fn watch(proxy: IpAddr) -> io::Result<()> {
    // Started first, so that no call is ever held with nobody to release it.
    let ((sender, lookouts), runtime) = (mpsc::channel::<Arc<Lookout>>(), Handle::current());
    thread::Builder::new().name("connections".into()).spawn(move || {
        let Ok(lookout) = lookouts.recv() else { return };
        loop {
            lookout.connects.next().inspect(|&call| lookout.judge(call, &runtime));
        }
    })?;
    if let Ok(connects) = Connects::hold() {
        let questions = Arc::new(Semaphore::new(MAX_QUESTIONS));
        let _ = sender.send(Arc::new(Lookout { connects, proxy, questions, passed: Mutex::default() }));
    }
    Ok(())
}

impl Lookout {
    fn judge(self: &Arc<Self>, call: Connect, runtime: &Handle) {
        // The daemon's own probe has to meet the network policy itself.
        let doubted = (call.thread != std::process::id()).then(|| destination(call)).flatten();
        let doubted = doubted.filter(|&to| !self.is_known_open(to) && is_tcp(call) && !is_own(to.ip()));
        let Some((to, place)) = doubted.and_then(|to| Some((to, self.questions.clone().try_acquire_owned().ok()?)))
        else {
            return self.connects.release(call, true);
        };
        let lookout = self.clone();
        runtime.spawn(async move {
            let is_refused = timeout(PATIENCE, lookout.is_refused(to)).await.is_ok_and(|is| is.unwrap_or(false));
            if !is_refused {
                lookout.remember(to);
            }
            lookout.connects.release(call, !is_refused);
            drop(place);
        });
    }

    fn is_known_open(&self, to: SocketAddr) -> bool {
        to.ip().is_loopback()
            || to.ip() == self.proxy && PROXY_SERVICE_PORTS.contains(&to.port())
            || self.passed.lock().get(&to).is_some_and(|since| since.elapsed() < REMEMBERED_FOR)
    }

    fn remember(&self, to: SocketAddr) {
        let mut passed = self.passed.lock();
        if passed.len() >= MAX_REMEMBERED {
            passed.clear();
        }
        passed.insert(to, Instant::now());
    }

    async fn is_refused(&self, to: SocketAddr) -> io::Result<bool> {
        let tcp = TcpStream::connect((self.proxy, PROXY_PORT)).await?;
        Ok(ask_proxy(tcp, &format!("{DIRECT_PATH}{to}")).await?.split(' ').nth(1) == Some("403"))
    }
}

fn destination(call: Connect) -> Option<SocketAddr> {
    let mut address = [0; 24];
    let length = File::open(format!("/proc/{}/mem", call.thread)).ok()?.read_at(&mut address, call.address_at).ok()?;
    parse_address(&address[..length])
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[family_low, family_high, port_high, port_low], rest) = bytes.split_first_chunk()?;
    let address = match i32::from(u16::from_ne_bytes([family_low, family_high])) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes([port_high, port_low])))
}

/// Programs connect UDP sockets just to learn their own address.
fn is_tcp(call: Connect) -> bool {
    let (socket, mut protocol) = (format!("/proc/{}/fd/{}", call.thread, call.socket), [0; 32]);
    rustix::fs::getxattr(socket, "system.sockprotoname", &mut protocol).is_ok() && protocol.starts_with(b"TCP")
}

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
        assert_eq!((parsed(libc::AF_UNIX, &[1; 20]), parsed(libc::AF_INET6, &[1; 19])), (None, None));
    }
}
