//! Polls a worker's rings, at a cost in proportion to the active ones.
//!
//! A ring that stays empty is parked: its writer is told that the reader sleeps, and so follows its
//! next packet with a byte on the socket and a step of the worker's [wake
//! counter](super::wake_counter).
//!
//! A poll only reads rings and counts down. All that is rare (parking, draining, and telling a
//! writer that its reader stays awake) happens in a ring's review, when its countdown ends.

use std::collections::BTreeMap;
use std::mem;
use std::os::fd::AsFd;
use std::slice::SliceIndex;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::link::Inlet;
use super::ring::FIRST_LINE_BYTES;
use super::socket::{self, UnixSocket};
use super::wake_counter::OwnCounter;
use crate::Error;
use crate::fabric::{Completion, Key, Poller, Sink};
use crate::os::epoll::{BATCH, Readiness, SleepSet, Watched};

/// The most packets that one ring yields before the next has its turn.
const BURST: usize = 16;

/// A worker with no more rings than this never parks one, since polling them costs next to nothing.
const FEW_RINGS: usize = 8;

/// With more active rings than this, a turn takes longer than a call should.
const MANY_RINGS: usize = 64;

/// How many polls of a ring lie between its reviews.
const REVIEW_INTERVAL: u32 = 1 << 8;

/// While many rings are active, one is parked after this many empty polls, which have cost about as
/// much as its wake-up will.
const PATIENCE: u32 = 1 << 10;
/// While few are active, an empty ring is parked once the active ones have had this many polls in
/// all: some milliseconds.
const LONG_PATIENCE: usize = 1 << 19;

/// After this many turns and packets, the sockets get a look though the counter has not moved, in
/// case a peer has turned it back.
const LOOK_INTERVAL: usize = 1 << 14;

/// After this many packets in a row without asking to be woken, a spinning reader spares its writer
/// the fence again.
const WAKEFUL_PACKETS: u32 = 256;

#[derive(Default)]
pub(crate) struct RingPoller {
    active: Vec<Polled>,
    /// The ring that goes first, so that a tight budget still reaches them all.
    first: usize,
    /// The rings that the last poll's reviews have found idle.
    idle: Vec<Key>,
    /// Whether a ring may be parked or idle, or `first` may be other than zero.
    is_crowded: bool,
    /// Private memory, where a packet holds still while it is parsed.
    packet: Vec<u8>,
    /// The parked rings, for as long as there is one.
    parked: Option<ParkedRings>,
    /// By key, where each active ring is.
    places: BTreeMap<Key, usize>,
}

struct ParkedRings {
    rings: BTreeMap<Key, Polled>,
    sockets: Watched<Readiness>,
    /// There is one counter, unless the worker has taken over connections that were made for it
    /// before it began.
    counters: Vec<Arc<OwnCounter>>,
    /// The sum of the counters at the last look at the sockets.
    wakes: u32,
    until_look: usize,
}

impl ParkedRings {
    fn new() -> Option<Self> {
        let sockets = Watched::new(Readiness::new().ok()?);
        Some(Self {
            rings: BTreeMap::new(),
            sockets,
            counters: Vec::new(),
            wakes: 0,
            until_look: 0,
        })
    }

    #[inline]
    fn count_wakes(&self) -> u32 {
        self.counters.iter().fold(0, |sum, own| sum.wrapping_add(own.counter.count()))
    }
}

/// One ring that a worker polls. Its points in time, such as `reviewed_at`, are values of
/// [`posted`](super::ring::Reader::posted).
struct Polled {
    key: Key,
    inlet: Inlet,
    socket: Watched<Arc<UnixSocket>>,
    until_review: u32,
    reviewed_at: u32,
    /// How many polls in a row were empty, as of the last review.
    empty_polls: u32,
    /// When a reader that normally spins last asked to be woken.
    slept_at: Option<u32>,
    /// When the ring was asked to drain.
    draining_from: Option<u32>,
}

impl Polled {
    /// Delivers the next packet, which states this length.
    #[inline(always)]
    fn deliver(&mut self, len: usize, buffer: &mut [u8], sink: &mut impl Sink) {
        if len > FIRST_LINE_BYTES {
            return self.deliver_long(len, buffer, sink);
        }
        let mut line = self.inlet.reader.read_line();
        sink.take_packet(self.key, &mut line[..len]);
        self.inlet.reader.post_receives(1);
    }

