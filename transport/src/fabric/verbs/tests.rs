//! The fabric by itself, on the guest's device.

use std::iter::once;
use std::time::{Duration, Instant};

use super::*;
use crate::fabric::{
    Access, Completion, Lease, Link, Pollers, Progress, Remote, RemoteKey, Sender,
};
use crate::memory::{Extents, Loan, Span};
use crate::terms::Side;

const RING: Ring = Ring::new(4, 64).unwrap();

/// Two connected queue pairs on one manager.
struct Pair {
    /// The client's.
    sender: Link,
    server: Link,
    /// Apart, so that its receives are not posted again unless it is polled.
    server_pollers: Pollers,
    pollers: Pollers,
    verbs: Verbs,
    ids: [Id; 2],
}

fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        if let Some(value) = poll() {
            return value;
        }
    }
}

impl Pair {
    fn new() -> Self {
        Self::with_windows(true)
    }

    /// Without windows, loans get regions.
    fn with_windows(has_windows: bool) -> Self {
        Self::with(has_windows, &Settings::new())
    }

    fn with(has_windows: bool, client_settings: &Settings) -> Self {
        let (mut verbs, settings) = (Verbs::new().expect("this is not the guest"), Settings::new());
        let (_, place) =
            verbs.listen(&Place::Socket("192.0.2.1:0".parse().unwrap()), &settings).unwrap();
        let (client, mut server) = (verbs.resolve(&place, client_settings).unwrap(), None);
        let server = eventually(|| {
            match verbs.next_event()? {
                (id, Event::Resolved) => verbs
                    .prepare(id, WorkerId(0), RING, false)
                    .and_then(|_| verbs.connect(id, b"?"))
                    .unwrap(),
                (id, Event::Requested(_)) => verbs
                    .prepare(id, WorkerId(1), RING, false)
                    .and_then(|_| verbs.accept(id, b"!"))
                    .unwrap(),
                (id, Event::Established(_)) if id != client => server = Some(id),
                _ => {}
            }
            server
        });
        let mut pollers = Pollers::default();
        let terms = |side| Terms::plain(side, RING, 100);
        if !has_windows {
            verbs.socket(client).link.as_mut().unwrap().forgo_windows();
        }
        let sender = verbs.link(client, &terms(Side::Client)).unwrap().attach(0, &mut pollers);
        let ids = [client, server];
        let mut server_pollers = Pollers::default();
        let server =
            verbs.link(server, &terms(Side::Server)).unwrap().attach(1, &mut server_pollers);
        Self { sender, server, server_pollers, pollers, verbs, ids }
    }

    /// Sends a packet, credit or no credit, and waits for its completion.
    fn send(&mut self) -> Result<()> {
        self.sender.post(b"packet", &[])?;
        self.sender.confirm();
        complete(&mut *self.sender, &mut self.pollers)
    }

    /// Lends `loan` to the server. A packet behind the bind shows that it is done.
    fn lend(&mut self, loan: &Loan) -> (Access, Lease) {
        let lent = self.sender.one_sided().unwrap().lend(loan).unwrap().unwrap();
        self.send().unwrap();
        lent
    }

    /// The server writes 8 bytes, or reads them, with no check but the device's.
    fn reach(&mut self, access: &Access, offset: usize, is_read: bool) -> Result<()> {
        let mut ours = Span::from_owner([7; 8]);
        let local = if is_read { ours.lend_mut(once(0..8)) } else { ours.lend(once(0..8)) }?;
        let remote = Remote { access, ranges: &Extents::of(offset..offset + 8), skipped: 0 };
        // SAFETY: the device refuses whatever was not lent.
        let progress = unsafe { self.server.one_sided().unwrap().transfer(&local, remote, 0) }?;
        assert!(matches!(progress, Progress::Started(8)));
        complete(&mut *self.server, &mut self.server_pollers)
    }

    /// Who is told what, after a device event.
    fn report(&mut self, event: DeviceEvent) -> Vec<(Id, String)> {
        let device = self.verbs.devices.iter().next().unwrap();
        self.verbs.on_device_event(&device, &event);
        self.verbs.events.drain(..).map(|(id, event)| (id, format!("{event:?}"))).collect()
    }
}

