//! How control reaches a worker.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_queue::SegQueue;

use super::{Claim, ConnectionId};
use crate::fabric::{PendingLink, WorkerId};
use crate::os::wakeup::Wakeup;
use crate::sync::{Mutex, MutexGuard, lock};
use crate::terms::Terms;
use crate::tls::{Certificates, HandshakeStep};
use crate::{Address, Error, Settings};

/// What control tells a worker.
pub enum Notice {
    /// A connection is ready: one that was asked for, or one that a gate admitted.
    Adopt(Box<Adoption>),
    /// The connection has failed, or could not be made.
    Ended(ConnectionId, Error),
    /// The next step of its TLS handshake.
    Handshake(ConnectionId, Box<HandshakeStep>),
}

impl Notice {
    /// The connection that it is about.
    pub fn id(&self) -> ConnectionId {
        match self {
            Self::Adopt(adoption) => adoption.id(),
            Self::Ended(id, _) | Self::Handshake(id, _) => *id,
        }
    }
}

/// A new link on its way to a worker. Dropping it releases the link.
pub struct Adoption {
    /// The link comes before `claim`, so that control frees nothing while the link exists.
    pub(crate) link: Box<dyn PendingLink>,
    pub(crate) claim: Claim,
    pub(crate) terms: Terms,
    pub(crate) settings: Settings,
    pub(crate) opened: Opened,
    /// The hello and the welcome, as they were on the wire.
    pub(crate) greetings: Vec<u8>,
}

impl Adoption {
    /// The connection that the link is for.
    pub fn id(&self) -> ConnectionId {
        self.claim.id()
    }

    /// The tag of the gate that admitted the connection, unless this side asked for it.
    pub fn tag(&self) -> Option<u64> {
        self.opened.tag
    }
}

/// The facts of a new connection.
pub struct Opened {
    /// The other side.
    pub peer: Address,
    /// What the peer's protocol put in its handshake.
    pub payload: Vec<u8>,
    /// The tag of the gate that admitted it, unless this side asked for it.
    pub tag: Option<u64>,
    /// The longest message that may be sent.
    pub max_message_bytes: usize,
    /// How long the protocol has for any handshake of its own.
    pub connect_timeout: Duration,
    /// What the peer has proved that it is.
    pub certificates: Certificates,
}

/// The notices for one worker. Dropping it releases the connections that are still in it.
pub struct Mailbox {
    notices: Arc<SegQueue<Notice>>,
    wakeup: Arc<Wakeup>,
    sender: MailboxSender,
}

/// The address of a [`Mailbox`].
#[derive(Clone)]
pub struct MailboxSender(Arc<Mutex<Route>>);

#[derive(Clone)]
struct Route {
    worker: WorkerId,
    notices: Weak<SegQueue<Notice>>,
    wakeup: Weak<Wakeup>,
}

impl Default for Mailbox {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (notices, wakeup) = (Arc::default(), Arc::default());
        let worker = WorkerId(NEXT.fetch_add(1, Ordering::Relaxed));
        let sender = MailboxSender(Arc::new(Mutex::new(Route {
            worker,
            notices: Arc::downgrade(&notices),
            wakeup: Arc::downgrade(&wakeup),
        })));
        Self { notices, wakeup, sender }
    }
}

impl Mailbox {
    /// Where to send connections for this mailbox.
    pub fn sender(&self) -> MailboxSender {
        self.sender.clone()
    }

    /// Clears the news of mail, and yields all that was posted so far.
    pub(crate) fn take(&self) -> impl Iterator<Item = Notice> + '_ {
        self.wakeup.take(Wakeup::MAIL);
        std::iter::from_fn(|| self.notices.pop()).take(self.notices.len())
    }

    #[inline]
    pub(crate) fn wakeup(&self) -> &Arc<Wakeup> {
        &self.wakeup
    }

    /// Takes over the notices of `other`, present and future, in order.
    pub(crate) fn absorb(&self, other: Mailbox) {
        let ours = self.sender.route().clone();
        let mut theirs = other.sender.route();
        while let Some(notice) = other.notices.pop() {
            self.notices.push(notice);
            self.wakeup.ring(Wakeup::MAIL);
        }
        *theirs = ours;
    }
}

impl MailboxSender {
    pub(crate) fn worker_id(&self) -> WorkerId {
        self.route().worker
    }

    /// Delivers a notice, or drops it if the worker is gone.
    pub(crate) fn post(&self, notice: Notice) {
        let route = self.route();
        if let Some(notices) = route.notices.upgrade() {
            notices.push(notice);
        }
        drop(route);
        self.ring(Wakeup::MAIL);
    }

    /// Wakes the worker, if it sleeps.
    pub fn wake(&self) {
        self.ring(Wakeup::OTHER);
    }

    fn ring(&self, news: u32) {
        let wakeup = self.route().wakeup.upgrade();
        if let Some(wakeup) = wakeup {
            wakeup.ring(news);
        }
    }

    fn route(&self) -> MutexGuard<'_, Route> {
        lock(&self.0)
    }
}

#[cfg(all(test, feature = "loom"))]
mod model {
    use super::*;

    #[test]
    fn notices_that_race_with_an_absorb_all_arrive_in_order() {
        loom::model(|| {
            let (ours, theirs) = (Mailbox::default(), Mailbox::default());
            let (sender, ids) = (theirs.sender(), [(); 3].map(|()| ConnectionId::new()));
            let post = move || ids.map(|id| sender.post(Notice::Ended(id, Error::lost(""))));
            let control = loom::thread::spawn(post);
            ours.absorb(theirs);
            control.join().unwrap();
            assert_eq!(ours.wakeup.news(), Wakeup::MAIL);
            for expected in ids {
                assert!(matches!(ours.notices.pop(), Some(Notice::Ended(id, _)) if id == expected));
            }
        });
    }
}