    #[inline(never)]
    fn deliver_long(&mut self, len: usize, buffer: &mut [u8], sink: &mut impl Sink) {
        if len > self.inlet.reader.ring.slot_bytes() {
            let offence = Error::protocol("it corrupted the shared ring");
            return sink.take(self.key, Completion::Failed(offence));
        }
        self.inlet.reader.read(&mut buffer[..len]);
        sink.take_packet(self.key, &mut buffer[..len]);
        self.inlet.reader.post_receives(1);
    }

    /// Counts a poll.
    #[inline]
    fn is_due_for_review(&mut self) -> bool {
        self.until_review -= 1;
        self.until_review == 0
    }

    /// Does the ring's rare work, and returns whether it has joined the `idle` ones, which have been
    /// empty for long enough to be parked.
    #[cold]
    fn review(&mut self, sink: &mut impl Sink, idle: &mut Vec<Key>) -> bool {
        let reader = &self.inlet.reader;
        let packets_since = |moment: u32| reader.posted().wrapping_sub(moment);
        if self.slept_at.take_if(|moment| packets_since(*moment) >= WAKEFUL_PACKETS).is_some() {
            reader.stay_awake();
        }
        if let Some(moment) = self.draining_from {
            // No more than a ringful of packets can date from before the request.
            if !reader.is_empty() && packets_since(moment) as usize <= reader.ring.slots() {
                self.until_review = 1;
                return false;
            }
            self.draining_from = None;
            sink.take(self.key, Completion::Drained);
        }
        let was_empty = packets_since(self.reviewed_at) == 0;
        self.empty_polls =
            if was_empty { self.empty_polls.wrapping_add(REVIEW_INTERVAL) } else { 0 };
        (self.until_review, self.reviewed_at) = (REVIEW_INTERVAL, reader.posted());
        let is_idle = was_empty && self.empty_polls.is_multiple_of(PATIENCE);
        idle.extend(is_idle.then_some(self.key));
        is_idle
    }

    /// Asks the writer for a wake-up, and returns whether it is sure to notice. If it is not, it
    /// will be when it is next asked.
    fn ask_to_be_woken(&mut self) -> bool {
        self.slept_at = (!self.inlet.is_sleeper).then(|| self.inlet.reader.posted());
        self.inlet.reader.ask_to_be_woken()
    }

    fn can_park(&mut self) -> bool {
        let is_sure = self.ask_to_be_woken();
        fence(Ordering::SeqCst);
        is_sure && self.inlet.reader.is_empty()
    }
}

impl RingPoller {
    pub(super) fn add(&mut self, key: Key, inlet: Inlet, socket: Arc<UnixSocket>) {
        self.packet.resize(self.packet.len().max(inlet.reader.ring.slot_bytes()), 0);
        self.activate(Polled {
            key,
            reviewed_at: inlet.reader.posted(),
            inlet,
            socket: Watched::new(socket),
            until_review: REVIEW_INTERVAL,
            empty_polls: 0,
            slept_at: None,
            draining_from: None,
        });
    }

    /// Polls the rings, as [`Pollers::poll`](crate::fabric::Pollers::poll) describes.
    ///
    /// A ring that is parked or unparked counts as work, so that no sleep follows this poll: one
    /// that is unparked is no longer armed.
    #[inline(always)]
    pub fn poll(&mut self, budget: usize, sink: &mut impl Sink) -> bool {
        if self.is_crowded {
            return self.poll_crowd(budget, sink);
        }
        debug_assert!(self.idle.is_empty() && self.first == 0 && self.parked.is_none());
        match &mut self.active[..] {
            // A poll without a loop keeps its values in registers.
            [only] => {
                if only.is_due_for_review() {
                    self.is_crowded = only.review(sink, &mut self.idle);
                }
                let Some(len) = only.inlet.reader.next_len() else { return false };
                only.deliver(len, &mut self.packet, sink);
                if !sink.is_satisfied() && !only.inlet.reader.is_empty() && budget > 1 {
                    self.pass(.., budget - 1, sink);
                }
                true
            }
            _ => self.pass(.., budget, sink) < budget,
        }
    }