/// Posts what is queued, and waits for one completion.
fn complete(sender: &mut dyn Sender, pollers: &mut Pollers) -> Result<()> {
    sender.flush()?;
    let slot = eventually(|| {
        let mut outcome = None;
        pollers.poll(1, &mut |_, completion: Completion<'_>| match completion {
            Completion::Sent(slot) => outcome = Some(Ok(slot)),
            Completion::Failed(error) => outcome = Some(Err(error)),
            _ => {}
        });
        outcome
    })?;
    sender.complete(slot);
    Ok(())
}

#[track_caller]
fn is_refused(outcome: Result<()>) {
    assert!(outcome.unwrap_err().to_string().contains("the peer's device refused"));
}

#[test]
fn a_peer_cannot_write_to_a_receive_ring_even_with_its_key() {
    let mut pair = Pair::new();
    // On Soft-RoCE the two keys of a region are one number.
    let (address, key) = pair.verbs.socket(pair.ids[0]).queue_pair().buffers.receives.registered(0);
    let access =
        Access { key: RemoteKey([address.addr() as u64, key.into(), 8]), ..Access::default() };
    is_refused(pair.reach(&access, 0, false));
}

#[test]
fn the_device_refuses_what_is_outside_a_loan_its_rights_or_its_time() {
    for (has_windows, misuse) in
        [true, false].into_iter().flat_map(|windows| (0..4).map(move |misuse| (windows, misuse)))
    {
        let (mut pair, mut memory) =
            (Pair::with_windows(has_windows), Span::allocate(100).unwrap());
        let (access, lease) = pair.lend(&memory.lend_mut(once(11..27)).unwrap());
        pair.reach(&access, 8, false).unwrap();
        is_refused(match misuse {
            0 => pair.reach(&access, 9, false),
            1 => {
                let RemoteKey([address, key, most]) = access.key;
                pair.reach(&Access { key: RemoteKey([address - 1, key, most]), ..access }, 0, false)
            }
            2 => pair.reach(&access, 0, true),
            _ => {
                // SAFETY: the lease is this link's, and the device enforces its keys.
                let is_done = unsafe { pair.sender.one_sided().unwrap().revoke(lease, 0) };
                assert_ne!(is_done, has_windows);
                if has_windows {
                    assert!(memory.get(11..27).is_err());
                    complete(&mut *pair.sender, &mut pair.pollers).unwrap();
                }
                assert!(memory.get(11..27).is_ok());
                pair.reach(&access, 0, false)
            }
        });
        drop(pair);
        assert_eq!(memory.get(0..100).unwrap(), [&[0; 19][..], &[7; 8], &[0; 73]].concat());
    }
}

#[test]
fn a_windows_key_is_useless_on_another_connection() {
    let (mut pair, mut memory) = (Pair::new(), Span::allocate(8).unwrap());
    // It is bound on the server's queue pair, and is then used against the client's, in the same
    // domain.
    let (access, _lease) = pair
        .server
        .one_sided()
        .unwrap()
        .lend(&memory.lend_mut(once(0..8)).unwrap())
        .unwrap()
        .unwrap();
    pair.server.confirm();
    complete(&mut *pair.server, &mut pair.server_pollers).unwrap();
    is_refused(pair.reach(&access, 0, false));
}

#[cfg(feature = "tls")]
#[test]
fn no_key_works_against_a_queue_pair_that_seals_its_loans() {
    for is_unencrypted in [true, false] {
        let settings = Settings::new().tls_name("server").unencrypted_transfers(is_unencrypted);
        let (mut pair, mut memory) = (Pair::with(true, &settings), Span::allocate(8).unwrap());
        memory.allow_lasting_key();
        // The server's own queue pair gives the key out. It is then used against the client's.
        let loan = memory.lend_mut(once(0..8)).unwrap();
        let (access, lease) = pair.server.one_sided().unwrap().lend(&loan).unwrap().unwrap();
        let reached = pair.reach(&access, 0, false);
        if is_unencrypted {
            reached.unwrap()
        } else {
            is_refused(reached)
        }
        drop((pair, lease, loan));
        assert_eq!(memory.get(0..8).unwrap(), [if is_unencrypted { 7 } else { 0 }; 8]);
    }
}

