use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};

use super::limits::{EXTRA_ELEMENTS, MAX_DEPTH};
use super::*;
use crate::fuzz::Value;

fn encoded(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_unchecked(&mut bytes, value).unwrap();
    bytes
}

fn complaint<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> String {
    decode::<T>(bytes).err().expect("it decoded").to_string()
}

#[derive(Deserialize)]
struct Chain(#[expect(dead_code)] Option<Box<Chain>>);

#[test]
fn nesting_is_limited_before_the_stack_is() {
    // Each link is two levels. A test thread has a 2 MiB stack.
    let chain = |links: usize| [vec![1; links], vec![0]].concat();
    assert!(decode::<Chain>(&chain(usize::from(MAX_DEPTH) / 2 - 1)).is_ok());
    assert!(complaint::<Chain>(&chain(usize::from(MAX_DEPTH) / 2)).contains("512 levels"));
    for level in [&[3, 1][..], &[4, 1, 0], &[5, 0], &[6]] {
        assert!(complaint::<Value<'_>>(&level.repeat(100_000)).contains("512 levels"), "{level:?}");
    }
}

#[test]
fn a_huge_count_is_refused_before_any_work() {
    for count in [u64::MAX, 2 * EXTRA_ELEMENTS as u64] {
        let bytes = encoded(&count);
        for complaint in [
            complaint::<Vec<()>>(&bytes),
            complaint::<Vec<u64>>(&bytes),
            complaint::<BTreeMap<(), ()>>(&bytes),
        ] {
            assert!(complaint.contains("more elements"), "{complaint}");
        }
        assert!(complaint::<String>(&bytes).contains("too early"));
        assert!(complaint::<bytes::Bytes>(&bytes).contains("too early"));
    }
    // The allowance is for the whole message.
    assert!(
        complaint::<Vec<Vec<()>>>(&encoded(&vec![vec![(); EXTRA_ELEMENTS / 2]; 3]))
            .contains("more elements")
    );
}

#[test]
fn a_small_message_cannot_ask_for_gigabytes() {
    let nones = encoded(&vec![None::<()>; 1 << 20]);
    assert!(complaint::<Vec<Option<[[u64; 32]; 4]>>>(&nones).contains("too much memory"));
}

#[test]
fn large_honest_messages_pass() {
    let value = (
        vec![String::new(); 3_000_000],
        vec![(); EXTRA_ELEMENTS],
        vec![None::<[u64; 16]>; 500_000],
    );
    assert!(decode(&encoded(&value)).is_ok_and(|decoded: (_, _, _)| value == decoded));
}

#[test]
fn bytes_in_bulk_are_the_same_as_bytes_one_by_one() {
    let bytes: Vec<u8> = (0..=255).collect();
    assert_eq!(encoded(&serde_bytes::Bytes::new(&bytes)), encoded(&bytes));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_frame_makes_the_parsers_panic(frame in prop::collection::vec(prop_oneof![4 => 0..8u8, 1 => any::<u8>()], 0..60)) {
        crate::fuzz::call(&frame);
    }
}

#[test]
fn msgpack_has_the_same_limits() {
    let complaint =
        |bytes: &[u8]| msgpack::decode::<serde::de::IgnoredAny>(bytes).unwrap_err().to_string();
    assert!(complaint(&[[0x91].repeat(100_000), vec![0]].concat()).contains("nests more than 512"));
    assert!(complaint(&[0xdd, 0xff, 0xff, 0xff, 0xff, 0]).contains("not one MessagePack value"));
    assert!(complaint(&[1, 2]).contains("not one MessagePack value"));
    let nones = [&[0xdd, 0, 1, 0, 0][..], &[0xc0; 1 << 16]].concat();
    let error = msgpack::decode::<Vec<Option<[[u64; 32]; 32]>>>(&nones).unwrap_err();
    assert!(error.to_string().contains("too much memory"), "{error}");
}

#[test]
fn msgpack_carries_types_that_ask_what_comes_next() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Loose {
        Number(f32),
        Fields { text: String, list: Vec<Loose> },
    }
    let (value, mut bytes) =
        (Loose::Fields { text: "a".into(), list: vec![Loose::Number(1.5)] }, Vec::new());
    static ENCODER: Encoder<msgpack::Format> =
        Encoder::new(crate::schema::find::<Loose>, |bytes, digest| {
            digest.of(&msgpack::decode::<Loose>(bytes)?)
        });
    ENCODER.encode(&mut bytes, &value).unwrap();
    assert_eq!(msgpack::decode::<Loose>(&bytes).unwrap(), value);
}
