//! How packets pass through a ring of shared slots.
//!
//! Each slot starts with a word, `lap << 16 | length`, which the writer stores last. A small packet
//! shares a cache line with that word, so it crosses between the cores in one transfer.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use crate::hint::rarely;
use crate::ring::Ring;
use crate::sync::atomic::fence;
use crate::{Error, Result};

/// How much of a packet fits in the cache line of its slot's word. No slot is shorter.
pub(super) const FIRST_LINE_BYTES: usize = 60;
/// What one lap adds to a slot's word. Laps count from one, so that a fresh slot, which is zero,
/// reads as left over from the lap before.
const LAP: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) enum Word {
    /// How many receives the reader has ever posted.
    Posted,
    /// Whether the reader sleeps: see [`SleepState`].
    SleepState,
    /// The lap and the length of the current slot.
    Slot,
}

/// The values of [`Word::SleepState`]. The word is zero while the reader does not mean to sleep,
/// and then the writer needs no fence.
pub(super) enum SleepState {
    Awake = 1,
    /// The writer is to wake the reader after the next packet.
    Asleep = 2,
}

/// A position in a ring's memory. It is a trait so that a model checker can stand in.
pub(super) trait Slots {
    fn load(&self, word: Word, order: Ordering) -> u32;
    fn store(&self, word: Word, value: u32, order: Ordering);
    fn swap(&self, word: Word, value: u32) -> u32;
    fn copy_out(&self, into: &mut [u8]);
    /// Copies out the part of the slot that shares a cache line with its word.
    fn first_line(&self) -> [u8; FIRST_LINE_BYTES] {
        let mut line = [0; FIRST_LINE_BYTES];
        self.copy_out(&mut line);
        line
    }
    fn copy_in(&self, offset: usize, from: &[u8]);
    /// Copies in the start of a packet, which must fit the first line, and then releases `word`.
    fn publish(&self, head: &[u8], body: &[u8], word: u32) {
        self.copy_in(head.len(), body);
        self.copy_in(0, head);
        self.store(Word::Slot, word, Release);
    }
    /// Says that `len` bytes will be written, so that their lines can be taken from the reader
    /// ahead of time.
    fn expect(&self, _len: usize) {}
    /// Moves to the next slot, and returns whether that is the first.
    fn advance(&mut self) -> bool;
}

pub(super) struct Reader<S> {
    pub slots: S,
    pub ring: Ring,
    /// The current lap, as it stands in a slot's word.
    lap: u32,
    posted: u32,
}

impl<S: Slots> Reader<S> {
    /// Creates a reader, and posts a receive for every slot.
    pub fn new(slots: S, ring: Ring) -> Self {
        let mut reader = Self { slots, ring, lap: LAP, posted: 0 };
        reader.post_receives(ring.slots());
        reader
    }

    /// The length that the current slot states, unless it is left over from the lap before.
    #[inline]
    pub fn next_len(&self) -> Option<usize> {
        // In any other lap but the current one, this is longer than a slot.
        let len = self.slots.load(Word::Slot, Acquire).wrapping_sub(self.lap);
        (len < LAP.wrapping_neg()).then_some(len as usize)
    }

    /// Copies out as much of the next packet as `buffer` holds, and moves on. The packet must have
    /// come, and `buffer` must be no longer than a slot.
    #[inline]
    pub fn read(&mut self, buffer: &mut [u8]) {
        self.slots.copy_out(buffer);
        self.advance();
    }

    /// As [`read`](Self::read), for a packet that fits the first line. A constant length needs no call.
    #[inline]
    pub fn read_line(&mut self) -> [u8; FIRST_LINE_BYTES] {
        let line = self.slots.first_line();
        self.advance();
        line
    }

    #[inline]
    fn advance(&mut self) {
        if self.slots.advance() {
            self.lap = self.lap.wrapping_add(LAP);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next_len().is_none()
    }

    /// How many receives have ever been posted. It grows by one for each packet, and wraps.
    pub fn posted(&self) -> u32 {
        self.posted
    }

    /// Tells the writer that this reader is awake, and may sleep.
    pub fn may_sleep(&self) {
        self.slots.store(Word::SleepState, SleepState::Awake as u32, Release);
    }

    pub fn stay_awake(&self) {
        self.slots.store(Word::SleepState, 0, Release);
    }

    /// Asks to be woken. Put a fence between this and the last read before the sleep.
    ///
    /// Returns whether the writer already knew that this reader might sleep. If not, a packet that
    /// is being written this instant may wake nobody.
    pub fn ask_to_be_woken(&self) -> bool {
        self.slots.load(Word::SleepState, Relaxed) == SleepState::Asleep as u32
            || self.slots.swap(Word::SleepState, SleepState::Asleep as u32) != 0
    }

    /// Gives slots that have been read back to the writer.
    #[inline]
    pub fn post_receives(&mut self, count: usize) {
        self.posted = self.posted.wrapping_add(count as u32);
        self.slots.store(Word::Posted, self.posted, Release);
    }
}

pub(super) struct Writer<S> {
    slots: S,
    /// The current lap, as it stands in a slot's word.
    lap: u32,
    sent: u32,
    /// The reader's count when we last looked. Its line is fetched about once a lap.
    posted: u32,
}

impl<S: Slots> Writer<S> {
    pub fn new(slots: S) -> Self {
        Self { slots, lap: LAP, sent: 0, posted: 0 }
    }

