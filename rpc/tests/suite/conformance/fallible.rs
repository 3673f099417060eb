//! Methods whose `Err` fails their call.

use anyhow::Context as _;
use futures::{StreamExt, stream};
use spinrpc::ErrorKind::*;
use spinrpc::{
    Caller, Connection, Context, Error, Incoming, Memory, Readable, Reply, Result, Server,
    Settings, SharedConnection, Stream, Writable, sleep,
};

use crate::support::{Net, Served, fails, millis, poll_once};

on_every_fabric![
    a_caller_gets_the_code_the_message_and_the_metadata,
    any_error_fails_a_call_with_its_chain_of_causes,
    a_message_is_cut_only_past_its_limit_and_says_so,
    a_stream_fails_to_open_or_fails_at_an_item,
    a_stream_that_fails_to_open_returns_its_loans_after_their_transfers,
];

#[spinrpc::service]
trait Shop {
    #[fallible]
    fn refuse(&self, message: &str, padding: usize) -> Result<u8> {
        Err(Error::application(404, message)
            .with_metadata("retry", "never")
            .with_metadata("padding", vec![7; padding]))
    }

    #[fallible]
    async fn parse(&self, text: &str) -> anyhow::Result<u8> {
        sleep(millis(1)).await;
        if text.is_empty() {
            self.refuse("no text", 0).context("checking")?;
        }
        text.parse().with_context(|| format!("parsing {text}"))
    }

    #[fallible]
    fn read(&self) -> std::io::Result<()> {
        Err(std::io::Error::other(Error::application(5, "no disk")))
    }

    #[fallible]
    fn later(&self, works: bool, reply: Reply<u8>) -> std::result::Result<(), String> {
        works.then(|| reply.send(5)).ok_or("not now".into())
    }

    #[fallible]
    #[oneway]
    #[wire(codec = "msgpack")]
    fn post(&self) -> std::result::Result<(), Box<dyn std::error::Error>> {
        Err("no stamp".into())
    }

    /// It waits before it opens, and fails at the item `bad`.
    #[fallible]
    async fn list(
        &self,
        cx: &Context,
        count: u8,
        bad: u8,
    ) -> Result<impl Stream<Item = Result<u8>>> {
        sleep(millis(2)).await;
        if count == 0 {
            self.refuse("empty", 0)?;
        }
        cx.set_reply_metadata("count", [count]);
        Ok(stream::iter(0..count)
            .map(move |item| if item == bad { self.refuse("bad", 0) } else { Ok(item) }))
    }

    #[fallible]
    async fn first(&self, mut items: Incoming<u8>) -> Result<u8> {
        items.recv().await.unwrap_or_else(|| self.refuse("no items", 0))
    }

    /// Fails while a push and a pull are under way.
    #[fallible]
    fn spill(&self, into: Writable, from: Readable) -> Result<impl Stream<Item = u8>> {
        let mut push =
            Box::pin(into.push(0, Memory::from_owner(vec![7; into.len()]).readable(..)?));
        let mut pull = Box::pin(from.pull(0, Memory::new(from.len())?.writable(..)?));
        poll_once(&mut push);
        poll_once(&mut pull);
        self.refuse("spilt", 0).map(|_| stream::empty())
    }
}

impl Shop for () {}

fn serve(net: &Net) -> Served {
    let shop = std::sync::Arc::new(());
    net.serve_with(Server::builder().service(move |_| ShopServer::shared(shop.clone())))
}

fn connect(served: &Served) -> ShopClient {
    ShopClient::new(served.client().as_ref().clone())
}

fn a_caller_gets_the_code_the_message_and_the_metadata(net: &Net) {
    fn check(shop: ShopClient<impl Caller>) {
        let message = "नहीं मिला\n\u{1b}[2J";
        let error = shop.refuse(message, 3).wait().unwrap_err();
        assert_eq!(
            (error.code(), error.message(), error.may_have_run()),
            (Some(404), message, true)
        );
        assert_eq!(
            ["retry", "padding", "other"].map(|key| error.metadata(key)),
            [Some(&b"never"[..]), Some(&[7; 3]), None]
        );
        assert_eq!(error.to_string(), r"Shop.refuse: नहीं मिला\n\u{1b}[2J");
    }
    let served = serve(net);
    check(connect(&served));
    check(ShopClient::new(SharedConnection::lazy(served.address())));
}

