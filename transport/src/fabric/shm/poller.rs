//! Polls a worker's rings, at a cost in proportion to the active ones.
//!
//! A ring that stays empty is parked: its writer is told that the reader sleeps, and so follows its next
//! packet with a byte on the socket and a [knock](super::knocker).

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::knocker::Door;
use super::link::Inlet;
use super::ring::Reader;
use super::segment::Segment;
use super::socket::{self, UnixSocket};
use crate::fabric::readiness::{BATCH, Watched};
use crate::fabric::{Alarm, Completion, Key, Poller, Readiness, Sink};

/// How many packets one ring yields before the next has its turn.
const BURST: usize = 16;

/// To poll this many rings costs next to nothing. A worker with no more never parks one.
const FEW_RINGS: usize = 8;

/// With more active than this, a turn takes longer than a call should.
const MANY_RINGS: usize = 64;

/// While many are active, one is parked after this many empty polls, which have cost about as much as its
/// wake-up will.
const PATIENCE: u32 = 1 << 10;
/// Otherwise it is parked once the active ones have had this many polls in all: some milliseconds.
const LONG_PATIENCE: usize = 1 << 19;

/// After this many turns and packets, the sockets get a look without a knock, in case a peer has hidden one.
const LOOK_INTERVAL: usize = 1 << 14;

/// After this many packets in a row without a doze, a spinning reader spares its writer the fence again.
const WAKEFUL_PACKETS: usize = 256;

#[derive(Default)]
pub(super) struct RingPoller {
    active: Vec<Polled>,
    /// The ring that goes first, so that a tight budget still reaches them all.
    next: usize,
    /// Private memory, where a packet holds still while it is parsed.
    packet: Vec<u8>,
    parked: BTreeMap<Key, Polled>,
    /// The sockets of the parked rings. It lasts as long as one is.
    lot: Option<Lot>,
    /// By key, where each active ring is.
    places: BTreeMap<Key, usize>,
}

struct Lot {
    sockets: Watched<Readiness>,
    /// One, unless the worker has taken over connections that were made for it before it began.
    doors: Vec<Arc<Door>>,
    knocks: u32,
    until_look: usize,
}

impl Lot {
    #[inline]
    fn count_knocks(&self) -> u32 {
        self.doors.iter().fold(0, |sum, door| sum.wrapping_add(door.knocker.count()))
    }
}

struct Polled {
    key: Key,
    reader: Reader<Segment>,
    empty_polls: u32,
    /// Whether its worker has said that it sleeps.
    is_sleeper: bool,
    /// Packets to go until it is wakeful again, or zero.
    drowsiness: usize,
    /// While draining, how many more packets can date from before the request.
    drain_within: Option<usize>,
    socket: Watched<Arc<UnixSocket>>,
    door: Arc<Door>,
}

impl Polled {
    #[inline]
    fn poll(&mut self, limit: usize, packet: &mut [u8], sink: &mut Sink<'_>) -> usize {
        let mut count = 0;
        while count < limit {
            match self.reader.read(packet) {
                Ok(Some(packet)) => sink(self.key, Completion::Received(packet)),
                Ok(None) => break,
                Err(offence) => {
                    sink(self.key, Completion::Failed(offence));
                    return count + 1;
                }
            }
            count += 1;
        }
        if count > 0 {
            self.reader.post_receives(count);
            if self.drowsiness > 0 {
                self.wake_up(count);
            }
        }
        self.empty_polls = if count > 0 { 0 } else { self.empty_polls + 1 };
        if let Some(left) = self.drain_within {
            self.drain_within = left.checked_sub(count).filter(|_| count == limit);
            if self.drain_within.is_none() {
                sink(self.key, Completion::Drained);
            }
        }
        count
    }

    #[cold]
    fn wake_up(&mut self, packets: usize) {
        self.drowsiness = self.drowsiness.saturating_sub(packets);
        if self.drowsiness == 0 {
            self.reader.stay_awake();
        }
    }

    /// Returns whether the writer is sure to notice. If not, it is the next time.
    fn doze(&mut self) -> bool {
        self.drowsiness = if self.is_sleeper { 0 } else { WAKEFUL_PACKETS };
        self.reader.doze()
    }

    fn can_park(&mut self) -> bool {
        let is_sure = self.doze();
        fence(Ordering::SeqCst);
        is_sure && self.reader.is_empty()
    }
}

impl RingPoller {
    pub fn add(&mut self, key: Key, inlet: Inlet, socket: Arc<UnixSocket>) {
        let Inlet { reader, door, is_sleeper } = inlet;
        self.packet.resize(self.packet.len().max(reader.ring.slot_bytes()), 0);
        let (socket, (empty_polls, drowsiness, drain_within)) =
            (Watched::new(socket), Default::default());
        self.activate(Polled {
            key,
            reader,
            empty_polls,
            is_sleeper,
            drowsiness,
            drain_within,
            socket,
            door,
        });
    }

    fn activate(&mut self, polled: Polled) {
        self.places.insert(polled.key, self.active.len());
        self.active.push(polled);
    }

    fn deactivate(&mut self, index: usize) -> Polled {
        let polled = self.active.swap_remove(index);
        self.places.extend(self.active.get(index).map(|moved| (moved.key, index)));
        self.places.remove(&polled.key);
        polled
    }