    /// Writes the packet `head ++ body`, which must fit a slot. The head must fit its first line.
    #[inline(always)]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        if !self.has_receive() {
            return Err(not_ready());
        }
        let (len, word) = (head.len() + body.len(), self.lap | (head.len() + body.len()) as u32);
        if len <= FIRST_LINE_BYTES {
            self.slots.publish(head, body, word);
        } else {
            // The line that the reader is polling comes last, so that it changes hands only once.
            let (first, rest) = body.split_at(FIRST_LINE_BYTES - head.len());
            self.slots.copy_in(FIRST_LINE_BYTES, rest);
            self.slots.publish(head, first, word);
        }
        if self.slots.advance() {
            self.lap = self.lap.wrapping_add(LAP);
        }
        self.sent = self.sent.wrapping_add(1);
        // If the next write would have to look, look now, while this packet is on its way.
        if self.has_receive() && len > FIRST_LINE_BYTES {
            self.slots.expect(len);
        }
        Ok(())
    }

    /// Whether the reader must be woken for what has been written. It says so once for each sleep.
    #[inline]
    pub fn must_wake(&self) -> bool {
        compiler_fence(SeqCst);
        self.slots.load(Word::SleepState, Relaxed) != 0 && {
            fence(SeqCst);
            self.slots.load(Word::SleepState, Relaxed) == SleepState::Asleep as u32
                && self.slots.swap(Word::SleepState, SleepState::Awake as u32)
                    == SleepState::Asleep as u32
        }
    }

    /// Whether the reader had a receive left over when the writer last looked.
    #[inline]
    pub fn knows_of_receive(&self) -> bool {
        self.sent != self.posted
    }

    #[inline]
    fn has_receive(&mut self) -> bool {
        if !self.knows_of_receive() {
            self.posted = rarely(self.slots.load(Word::Posted, Acquire));
        }
        self.knows_of_receive()
    }
}

#[cold]
fn not_ready() -> Error {
    Error::lost("receiver not ready: the peer had no receive posted")
}

#[cfg(all(test, feature = "loom"))]
mod model {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU32;

    use super::*;

    const RING: Ring = Ring::new(1, 64).unwrap();

    /// `loom` fails the test on any access to a cell that is not ordered after the one before.
    #[derive(Default)]
    struct Memory {
        posted: AtomicU32,
        sleep_state: AtomicU32,
        slots: [(AtomicU32, UnsafeCell<u8>); 4],
    }

    struct Modelled(Arc<Memory>, usize);

    impl Modelled {
        fn word(&self, word: Word) -> &AtomicU32 {
            match word {
                Word::Posted => &self.0.posted,
                Word::SleepState => &self.0.sleep_state,
                Word::Slot => &self.0.slots[self.1].0,
            }
        }
    }

    #[allow(unsafe_code)]
    impl Slots for Modelled {
        fn load(&self, word: Word, order: Ordering) -> u32 {
            self.word(word).load(order)
        }

        fn store(&self, word: Word, value: u32, order: Ordering) {
            self.word(word).store(value, order);
        }

        fn swap(&self, word: Word, value: u32) -> u32 {
            self.word(word).swap(value, Relaxed)
        }

        fn copy_out(&self, into: &mut [u8]) {
            // SAFETY: `loom` runs one thread at a time.
            into[0] = self.0.slots[self.1].1.with(|byte| unsafe { *byte });
        }

        fn copy_in(&self, _: usize, from: &[u8]) {
            // SAFETY: as above.
            self.0.slots[self.1]
                .1
                .with_mut(|byte| unsafe { *byte = *from.first().unwrap_or(&*byte) });
        }

        fn advance(&mut self) -> bool {
            self.1 = (self.1 + 1) % RING.slots();
            self.1 == 0
        }
    }

    #[test]
    fn a_reader_that_falls_asleep_sees_the_packet_or_is_woken() {
        loom::model(|| {
            let memory = Arc::<Memory>::default();
            let reader = Reader::new(Modelled(memory.clone(), 0), RING);
            reader.may_sleep();
            let mut writer = Writer::new(Modelled(memory, 0));
            let writing =
                loom::thread::spawn(move || writer.write(&[1], &[]).is_ok() && writer.must_wake());
            assert!(reader.ask_to_be_woken());
            fence(SeqCst);
            assert!(reader.next_len().is_some() | writing.join().unwrap());
        });
    }

    #[test]
    fn a_slot_is_read_after_it_is_written_and_written_again_after_it_is_read() {
        loom::model(|| {
            let memory = Arc::<Memory>::default();
            let mut reader = Reader::new(Modelled(memory.clone(), 0), RING);
            let mut writer = Writer::new(Modelled(memory, 0));
            (0..3).for_each(|number| writer.write(&[number], &[]).unwrap());
            let writing = loom::thread::spawn(move || {
                (3..5).take_while(|number| writer.write(&[*number], &[]).is_ok()).count()
            });
            let (mut read, mut buffer) = (0, [0; 64]);
            let mut drain = || {
                while let Some(len) = reader.next_len() {
                    reader.read(&mut buffer);
                    assert_eq!(buffer[..len], [read]);
                    reader.post_receives(1);
                    read += 1;
                }
            };
            drain();
            let written = 3 + writing.join().unwrap();
            drain();
            assert_eq!(usize::from(read), written);
        });
    }
}
