//! Protobuf with a bound on how much memory a message can take. Two bytes on the wire can be an item of a list that
//! takes two hundred when decoded, so the limit on a message's size is not enough.

use std::{
    collections::{HashMap, HashSet},
    marker::PhantomData,
    sync::LazyLock,
};

use bytes::Buf;
use prost::{
    Message, Name,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_types::{DescriptorProto, FileDescriptorProto, FileDescriptorSet, field_descriptor_proto::Label};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

use crate::{DESCRIPTORS, Reason};

const MAX_ITEMS: usize = 250_000;

struct Field {
    is_repeated: bool,
    /// The full name of its type, if that is a message or an enum.
    type_name: String,
}

/// The fields of each message by number. A message's name is in full, with a leading dot.
type Messages = HashMap<String, HashMap<i32, Field>>;

static MESSAGES: LazyLock<Messages> = LazyLock::new(|| {
    let mut messages = Messages::new();
    for file in proto_files() {
        let scope = format!(".{}", file.package());
        for message in &file.message_type {
            add_message(&mut messages, &scope, message);
        }
    }
    messages
});

fn proto_files() -> Vec<FileDescriptorProto> {
    FileDescriptorSet::decode(DESCRIPTORS).unwrap_or_default().file
}

fn add_message(messages: &mut Messages, scope: &str, message: &DescriptorProto) {
    let name = format!("{scope}.{}", message.name());
    for nested in &message.nested_type {
        add_message(messages, &name, nested);
    }
    let mut fields = HashMap::new();
    for field in &message.field {
        let is_repeated = field.label() == Label::Repeated;
        fields.insert(field.number(), Field { is_repeated, type_name: field.type_name().to_owned() });
    }
    messages.insert(name, fields);
}

/// How many items all of a message's lists hold, or `None` if it is malformed. No message of ours contains itself, so
/// the depth of the recursion is bounded.
fn count_items(message: &str, mut wire: &[u8]) -> Option<usize> {
    let Some(fields) = MESSAGES.get(message) else { return Some(0) };
    let mut items = 0;
    while !wire.is_empty() {
        let (number, kind) = decode_key(&mut wire).ok()?;
        let field = i32::try_from(number).ok().and_then(|number| fields.get(&number));
        if let Some(field) = field
            && kind == WireType::LengthDelimited
        {
            let length = decode_varint(&mut wire).ok()?.try_into().ok()?;
            let content = wire.split_off(..length)?;
            items += usize::from(field.is_repeated);
            items += count_items(&field.type_name, content)?;
        } else {
            skip_field(kind, number, &mut wire, DecodeContext::default()).ok()?;
        }
    }
    Some(items)
}

/// The full names, without a leading dot, of the messages that some call streams.
static STREAMED: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let files = proto_files();
    let services = files.iter().flat_map(|file| &file.service);
    let mut streamed = HashSet::new();
    for method in services.flat_map(|service| &service.method) {
        if method.client_streaming() {
            streamed.insert(method.input_type()[1..].to_owned());
        }
        if method.server_streaming() {
            streamed.insert(method.output_type()[1..].to_owned());
        }
    }
    streamed
});

pub struct BoundedCodec<T, U> {
    /// How many messages of this call have been decoded.
    decoded: u64,
    types: PhantomData<(T, U)>,
}

impl<T, U> Default for BoundedCodec<T, U> {
    fn default() -> Self {
        Self { decoded: 0, types: PhantomData }
    }
}

impl<T: Message + 'static, U: Message + Name + Default + 'static> Codec for BoundedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T: Message, U> Encoder for BoundedCodec<T, U> {
    type Item = T;
    type Error = tonic::Status;

    fn encode(&mut self, message: T, wire: &mut EncodeBuf<'_>) -> tonic::Result<()> {
        wire.reserve(message.encoded_len());
        message.encode(wire).map_err(|error| tonic::Status::internal(error.to_string()))
    }
}

impl<T, U: Message + Name + Default> Decoder for BoundedCodec<T, U> {
    type Item = U;
    type Error = tonic::Status;

    fn decode(&mut self, wire: &mut DecodeBuf<'_>) -> tonic::Result<Option<U>> {
        self.decoded += 1;
        // tonic would read a unary call to its end, however many messages the peer sent after the first.
        if self.decoded == 2 && !STREAMED.contains(&U::full_name()) {
            return Err(Reason::SandboxFault.because("A call that has one message had more.").into());
        }
        let bytes = wire.copy_to_bytes(wire.remaining());
        Ok(Some(decode(bytes)?))
    }
}

fn decode<U: Message + Name + Default>(wire: bytes::Bytes) -> crate::Result<U> {
    // A reply that cannot be read is not the caller's fault.
    let is_request = U::NAME.ends_with("Request") || U::NAME == "SessionRef";
    let blame = |reason| if is_request { reason } else { Reason::SandboxFault };
    // An item takes at least two bytes, so a shorter message cannot have too many.
    if wire.len() > 2 * MAX_ITEMS {
        let items = count_items(&format!(".{}", U::full_name()), &wire);
        if items.is_none_or(|items| items > MAX_ITEMS) {
            let message = format!("A message must be well formed, with at most {MAX_ITEMS} items in its lists.");
            return Err(blame(Reason::TooLarge).because(message));
        }
    }
    U::decode(wire).map_err(|error| blame(Reason::InvalidArgument).because(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{GrepLine, GrepMatch, GrepResponse, ReadResponse};

    #[test]
    fn counts_items_at_any_depth_but_not_data_that_looks_like_them() {
        let grep = |lines| GrepResponse {
            matches: vec![GrepMatch { after: vec![GrepLine::default(); lines], ..Default::default() }],
            ..Default::default()
        };
        assert_eq!(decode(grep(1000).encode_to_vec().into()).ok(), Some(grep(1000)));
        let flood = grep(MAX_ITEMS + 1).encode_to_vec();
        assert_eq!(
            decode::<GrepResponse>(flood.clone().into()).err().map(|refusal| refusal.reason),
            Some(Reason::SandboxFault)
        );
        let read = ReadResponse { content: flood.into(), ..Default::default() };
        assert_eq!(decode(read.encode_to_vec().into()).ok(), Some(read));
    }
}
