//! What the fuzzer and the property tests feed a peer's bytes to. Nothing may panic.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::wire::{Frame, Hello, Request, StreamFrame, Welcome, plain_reply, split};
use crate::{Bytes, codec};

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
    let _ = (Hello::parse(data), Welcome::parse(data));
    // The shortcuts take nothing that the full parser would refuse.
    assert!(
        Frame::parse(data).is_ok()
            || (Request::plain(data).is_none() && plain_reply(data).is_none())
    );
    let body = match Frame::parse(data) {
        Ok(Frame::Request(request)) => &data[request.arguments],
        Ok(Frame::Reply(_)) => split(data).expect("the frame has parsed").0,
        Ok(Frame::Failure(_, error) | Frame::Stream(_, StreamFrame::Abort(error))) => {
            return assert!(!error.to_string().contains(char::is_control));
        }
        Ok(Frame::Mismatch(_, theirs)) => {
            let error = crate::schema::mismatch("a: u8\n", &String::from_utf8_lossy(theirs));
            return assert!(!error.to_string().contains(char::is_control));
        }
        _ => data,
    };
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
