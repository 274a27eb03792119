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
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet, field_descriptor_proto::Label,
};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

use crate::{DESCRIPTORS, Reason};

const MAX_ITEMS: usize = 250_000;

/// For each message, its fields by number: whether it repeats, and the message that it holds, if any.
type Shapes = HashMap<String, HashMap<i32, (bool, String)>>;

fn files() -> Vec<FileDescriptorProto> {
    FileDescriptorSet::decode(DESCRIPTORS).unwrap_or_default().file
}

static SHAPES: LazyLock<Shapes> = LazyLock::new(|| {
    fn add(shapes: &mut Shapes, scope: &str, message: &DescriptorProto) {
        let name = format!("{scope}.{}", message.name());
        let shape = |field: &FieldDescriptorProto| {
            (field.number(), (field.label() == Label::Repeated, field.type_name().to_owned()))
        };
        message.nested_type.iter().for_each(|nested| add(shapes, &name, nested));
        shapes.insert(name, message.field.iter().map(shape).collect());
    }
    let mut shapes = Shapes::new();
    for file in files() {
        file.message_type.iter().for_each(|message| add(&mut shapes, &format!(".{}", file.package()), message));
    }
    shapes
});

/// How many items all of a message's lists hold. No message of ours contains itself, so the depth is bounded.
fn count_items(message: &str, mut wire: &[u8]) -> Option<usize> {
    let Some(fields) = SHAPES.get(message) else { return Some(0) };
    let mut items = 0;
    while !wire.is_empty() {
        let (number, kind) = decode_key(&mut wire).ok()?;
        let field = i32::try_from(number).ok().and_then(|number| fields.get(&number));
        if let Some((repeats, inner)) = field.filter(|_| kind == WireType::LengthDelimited) {
            let length = decode_varint(&mut wire).ok()?.try_into().ok()?;
            items += usize::from(*repeats) + count_items(inner, wire.split_off(..length)?)?;
        } else {
            skip_field(kind, number, &mut wire, DecodeContext::default()).ok()?;
        }
    }
    Some(items)
}

/// The messages that some call streams.
static STREAMED: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let files = files();
    let methods = files.iter().flat_map(|file| &file.service).flat_map(|service| &service.method);
    let sides =
        methods.flat_map(|it| [(it.client_streaming(), it.input_type()), (it.server_streaming(), it.output_type())]);
    sides.filter(|(streams, _)| *streams).map(|(_, name)| name[1..].to_owned()).collect()
});

pub struct BoundedCodec<T, U> {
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
        // tonic reads a call that has one answer to its end, however many follow.
        if self.decoded == 2 && !STREAMED.contains(&U::full_name()) {
            return Err(Reason::SandboxFault.because("A call that has one message had more.").into());
        }
        Ok(Some(decode(wire.copy_to_bytes(wire.remaining()))?))
    }
}

fn decode<U: Message + Name + Default>(wire: bytes::Bytes) -> crate::Result<U> {
    // A reply that cannot be read is not the caller's fault.
    let is_request = U::NAME.ends_with("Request") || U::NAME == "SessionRef";
    let blame = |reason| if is_request { reason } else { Reason::SandboxFault };
    if wire.len() > 2 * MAX_ITEMS
        && count_items(&format!(".{}", U::full_name()), &wire).is_none_or(|items| items > MAX_ITEMS)
    {
        return Err(blame(Reason::TooLarge)
            .because(format!("A message must be well formed, with at most {MAX_ITEMS} items in its lists.")));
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
