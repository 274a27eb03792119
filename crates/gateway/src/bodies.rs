//! Counts the bytes of a call's request and reply as they pass.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::body::Body;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use thimble_core::{CallBuffers, Held};
use thimble_proto::transport::STREAM_WINDOW;

/// How many messages of a streamed request can be on their way to a daemon.
const MESSAGES_UNDER_WAY: usize = 4;

/// What a request holds, until the reply has ended.
pub type RequestBytes = Arc<Mutex<Option<Held>>>;

pub fn meter_request(body: Body, call: Arc<CallBuffers>, is_grpc: bool) -> (Body, RequestBytes) {
    let held = RequestBytes::default();
    let shared = Arc::downgrade(&held);
    let mut messages = Messages::default();
    let mut received = 0;
    let metered = body.map_frame(move |frame| {
        if let Some((data, held)) = frame.data_ref().zip(shared.upgrade()) {
            received += data.len();
            let most =
                if is_grpc { STREAM_WINDOW as usize + MESSAGES_UNDER_WAY * messages.largest(data) } else { received };
            *held.lock() = Some(call.hold(received.min(most)));
        }
        frame
    });
    (Body::new(metered), held)
}

/// Follows gRPC's framing: a byte of flags and four of length before each message.
#[derive(Default)]
struct Messages {
    prefix: Vec<u8>,
    to_skip: usize,
    largest: usize,
}

impl Messages {
    /// Takes the next bytes of the stream, and gives the size of the largest message so far.
    fn largest(&mut self, mut data: &[u8]) -> usize {
        loop {
            let skipped = self.to_skip.min(data.len());
            self.to_skip -= skipped;
            let Some((&byte, rest)) = data[skipped..].split_first() else { return self.largest };
            data = rest;
            self.prefix.push(byte);
            if let [_, a, b, c, d] = self.prefix[..] {
                self.to_skip = u32::from_be_bytes([a, b, c, d]) as usize;
                self.largest = self.largest.max(self.to_skip);
                self.prefix.clear();
            }
        }
    }
}

pub fn meter_response(body: Body, call: Arc<CallBuffers>, request: RequestBytes) -> Body {
    Body::new(MeteredResponse { body, call, _request: request })
}

struct MeteredResponse {
    body: Body,
    call: Arc<CallBuffers>,
    _request: RequestBytes,
}

/// It is dropped once the connection has sent it, which may be long after the call has ended.
struct Unsent {
    data: Bytes,
    _held: Held,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl hyper::body::Body for MeteredResponse {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        self.call.set_waiting(false);
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.call.set_waiting(true);
        let count = |data: Bytes| Bytes::from_owner(Unsent { _held: self.call.hold(data.len()), data });
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(count))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for MeteredResponse {
    fn drop(&mut self) {
        self.call.set_waiting(false);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn finds_the_largest_message_however_the_stream_is_cut(sizes in vec(0..600u32, 1..9), cut in 1..700usize) {
            let framed = |&size: &u32| [&[0], &size.to_be_bytes()[..], &vec![0xff; size as usize]].concat();
            let stream: Vec<u8> = sizes.iter().flat_map(framed).collect();
            let mut messages = Messages::default();
            let largest = stream.chunks(cut).map(|data| messages.largest(data)).max();
            prop_assert_eq!(largest, sizes.iter().max().map(|&size| size as usize));
        }
    }
}
