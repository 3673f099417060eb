//! The spans of calls, and the trace that goes from one server to the next.

use spinrpc::testing::TestServer;
use spinrpc::{Connection, Context, Error, Result, Server, Tracing, sleep};

use crate::support::logs::Log;
use crate::support::millis;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

#[spinrpc::service]
trait Hop {
    /// Returns the `traceparent` and the `tracestate` that it was sent.
    fn last(&self, cx: &Context) -> [String; 2] {
        tracing::warn!("at the end");
        ["traceparent", "tracestate"].map(|key| cx.metadata().text(key).unwrap_or_default().into())
    }

    #[fallible]
    async fn forward(&self, cx: &Context, to: &str) -> Result<[String; 2]> {
        sleep(millis(1)).await;
        tracing::warn!("on the way");
        let next = Connection::builder().interceptor(Tracing).connect_async(to).await?;
        HopClient::new(next).last().within(cx).await
    }

    #[fallible]
    async fn bounce(&self, cx: &Context) -> Result<[String; 2]> {
        HopClient::new(cx.peer().connection()?).last().await
    }

    #[fallible]
    fn fail(&self) -> Result<()> {
        Err(Error::application(1, "no luck"))
    }
}

impl Hop for () {}

fn serve() -> (TestServer, HopClient) {
    let server = TestServer::start(
        Server::builder().service(|_| HopServer::new(())).interceptor(|_| Tracing),
    )
    .unwrap();
    let client =
        HopClient::new(Connection::builder().interceptor(Tracing).connect(&server).unwrap());
    (server, client)
}

#[test]
fn a_trace_goes_on_through_a_handler_that_waits_and_its_events_are_in_its_span() {
    let log = Log::default();
    let _guard = log.subscribe_to_spans();
    let (server, hop) = serve();
    let given = format!("00-{}-00f067aa0ba902b7-00", TRACE.to_uppercase());
    let call =
        hop.forward(server.as_ref()).metadata("traceparent", given).metadata("tracestate", "a=b");
    let [parent, state] = call.wait().unwrap();
    let ["00", TRACE, nested_id, "00"] = parent.split('-').collect::<Vec<_>>()[..] else {
        panic!("{parent}")
    };
    assert_eq!(state, "a=b");
    hop.fail().wait().unwrap_err();

    let text = log.text();
    let has_line =
        |words: &[&str]| text.lines().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(
        has_line(&[
            "Hop.forward side=server",
            TRACE,
            "parent_id=00f067aa0ba902b7",
            "peer=shm://",
            "on the way"
        ]),
        "{text}"
    );
    assert!(
        has_line(&["Hop.last side=server", &format!("parent_id={nested_id}"), "at the end"]),
        "{text}"
    );
    assert!(
        has_line(&[
            "Hop.forward side=server",
            "Hop.last side=client",
            &format!("span_id={nested_id}"),
            "close"
        ]),
        "{text}"
    );
    assert!(
        ["server", "client"].iter().all(|side| has_line(&[
            &format!("Hop.fail side={side}"),
            "no luck",
            "close"
        ])),
        "{text}"
    );
    assert!(!has_line(&["Hop.fail", TRACE]), "{text}");
}

#[test]
fn a_call_without_a_valid_traceparent_starts_a_trace() {
    let (_server, hop) = serve();
    let invalid = [
        "",
        "00-zz",
        &format!("00-{}-00f067aa0ba902b7-01", "0".repeat(32)),
        &format!("ff-{TRACE}-00f067aa0ba902b7-01"),
    ];
    let mut traces = invalid
        .map(|given| hop.last().metadata("traceparent", given).wait().unwrap()[0][3..35].to_owned())
        .to_vec();
    traces.extend([TRACE.into(), "0".repeat(32)]);
    assert_eq!(traces.iter().collect::<std::collections::BTreeSet<_>>().len(), 6);
}

#[test]
fn a_trace_goes_on_in_a_call_back_to_the_client() {
    let (server, _) = serve();
    let connection = Connection::builder()
        .serve(Server::builder().service(|_| HopServer::new(())))
        .connect(&server);
    let call = HopClient::new(connection.unwrap())
        .bounce()
        .metadata("traceparent", format!("00-{TRACE}-00f067aa0ba902b7-01"));
    assert!(call.wait().unwrap()[0].contains(TRACE));
}
