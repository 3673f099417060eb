//! Seeded values of many derived types, under both codecs. Each arrives as it was sent, or is refused.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::Fate::{All, Part};
use super::{CodecError, Decode, Encoder, decode, encoder, msgpack};
use crate::schema::find;

const SEEDS: u64 = 400;

/// How many values of a type a codec must carry.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    All,
    /// It refuses some of them at least.
    Part,
}

/// Declares types that can be made from a seed, sent, and compared.
macro_rules! types {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Arbitrary, Serialize, Deserialize)]
        $item
    )*};
}

fn is_zero(number: &u8) -> bool {
    *number == 0
}

fn one() -> u8 {
    1
}

fn as_signed<S: serde::Serializer>(number: &u16, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_i32((*number).into())
}

fn as_pairs<S: serde::Serializer>(map: &BTreeMap<u8, u8>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(map)
}

types! {
    struct Plain { a: bool, b: char, c: i128, d: String, e: (u8, i8), f: [u16; 3], g: Duration }
    struct Collections { a: HashMap<u8, String>, b: HashSet<i16>, c: VecDeque<u8>, d: Box<[u8]> }
    enum Tree { Leaf, Value(u32), Pair(Box<Tree>, Box<Tree>), Named { name: String } }
    struct Unit;
    #[serde(transparent)]
    struct Transparent { inner: Vec<u64> }
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Renamed { first_field: u8, #[serde(alias = "a", alias = "z")] middle: u16, last_field: u8 }
    enum Aliased { #[serde(alias = "Old")] First(u8), #[serde(alias = "A")] Second(u16), Third }
    struct Skipped { a: u8, #[serde(skip)] #[arbitrary(default)] cache: u32, b: u8 }

    enum SkippedVariant { #[serde(skip)] Local, Read(u8), Delete(u8), Move { to: u8 }, Swap(u8, u8), Stop }
    enum UnreadVariant { Read(u8), #[serde(skip_deserializing)] Local(u8), Delete(u8), Write(u8) }
    enum UnwrittenVariant { #[serde(skip_serializing)] Old(u8), Read(u8), Delete(u8) }
    enum Other { Known, #[serde(skip_deserializing)] Newer, #[serde(other)] Unknown }

    struct SkipIf {
        #[serde(default, skip_serializing_if = "Option::is_none")] low: Option<u8>,
        #[serde(default, skip_serializing_if = "Option::is_none")] high: Option<u8>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")] items: Vec<u8>,
    }
    struct SkipIfInTuple(#[serde(default, skip_serializing_if = "is_zero")] u8, #[serde(default)] u8);
    enum SkipIfInVariant { A { #[serde(default, skip_serializing_if = "is_zero")] a: u8, b: u8 }, B }
    struct WrongDefault { #[serde(default = "one", skip_serializing_if = "is_zero")] count: u8 }
    struct Unwritten { #[serde(default, skip_serializing)] #[arbitrary(default)] a: u8, b: Vec<u8> }
    struct Unread { #[serde(skip_deserializing)] #[arbitrary(default)] a: u8, b: Vec<u8> }
    struct Crossed {
        #[serde(default, skip_serializing)] #[arbitrary(default)] a: u8,
        #[serde(skip_deserializing)] b: u8,
    }
    struct TwoNames { #[serde(rename(serialize = "out", deserialize = "in"))] a: Option<u8> }
    struct SwappedNames {
        #[serde(rename(serialize = "b"))] a: u8,
        #[serde(rename(serialize = "a"))] b: u8,
    }
    enum SwappedVariants { #[serde(rename(serialize = "B"))] A(u8), #[serde(rename(serialize = "A"))] B(u8) }
    struct HalfWith { #[serde(serialize_with = "as_signed")] a: u16 }
    struct PairsForMap { #[serde(serialize_with = "as_pairs")] a: BTreeMap<u8, u8> }

    struct Place { ip: IpAddr }
    #[serde(tag = "kind")]
    enum Tagged { Joined { ip: IpAddr }, Moved(Place), Left }
    #[serde(tag = "t", content = "c")]
    enum Adjacent { Ip(IpAddr), Pair(u8, u8), Nothing }
    struct Flattened { own: IpAddr, #[serde(flatten)] place: Place }
    #[serde(untagged)]
    enum Host { Ip(Ipv4Addr), Ports(Vec<u16>) }
    #[serde(untagged)]
    enum Shadowed { Small(u8), Large(u64), Short { a: u8 }, Long { a: u8, b: u8 } }
    #[serde(untagged)]
    enum SetOrList { Set(BTreeSet<u8>), List(Vec<u8>) }
    #[serde(untagged)]
    enum ListOrQueue { List(Vec<u8>), Queue(VecDeque<u8>) }
    #[serde(untagged)]
    enum Maps { Sorted(BTreeMap<u8, u8>), Hashed(HashMap<u8, u8>) }
    struct Point(u8, u8);
    struct Size(u8, u8);
    #[serde(untagged)]
    enum Pairs { Point(Point), Size(Size), Plain((u8, u8)) }
    enum Get { One(u8), Range(u8, u8) }
    enum Delete { One(u8), Range(u8, u8) }
    #[serde(untagged)]
    enum Commands { Get(Get), Delete(Delete) }
    #[serde(tag = "kind")]
    enum TaggedCollections { All(Collections), Set { set: BTreeSet<u8> }, List { list: Vec<u8> } }
    enum PartlyUntagged { Known(u8), #[serde(untagged)] Other(String) }
    struct Nested { a: Option<Option<u8>>, b: Option<()> }

    enum Deep<T> { Alone(T), Within { list: Vec<Option<(T, u8)>>, map: BTreeMap<u8, T>, after: u16 } }
}

/// Sends each seed's value, and returns whether all were carried.
fn fate<T, F>(encoder: Encoder<F>, decode: Decode<T>) -> Fate
where
    T: for<'a> Arbitrary<'a> + Debug + PartialEq + Serialize,
    F: encoder::Format,
{
    let mut fate = All;
    for seed in 0..SEEDS {
        // Small bytes make equal fields, zeros and empty lists, with which a shift can go unnoticed.
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), vec![0xff]);
        let most = [1, 3, 255][seed as usize % 3];
        let entropy: Vec<_> =
            (0..200).map(|_| if rng.bool() { rng.u8(..=most) } else { rng.u8(..) }).collect();
        let sent = T::arbitrary(&mut Unstructured::new(&entropy)).unwrap();
        let received: Result<T, CodecError> =
            encoder.encode(&mut bytes, &sent).and_then(|()| decode(&bytes[1..]));
        match received {
            Ok(received) => assert_eq!(received, sent, "seed {seed}"),
            Err(_) => fate = Part,
        }
    }
    fate
}

fn fates<T>() -> (Fate, Fate)
where
    T: for<'a> Arbitrary<'a> + Debug + PartialEq + Serialize + DeserializeOwned,
{
    let bincode =
        Encoder::<super::Format>::new(find::<T>, |bytes, digest| digest.of(&decode::<T>(bytes)?));
    let msgpack = Encoder::<msgpack::Format>::new(find::<T>, |bytes, digest| {
        digest.of(&msgpack::decode::<T>(bytes)?)
    });
    (
        fate::<T, _>(bincode, |bytes| decode(bytes)),
        fate::<T, _>(msgpack, |bytes| msgpack::decode(bytes)),
    )
}

/// Each row has a test's name, its type, and the type's fates under bincode and under MessagePack.
macro_rules! fates {
    ($($name:ident: $ty:ty => $fates:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_eq!(fates::<$ty>(), $fates);
        }
    )*};
}

fates! {
    types_that_agree_with_themselves_are_carried:
        (Plain, Collections, Tree, Unit, Transparent, Renamed, Aliased, Skipped) => (All, All);
    a_skipped_variant_is_refused_alone: SkippedVariant => (Part, Part);
    an_unread_variant_shifts_no_other: UnreadVariant => (Part, Part);
    an_unwritten_variant_shifts_no_other: UnwrittenVariant => (Part, Part);
    a_variant_does_not_become_the_catch_all: Other => (Part, Part);
    a_field_that_is_left_out_needs_names: SkipIf => (Part, All);
    a_field_that_is_left_out_of_a_variant_needs_names: SkipIfInVariant => (Part, All);
    an_element_that_is_left_out_shifts_no_other: SkipIfInTuple => (Part, Part);
    a_field_does_not_come_back_as_another_default: WrongDefault => (Part, Part);
    an_unwritten_field_needs_names: Unwritten => (Part, All);
    an_unread_field_needs_names: Unread => (Part, All);
    an_unread_field_does_not_fill_an_unwritten_one: Crossed => (Part, Part);
    a_field_with_two_names_is_not_lost: TwoNames => (All, Part);
    fields_with_swapped_names_keep_their_values: SwappedNames => (All, Part);
    variants_with_swapped_names_stay_themselves: SwappedVariants => (All, Part);
    a_number_that_is_written_signed_keeps_its_value: HalfWith => (Part, All);
    a_map_that_is_written_as_pairs_keeps_its_entries: PairsForMap => (All, Part);
    an_address_in_a_tagged_enum_is_carried: Tagged => (Part, All);
    an_address_in_an_adjacently_tagged_enum_is_carried: Adjacent => (Part, All);
    an_address_in_a_flattened_struct_is_carried: Flattened => (Part, All);
    an_address_in_an_untagged_enum_is_carried: Host => (Part, All);
    an_untagged_variant_does_not_become_an_earlier_one: Shadowed => (Part, Part);
    a_list_does_not_become_a_set: SetOrList => (Part, Part);
    a_queue_does_not_become_a_list: ListOrQueue => (Part, Part);
    a_map_does_not_become_another_kind_of_map: Maps => (Part, Part);
    a_pair_does_not_become_another_type_of_pair: Pairs => (Part, Part);
    a_variant_does_not_become_its_namesake_in_another_enum: Commands => (Part, Part);
    collections_in_a_tagged_enum_are_carried: TaggedCollections => (Part, All);
    a_partly_untagged_enum_needs_names: PartlyUntagged => (Part, All);
    an_option_of_nothing_does_not_become_none: Nested => (All, Part);
    shifts_are_noticed_at_any_depth: Deep<Deep<(UnreadVariant, SkipIf)>> => (Part, Part);
    addresses_are_carried_at_any_depth: Deep<(Tagged, IpAddr, SkipIf)> => (Part, All);
}
