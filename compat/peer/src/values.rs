//! The values that travel. Each side compares what arrives with its own copy, since an echo alone
//! would hide a change that the way back undoes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spinrpc::Bytes;

/// These lengths give an empty payload, a small one, one of a few packets, and one of many.
pub const SIZES: [usize; 4] = [0, 33, 20_000, 300_000];

/// Returns bytes whose period is a prime, so that a misplaced fragment shows.
pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Id(u64);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Empty,
    Circle(f64),
    Pair(i8, char),
    Group { name: String, members: Vec<Shape> },
}

/// Both codecs carry this type.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    id: Id,
    #[serde(rename = "title")]
    name: String,
    shape: Shape,
    present: Option<i32>,
    absent: Option<String>,
    raw: Vec<u8>,
    weights: Vec<f32>,
    blob: Bytes,
    index: BTreeMap<String, (bool, [u16; 2])>,
    host: IpAddr,
    #[serde(default)]
    age: Duration,
    #[serde(skip)]
    cache: u8,
}

impl Record {
    pub fn sample(id: u64) -> Self {
        let members = vec![Shape::Empty, Shape::Circle(-0.25), Shape::Pair(-7, 'ß')];
        Self {
            id: Id(u64::MAX - id),
            name: format!("récord {id}"),
            shape: Shape::Group { name: "group".into(), members },
            present: Some(-70_000),
            absent: None,
            raw: pattern(300),
            weights: vec![0.0, -1.5, f32::MAX, f32::MIN_POSITIVE],
            blob: pattern(700).into(),
            index: [("key".into(), (true, [1, 65_535]))].into(),
            host: [192, 0, 2, 7].into(),
            age: Duration::new(id, 5),
            cache: 0,
        }
    }
}

/// Only MessagePack carries this type, since reading it asks what comes next.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
pub enum Event {
    Started,
    Moved {
        by: i64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<String>,
    },
}

impl Event {
    pub fn samples() -> Vec<Self> {
        let noted = Self::Moved { by: 1 << 40, note: Some("far".into()) };
        vec![Self::Started, Self::Moved { by: -1, note: None }, noted]
    }
}
