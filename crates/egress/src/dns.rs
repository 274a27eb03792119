//! The sandboxes' only name server. No query is ever passed on: an allowed name is looked up anew, by name alone.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use hickory_proto::{
    op::{Message, MessageType, OpCode, ResponseCode},
    rr::{RData, Record, RecordType},
};
use thimble_model::install::proxy::DNS_PORT;
use thimble_runtime::metrics;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::{
    Egress,
    checks::{self, LookupVerdict},
    sandbox::{LOOKUP_PORT, Sandbox},
};

const TTL_SECONDS: u32 = 1;
/// This many records always fit in a UDP reply.
const MAX_ANSWERS: usize = 8;
const MAX_UDP_QUERY: usize = 1500;
const TCP_QUERY_TIMEOUT: Duration = Duration::from_secs(10);

/// Listens on IPv6 and IPv4 together, or on IPv4 alone where there is no IPv6.
pub async fn bind() -> anyhow::Result<UdpSocket> {
    let addresses =
        [SocketAddr::from((Ipv6Addr::UNSPECIFIED, DNS_PORT)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, DNS_PORT))];
    UdpSocket::bind(&addresses[..]).await.context("cannot listen for DNS")
}

pub async fn serve_udp(egress: Arc<Egress>, socket: UdpSocket) {
    let socket = Arc::new(socket);
    let mut buffer = [0; MAX_UDP_QUERY];
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut buffer).await else { continue };
        let address = peer.ip().to_canonical();
        let Ok(query) = Message::from_vec(&buffer[..length]) else { continue };
        let Some(slot) = egress.usage.reserve_socket(address) else { continue };
        let egress = egress.clone();
        let socket = socket.clone();
        tokio::spawn(async move {
            if let Some(reply) = answer(&egress, address, query).await {
                let _ = socket.send_to(&reply, peer).await;
            }
            drop(slot);
        });
    }
}

pub async fn serve_tcp(egress: Arc<Egress>, mut tcp: TcpStream, peer: IpAddr) {
    loop {
        let answered = timeout(TCP_QUERY_TIMEOUT, answer_tcp_query(&egress, &mut tcp, peer)).await;
        if !matches!(answered, Ok(Some(()))) {
            return;
        }
    }
}

/// Over TCP, each message follows its length in two bytes. Returns `None` if the connection should be closed.
async fn answer_tcp_query(egress: &Arc<Egress>, tcp: &mut TcpStream, peer: IpAddr) -> Option<()> {
    let query_length = tcp.read_u16().await.ok()?;
    let mut query = vec![0; query_length.into()];
    tcp.read_exact(&mut query).await.ok()?;
    let query = Message::from_vec(&query).ok()?;
    let reply = answer(egress, peer, query).await?;
    let reply_length = u16::try_from(reply.len()).ok()?;
    let framed = [&reply_length.to_be_bytes()[..], &reply].concat();
    tcp.write_all(&framed).await.ok()
}

/// The encoded reply. Anything but an ordinary query with one question gets none.
async fn answer(egress: &Arc<Egress>, peer: IpAddr, query: Message) -> Option<Vec<u8>> {
    let [question] = &query.queries[..] else { return None };
    if query.metadata.message_type != MessageType::Query || query.metadata.op_code != OpCode::Query {
        return None;
    }
    let addresses = match egress.sandbox_at(peer).await {
        Some(sandbox) => look_up(&sandbox, &question.name.to_ascii()).await,
        None => None,
    };
    let mut reply = Message::response(query.metadata.id, OpCode::Query);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    // A refusal is NXDOMAIN, the one answer after which no resolver tries again.
    reply.metadata.response_code = if addresses.is_some() { ResponseCode::NoError } else { ResponseCode::NXDomain };
    reply.answers = addresses
        .unwrap_or_default()
        .into_iter()
        .filter_map(|address| record_data(address, question.query_type))
        .take(MAX_ANSWERS)
        .map(|data| Record::from_rdata(question.name.clone(), TTL_SECONDS, data))
        .collect();
    reply.queries = query.queries;
    reply.to_vec().ok()
}

/// The address as a record, if it is of the family that was asked for.
fn record_data(address: IpAddr, query_type: RecordType) -> Option<RData> {
    match (address, query_type) {
        (IpAddr::V4(address), RecordType::A) => Some(RData::A(address.into())),
        (IpAddr::V6(address), RecordType::AAAA) => Some(RData::AAAA(address.into())),
        _ => None,
    }
}

/// Returns `None` if the name is refused or does not resolve.
async fn look_up(sandbox: &Sandbox, name: &str) -> Option<Vec<IpAddr>> {
    let verdict = checks::check_lookup(name, &sandbox.grants());
    let addresses = match verdict {
        LookupVerdict::Resolve(host) => sandbox.egress.upstream.resolve(&host).await.ok()?,
        LookupVerdict::ProxyAddress => vec![sandbox.egress.cluster.egress_address],
        LookupVerdict::ReverseLookup => return None,
        LookupVerdict::Deny => {
            let host = name.trim_end_matches('.').to_ascii_lowercase();
            sandbox.refuse(&host, LOOKUP_PORT, checks::NO_RULE);
            return None;
        }
    };
    metrics::LOOKUPS.with_label_values(&["allow"]).inc();
    Some(addresses)
}