    #[cold]
    fn consider_parking(&mut self, index: usize) {
        let (active, polled) = (self.active.len(), &mut self.active[index]);
        if active + self.parked.len() <= FEW_RINGS {
            polled.empty_polls = 0;
            return;
        }
        let is_idle = active > MANY_RINGS || polled.empty_polls as usize * active >= LONG_PATIENCE;
        if !is_idle || !polled.can_park() {
            return;
        }
        polled.empty_polls = 0;
        if self.lot.is_none() {
            self.lot = Readiness::new().ok().map(|sockets| Lot {
                sockets: Watched::new(sockets),
                doors: Vec::new(),
                knocks: 0,
                until_look: 0,
            });
        }
        // Without a descriptor to spare, the ring stays active.
        if let Some(lot) = &mut self.lot
            && lot.sockets.watch(polled.socket.as_fd(), polled.key as u64).is_ok()
        {
            if !lot.doors.iter().any(|door| Arc::ptr_eq(door, &polled.door)) {
                lot.doors.push(polled.door.clone());
            }
            lot.until_look = 0; // Its knock may have been counted already.
            let polled = self.deactivate(index);
            self.parked.insert(polled.key, polled);
        }
    }

    /// Makes a ring active, if it is parked.
    fn unpark(&mut self, key: Key) {
        let Some(polled) = self.parked.remove(&key) else { return };
        self.lot.iter().for_each(|lot| lot.sockets.unwatch(polled.socket.as_fd()));
        self.lot.take_if(|_| self.parked.is_empty());
        socket::clear(&polled.socket);
        polled.reader.may_sleep();
        self.activate(polled);
    }

    /// Returns whether it unparked any.
    #[cold]
    fn look(&mut self) -> bool {
        let Some(lot) = &mut self.lot else { return false };
        lot.knocks = lot.count_knocks();
        let keys = lot.sockets.ready();
        lot.until_look = if keys.len() == BATCH { 0 } else { LOOK_INTERVAL };
        keys.iter().for_each(|key| self.unpark(*key as Key));
        !keys.is_empty()
    }
}

impl Poller for RingPoller {
    /// A ring that is parked or unparked counts as work, so that no sleep follows this poll: parking may
    /// make the pass miss another ring, and one that is unparked is no longer armed.
    fn poll(&mut self, budget: usize, sink: &mut Sink<'_>) -> usize {
        let mut has_moved = false;
        if let Some(lot) = &self.lot
            && (lot.until_look == 0 || lot.count_knocks() != lot.knocks)
        {
            has_moved = self.look();
        }
        let mut count = 0;
        for _ in 0..self.active.len() {
            let index = if self.next < self.active.len() { self.next } else { 0 };
            let polled = &mut self.active[index];
            self.next = index + 1;
            count += polled.poll(BURST.min(budget - count), &mut self.packet, sink);
            if count >= budget {
                break;
            }
            if polled.empty_polls % PATIENCE == PATIENCE - 1 {
                let parked = self.parked.len();
                self.consider_parking(index);
                has_moved |= self.parked.len() != parked;
            }
        }
        if let Some(lot) = &mut self.lot {
            lot.until_look = lot.until_look.saturating_sub(1 + count);
        }
        count.max(has_moved.into())
    }

    fn arm(&mut self, alarm: &Alarm<'_>) -> bool {
        let mut has_knocked = false;
        let is_watched =
            self.lot.as_mut().is_none_or(|lot| lot.sockets.arm(alarm, |_| has_knocked = true));
        if has_knocked {
            self.look();
        }
        let arm = |polled: &mut Polled| {
            polled.socket.arm(alarm, |socket| socket::clear(socket)) & polled.doze()
        };
        let is_sure = self.active.iter_mut().map(arm).fold(is_watched, |all, one| all & one);
        fence(Ordering::SeqCst);
        is_sure
    }

    fn drain(&mut self, key: Key) {
        self.unpark(key);
        if let Some(polled) = self.places.get(&key).map(|index| &mut self.active[*index]) {
            polled.drain_within = Some(polled.reader.ring.slots());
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
    use crate::fabric::Ring;
    use crate::fabric::shm::ring::Writer;

    #[test]
    fn parking_and_unparking_count_as_work_and_every_door_is_heard() {
        let (ring, mut poller) = (Ring::new(1, 64).unwrap(), RingPoller::default());
        let add = |key| {
            let ((segment, file), (ours, theirs)) =
                (Segment::create(ring).unwrap(), UnixDatagram::pair().unwrap());
            let door = Arc::new(Door::new().unwrap());
            let inlet =
                Inlet { reader: Reader::new(segment, ring), door: door.clone(), is_sleeper: false };
            poller.add(
                key,
                inlet,
                Arc::new(UnixSocket::open(|| Ok::<_, ()>(ours.into())).unwrap()),
            );
            (Writer::new(Segment::open(&file, ring).unwrap()), theirs, door)
        };
        let mut peers: Vec<_> = (0..=FEW_RINGS).map(add).collect();
        while !poller.active.is_empty() {
            let parked = poller.parked.len();
            assert_eq!(
                poller.poll(32, &mut |_, _| unreachable!()) > 0,
                poller.parked.len() > parked
            );
        }

        assert_eq!(poller.poll(32, &mut |_, _| unreachable!()), 0);
        for (key, (writer, socket, door)) in peers.iter_mut().enumerate() {
            // The byte comes without its packet, as a stale one does.
            socket.send(&[0]).unwrap();
            door.knocker.knock();
            assert_eq!(
                (poller.poll(32, &mut |_, _| unreachable!()), poller.active.len()),
                (1, key + 1)
            );
            writer.write(b"late", &[]).unwrap();
            assert_eq!(poller.poll(32, &mut |from, _| assert_eq!(from, key)), 1);
        }
    }
}
