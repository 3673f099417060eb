//! The data path of a fabric: the half that sends, and the pollers of the halves that receive.
//!
//! A small packet costs little more than the indirect calls that would send it, so the paths of
//! `shm` and `rc` are dispatched statically. What is rare, or makes a system call anyway, goes
//! through traits.

use std::ops::{Deref, DerefMut};

use super::sealed::SealedLink;
use super::shm::{Outlet, RingPoller};
use super::tcp::StreamPoller;
use super::{OneSided, Token};
use crate::os::epoll::SleepSet;
use crate::{Error, Result};

/// The owner's name for a connection, by which pollers report on it until it is released.
pub type Key = usize;

/// The data path of a connection, on its way to a worker.
pub(crate) trait PendingLink: Send {
    fn attach(self: Box<Self>, key: Key, pollers: &mut Pollers) -> Link;
}

/// The sending half of a connection's data path.
#[repr(u8)] // A plain tag is quicker to test than one that is packed into a field.
#[cfg_attr(rc, expect(clippy::large_enum_variant, reason = "a box would cost each send a load"))]
pub(crate) enum Link {
    Shm(Outlet),
    #[cfg(rc)]
    Rc(super::rc::SendQueue),
    Boxed(Box<dyn Sender>),
    Sealed(Box<SealedLink>),
}

impl Link {
    #[inline]
    pub fn sealed(&mut self) -> Option<&mut SealedLink> {
        match self {
            Self::Sealed(link) if cfg!(feature = "tls") => Some(link),
            _ => None,
        }
    }
}

/// The link of a connection that has none yet, or none any more.
impl Default for Link {
    fn default() -> Self {
        struct Detached;

        impl Sender for Detached {
            fn post(&mut self, _: &[u8], _: &[u8]) -> Result<()> {
                Err(Error::lost("the connection has ended"))
            }
        }

        Self::Boxed(Box::new(Detached))
    }
}

impl Deref for Link {
    type Target = dyn Sender;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(outlet) => outlet,
            #[cfg(rc)]
            Self::Rc(queue) => queue,
            Self::Boxed(sender) => &**sender,
            Self::Sealed(link) => &**link,
        }
    }
}

impl DerefMut for Link {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(outlet) => outlet,
            #[cfg(rc)]
            Self::Rc(queue) => queue,
            Self::Boxed(sender) => &mut **sender,
            Self::Sealed(link) => &mut **link,
        }
    }
}

/// What each fabric's [`Link`] can do.
pub(crate) trait Sender: Send {
    /// Whether the send queue takes another packet. This has nothing to do with credits.
    #[inline]
    fn has_room(&self) -> bool {
        true
    }

    /// Queues the packet `head ++ body`. If the peer has no receive posted, the link fails.
    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()>;

    /// Whether the link has room for a packet, and holds nothing that would have to go before it.
    fn is_clear(&self) -> bool {
        false
    }

    /// Whether a packet of this length can go by [`Sender::post_and_flush`].
    #[inline]
    fn is_clear_for(&self, _packet_bytes: usize) -> bool {
        self.is_clear()
    }

    /// [`Sender::post`] and then [`Sender::flush`], for a link that [is clear](Sender::is_clear_for).
    #[inline(always)]
    fn post_and_flush(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.post(head, body)?;
        self.flush()
    }

    /// Asks for proof that the peer's device has everything so far.
    fn confirm(&mut self) {}

    /// Whether the proof that [`Sender::confirm`] asked for has come.
    fn is_confirmed(&self) -> bool {
        true
    }

    /// Whether the peer can be lost without a word from the connection manager.
    fn can_vanish(&self) -> bool {
        true
    }

    /// Whether a [`Completion::Sent`] of this slot shows that the peer's device is there.
    fn proves_life(&self, _slot: u16) -> bool {
        true
    }

    /// Moves a lean ring from `borrowed` further receives towards `wanted`, while a data packet is
    /// lent out, and returns how many it then has. It can give up only that packet's slot.
    fn resize_ring(&mut self, _borrowed: u16, _wanted: u16) -> u16 {
        0
    }

    /// The registered memory that the link has for itself.
    fn registered_bytes(&self) -> usize {
        0
    }

    /// Gives back the memory that a burst has left.
    fn trim(&mut self) {}

    /// Returns whether a silent peer has answered the last probe, and sends another probe.
    fn is_alive(&mut self) -> bool {
        self.confirm();
        self.is_confirmed()
    }

    /// Rings the doorbell for all that is queued.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// How many bytes the last flush had to keep for another, which a [`Completion::Sent`] will ask
    /// for.
    fn held_bytes(&self) -> usize {
        0
    }

    /// Takes the slot of a [`Completion::Sent`]. Returns the token, if that ends a one-sided
    /// operation.
    fn complete(&mut self, _slot: u16) -> Option<Token> {
        None
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        None
    }
}