    /// Polls when there are idle or parked rings, or when the last poll ran out of budget.
    #[cold]
    #[inline(never)]
    fn poll_crowd(&mut self, budget: usize, sink: &mut impl Sink) -> bool {
        let has_moved_any = self.park_idle() | self.look_if_due();
        let first = mem::take(&mut self.first).min(self.active.len());
        let mut left = self.pass(first.., budget, sink);
        if left > 0 {
            left = self.pass(..first, left, sink);
        }
        if let Some(parked) = &mut self.parked {
            parked.until_look = parked.until_look.saturating_sub(budget - left);
        }
        self.is_crowded = self.parked.is_some() || self.first != 0 || !self.idle.is_empty();
        has_moved_any | (left < budget)
    }

    /// Polls some of the active rings once, and returns how much of the budget is `left`.
    #[inline(never)]
    fn pass(
        &mut self,
        range: impl SliceIndex<[Polled], Output = [Polled]>,
        mut left: usize,
        sink: &mut impl Sink,
    ) -> usize {
        for polled in &mut self.active[range] {
            if polled.is_due_for_review() {
                self.is_crowded |= polled.review(sink, &mut self.idle);
            }
            while let Some(len) = polled.inlet.reader.next_len() {
                polled.deliver(len, &mut self.packet, sink);
                left -= 1;
                if left.is_multiple_of(BURST) {
                    if left == 0 {
                        let key = polled.key;
                        return self.stop_after(key);
                    }
                    break;
                }
            }
        }
        left
    }

    /// Ends a pass that has used up its budget. The next starts with the ring after this one.
    #[cold]
    fn stop_after(&mut self, key: Key) -> usize {
        self.first = (self.places[&key] + 1) % self.places.len();
        self.is_crowded = true;
        0
    }

    fn activate(&mut self, polled: Polled) {
        self.places.insert(polled.key, self.active.len());
        self.active.push(polled);
        self.idle.reserve(self.active.len()); // So that a poll never allocates for it.
    }

    fn deactivate(&mut self, index: usize) -> Polled {
        let polled = self.active.swap_remove(index);
        self.places.extend(self.active.get(index).map(|moved| (moved.key, index)));
        self.places.remove(&polled.key);
        debug_assert_eq!(self.places.len(), self.active.len());
        polled
    }

    fn parked_count(&self) -> usize {
        self.parked.as_ref().map_or(0, |parked| parked.rings.len())
    }

    /// Parks those of the idle rings that are worth it, and returns whether there were any.
    fn park_idle(&mut self) -> bool {
        let mut parked_any = false;
        while let Some(key) = self.idle.pop() {
            // The ring may have been released since its review.
            let place = self.places.get(&key).copied();
            parked_any |= place.is_some_and(|place| self.park_if_worth_it(place));
        }
        parked_any
    }

    fn park_if_worth_it(&mut self, index: usize) -> bool {
        let active = self.active.len();
        let are_few = active + self.parked_count() <= FEW_RINGS;
        let polled = &mut self.active[index];
        if are_few {
            polled.empty_polls = 0;
            return false;
        }
        let is_idle = active > MANY_RINGS || polled.empty_polls as usize * active >= LONG_PATIENCE;
        is_idle && polled.can_park() && self.park(index).is_some()
    }

    /// Parks an active ring. Without a descriptor to spare, it returns `None` and the ring stays
    /// active.
    fn park(&mut self, index: usize) -> Option<()> {
        let polled = &mut self.active[index];
        polled.empty_polls = 0;
        if self.parked.is_none() {
            self.parked = ParkedRings::new();
        }
        self.parked.as_ref()?.sockets.watch(polled.socket.as_fd(), polled.key as u64).ok()?;
        let (polled, parked) = (self.deactivate(index), self.parked.as_mut()?);
        if !parked.counters.iter().any(|own| Arc::ptr_eq(own, &polled.inlet.own_counter)) {
            parked.counters.push(polled.inlet.own_counter.clone());
        }
        parked.until_look = 0; // The ring's wake may have been counted already.
        parked.rings.insert(polled.key, polled);
        Some(())
    }

