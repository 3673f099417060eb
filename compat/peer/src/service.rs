//! The service that the peers call, and its server. A handler that panics fails its call.

use std::cell::{Cell, RefCell};
use std::future::pending;

use futures::{StreamExt, TryStreamExt, stream};
use spinrpc::{
    Bytes, Context, Error, Incoming, Memory, Readable, Reply, Result, Server, Settings, Stream,
    Writable,
};

use crate::values::{Event, Record, pattern};

/// The accept hook lets in only a client whose hello starts with this.
pub const TOKEN: &str = "token of ";

/// The accept hook's reason for turning a client away.
pub const REFUSAL: &str = "wrong token";

#[spinrpc::service]
pub trait Compat {
    /// Checks the sample with this id, and returns the next.
    fn next_in_bincode(&self, id: u64, record: Record) -> Record;
    #[wire(codec = "msgpack")]
    fn next_in_msgpack(&self, id: u64, record: Record) -> Record;
    /// Checks the samples, and returns them.
    #[wire(codec = "msgpack")]
    fn events(&self, events: Vec<Event>) -> Vec<Event>;
    /// No call of this works, since bincode cannot read an `Event`. A server that has it still starts.
    fn event_in_bincode(&self, event: Event);
    /// Joins arguments of the types that are copied in bulk.
    fn join_in_bincode(&self, a: &str, b: &[u8], c: Vec<u8>, d: Bytes) -> Vec<u8>;
    #[wire(codec = "msgpack")]
    fn join_in_msgpack(&self, a: &str, b: &[u8], c: Vec<u8>, d: Bytes) -> Vec<u8>;
    fn scale(&self, weights: Vec<f32>, factor: Option<f32>) -> Vec<f32>;
    #[idempotent]
    fn divide(&self, a: i64, b: i64, reply: Reply<Result<i64, String>>);

    /// Returns the name in the hello and the metadata's `question`, and sets the reply's `answer`.
    fn introduce(&self, cx: &Context) -> (String, Option<Vec<u8>>);
    fn fail(&self, cx: &Context, code: u32, message: &str);

    #[oneway]
    fn note(&self, number: u32);
    fn take_notes(&self) -> Vec<u32>;

    /// Never answers, so only a cancellation ends it.
    async fn hold(&self);
    /// Counts the handlers of `hold` that are running.
    fn holding(&self) -> usize;

    /// Sends that many samples, and then fails with `code` if there is one.
    fn download(&self, cx: &Context, count: u64, code: Option<u32>) -> impl Stream<Item = Record>;
    /// Checks that each chunk is the pattern, and returns their total length.
    async fn upload(&self, chunks: Incoming<Vec<u8>>) -> usize;
    #[wire(codec = "msgpack")]
    fn shout(&self, lines: Incoming<String>) -> impl Stream<Item = String>;

    /// Pulls `from` in two parts, checks it, and pushes it in reverse to `to` at `offset`.
    async fn reverse(&self, from: Readable, to: Writable, offset: usize);
}

/// The state that the accept hook gives a connection.
struct User(String);

#[derive(Default)]
struct Handlers {
    notes: RefCell<Vec<u32>>,
    holding: Cell<usize>,
}

/// Counts a handler of `hold` out when that is dropped.
struct Held<'a>(&'a Cell<usize>);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

pub fn start(settings: Settings, address: &str) -> Result<Server> {
    Server::builder()
        .service(|_| CompatServer::new(Handlers::default()))
        .on_connect(|_, hello| match hello.strip_prefix(TOKEN.as_bytes()) {
            Some(name) => Ok(User(String::from_utf8_lossy(name).into())),
            None => Err(REFUSAL.into()),
        })
        .settings(settings)
        .listen(address)
        .start()
}

impl Compat for Handlers {
    fn next_in_bincode(&self, id: u64, record: Record) -> Record {
        assert_eq!(record, Record::sample(id));
        Record::sample(id + 1)
    }

    fn next_in_msgpack(&self, id: u64, record: Record) -> Record {
        self.next_in_bincode(id, record)
    }

    fn events(&self, events: Vec<Event>) -> Vec<Event> {
        assert_eq!(events, Event::samples());
        events
    }

    fn event_in_bincode(&self, _: Event) {}

    fn join_in_bincode(&self, a: &str, b: &[u8], c: Vec<u8>, d: Bytes) -> Vec<u8> {
        [a.as_bytes(), b, &c, &d].concat()
    }

    fn join_in_msgpack(&self, a: &str, b: &[u8], c: Vec<u8>, d: Bytes) -> Vec<u8> {
        self.join_in_bincode(a, b, c, d)
    }

    fn scale(&self, weights: Vec<f32>, factor: Option<f32>) -> Vec<f32> {
        weights.iter().map(|weight| weight * factor.unwrap_or(1.0)).collect()
    }

    fn divide(&self, a: i64, b: i64, reply: Reply<Result<i64, String>>) {
        reply.send(a.checked_div(b).ok_or("undefined".into()));
    }

    fn introduce(&self, cx: &Context) -> (String, Option<Vec<u8>>) {
        assert!(cx.remaining().is_some(), "the call's deadline did not arrive");
        cx.set_reply_metadata("answer", pattern(400));
        let user = cx.state::<User>().expect("the accept hook gave a state");
        (user.0.clone(), cx.metadata().get("question").map(Vec::from))
    }

    fn fail(&self, cx: &Context, code: u32, message: &str) {
        cx.fail(Error::application(code, message.to_owned()));
    }

    fn note(&self, number: u32) {
        self.notes.borrow_mut().push(number);
    }

    fn take_notes(&self) -> Vec<u32> {
        self.notes.take()
    }

    async fn hold(&self) {
        self.holding.set(self.holding.get() + 1);
        let _held = Held(&self.holding);
        pending().await
    }

    fn holding(&self) -> usize {
        self.holding.get()
    }

    fn download(&self, cx: &Context, count: u64, code: Option<u32>) -> impl Stream<Item = Record> {
        let end = stream::poll_fn(move |_| {
            if let Some(code) = code {
                cx.fail(Error::application(code, "the stream failed"));
            }
            None.into()
        });
        stream::iter(0..count).map(Record::sample).chain(end)
    }

    async fn upload(&self, chunks: Incoming<Vec<u8>>) -> usize {
        let total = chunks.try_fold(0, async |total, chunk| {
            assert!(chunk == pattern(chunk.len()), "a chunk changed");
            Ok(total + chunk.len())
        });
        total.await.expect("the upload is finished")
    }

    fn shout(&self, lines: Incoming<String>) -> impl Stream<Item = String> {
        lines.map(|line| line.expect("a line arrives").to_uppercase())
    }

    async fn reverse(&self, from: Readable, to: Writable, offset: usize) {
        let transfers = async {
            let (mut memory, half) = (Memory::new(from.len())?, from.len() / 2);
            from.pull(half, memory.writable(half..)?).await?;
            from.pull(0, memory.writable(..half)?).await?;
            assert!(memory.get(..)? == pattern(from.len()), "the pulled bytes changed");
            memory.get_mut(..)?.reverse();
            to.push(offset, memory.readable(..)?).await
        };
        transfers.await.expect("the loans are pulled and pushed");
    }
}
