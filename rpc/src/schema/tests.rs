#![expect(dead_code)]

use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::time::Duration;

use super::*;
use crate::Bytes;

fn lines<T: Deserialize<'static>>() -> String {
    let text = Schema::of("unary", true, |schema| schema.part::<T>("v")).text;
    text.lines().skip(3).collect::<Vec<_>>().join("; ")
}

/// It refuses every sample.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
struct Picky;

impl TryFrom<String> for Picky {
    type Error = &'static str;

    fn try_from(_: String) -> Result<Self, Self::Error> {
        Err("no")
    }
}

#[test]
fn the_text_of_version_1_does_not_change() {
    #[derive(Deserialize)]
    enum Tree {
        Node(Box<Tree>, Box<Tree>),
        Named { name: String, age: Duration },
        Id(Id),
        Empty,
    }
    #[derive(Deserialize)]
    struct Id(u128);

    let text = Schema::of("stream", true, |schema| {
        schema.argument::<Tree>("tree");
        schema.argument::<BTreeMap<NonZeroU8, Vec<Option<&[u8]>>>>("index");
        schema.part::<()>("outgoing item");
    });
    let expected = "\
the call: stream
the codec: bincode
the arguments: (tree, index)
tree: enum { Node, Named, Id, Empty }
tree::Node: tuple of 2
tree::Node.0: as tree
tree::Node.1: as tree
tree::Named: struct { name, age }
tree::Named.name: string
tree::Named.age: struct { secs, nanos }
tree::Named.age.secs: u64
tree::Named.age.nanos: u32
tree::Id: u128
tree::Empty: ()
index: map
index[key]: u8
index[value]: list
index[value][]: option
index[value][]?: bytes
outgoing item: ()
";
    assert_eq!(text.text, expected);
}

#[test]
fn types_with_the_same_bytes_have_the_same_text() {
    #[derive(Deserialize)]
    struct Meters(usize);
    assert_eq!(lines::<(Vec<u8>, &str, Meters, Box<i8>)>(), lines::<(Bytes, String, u64, i8)>());
    #[derive(Deserialize)]
    struct Key(Vec<u8>);
    assert_eq!(lines::<(Key, Key)>(), lines::<(Bytes, Bytes)>());
}

#[test]
fn two_instances_of_a_generic_type_are_told_apart() {
    let text = lines::<(Result<u8, ()>, Result<u16, ()>)>();
    assert!(text.contains("v.0::Ok: u8") && text.contains("v.1::Ok: u16"), "{text}");
}

#[test]
fn a_type_that_refuses_samples_hides_only_what_follows_it_in_a_tuple() {
    #[derive(Deserialize)]
    struct Fields {
        picky: Picky,
        after: u8,
    }
    assert_eq!(lines::<Fields>(), "v: struct { picky, after }; v.picky: string; v.after: u8");
    assert_eq!(lines::<(Picky, u8)>(), "v: tuple of 2; v.0: string; v.1: unknown");
    assert_eq!(lines::<BTreeMap<Picky, u8>>(), "v: map; v[key]: string; v[value]: u8");
}

#[test]
fn a_cycle_through_a_newtype_ends() {
    #[derive(Deserialize)]
    struct Nest(Vec<Nest>);
    assert_eq!(lines::<Nest>(), "v: list; v[]: as v");

    #[derive(Deserialize)]
    #[serde(transparent)]
    struct Nameless(Option<Box<(Nameless, Nameless)>>);
    assert!(lines::<Nameless>().ends_with("unknown"));
}
