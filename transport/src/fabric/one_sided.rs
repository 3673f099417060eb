//! What a fabric offers if one side can reach the other's memory without its help.

use crate::Result;
use crate::memory::region::Loan;

/// What a borrower needs to reach a loan. Only the fabric reads it. All zeros means that the loan
/// cannot be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteKey(pub [u64; 3]);

/// A loan that the peer can reach until it is revoked, or the link is destroyed.
#[must_use]
pub struct Lease(pub(crate) usize);

/// The caller's name for an operation that ends later.
pub type Token = u32;

/// How far a transfer has come.
pub enum Progress {
    /// This many bytes have moved.
    Done(usize),
    /// This many bytes are moving. The token is reported when they have.
    Started(usize),
    /// The bytes must go in messages.
    Unsupported,
}

pub(crate) trait OneSided {
    /// Lets the peer reach `loan`, or returns `None` if it cannot. Any packet that is posted after
    /// this call may carry the remote key.
    fn lend(&mut self, loan: &Loan) -> Result<Option<(RemoteKey, Lease)>>;

    /// Ends a lease, which the peer must have finished with. Returns whether that is done already.
    /// If not, the token is reported when it is.
    fn revoke(&mut self, lease: Lease, token: Token) -> bool;

    /// Moves the start of `local` from or to the peer's loan, at `offset`: into `local` if that is
    /// lent for writing, and otherwise out of it.
    fn transfer(
        &mut self,
        local: &Loan,
        remote_key: RemoteKey,
        offset: usize,
        token: Token,
    ) -> Result<Progress>;
}
