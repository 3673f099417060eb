//! What the fuzzer and the property tests feed a peer's bytes to. Nothing may panic.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::wire::{self, Frame, Hello, Part, RailOffer, Welcome, kind};
use crate::{Bytes, Metadata, codec};

/// Every shape that serde has.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Value<'a> {
    Scalars(bool, char, i16, u128),
    Borrowed(&'a str, #[serde(with = "serde_bytes")] &'a [u8]),
    Owned(String, Bytes, Vec<()>),
    List(Vec<Value<'a>>),
    Map(BTreeMap<u8, Value<'a>>),
    Struct { tag: Option<u8>, inner: Box<Value<'a>> },
    Boxed(Box<Value<'a>>),
    Unit,
}

/// Parses bytes as a call frame, as a value, and as RPC's part of each handshake message.
pub fn call(data: &[u8]) {
    let _ = (
        Hello::parse(data),
        Welcome::parse(data),
        RailOffer::parse(data),
        wire::loans::split_item(data),
    );
    let body = Frame::parse(data).map_or(data, |frame| {
        assert!(Metadata::from_encoded(frame.metadata).iter().count() <= 64);
        let _ = Part::parse(frame.id, frame.body);
        let error = match frame.kind {
            kind::MISMATCH => {
                Ok(crate::schema::mismatch("a: u8\n", &String::from_utf8_lossy(frame.body)))
            }
            _ => wire::parse_failure(&frame),
        };
        assert!(!error.is_ok_and(|error| error.to_string().contains(char::is_control)));
        frame.body
    });
    let body = wire::Request::parse(data).map_or(body, |request| {
        assert!(Metadata::from_encoded(request.metadata).iter().count() <= 64);
        let _ = wire::loans::parse(request.loans);
        request.arguments
    });
    #[cfg(feature = "msgpack")]
    let _ = (
        codec::msgpack::decode::<Value<'_>>(body),
        codec::msgpack::Reader::with(body, |reader| reader.argument::<Value<'_>>("")),
    );
    if let Ok(value) = codec::decode::<Value<'_>>(body) {
        let mut again = Vec::new();
        codec::encode_unchecked(&mut again, &value).unwrap();
        assert!(again.len() <= body.len());
    }
}
