//! A link whose packets are encrypted and authenticated, on any fabric.
//!
//! A packet's header stays in clear, and its tag vouches for that too. Each direction starts in clear, for the
//! handshake, and keeps a transcript meanwhile. The tag of its first sealed packet also vouches for that
//! transcript, so no earlier byte can have been changed either.

use std::sync::Arc;

use super::{Access, DeviceMeter, Lease, Link, OneSided, Progress, Remote, Sender, Token};
use crate::Result;
use crate::memory::Loan;
use crate::memory::copy::append;
use crate::tls::{self, PacketKey, TAG_BYTES};

/// The length of a packet's header.
pub(crate) const CLEAR_BYTES: usize = 6;

/// The longest certificate chain, in the smallest packets, takes half of this.
const MAX_TRANSCRIPT_BYTES: usize = 256 << 10;

pub(crate) struct SealedLink {
    inner: Link,
    sending: Direction,
    receiving: Direction,
    /// Where a packet is sealed. On `shm` the peer could change it in its slot meanwhile.
    packet: Vec<u8>,
    /// What stands in for the fabric's one-sided transfers, which would bypass the cipher.
    messages_only: Option<MessagesOnly>,
}

struct Direction {
    /// There is none while the direction is in clear.
    key: Option<PacketKey>,
    /// What has gone in clear, until the first sealed packet.
    transcript: Vec<u8>,
}

impl Direction {
    fn transcribe(&mut self, parts: [&[u8]; 2]) -> Result<()> {
        self.transcript.extend(((parts[0].len() + parts[1].len()) as u16).to_le_bytes());
        self.transcript.extend(parts.concat());
        if self.transcript.len() > MAX_TRANSCRIPT_BYTES {
            Err(tls::failed("it is too long"))
        } else {
            Ok(())
        }
    }
}

/// Gives `act` what the tag of a packet with this `header` vouches for beside its body.
#[inline(always)]
fn with_clear_bytes<T>(transcript: &mut Vec<u8>, header: &[u8], act: impl FnOnce(&[u8]) -> T) -> T {
    if transcript.is_empty() {
        act(header)
    } else {
        act(&[&std::mem::take(transcript), header].concat())
    }
}

impl SealedLink {
    /// `greetings` is the fabric's own handshake, as this side has seen it.
    pub fn new(mut inner: Link, greetings: &[u8], allows_one_sided: bool) -> Self {
        let meter =
            inner.one_sided().filter(|_| !allows_one_sided).map(|link| link.meter().clone());
        let direction = || Direction { key: None, transcript: greetings.into() };
        Self {
            inner,
            sending: direction(),
            receiving: direction(),
            packet: Vec::new(),
            messages_only: meter.map(MessagesOnly),
        }
    }

    pub fn start_sealing(&mut self, key: PacketKey) {
        self.sending.key = Some(key);
    }

    pub fn start_opening(&mut self, key: PacketKey) {
        self.receiving.key = Some(key);
    }

    pub fn is_opening(&self) -> bool {
        self.receiving.key.is_some()
    }

    pub fn allows_one_sided(&self) -> bool {
        self.messages_only.is_none()
    }

    /// Checks and decrypts the peer's next packet, and returns it without its tag.
    #[inline]
    pub fn open<'a>(&mut self, packet: &'a mut [u8]) -> Result<&'a [u8]> {
        let Direction { key: Some(key), transcript } = &mut self.receiving else {
            return self.receiving.transcribe([packet, &[]]).map(|()| &*packet);
        };
        let len = packet
            .len()
            .checked_sub(TAG_BYTES)
            .filter(|len| *len >= CLEAR_BYTES)
            .ok_or_else(tls::tampered)?;
        let (header, body) = packet.split_at_mut(CLEAR_BYTES);
        with_clear_bytes(transcript, header, |clear| key.open(clear, body))?;
        Ok(&packet[..len])
    }

    /// Makes `self.packet` of `head ++ body`.
    #[inline]
    fn seal(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.packet.clear();
        self.packet.extend_from_slice(head);
        append(&mut self.packet, body);
        let Direction { key: Some(key), transcript } = &mut self.sending else {
            return self.sending.transcribe([head, body]);
        };
        let (header, body) = self.packet.split_at_mut(CLEAR_BYTES);
        let tag = with_clear_bytes(transcript, header, |clear| key.seal(clear, body))?;
        self.packet.extend_from_slice(&tag);
        Ok(())
    }
}

/// Implements methods of [`Sender`] that sealing does not change, by calling those of the inner link.
macro_rules! forward_to_inner {
    ($(fn $name:ident(self: $this:ty $(, $argument:ident: $kind:ty)*) $(-> $output:ty)?;)*) => {$(
        fn $name(self: $this $(, $argument: $kind)*) $(-> $output)? {
            self.inner.$name($($argument),*)
        }
    )*};
}

impl Sender for SealedLink {
    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.seal(head, body)?;
        self.inner.post(&[], &self.packet)
    }

    fn post_and_flush(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.seal(head, body)?;
        self.inner.post_and_flush(&[], &self.packet)
    }

    fn is_clear_for(&self, packet_bytes: usize) -> bool {
        self.inner.is_clear_for(packet_bytes + TAG_BYTES)
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        match &mut self.messages_only {
            Some(stand_in) => Some(stand_in),
            None => self.inner.one_sided(),
        }
    }

    fn trim(&mut self) {
        self.packet = Vec::new();
        self.inner.trim();
    }

    forward_to_inner! {
        fn has_room(self: &Self) -> bool;
        fn is_clear(self: &Self) -> bool;
        fn confirm(self: &mut Self);
        fn is_confirmed(self: &Self) -> bool;
        fn can_vanish(self: &Self) -> bool;
        fn proves_life(self: &Self, slot: u16) -> bool;
        fn resize_ring(self: &mut Self, borrowed: u16, wanted: u16) -> u16;
        fn registered_bytes(self: &Self) -> usize;
        fn is_alive(self: &mut Self) -> bool;
        fn flush(self: &mut Self) -> Result<()>;
        fn held_bytes(self: &Self) -> usize;
        fn complete(self: &mut Self, slot: u16) -> Option<Token>;
    }
}

/// Stands in for a link's one-sided transfers. It gives out no remote key and uses none, so lent bytes move in messages.
struct MessagesOnly(Arc<DeviceMeter>);

#[allow(unsafe_code)]
impl OneSided for MessagesOnly {
    fn meter(&self) -> &Arc<DeviceMeter> {
        &self.0
    }

    fn lend(&mut self, _: &Loan) -> Result<Option<(Access, Lease)>> {
        Ok(None)
    }

    unsafe fn revoke(&mut self, _: Lease, _: Token) -> bool {
        unreachable!("it has made no lease")
    }

    unsafe fn transfer(&mut self, _: &Loan, _: Remote<'_>, _: Token) -> Result<Progress> {
        Ok(Progress::Unsupported)
    }
}
