//! The sandboxes' only name server. No query is ever passed on: an allowed name is looked up anew, by name and type.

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
    upstream::LookupFailure,
};

const TTL_SECONDS: u32 = 1;
const RESOLVED_TYPES: [RecordType; 4] = [RecordType::A, RecordType::AAAA, RecordType::SRV, RecordType::TXT];
/// This many always fit in a UDP reply, so that a resolver which cannot use TCP gets addresses too.
const MAX_ADDRESSES: usize = 8;
/// Without EDNS, which this server does not speak.
const MAX_UDP_REPLY: usize = 512;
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
            if let Some(reply) = answer(&egress, address, query).await.and_then(|reply| encode_for_udp(&reply)) {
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
    let reply = answer(egress, peer, query).await?.to_vec().ok()?;
    let reply_length = u16::try_from(reply.len()).ok()?;
    let framed = [&reply_length.to_be_bytes()[..], &reply].concat();
    tcp.write_all(&framed).await.ok()
}

/// Anything but an ordinary query with one question gets no reply.
async fn answer(egress: &Arc<Egress>, peer: IpAddr, query: Message) -> Option<Message> {
    let [question] = &query.queries[..] else { return None };
    if query.metadata.message_type != MessageType::Query || query.metadata.op_code != OpCode::Query {
        return None;
    }
    let found = match egress.sandbox_at(peer).await {
        Some(sandbox) => look_up(&sandbox, &question.name.to_ascii(), question.query_type).await,
        None => Err(LookupFailure::NoSuchName),
    };
    Some(reply_to(query, found))
}

fn reply_to(query: Message, found: Result<Vec<RData>, LookupFailure>) -> Message {
    let mut reply = Message::response(query.metadata.id, OpCode::Query);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = match found {
        Ok(_) => ResponseCode::NoError,
        Err(LookupFailure::NoSuchName) => ResponseCode::NXDomain,
        Err(LookupFailure::NoAnswer) => ResponseCode::ServFail,
    };
    if let Some(question) = query.queries.first() {
        let limit = if question.query_type.is_ip_addr() { MAX_ADDRESSES } else { usize::MAX };
        let records = found.unwrap_or_default().into_iter().take(limit);
        reply.answers = records.map(|data| Record::from_rdata(question.name.clone(), TTL_SECONDS, data)).collect();
    }
    reply.queries = query.queries;
    reply
}

/// A reply that is too long is sent empty and marked as truncated, and the resolver asks again over TCP.
fn encode_for_udp(reply: &Message) -> Option<Vec<u8>> {
    let whole = reply.to_vec().ok()?;
    if whole.len() <= MAX_UDP_REPLY { Some(whole) } else { reply.truncate().to_vec().ok() }
}

/// The address as a record, if it is of the family that was asked for.
fn record_data(address: IpAddr, query_type: RecordType) -> Option<RData> {
    match (address, query_type) {
        (IpAddr::V4(address), RecordType::A) => Some(RData::A(address.into())),
        (IpAddr::V6(address), RecordType::AAAA) => Some(RData::AAAA(address.into())),
        _ => None,
    }
}

/// A refusal is `NoSuchName`, the one answer after which no resolver tries again.
async fn look_up(sandbox: &Sandbox, name: &str, kind: RecordType) -> Result<Vec<RData>, LookupFailure> {
    let upstream = &sandbox.egress.upstream;
    let verdict = checks::check_lookup(name, &sandbox.grants());
    let records = match verdict {
        LookupVerdict::Resolve(host) if RESOLVED_TYPES.contains(&kind) => upstream.records(&host, kind).await?,
        // It has none of any other type, if it exists at all.
        LookupVerdict::Resolve(host) => upstream.records(&host, RecordType::A).await.map(|_| Vec::new())?,
        LookupVerdict::ProxyAddress => Vec::from_iter(record_data(sandbox.egress.cluster.egress_address, kind)),
        LookupVerdict::ReverseLookup => return Err(LookupFailure::NoSuchName),
        LookupVerdict::Deny => {
            let host = name.trim_end_matches('.').to_ascii_lowercase();
            sandbox.refuse(&host, LOOKUP_PORT, checks::NO_RULE);
            return Err(LookupFailure::NoSuchName);
        }
    };
    metrics::LOOKUPS.with_label_values(&["allow"]).inc();
    Ok(records)
}

#[cfg(test)]
mod tests {
    use hickory_proto::{op::Query, rr::rdata::TXT};

    use super::*;

    #[test]
    fn a_reply_tells_a_missing_name_from_a_failure_and_never_overflows_a_datagram() {
        let addresses = |count| Ok(vec![RData::AAAA(Ipv6Addr::LOCALHOST.into()); count]);
        let texts = |count| Ok(vec![RData::TXT(TXT::try_new(std::iter::once([b'x'; 20])).unwrap()); count]);
        for (kind, found, expected) in [
            (RecordType::AAAA, addresses(0), (ResponseCode::NoError, 0, false)),
            (RecordType::AAAA, addresses(40), (ResponseCode::NoError, 8, false)),
            (RecordType::TXT, texts(10), (ResponseCode::NoError, 10, false)),
            (RecordType::TXT, texts(40), (ResponseCode::NoError, 0, true)),
            (RecordType::A, Err(LookupFailure::NoSuchName), (ResponseCode::NXDomain, 0, false)),
            (RecordType::A, Err(LookupFailure::NoAnswer), (ResponseCode::ServFail, 0, false)),
        ] {
            let mut query = Message::query();
            query.add_query(Query::query("db.test.".parse().unwrap(), kind));
            let reply = Message::from_vec(&encode_for_udp(&reply_to(query, found)).unwrap()).unwrap();
            assert_eq!((reply.metadata.response_code, reply.answers.len(), reply.metadata.truncation), expected);
        }
    }
}