fn counter(name: &str) -> u64 {
    // The kernel serves the counters from a cache that lasts 10 ms.
    std::thread::sleep(Duration::from_millis(30));
    let path = format!("/sys/class/infiniband/rxe0/ports/1/hw_counters/{name}");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

#[test]
fn bypassing_the_credits_moves_the_rnr_counters_and_fails_at_once() {
    let counters = || ["rcvd_rnr_err", "send_rnr_err"].map(counter);
    let (mut pair, before) = (Pair::new(), counters());
    (0..RING.slots()).for_each(|_| pair.send().unwrap());
    assert_eq!(counters(), before, "the whole ring was not posted");
    let error = pair.send().unwrap_err().to_string();
    // `scripts/test-guest` also runs this with a shim that sets the vendor's code.
    let code = std::env::var("QUIRK_VENDOR_ERR").unwrap_or("0x0".into());
    assert!(error.contains("receiver not ready"), "{error}");
    assert!(error.contains(&format!("(IBV_WC_RNR_RETRY_EXC_ERR, vendor_err {code})")), "{error}");
    assert_eq!(counters(), before.map(|count| count + 1));
}

#[test]
fn notify_is_harmless_once_established() {
    let mut pair = Pair::new();
    pair.verbs.notify(pair.ids[1]);
    pair.send().unwrap();
    assert!(pair.verbs.next_event().is_none());
}

/// Soft-RoCE raises none of these, so they are fed in by hand.
#[test]
fn each_device_event_reaches_the_connections_that_it_concerns() {
    let mut pair = Pair::new();
    let [client, server] = pair.ids;
    let ours = pair.verbs.socket(server).queue_pair.clone().unwrap();
    let (queue_pair, queue) = (ours.as_ptr().addr(), ours.reservation().queue().as_ptr().addr());
    for (event, told, words) in [
        (DeviceEvent::DataArrived { queue_pair }, vec![server], "DataArrived"),
        (DeviceEvent::QueuePairFailed { queue_pair }, vec![server], "queue pair had a fatal error"),
        (DeviceEvent::QueueFailed { queue }, vec![server], "completion queue had a fatal error"),
        (DeviceEvent::PortDown { port: 1 }, vec![client, server], "port went down"),
        (DeviceEvent::PortDown { port: 2 }, vec![], ""),
        (DeviceEvent::DeviceFailed, vec![client, server], "device had a fatal error"),
    ] {
        let reports = pair.report(event);
        assert!(
            reports.iter().map(|(id, _)| *id).eq(told)
                && reports.iter().all(|(_, text)| text.contains(words)),
            "{reports:?}"
        );
    }

    for (kind, words) in
        [(RDMA_CM_EVENT_ADDR_CHANGE, "address moved"), (RDMA_CM_EVENT_TIMEWAIT_EXIT, "None")]
    {
        pair.verbs.on_cm_event(CmEvent {
            reads: PeerReads::UNKNOWN,
            id: client,
            kind,
            status: 0,
            private_data: Vec::new(),
            client: None,
        });
        assert!(format!("{:?}", pair.verbs.events.pop_front()).contains(words));
    }
}

#[test]
fn rejects_are_understood_from_infiniband_and_from_iwarp() {
    assert!(matches!(rejection(8, vec![0; 148]), Rejection::NoListener));
    assert!(matches!(rejection(10, vec![0; 148]), Rejection::Stale));
    assert!(matches!(rejection(28, vec![0; 148]), Rejection::Other(_)));
    assert!(matches!(rejection(-libc::ECONNREFUSED, vec![]), Rejection::NoListener));
    assert!(matches!(rejection(-libc::ECONNRESET, b"SPIN".into()), Rejection::Other(_)));
}

#[test]
fn a_post_fails_by_its_result_or_by_its_bad_request() {
    let (none, some) = (std::ptr::null_mut::<u8>(), std::ptr::dangling_mut::<u8>());
    assert!(sys::posted(0, none).is_ok() && sys::posted(0, some).is_err());
    assert_eq!(sys::posted(-libc::ENOMEM, none).unwrap_err().raw_os_error(), Some(libc::ENOMEM));
}
