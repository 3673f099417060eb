//! The client's side: each function checks one part of the protocol.

use std::thread;
use std::time::{Duration, Instant};

use spinrpc::{Caller, Connection, ErrorKind, Memory, Result, Settings};

use crate::service::{CompatClient, REFUSAL, TOKEN};
use crate::values::{Event, Record, SIZES, pattern};

/// Each call and each wait has this long, which leaves room for a busy emulated guest.
const PATIENCE: Duration = Duration::from_secs(30);

/// A stream from the server has this window in bytes, so that it needs many grants.
const STREAM_WINDOW: usize = 16 << 10;

/// Runs every check over a `Connection`, and then over a `SharedConnection` on another thread.
pub fn check_all(settings: Settings, address: &str) -> Result<()> {
    let builder = Connection::builder().settings(settings).timeout(PATIENCE);
    let refusal = builder.clone().hello("a guess").connect(address).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Refused, "{refusal}");
    assert!(refusal.to_string().contains(REFUSAL), "{refusal}");

    let builder = builder.hello(format!("{TOKEN}ada"));
    let connection = builder.connect(address)?;
    check_over(&CompatClient::new(connection.clone()), || connection.flush().wait())?;
    drop(connection);

    let shared = builder.lazy(address);
    let client = CompatClient::new(shared.clone());
    let caller = thread::spawn(move || check_over(&client, || shared.flush().wait()));
    caller.join().expect("the checks pass over a shared connection")
}

fn check_over(client: &CompatClient<impl Caller>, flush: impl Fn() -> Result<()>) -> Result<()> {
    values_arrive_unchanged(client)?;
    the_hello_and_metadata_arrive(client)?;
    an_application_error_keeps_its_code_and_message(client);
    one_way_messages_are_handled_in_order(client, flush)?;
    dropping_a_call_cancels_its_handler(client)?;
    a_stream_comes_from_the_server(client)?;
    a_stream_goes_to_the_server(client)?;
    a_stream_goes_both_ways(client)?;
    loans_are_pulled_and_pushed(client)
}

fn values_arrive_unchanged(client: &CompatClient<impl Caller>) -> Result<()> {
    assert_eq!(client.next_in_bincode(1, Record::sample(1)).wait()?, Record::sample(2));
    assert_eq!(client.next_in_msgpack(3, Record::sample(3)).wait()?, Record::sample(4));
    assert_eq!(client.events(Event::samples()).wait()?, Event::samples());
    assert!(client.event_in_bincode(Event::Started).wait().is_err());
    assert_eq!(client.scale(vec![1.5, -0.25], Some(2.0)).wait()?, [3.0, -0.5]);
    assert_eq!(client.divide(-42, 6).wait()?, Ok(-7));
    assert_eq!(client.divide(1, 0).wait()?, Err("undefined".into()));
    for size in SIZES {
        let (b, c, d) = (pattern(size / 5), pattern(size / 3), pattern(size));
        let expected = [b"text".as_slice(), &b, &c, &d].concat();
        let joined = client.join_in_bincode("text", &b, c.clone(), d.clone().into()).wait()?;
        assert!(joined == expected, "{size} bytes changed in bincode");
        let joined = client.join_in_msgpack("text", &b, c, d.into()).wait()?;
        assert!(joined == expected, "{size} bytes changed in MessagePack");
    }
    Ok(())
}

fn the_hello_and_metadata_arrive(client: &CompatClient<impl Caller>) -> Result<()> {
    let call = client.introduce().metadata("question", pattern(300)).start();
    let ((name, question), metadata) = call.with_metadata().wait()?;
    assert_eq!((name.as_str(), question), ("ada", Some(pattern(300))));
    assert_eq!(metadata.get("answer"), Some(&pattern(400)[..]));
    Ok(())
}

fn an_application_error_keeps_its_code_and_message(client: &CompatClient<impl Caller>) {
    let error = client.fail(70_000, "as requested").wait().unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::Application, Some(70_000)), "{error}");
    assert!(error.may_have_run() && error.to_string().contains("as requested"), "{error}");
}

fn one_way_messages_are_handled_in_order(
    client: &CompatClient<impl Caller>,
    flush: impl Fn() -> Result<()>,
) -> Result<()> {
    (0..20).try_for_each(|number| client.note(number).wait())?;
    flush()?;
    assert_eq!(client.take_notes().wait()?, Vec::from_iter(0..20));
    Ok(())
}

fn dropping_a_call_cancels_its_handler(client: &CompatClient<impl Caller>) -> Result<()> {
    let wait_until_holding = |count| {
        let deadline = Instant::now() + PATIENCE;
        while client.holding().wait()? != count {
            assert!(Instant::now() < deadline, "the server never had {count} held calls");
        }
        Result::<()>::Ok(())
    };
    // The deadline is too far away to be what ends the handler.
    let call = client.hold().timeout(10 * PATIENCE).start();
    wait_until_holding(1)?;
    drop(call);
    wait_until_holding(0)
}

fn a_stream_comes_from_the_server(client: &CompatClient<impl Caller>) -> Result<()> {
    let records = client.download(50, None).window(STREAM_WINDOW).idle_timeout(PATIENCE).wait()?;
    let records = records.into_iter().collect::<Result<Vec<_>>>()?;
    assert!(records.into_iter().eq((0..50).map(Record::sample)), "the stream's items changed");

    let mut failing = client.download(1, Some(410)).idle_timeout(PATIENCE).wait()?;
    assert_eq!(failing.wait_next().transpose()?, Some(Record::sample(0)));
    assert_eq!(failing.wait_next().transpose().unwrap_err().code(), Some(410));
    Ok(())
}

fn a_stream_goes_to_the_server(client: &CompatClient<impl Caller>) -> Result<()> {
    // Together the chunks exceed the server's window.
    let sizes = SIZES.repeat(5);
    let (mut chunks, mut total) = client.upload().idle_timeout(PATIENCE).wait()?;
    for &size in &sizes {
        chunks.send(pattern(size)).wait()?;
    }
    chunks.finish().wait()?;
    assert_eq!(total.wait()?, sizes.iter().sum::<usize>());
    Ok(())
}

fn a_stream_goes_both_ways(client: &CompatClient<impl Caller>) -> Result<()> {
    let (mut lines, mut shouted) = client.shout().idle_timeout(PATIENCE).wait()?;
    for line in ["both", "", "ways"] {
        lines.send(line.into()).wait()?;
        assert_eq!(shouted.wait_next().transpose()?, Some(line.to_uppercase()));
    }
    lines.finish().wait()?;
    assert_eq!(shouted.wait_next().transpose()?, None);
    Ok(())
}

fn loans_are_pulled_and_pushed(client: &CompatClient<impl Caller>) -> Result<()> {
    // The longer one is more than one RDMA operation moves.
    for len in [100, (1 << 20) + 4097] {
        let (from, mut to) = (Memory::from_owner(pattern(len)), Memory::new(len + 16)?);
        client.reverse(from.readable(..)?, to.writable(3..)?, 5).wait()?;
        let mut expected = [&[0; 8], &pattern(len)[..], &[0; 8]].concat();
        expected.reverse();
        assert!(to.get(..)? == expected, "a loan of {len} bytes changed");
    }
    Ok(())
}