    /// Makes a ring active, if it is parked.
    fn unpark(&mut self, key: Key) {
        let Some(parked) = &mut self.parked else { return };
        let Some(polled) = parked.rings.remove(&key) else { return };
        parked.sockets.unwatch(polled.socket.as_fd());
        self.parked.take_if(|parked| parked.rings.is_empty());
        socket::clear(&polled.socket);
        polled.inlet.reader.may_sleep();
        self.activate(polled);
    }

    /// Looks at the sockets if a counter has moved or it is time to, and returns whether that
    /// unparked a ring.
    fn look_if_due(&mut self) -> bool {
        let Some(parked) = &mut self.parked else { return false };
        parked.until_look = parked.until_look.saturating_sub(1);
        (parked.until_look == 0 || parked.count_wakes() != parked.wakes) && self.look()
    }

    /// Unparks the rings whose sockets are readable, and returns whether there were any.
    #[cold]
    fn look(&mut self) -> bool {
        let Some(parked) = &mut self.parked else { return false };
        parked.wakes = parked.count_wakes();
        let keys = parked.sockets.ready();
        parked.until_look = if keys.len() == BATCH { 0 } else { LOOK_INTERVAL };
        for key in &keys {
            self.unpark(*key as Key);
        }
        !keys.is_empty()
    }
}

impl Poller for RingPoller {
    fn arm(&mut self, sleep_set: &SleepSet<'_>) -> bool {
        let mut was_woken = false;
        let mut is_sure = (self.parked.as_mut())
            .is_none_or(|parked| parked.sockets.arm(sleep_set, |_| was_woken = true));
        if was_woken {
            self.look();
        }
        for polled in &mut self.active {
            is_sure &= polled.socket.arm(sleep_set, |socket| socket::clear(socket));
            is_sure &= polled.ask_to_be_woken();
        }
        fence(Ordering::SeqCst);
        is_sure
    }

    fn is_unused(&self) -> bool {
        self.active.is_empty() && self.parked.is_none()
    }

    fn drain(&mut self, key: Key) {
        self.unpark(key);
        if let Some(polled) = self.places.get(&key).map(|index| &mut self.active[*index]) {
            (polled.draining_from, polled.until_review) = (Some(polled.inlet.reader.posted()), 1);
        }
    }

    fn release(&mut self, key: Key) {
        self.unpark(key);
        if let Some(&index) = self.places.get(&key) {
            self.deactivate(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;
    use crate::fabric::shm::ring::{Reader, Writer};
    use crate::fabric::shm::segment::Segment;
    use crate::ring::Ring;

    #[test]
    fn parking_and_unparking_count_as_work_and_every_counter_is_heard() {
        let (ring, mut poller) = (Ring::new(1, 64).unwrap(), RingPoller::default());
        let add = |key| {
            let ((segment, file), (ours, theirs)) =
                (Segment::create(ring).unwrap(), UnixDatagram::pair().unwrap());
            let own_counter = Arc::new(OwnCounter::new().unwrap());
            let inlet = Inlet {
                reader: Reader::new(segment, ring),
                own_counter: own_counter.clone(),
                is_sleeper: false,
            };
            poller.add(
                key,
                inlet,
                Arc::new(UnixSocket::open(|| Ok::<_, ()>(ours.into())).unwrap()),
            );
            (Writer::new(Segment::open(&file, ring).unwrap()), theirs, own_counter)
        };
        let mut peers: Vec<_> = (0..=FEW_RINGS).map(add).collect();
        while !poller.active.is_empty() {
            let parked = poller.parked_count();
            assert_eq!(
                poller.poll(32, &mut |_, _: Completion<'_>| unreachable!()),
                poller.parked_count() > parked
            );
        }

        assert!(!poller.poll(32, &mut |_, _: Completion<'_>| unreachable!()));
        for (key, (writer, socket, own_counter)) in peers.iter_mut().enumerate() {
            // The byte comes without its packet, as a stale one does.
            socket.send(&[0]).unwrap();
            own_counter.counter.increment();
            assert_eq!(
                (poller.poll(32, &mut |_, _: Completion<'_>| unreachable!()), poller.active.len()),
                (true, key + 1)
            );
            writer.write(b"late", &[]).unwrap();
            assert!(poller.poll(32, &mut |from, _: Completion<'_>| assert_eq!(from, key)));
        }
    }
}
