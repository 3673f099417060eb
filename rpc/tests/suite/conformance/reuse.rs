//! Results that are read where they lie, and buffers that are used again.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{self, Wake, Waker};

use spinrpc::{Bytes, Caller, Connection, Context, ErrorKind, Server, Settings, SharedConnection};

use crate::support::probe::ProbeClient;
use crate::support::{Net, Served, allocations, millis, pattern};

on_every_fabric![
    every_borrowable_result_is_lent_on_either_kind_of_connection,
    a_reader_that_panics_or_blocks_leaves_its_connection_working,
    a_context_that_is_used_again_keeps_nothing_of_the_earlier_call,
];
on_fabric!(lent_on_shm, shm, a_lent_result_and_received_metadata_allocate_nothing);
on_fabric!(shared_on_shm, shm, a_small_shared_call_allocates_on_neither_of_its_threads);
on_fabric!(large_on_shm, shm, large_bytes_share_their_buffers_and_take_no_page_faults);
on_fabric!(nested_on_shm, shm, large_bytes_share_their_buffers_wherever_they_stand);
on_fabric!(one_sided_on_shm, shm, a_shared_connection_reuses_large_buffers_that_go_one_way);
on_fabric!(burst_on_shm, shm, a_shared_connection_gives_the_memory_of_a_burst_back);

type Blob = Bytes;

#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
struct Entry {
    key: Blob,
    value: Option<Blob>,
}

#[spinrpc::service]
trait Shelf {
    /// Returns the entry, and how far apart its key and its value lie in this process.
    fn entry(&self, entry: Entry) -> Result<(Entry, usize), String> {
        Ok((entry.clone(), entry.distance()))
    }

    #[wire(codec = "msgpack")]
    fn named_entry(&self, entry: Entry) -> Result<(Entry, usize), String> {
        self.entry(entry)
    }

    fn bytes(&self, value: Bytes) -> Bytes {
        value
    }

    fn text(&self, value: Option<String>) -> Option<String> {
        value
    }

    fn checked(&self, value: Result<Option<Vec<u8>>, u8>) -> Result<Option<Vec<u8>>, u8> {
        value
    }

    #[wire(codec = "msgpack")]
    fn named(&self, value: Option<Vec<u8>>) -> Option<Vec<u8>> {
        value
    }

    /// Returns the length of the request's `key`, and does with its context what that entry says.
    fn obey(&self, cx: &Context) -> usize {
        match cx.metadata().text("key") {
            Some("fail") => cx.fail(spinrpc::Error::application(1, "asked to")),
            Some("reply") => cx.set_reply_metadata("key", "value"),
            _ => {}
        }
        cx.metadata().get("key").map_or(0, <[u8]>::len)
    }

    fn page_faults(&self) -> i64 {
        page_faults()
    }
}

impl Shelf for () {}

impl Entry {
    /// The number of bytes from the end of the key to the start of the value, which wraps if that comes first.
    fn distance(&self) -> usize {
        let value = self.value.as_ref().unwrap();
        value.as_ptr().addr().wrapping_sub(self.key.as_ptr_range().end.addr())
    }
}

#[allow(unsafe_code)]
fn page_faults() -> i64 {
    // SAFETY: all zeroes is a valid `rusage`, and the call writes only to that.
    unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage.ru_minflt
    }
}

fn serve(net: &Net) -> (Served, ShelfClient) {
    let served = net.serve_with(Server::builder().service(|_| ShelfServer::new(())));
    let shelf = ShelfClient::new(served.client().as_ref().clone());
    (served, shelf)
}

