use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::{SeqAccess, Visitor};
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
            complaint::<Vec<u8>>(&bytes),
            complaint::<Box<[f64]>>(&bytes),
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
fn the_empty_slots_of_small_maps_and_sets_count_as_memory() {
    use std::collections::{BTreeMap, BTreeSet, HashMap};
    type Wide = Option<[[u64; 32]; 4]>;
    // Their elements alone take 100 MiB.
    let rows = encoded(&vec![BTreeMap::from([(0u8, None::<()>)]); 100_000]);
    assert!(complaint::<Vec<BTreeMap<u8, Wide>>>(&rows).contains("too much memory"));
    assert!(complaint::<Vec<HashMap<u8, Wide>>>(&rows).contains("too much memory"));
    assert!(complaint::<Vec<BTreeSet<(u8, Wide)>>>(&rows).contains("too much memory"));
    assert!(decode::<Vec<Vec<(u8, Wide)>>>(&rows).is_ok());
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
    let bytes: Vec<u8> = (0..=255).cycle().take(65_536).collect();
    let encoder = Encoder::<Format>::new(find::<ByteVec>, |_, _| unreachable!());
    for bytes in [0, 1, 32, 250, 251, 256, 65_535, 65_536].map(|len| &bytes[..len]) {
        let mut written = Vec::new();
        encoder.encode(&mut written, serde_bytes::Bytes::new(bytes)).unwrap();
        assert_eq!(written, encoded(&bytes));
        assert_eq!(decode::<(&[u8], u8)>(&[&written[..], &[9]].concat()).unwrap(), (bytes, 9));
    }
    for bad in [&[][..], &[2, 0], &[251, 0], &[251, 9, 9], &[253; 9], &[254], &[255]] {
        let stock = options().deserialize::<&[u8]>(bad).map_err(explain).unwrap_err();
        assert_eq!(complaint::<&[u8]>(bad), stock.to_string());
    }
}

type Numbers = (Vec<u8>, Option<Box<[i8]>>, Result<Vec<f32>, ()>, Vec<Vec<f64>>);

/// The floats are signalling NaNs with payloads, and lie at odd offsets for some values of `len`.
fn numbers(len: u32) -> Numbers {
    (
        (0..len).map(|index| index as u8).collect(),
        Some((0..len).map(|index| index as i8).collect()),
        Ok((0..len).map(|index| f32::from_bits(0x7f80_0001 + index)).collect()),
        vec![(0..len).map(|index| f64::from_bits(0xfff0 << 48 | u64::from(index))).collect(); 2],
    )
}

#[test]
fn vectors_of_numbers_have_the_bytes_of_stock_bincode() {
    for value in [0, 1, 2, 3, 250, 251, 70_000].map(numbers) {
        let mut bytes = Vec::new();
        encode_owned(&mut bytes, &value).unwrap();
        assert!(bytes == encoded(&value));
        assert!(bytes == encoded(&decode::<Numbers>(&bytes).unwrap()));
    }
}

#[test]
fn vectors_of_numbers_keep_the_limits_and_the_errors() {
    let bytes = encoded(&numbers(3));
    for len in 0..bytes.len() {
        assert_eq!(complaint::<Numbers>(&bytes[..len]), "the bytes end too early");
    }
    assert!(complaint::<Numbers>(&[&bytes[..], &[0]].concat()).contains("bytes remaining"));
    assert!(complaint::<Vec<f64>>(&encoded(&EXTRA_ELEMENTS)).contains("too early"));
    // The `None`s leave less memory than the floats claim.
    let bytes = encoded(&(vec![None::<()>; 32_700], 1_000_000u64));
    assert!(complaint::<(Vec<Option<[[u64; 32]; 32]>>, Vec<f64>)>(&bytes).contains("much memory"));
    assert!(complaint::<(Vec<Option<[[u64; 32]; 32]>>, Vec<u8>)>(&bytes).contains("too early"));
}

#[test]
fn only_serdes_own_visitor_is_replaced_by_a_bulk_copy() {
    struct FirstTwice;
    impl<'de> Visitor<'de> for FirstTwice {
        type Value = Vec<u8>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list of one byte")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Vec<u8>, A::Error> {
            Ok(vec![seq.next_element()?.unwrap(); 2])
        }
    }
    fn first_twice<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        from.deserialize_seq(FirstTwice)
    }
    #[derive(Deserialize)]
    struct Custom(#[serde(deserialize_with = "first_twice")] Vec<u8>);
    assert_eq!(decode::<Custom>(&[1, 9]).unwrap().0, [9, 9]);
    // One by one, the elements would grow the vector beyond its length.
    let floats: Vec<f32> = decode(&encoded(&vec![1.5f32; 300_001])).unwrap();
    assert_eq!(floats.capacity(), 300_001);
}

#[test]
fn msgpack_writes_bare_bytes_as_stock_messagepack_does() {
    let encoder = Encoder::<msgpack::Format>::new(find::<ByteVec>, |_, _| unreachable!());
    for bytes in [0, 255, 256, 65_535, 65_536].map(|len| vec![200; len]) {
        let (bytes, mut written) = (serde_bytes::Bytes::new(&bytes), Vec::new());
        encoder.encode(&mut written, bytes).unwrap();
        assert!(written == rmp_serde::to_vec(bytes).unwrap());
    }
}

#[test]
fn msgpack_keeps_its_own_form_for_vectors_of_numbers() {
    let (value, mut bytes) = (numbers(300), Vec::new());
    let encoder = Encoder::<msgpack::Format>::new(find::<Numbers>, |bytes, digest| {
        digest.of(&msgpack::decode::<Numbers>(bytes)?)
    });
    encoder.encode(&mut bytes, &value).unwrap();
    assert!(bytes == rmp_serde::to_vec_named(&value).unwrap());
    assert!(encoded(&msgpack::decode::<Numbers>(&bytes).unwrap()) == encoded(&value));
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

/// Encodes `value` under MessagePack for a peer that takes a `T`, and decodes it as that peer.
fn through_msgpack<T: Serialize + DeserializeOwned>(
    value: &impl Serialize,
) -> Result<T, CodecError> {
    let encoder = Encoder::<msgpack::Format>::new(find::<T>, |bytes, digest| {
        digest.of(&msgpack::decode::<T>(bytes)?)
    });
    let mut bytes = Vec::new();
    encoder.encode(&mut bytes, value)?;
    Ok(msgpack::decode(&bytes).expect("what was encoded can be decoded"))
}

#[test]
fn a_list_that_would_arrive_as_a_set_is_refused() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either {
        Set(BTreeSet<u8>),
        List(Vec<u8>),
    }
    for list in [vec![], vec![1, 2], vec![2, 1], vec![1, 1]] {
        let error = through_msgpack::<Either>(&Either::List(list)).unwrap_err();
        assert!(error.to_string().contains("would arrive changed"), "{error}");
    }
    let set = Either::Set([1, 2].into());
    assert_eq!(through_msgpack::<Either>(&set).unwrap(), set);
}

#[test]
fn a_borrowed_collection_arrives_as_its_owner() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Loose<L, M> {
        Both(L, M),
    }
    let sent = Loose::Both(&["a", "b"][..], BTreeMap::from([("c", &[1u8][..])]));
    let owned = Loose::Both(vec!["a".into(), "b".into()], [("c".into(), vec![1])].into());
    let received: Loose<Vec<String>, BTreeMap<String, Vec<u8>>> = through_msgpack(&sent).unwrap();
    assert_eq!(received, owned);
}