fn any_error_fails_a_call_with_its_chain_of_causes(net: &Net) {
    let served = serve(net);
    let shop = connect(&served);
    let told = |error: Error| (error.code().unwrap(), error.message().to_owned());
    assert_eq!(shop.parse("7").wait().unwrap(), 7);
    assert_eq!(
        told(shop.parse("x").wait().unwrap_err()),
        (0, "parsing x: invalid digit found in string".into())
    );
    let wrapped = shop.parse("").wait().unwrap_err();
    assert_eq!(wrapped.metadata("retry").unwrap(), b"never");
    assert_eq!(told(wrapped), (404, "checking: no text".into()));
    assert_eq!(told(shop.read().wait().unwrap_err()), (5, "no disk".into()));
    assert_eq!(told(shop.later(false).wait().unwrap_err()), (0, "not now".into()));
    assert_eq!(shop.later(true).wait().unwrap(), 5);
    shop.post().wait().unwrap();
    assert_eq!(told(shop.as_ref().flush().wait().unwrap_err()), (0, "no stamp".into()));
}

fn a_message_is_cut_only_past_its_limit_and_says_so(net: &Net) {
    let served = serve(net);
    let (shop, longest) = (connect(&served), "é".repeat(32 << 10));
    assert!(shop.refuse(&longest, 60_000).wait().unwrap_err().message() == longest);
    let cut = shop.refuse(&format!("{longest}!"), 0).wait().unwrap_err();
    assert!(cut.message().ends_with("é… (cut from 65537 bytes)") && cut.to_string().len() < 1100);

    let narrow = Connection::builder().settings(Settings::new().max_message_size(100));
    let error = ShopClient::new(narrow.connect(served.address()).unwrap())
        .refuse("sorry", 5000)
        .wait()
        .unwrap_err();
    assert_eq!(
        (error.code(), error.message()),
        (Some(404), "(its metadata was too large to send) sorry")
    );
}

fn a_stream_fails_to_open_or_fails_at_an_item(net: &Net) {
    fn check(shop: ShopClient<impl Caller>) {
        assert!(fails(shop.list(0, 9).wait(), Application, "empty").may_have_run());
        let mut items = shop.list(5, 2).wait().unwrap();
        assert_eq!(items.opening_metadata().get("count").unwrap(), [5]);
        assert_eq!(
            [items.wait_next().unwrap().unwrap(), items.wait_next().unwrap().unwrap()],
            [0, 1]
        );
        let error = items.wait_next().unwrap().unwrap_err();
        assert_eq!((error.message(), error.metadata("retry")), ("bad", Some(&b"never"[..])));
        assert!(items.wait_next().is_none());
        assert_eq!(shop.list(3, 9).wait().unwrap().into_iter().map(Result::unwrap).sum::<u8>(), 3);

        // A stream that is dropped before it opens leaves no call in the window.
        drop(shop.list(3, 9).start());
        let (mut sender, mut first) = shop.first().wait().unwrap();
        sender.finish().wait().unwrap();
        fails(first.wait(), Application, "no items");
    }
    let served =
        net.serve_with(Server::builder().call_window(1, 1 << 20).service(|_| ShopServer::new(())));
    check(connect(&served));
    check(ShopClient::new(SharedConnection::lazy(served.address())));
}

fn a_stream_that_fails_to_open_returns_its_loans_after_their_transfers(net: &Net) {
    let served = serve(net);
    let (shop, mut memory) = (connect(&served), Memory::new(2 << 20).unwrap());
    let from = Memory::new(2 << 20).unwrap();
    for _ in 0..3 {
        fails(
            shop.spill(memory.writable(..).unwrap(), from.readable(..).unwrap()).wait(),
            Application,
            "spilt",
        );
        memory.get_mut(..).unwrap().fill(0);
        shop.as_ref().ping().wait().unwrap();
        assert!(
            memory.get(..).unwrap().iter().all(|byte| *byte == 0),
            "a push landed after the loan"
        );
    }
}

#[test]
fn an_error_keeps_its_source() {
    let error = Error::from(std::io::Error::from(std::io::ErrorKind::NotFound));
    let source = std::error::Error::source(&error).unwrap().downcast_ref::<std::io::Error>();
    assert_eq!((error.kind(), source.unwrap().kind()), (System, std::io::ErrorKind::NotFound));
}
