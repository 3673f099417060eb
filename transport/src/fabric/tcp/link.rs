//! The sending half of `tcp`. Credits bound what is buffered here, as they bound a ring.

use std::cell::OnceCell;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::transfers::Transfers;
use super::{Descriptor, kernel};
use crate::fabric::meter::Meters;
use crate::fabric::{Access, DeviceMeter, Lease, OneSided, Progress, Remote, RemoteKey, Token};
use crate::fabric::{Key, Link, PendingLink, Pollers, Sender};
use crate::memory::Loan;
use crate::memory::copy::append;
use crate::os::lock::lock;
use crate::ring::Ring;
use crate::{Error, Result};

/// A send buffer that a burst has grown past this is given back.
const MAX_IDLE_BYTES: usize = 64 << 10;

pub(super) struct Stream {
    pub socket: Descriptor,
    /// Whether the sender has bytes that the kernel would not take. Only the worker uses this flag.
    pub wants_room: AtomicBool,
    /// Only the worker takes this lock.
    pub transfers: Mutex<Transfers>,
}

impl Stream {
    pub fn new(socket: Descriptor) -> Arc<Self> {
        Arc::new(Self { socket, wants_room: AtomicBool::new(false), transfers: Mutex::default() })
    }

    /// Writes without blocking, and returns how much the kernel took.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        match rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }
}

pub(super) fn disconnected(how: impl std::fmt::Display) -> Error {
    Error::lost(format_args!(
        "the peer disconnected without a goodbye ({how}); its process may have died"
    ))
}

pub(super) struct TcpLink {
    pub stream: Arc<Stream>,
    pub ring: Ring,
}

impl PendingLink for TcpLink {
    fn attach(self: Box<Self>, key: Key, pollers: &mut Pollers) -> Link {
        let Self { stream, ring } = *self;
        pollers.streams.add(key, stream.clone(), ring);
        Link::Boxed(Box::new(Writer {
            stream,
            unsent: Vec::new(),
            is_blocked: false,
            is_last: false,
            has_transfers: false,
            meter: OnceCell::new(),
        }))
    }
}

struct Writer {
    stream: Arc<Stream>,
    unsent: Vec<u8>,
    /// Whether the last flush left some of it.
    is_blocked: bool,
    /// Whether the goodbye has been posted.
    is_last: bool,
    /// Whether memory has ever been lent or borrowed.
    has_transfers: bool,
    meter: OnceCell<Arc<DeviceMeter>>,
}

impl Writer {
    fn transfers(&mut self) -> MutexGuard<'_, Transfers> {
        self.has_transfers = true;
        lock(&self.stream.transfers)
    }

    /// Sends what the socket takes of the packets.
    fn send_packets(&mut self) -> io::Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        self.unsent.drain(..self.stream.send(&self.unsent)?);
        if self.unsent.is_empty() {
            self.unsent.shrink_to(MAX_IDLE_BYTES);
            if self.is_last {
                // The peer's control thread answers with its own close, which ends our wait.
                let _ = self.stream.socket.shutdown(std::net::Shutdown::Write);
            }
        }
        Ok(())
    }

    /// Sends the rest of a transfer's record, then the packets, and then further records. Returns whether any
    /// record is left.
    #[inline(never)]
    fn send_with_transfers(&mut self) -> io::Result<bool> {
        let stream = self.stream.clone();
        let (mut transfers, socket) = (lock(&stream.transfers), stream.socket.as_fd());
        if transfers.is_mid_record() && !transfers.send_record(socket)? {
            return Ok(true);
        }
        self.send_packets()?;
        while self.unsent.is_empty() && !self.is_last && transfers.send_record(socket)? {}
        Ok(transfers.has_outgoing() && !self.is_last)
    }
}

/// The socket outlasts the link until control has destroyed it, and loans need not wait for that.
impl Drop for Writer {
    fn drop(&mut self) {
        let _transfers = std::mem::take(&mut *self.transfers());
    }
}

impl Sender for Writer {
    /// Nothing joins what the kernel has refused. So a peer that does not read gets no more credits, and its
    /// grants let nothing pile up here.
    fn has_room(&self) -> bool {
        !self.is_blocked
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.unsent.extend_from_slice(&((head.len() + body.len()) as u16).to_le_bytes());
        append(&mut self.unsent, head);
        append(&mut self.unsent, body);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let sent = if self.has_transfers {
            self.send_with_transfers()
        } else {
            self.send_packets().map(|()| false)
        };
        let has_records = sent.map_err(disconnected)?;
        self.is_blocked = !self.unsent.is_empty();
        self.stream.wants_room.store(self.is_blocked || has_records, Relaxed);
        Ok(())
    }

    fn complete(&mut self, _: u16) -> Option<Token> {
        lock(&self.stream.transfers).finished.pop_front()
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn held_bytes(&self) -> usize {
        self.unsent.len()
    }

    fn confirm(&mut self) {
        self.is_last = true;
    }

    fn is_confirmed(&self) -> bool {
        self.unsent.is_empty() && kernel::is_acknowledged(&self.stream.socket)
    }

    fn trim(&mut self) {
        self.unsent.shrink_to_fit();
    }

    fn is_alive(&mut self) -> bool {
        kernel::is_answering(&self.stream.socket)
    }
}

#[allow(unsafe_code)]
impl OneSided for Writer {
    fn meter(&self) -> &Arc<DeviceMeter> {
        self.meter.get_or_init(|| Meters::of_process().get("tcp"))
    }

    fn lend(&mut self, loan: &Loan) -> Result<Option<(Access, Lease)>> {
        Ok((!loan.is_on_device()).then(|| {
            let key = self.transfers().lend(loan);
            (Access { key: RemoteKey([key as u64, 0, 0]), ..Access::default() }, Lease(key))
        }))
    }

    unsafe fn revoke(&mut self, Lease(key): Lease, _: Token) -> bool {
        // The loan is dropped after the lock.
        let _loan = self.transfers().revoke(key);
        true
    }

    fn suits_first_release(&self) -> bool {
        false
    }

    fn forsake(&mut self, token: Token) {
        // The loan is dropped after the lock.
        let _loan = self.transfers().forsake(token);
    }

    unsafe fn transfer(
        &mut self,
        local: &Loan,
        remote: Remote<'_>,
        token: Token,
    ) -> Result<Progress> {
        if local.is_on_device() {
            return Ok(Progress::Unsupported);
        }
        self.transfers().start(local, remote, token)
    }
}