/// What a poller reports about one link.
pub enum Completion<'a> {
    /// A packet has arrived. Its slot is lent for as long as the borrow lasts, and may be decrypted in place.
    Received(&'a mut [u8]),
    /// The request in this slot of the send queue is complete, and so are those before it. On `tcp`, the
    /// sending half has news of any kind.
    Sent(u16),
    /// The link is broken, and has delivered all that it will.
    Failed(Error),
    /// The link has delivered all that it will, and this may be only a symptom. Control may know
    /// the cause.
    Stopped(Error),
    /// The link must send nothing more, but may still have packets to deliver.
    Broken(Error),
    /// The link has delivered all that it had received when it was asked to drain.
    Drained,
}

/// Whatever takes the completions of a poll. If it unwinds, the poll's connections may lose packets.
pub trait Sink {
    /// Whether its owner has what it was waiting for. A poll may then leave later packets to the next one: on `shm`
    /// a look at the next slot often misses the cache, and holds up whatever the owner sends next.
    #[inline]
    fn is_satisfied(&self) -> bool {
        false
    }

    /// Takes any completion.
    fn take(&mut self, key: Key, completion: Completion<'_>);

    /// Takes a packet, which can then pass in registers.
    #[inline]
    fn take_packet(&mut self, key: Key, packet: &mut [u8]) {
        self.take(key, Completion::Received(packet));
    }
}

impl<F: FnMut(Key, Completion<'_>)> Sink for F {
    #[inline]
    fn take(&mut self, key: Key, completion: Completion<'_>) {
        self(key, completion);
    }
}

/// The receiving halves of all of a worker's links on one fabric.
pub(crate) trait Poller {
    /// Makes whatever completes from now on end a sleep on `sleep_set`. Returns whether it is sure
    /// to.
    fn arm(&mut self, sleep_set: &SleepSet<'_>) -> bool;

    /// Asks for [`Completion::Drained`] after all that the link has received so far.
    fn drain(&mut self, key: Key);

    /// Whether it has no link.
    fn is_unused(&self) -> bool;

    /// Lets go of a link. No completion of it is reported afterwards.
    fn release(&mut self, key: Key);
}

/// A worker's pollers, one for each fabric. Each ignores the others' keys.
#[derive(Default)]
pub(crate) struct Pollers {
    pub(super) rings: RingPoller,
    #[cfg(rc)]
    pub(super) queues: super::rc::QueuePoller,
    pub(super) streams: StreamPoller,
    in_use: InUse,
}

/// The pollers that may have links. Most workers use one fabric, and need not ask the others.
#[derive(Default)]
enum InUse {
    Rings,
    #[cfg(rc)]
    Queues,
    #[default]
    Any,
}

impl Pollers {
    /// Starts to poll a link, and returns its sending half.
    pub fn attach(&mut self, key: Key, link: Box<dyn PendingLink>) -> Link {
        let link = link.attach(key, self);
        self.review_use();
        link
    }

    fn review_use(&mut self) {
        self.in_use = match self.each().map(|poller| poller.is_unused()) {
            [_, others @ ..] if !others.contains(&false) => InUse::Rings,
            #[cfg(rc)]
            [true, _, true] => InUse::Queues,
            _ => InUse::Any,
        };
    }

    /// Passes about `budget` completions at most from each fabric to `sink`, and returns whether
    /// there was work. Every receive slot is posted again before it returns.
    #[inline(always)]
    pub fn poll(&mut self, budget: usize, sink: &mut impl Sink) -> bool {
        match self.in_use {
            InUse::Rings => self.rings.poll(budget, sink),
            #[cfg(rc)]
            InUse::Queues => self.queues.poll(budget, sink),
            InUse::Any => self.poll_each(budget, sink),
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_each(&mut self, budget: usize, sink: &mut impl Sink) -> bool {
        let busy = self.rings.poll(budget, sink);
        #[cfg(rc)]
        let busy = busy | self.queues.poll(budget, sink);
        busy | (!self.streams.is_unused() && self.streams.poll(budget, sink))
    }

    /// Asks for [`Completion::Drained`] from whichever poller has the link.
    pub fn drain(&mut self, key: Key) {
        for poller in self.each() {
            poller.drain(key);
        }
    }

    /// Makes whichever poller has the link let go of it.
    pub fn release(&mut self, key: Key) {
        for poller in self.each() {
            poller.release(key);
        }
        self.review_use();
    }

    pub fn each(&mut self) -> [&mut dyn Poller; 2 + cfg!(rc) as usize] {
        [
            &mut self.rings as &mut dyn Poller,
            #[cfg(rc)]
            &mut self.queues,
            &mut self.streams,
        ]
    }
}
