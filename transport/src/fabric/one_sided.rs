//! What a fabric offers to move lent bytes without messages.

use std::ops::Range;
use std::sync::Arc;

use super::meter::DeviceMeter;
use crate::Result;
use crate::memory::{Extents, Guard, Loan};

/// Three words by which a borrower reaches a loan. Only the fabric reads them. All zeros means that the
/// loan cannot be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteKey(pub [u64; 3]);

/// All that a borrower needs to reach a loan over one link.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// On a fabric that goes by addresses, the first word is the loan's.
    pub key: RemoteKey,
    /// For a list on such a fabric: where its ranges lie, from that address.
    pub layout: Option<Extents>,
    /// The device's key for each of those ranges, unless one serves them all.
    pub range_keys: Vec<u32>,
}

/// A loan that the peer can reach until it is revoked, or the link is destroyed.
#[must_use]
pub struct Lease(pub(crate) usize);

/// The caller's name for an operation that ends later.
pub type Token = u32;

/// The bytes of the peer's loan that a transfer has yet to move.
pub struct Remote<'a> {
    /// How to reach the loan.
    pub access: &'a Access,
    /// The ranges of the loan that the transfer is for.
    pub ranges: &'a Extents,
    /// How many of their bytes come before the local loan's first.
    pub skipped: usize,
}

/// How far a transfer has come.
pub enum Progress {
    /// This many bytes have moved.
    Done(usize),
    /// This many bytes are moving. The token is reported when they have.
    Started(usize),
    /// Nothing more starts until the token of an earlier transfer is reported.
    Full,
    /// The bytes must go in messages.
    Unsupported,
}

/// A link's way to lend memory to its peer, and to reach the memory that the peer has lent.
#[allow(unsafe_code)]
pub trait OneSided {
    /// The counters of the link's device.
    fn meter(&self) -> &Arc<DeviceMeter>;

    /// Lets the peer reach `loan`, which is not empty, or returns `None` if the bytes must go in messages.
    /// Any packet that is posted on this link afterwards may carry the keys.
    fn lend(&mut self, loan: &Loan) -> Result<Option<(Access, Lease)>>;

    /// Ends a lease. Returns whether that is done already. If not, either the token is reported when it is,
    /// or the connection ends.
    ///
    /// # Safety
    ///
    /// The lease must be this link's. Unless the link [enforces its keys](Self::enforces_keys), the peer must
    /// have said that its transfers have ended.
    unsafe fn revoke(&mut self, lease: Lease, token: Token) -> bool;

    /// Whether a peer of the first release can use its keys.
    fn suits_first_release(&self) -> bool {
        true
    }

    /// Whether a revocation stops even a peer that has not agreed to it.
    fn enforces_keys(&self) -> bool {
        true
    }

    /// Moves the start of `local` from or to the peer's loan: into `local` if that is lent for writing, and
    /// otherwise out of it.
    ///
    /// # Safety
    ///
    /// The peer may be in this process. So the access must have come from it, for a loan that has those
    /// ranges, is lent for that direction, and has not been given back.
    unsafe fn transfer(
        &mut self,
        local: &Loan,
        remote: Remote<'_>,
        token: Token,
    ) -> Result<Progress>;

    /// Says that nobody waits for a part any more. A fabric whose parts wait for the peer's thread lets go of the
    /// local loan now. The token is still reported.
    fn forsake(&mut self, _token: Token) {}

    /// The link's further abilities, if it is a queue pair.
    fn rail(&mut self) -> Option<&mut dyn Rail> {
        None
    }
}

/// What it takes to stripe transfers over the queue pairs of several devices.
///
/// A key works once its bind has been carried out. A queue pair does that before it sends a later packet, but
/// two queue pairs keep no order. So packets that carry another's keys must be held back.
pub trait Rail {
    /// Whether the device is on another NUMA node than `loan`.
    fn is_far(&self, loan: &Loan) -> bool;

    /// Makes it a rail that carries no frames. Its completions then show that a loan's binds have been carried
    /// out, that a WRITE has landed, and that what was written to a revoked loan is in memory.
    fn make_further(&mut self);

    /// Whether some bind is not known to have been carried out.
    fn has_unconfirmed_binds(&self) -> bool;

    /// Stops or resumes the link's packets.
    fn hold_packets(&mut self, hold: bool);

    /// Whether packets wait for binds, of this link or of another. That takes no help from the peer.
    fn are_packets_held(&self) -> bool;

    /// Keeps `guard` until the queue pair has been destroyed, and has let go of its loans.
    fn keep(&mut self, guard: Guard);
}

/// A stretch of a transfer that is contiguous on both sides.
pub(crate) struct Piece {
    /// Its place in the local loan's region.
    pub local: Range<usize>,
    pub remote_address: u64,
    /// The device's key, if the range has one of its own.
    #[cfg_attr(not(rc), expect(dead_code))]
    pub key: Option<u32>,
}

/// Names some bytes for a system call.
pub(super) fn iovec(bytes: *const [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.cast_mut().cast(), iov_len: bytes.len() }
}

pub(super) fn total_bytes(iovecs: &[libc::iovec]) -> usize {
    iovecs.iter().map(|iovec| iovec.iov_len).sum()
}

impl Remote<'_> {
    /// The ranges of the loan that hold the next `len` bytes.
    pub fn next_ranges(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        self.ranges.within(self.skipped..self.skipped + len).map(|(_, range)| range)
    }

    /// Cuts the transfer of `local` into pieces of at most `max_bytes`.
    pub(crate) fn pieces(&self, local: &Loan, max_bytes: usize) -> impl Iterator<Item = Piece> {
        let Access { key: RemoteKey([address, ..]), layout, range_keys } = self.access;
        let locate = |range: Range<usize>| {
            let listed = layout.as_ref().map(|layout| layout.within(range.clone()));
            listed.into_iter().flatten().chain(layout.is_none().then_some((0, range)))
        };
        let (mut ours, mut theirs) =
            (local.ranges(), self.next_ranges(local.size()).flat_map(locate));
        let (mut here, mut there, mut index) = (0..0, 0..0, 0);
        std::iter::from_fn(move || {
            if here.is_empty() {
                here = ours.next()?;
            }
            if there.is_empty() {
                (index, there) = theirs.next()?;
            }
            let len = here.len().min(there.len()).min(max_bytes);
            let piece = Piece {
                local: here.start..here.start + len,
                remote_address: address.wrapping_add(there.start as u64),
                key: range_keys.get(index).copied(),
            };
            (here.start, there.start) = (here.start + len, there.start + len);
            Some(piece)
        })
    }
}