fn every_borrowable_result_is_lent_on_either_kind_of_connection(net: &Net) {
    fn check(shelf: ShelfClient<impl Caller>) {
        for value in [0, 32, 100_000].map(pattern) {
            assert!(shelf.bytes(value.clone().into()).wait_with(|lent| lent == value).unwrap());
            let checked = shelf.checked(Ok(Some(value.clone())));
            assert!(checked.wait_with(|lent| lent == Ok(Some(&value[..]))).unwrap());
            let named = shelf.named(Some(value.clone()));
            assert!(named.wait_with(|lent| lent == Some(&value[..])).unwrap());
        }
        assert!(shelf.text(Some("né".into())).wait_with(|lent| lent == Some("né")).unwrap());
        assert!(shelf.text(None).wait_with(|lent| lent.is_none()).unwrap());
        assert!(shelf.checked(Err(7)).wait_with(|lent| lent == Err(7)).unwrap());
    }
    let (served, shelf) = serve(net);
    check(shelf);
    check(ShelfClient::new(SharedConnection::lazy(served.address())));
}

fn a_reader_that_panics_or_blocks_leaves_its_connection_working(net: &Net) {
    let (_served, shelf) = serve(net);
    let earlier = shelf.text(Some("earlier".into())).start();
    let panic = catch_unwind(AssertUnwindSafe(|| shelf.text(None).wait_with(|_| panic!("mine"))));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"mine"));

    let nested =
        |_: Option<&str>| (shelf.text(None).wait(), shelf.text(Some("later".into())).start());
    let (waited, later) = shelf.text(None).wait_with(nested).unwrap();
    // It fails if the reader ran inside a poll, which depends on when the reply came.
    assert!(matches!(
        waited.map_err(|error| error.kind()),
        Ok(None) | Err(ErrorKind::WouldDeadlock)
    ));
    assert_eq!([earlier, later].map(|call| call.wait().unwrap().unwrap()), ["earlier", "later"]);
}

fn a_context_that_is_used_again_keeps_nothing_of_the_earlier_call(net: &Net) {
    let (_served, shelf) = serve(net);
    for order in ["fail", "reply", "nothing"] {
        let ordered = shelf.obey().metadata("key", order).start().with_metadata().wait();
        assert_eq!(
            ordered.ok().map(|(_, reply)| !reply.is_empty()),
            (order != "fail").then_some(order == "reply")
        );
        let (len, reply) = shelf.obey().start().with_metadata().wait().unwrap();
        assert!(len == 0 && reply.is_empty(), "after {order}");
    }
}

fn a_lent_result_and_received_metadata_allocate_nothing(net: &Net) {
    let (served, shelf) = serve(net);
    let probe = served.client();
    let lend = || assert!(probe.echo(&[7; 32]).wait_with(|reply| reply == [7; 32]).unwrap());
    let trace = || assert_eq!(shelf.obey().metadata("key", [7; 55]).wait().unwrap(), 55);
    (0..100).for_each(|_| (lend(), trace()).0);
    let round = || {
        let before = (probe.allocations().wait().unwrap(), allocations::count());
        (0..1000).for_each(|_| lend());
        let ours = allocations::count() - before.1;
        (0..1000).for_each(|_| trace());
        (probe.allocations().wait().unwrap() - before.0, ours)
    };
    // A thread that loses its core may take a slower path for the first time, in any round.
    let rounds: Vec<_> = (0..10).map(|_| round()).take_while(|counts| *counts != (0, 0)).collect();
    assert!(rounds.len() < 10, "the server and the client have allocated {rounds:?} times");
}

