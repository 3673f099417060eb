//! A value arrives as it was sent, or its call fails: in arguments, results and items.
//!
//! The codec's own tests try many more types.

use std::cell::Cell;
use std::net::IpAddr;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spinrpc::ErrorKind::{BadArguments, BadReply, Encode};
use spinrpc::testing::TestServer;
use spinrpc::{Incoming, Memory, Readable, Reply, Stream};

use crate::support::{fails, logs};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Op {
    #[serde(skip)]
    Local,
    Read(u8),
    Delete(u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    coupon: Option<u32>,
    quantity: u32,
    items: Vec<u32>,
}

fn order(coupon: Option<u32>) -> Order {
    Order { coupon, quantity: 1, items: vec![500, 1, 7] }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Source {
    Remote { ip: IpAddr, first: Readable, second: Readable },
}

/// Its reader changes it on purpose.
#[derive(Serialize, Deserialize)]
struct Login {
    #[serde(deserialize_with = "lowercase")]
    name: String,
    #[serde(skip_deserializing)]
    id: u32,
    extra: Value,
}

fn lowercase<'de, D: serde::Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    String::deserialize(from).map(|name| name.to_lowercase())
}

#[derive(Serialize, Deserialize)]
struct Document {
    id: u32,
    body: Value,
}

#[spinrpc::service]
trait Values {
    fn ops(&self, ops: Vec<Option<Op>>) -> Vec<Option<Op>> {
        ops
    }
    fn each_op(&self, ops: Incoming<Op>) -> impl Stream<Item = Op> {
        ops.map(Result::unwrap)
    }
    fn op_later(&self, op: Op, reply: Reply<Op>) {
        reply.send(op)
    }

    fn quantity(&self, order: Order) -> u32 {
        order.quantity
    }
    fn order(&self, coupon: Option<u32>) -> Order {
        order(coupon)
    }
    fn orders(&self) -> impl Stream<Item = Order> {
        futures::stream::iter([order(Some(1)), order(None)])
    }
    async fn count(&self, orders: Incoming<Order>) -> usize {
        orders.count().await
    }

    #[wire(codec = "msgpack")]
    fn slices(&self, some: Option<&[u8]>, many: Vec<&[u8]>) -> Vec<u8> {
        [some.unwrap_or_default(), &many.concat()].concat()
    }
    #[wire(codec = "msgpack")]
    fn lengths(&self, before: Readable, source: Source, after: Readable) -> (IpAddr, [usize; 4]) {
        let Source::Remote { ip, first, second } = source;
        (ip, [before, first, second, after].map(|loan| loan.len()))
    }
    #[wire(codec = "msgpack")]
    fn login(&self, login: Login) -> (String, u32, Value) {
        (login.name, login.id, login.extra)
    }

    fn store(&self, _body: Value) {}
    fn document(&self) -> Document;
    fn maybe(&self, is_there: bool) -> Option<Value> {
        is_there.then_some(Value::Null)
    }
    fn documents_made(&self) -> u32;
}

impl Values for Cell<u32> {
    fn document(&self) -> Document {
        Document { id: self.replace(self.get() + 1), body: Value::Null }
    }

    fn documents_made(&self) -> u32 {
        self.get()
    }
}

fn serve() -> (ValuesClient, TestServer) {
    let server = TestServer::new(ValuesServer::new(Cell::new(0))).unwrap();
    (ValuesClient::connect(&server).unwrap(), server)
}

#[test]
fn variants_after_a_skipped_one_arrive_as_themselves() {
    let (client, _server) = serve();
    let ops = vec![Some(Op::Read(7)), None, Some(Op::Delete(7))];
    assert_eq!(client.ops(ops.clone()).wait().unwrap(), ops);
    assert_eq!(client.op_later(Op::Read(7)).wait().unwrap(), Op::Read(7));
    let (mut sender, mut receiver) = client.each_op().wait().unwrap();
    sender.send(Op::Read(7)).wait().unwrap();
    assert_eq!(receiver.wait_next().unwrap().unwrap(), Op::Read(7));
    fails(client.op_later(Op::Local).wait(), Encode, "Op::Local cannot be serialized");
}

#[test]
fn a_value_whose_fields_would_shift_is_refused_with_the_cure() {
    let (client, _server) = serve();
    let cure =
        r#"Order` leaves its field `coupon` out; give the method `#[wire(codec = "msgpack")]`"#;
    assert_eq!(client.quantity(order(Some(9))).wait().unwrap(), 1);
    assert!(!fails(client.quantity(order(None)).wait(), Encode, cure).may_have_run());
    assert_eq!(client.order(Some(9)).wait().unwrap(), order(Some(9)));
    assert!(fails(client.order(None).wait(), Encode, cure).may_have_run());

    let mut orders = client.orders().wait().unwrap();
    assert_eq!(orders.wait_next().unwrap().unwrap(), order(Some(1)));
    fails(orders.wait_next().unwrap(), Encode, cure);
    let (mut sender, mut count) = client.count().wait().unwrap();
    fails(sender.send(order(None)).wait(), Encode, cure);
    sender.send(order(Some(1))).wait().unwrap();
    sender.finish().wait().unwrap();
    assert_eq!(count.wait().unwrap(), 1);
}

#[test]
fn msgpack_carries_byte_slices_inside_other_types() {
    let (client, _server) = serve();
    assert_eq!(client.slices(Some(b"ab"), vec![b"", b"c"]).wait().unwrap(), b"abc");
    assert_eq!(client.slices(None, vec![]).wait().unwrap(), b"");
}

#[test]
fn loans_keep_their_places_in_a_value_that_is_written_twice() {
    let ((client, _server), memory) = (serve(), Memory::new(8).unwrap());
    let (ip, loan) = (IpAddr::from([10, 0, 0, 1]), |len| memory.readable(..len).unwrap());
    let source = Source::Remote { ip, first: loan(2), second: loan(3) };
    assert_eq!(client.lengths(loan(1), source, loan(4)).wait().unwrap(), (ip, [1, 2, 3, 4]));
}

#[test]
fn what_a_reader_changes_on_purpose_is_left_to_it() {
    let (client, _server) = serve();
    let extra = json!({ "a": [1, -2, 0.5, null], "b": "c" });
    let login = Login { name: "Ada".into(), id: 7, extra: extra.clone() };
    assert_eq!(client.login(login).wait().unwrap(), ("ada".into(), 0, extra));
}

#[test]
fn a_type_that_bincode_cannot_carry_is_named_before_the_handler_runs() {
    let ((client, _server), warnings) = logs::during(serve);
    let cure = "`serde_json::value::Value` needs a self-describing codec";
    for method in ["store", "document", "maybe"] {
        let is_about = |line: &str| {
            line.contains(&format!("Values.{method}:")) && line.contains("serde_json::value::Value")
        };
        assert!(warnings.lines().any(is_about), "{warnings}");
    }
    assert_eq!(warnings.matches("msgpack").count(), 3, "{warnings}");

    assert!(!fails(client.store(json!(1)).wait(), BadArguments, cure).may_have_run());
    assert!(!fails(client.document().wait().map(drop), BadReply, cure).may_have_run());
    assert_eq!(client.documents_made().wait().unwrap(), 0);
    assert_eq!(client.maybe(false).wait().unwrap(), None);
    assert!(
        fails(client.maybe(true).wait(), BadReply, "Value>` needs a self-describing")
            .may_have_run()
    );
}
