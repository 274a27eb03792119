//! The sandboxes' only name server. No query is ever passed on: an allowed name is looked up anew, by name alone.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use hickory_proto::{
    op::{Message, MessageType, OpCode, ResponseCode},
    rr::{RData, Record, RecordType},
};
use thimble_model::{install::proxy::DNS_PORT, names::Host};
use thimble_runtime::metrics;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::{Egress, visitor::Visitor};

const TTL_SECONDS: u32 = 1;
/// As many as always fit a UDP reply.
const MAX_ANSWERS: usize = 8;

pub async fn bind() -> anyhow::Result<UdpSocket> {
    let everywhere =
        [IpAddr::from([0u16; 8]), IpAddr::from([0u8; 4])].map(|address| SocketAddr::new(address, DNS_PORT));
    UdpSocket::bind(&everywhere[..]).await.context("cannot listen for DNS")
}

pub async fn serve_udp(egress: Arc<Egress>, socket: UdpSocket) {
    let (socket, mut buffer) = (Arc::new(socket), [0; 1500]);
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut buffer).await else { continue };
        let address = peer.ip().to_canonical();
        let (Ok(query), Some(place)) = (Message::from_vec(&buffer[..length]), egress.guestbook.take_socket(address))
        else {
            continue;
        };
        let (egress, socket) = (egress.clone(), socket.clone());
        tokio::spawn(async move {
            if let Some(reply) = answer(&egress, address, query).await {
                let _ = socket.send_to(&reply, peer).await;
            }
            drop(place);
        });
    }
}

pub async fn serve_tcp(egress: Arc<Egress>, mut tcp: TcpStream, peer: IpAddr) {
    let exchange = async |tcp: &mut TcpStream| {
        let mut query = vec![0; tcp.read_u16().await.ok()?.into()];
        tcp.read_exact(&mut query).await.ok()?;
        let reply = answer(&egress, peer, Message::from_vec(&query).ok()?).await?;
        tcp.write_all(&[&u16::try_from(reply.len()).ok()?.to_be_bytes()[..], &reply].concat()).await.ok()
    };
    while let Ok(Some(())) = timeout(Duration::from_secs(10), exchange(&mut tcp)).await {}
}

async fn answer(egress: &Arc<Egress>, peer: IpAddr, query: Message) -> Option<Vec<u8>> {
    let [question] = &query.queries[..] else { return None };
    if query.metadata.message_type != MessageType::Query || query.metadata.op_code != OpCode::Query {
        return None;
    }
    let mut reply = Message::response(query.metadata.id, OpCode::Query);
    (reply.metadata.recursion_desired, reply.metadata.recursion_available) = (query.metadata.recursion_desired, true);
    let found = match egress.visitor(peer).await {
        Some(visitor) => look_up(&visitor, &question.name.to_ascii()).await,
        None => Err(ResponseCode::NXDomain),
    };
    reply.metadata.response_code = found.as_ref().err().copied().unwrap_or(ResponseCode::NoError);
    let data = found.unwrap_or_default().into_iter().filter_map(|address| match (address, question.query_type) {
        (IpAddr::V4(address), RecordType::A) => Some(RData::A(address.into())),
        (IpAddr::V6(address), RecordType::AAAA) => Some(RData::AAAA(address.into())),
        _ => None,
    });
    reply.answers =
        data.take(MAX_ANSWERS).map(|data| Record::from_rdata(question.name.clone(), TTL_SECONDS, data)).collect();
    reply.queries = query.queries;
    reply.to_vec().ok()
}

/// A refusal is NXDOMAIN, the one answer after which no resolver tries again.
async fn look_up(visitor: &Visitor, name: &str) -> Result<Vec<IpAddr>, ResponseCode> {
    let (grants, host) = (visitor.grants(), Host::exact(name));
    let is_direct = |host: &&Host| grants.iter().flat_map(|grant| &grant.names).any(|allowed| allowed.covers(host));
    let addresses = if let Some(host) = host.as_ref().filter(is_direct) {
        visitor.egress.upstream.resolve(host).await.map_err(|_| ResponseCode::NXDomain)?
    } else if host.is_some_and(|host| grants.iter().any(|grant| grant.names_host(&host))) {
        vec![visitor.egress.cluster.egress_address]
    } else {
        // Many programs look up the names of addresses, which is no attempt to reach anything.
        if !name.to_ascii_lowercase().ends_with(".arpa.") {
            visitor.refuse(&name.trim_end_matches('.').to_ascii_lowercase(), 0, "no egress rule allows it");
        }
        return Err(ResponseCode::NXDomain);
    };
    metrics::LOOKUPS.with_label_values(&["allow"]).inc();
    Ok(addresses)
}