fn a_small_shared_call_allocates_on_neither_of_its_threads(net: &Net) {
    /// It is woken on the background worker, and so can read that thread's count.
    #[derive(Default)]
    struct WorkersCount(AtomicU64);

    impl Wake for WorkersCount {
        fn wake(self: Arc<Self>) {
            self.0.store(allocations::count(), SeqCst);
        }
    }

    let served = net.serve();
    let connection = Connection::builder().lazy(served.address());
    let probe = ProbeClient::new(connection);
    let count = Arc::<WorkersCount>::default();
    let (waker, mut calls) = (Waker::from(count.clone()), Vec::new());
    // Returns the allocations of both threads during 32 calls, if the worker has had to wake this one.
    let mut round = || {
        let before = (allocations::count(), count.0.swap(0, SeqCst));
        calls.extend((0..32).map(|number| probe.add(number, 1).start()));
        let mut last = probe.add(0, 0).start();
        while Pin::new(&mut last).poll(&mut task::Context::from_waker(&waker)).is_pending() {
            std::thread::yield_now();
        }
        calls.drain(..).zip(1..).for_each(|(call, sum)| assert_eq!(call.wait().unwrap(), sum));
        let after = count.0.load(SeqCst);
        (before.1 > 0 && after > 0).then(|| allocations::count() - before.0 + after - before.1)
    };
    // A queue still grows when a batch is longer than any before it, and a timer is moved now and then.
    let rounds: Vec<u64> =
        std::iter::repeat_with(&mut round).take(100_000).flatten().take(300).collect();
    assert!(
        rounds.len() == 300 && rounds.iter().filter(|count| **count > 0).count() < 20,
        "{rounds:?}"
    );
}

fn large_bytes_share_their_buffers_and_take_no_page_faults(net: &Net) {
    let ((_served, shelf), value) = (serve(net), Bytes::from(pattern(1 << 20)));
    let echo = || assert!(shelf.bytes(value.clone()).wait().unwrap() == value);
    let faults = || shelf.page_faults().wait().unwrap() + page_faults();
    (0..20).for_each(|_| echo());
    let (before, _) = (faults(), allocations::take_peak_growth());
    (0..50).for_each(|_| echo());
    assert!(allocations::take_peak_growth() < 1 << 16, "the result was copied");
    // One new buffer would be 256 faults.
    assert!(faults() - before < 256);
}

fn large_bytes_share_their_buffers_wherever_they_stand(net: &Net) {
    let (_served, shelf) = serve(net);
    let entry = Entry { key: pattern(100_001).into(), value: Some(pattern(200_000).into()) };
    // In their message only a tag and a length come between the two, and under `msgpack` a name.
    for (call, between) in [(shelf.entry(entry.clone()), 6), (shelf.named_entry(entry.clone()), 11)]
    {
        let (echoed, on_the_server) = call.wait().unwrap().unwrap();
        assert!(echoed == entry);
        assert_eq!((on_the_server, echoed.distance()), (between, between));
    }
}

fn a_shared_connection_reuses_large_buffers_that_go_one_way(net: &Net) {
    let served = net.serve();
    let (probe, payload) =
        (ProbeClient::new(SharedConnection::lazy(served.address())), pattern(1 << 20));
    let get = || assert_eq!(probe.produce(1 << 20).wait_with(<[u8]>::len).unwrap(), 1 << 20);
    let put = || _ = probe.stamp("name", &payload).wait().unwrap();
    for call in [&get as &dyn Fn(), &put] {
        (0..10).for_each(|_| call());
        // A buffer that one thread allocates and the other frees shows in this thread's balance.
        let before = allocations::bytes_held();
        (0..50).for_each(|_| call());
        let balance = allocations::bytes_held() - before;
        assert!(balance.abs() < 5 << 20, "{balance}");
    }
}

fn a_shared_connection_gives_the_memory_of_a_burst_back(net: &Net) {
    // A connection is seen to be quiet at a check of its keep-alive.
    let settings = Settings::new().keep_alive(millis(1000));
    let served = net.serve_with(Server::builder().settings(settings.clone()));
    let probe = ProbeClient::new(Connection::builder().settings(settings).lazy(served.address()));
    probe.add(0, 0).wait().unwrap();
    let (before, payload) = (allocations::bytes_held_by_process(), pattern(500_000));
    let small: Vec<_> = (0..100_000).map(|number| probe.add(number, 0).start()).collect();
    small.into_iter().zip(0..).for_each(|(call, sum)| assert_eq!(call.wait().unwrap(), sum));
    let large: Vec<_> = (0..100).map(|_| probe.echo(&payload).start()).collect();
    large.into_iter().for_each(|call| assert!(call.wait().unwrap() == payload));
    net.until(|| allocations::bytes_held_by_process() < before + (3 << 20));
}
