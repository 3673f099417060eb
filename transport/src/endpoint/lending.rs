//! Lending memory to a connection's peer, and reaching the memory that it has lent.

use super::connection::{Connection, FLUSH};
use crate::fabric::{Lease, OneSided, Progress, RemoteKey, Token};
use crate::memory::region::Loan;
use crate::{Error, Result};

impl Connection {
    /// Returns the link's one-sided operations, if it has any and the connection is live.
    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        self.attention |= FLUSH;
        if self.is_live() { self.link.one_sided() } else { None }
    }

    /// Lets the peer reach `loan`, with a key that goes in a later message. If this gives none, the
    /// bytes must go in messages.
    pub fn lend(&mut self, loan: &Loan) -> Result<Option<(RemoteKey, Lease)>> {
        match self.one_sided() {
            Some(fabric) if loan.size() > 0 => fabric.lend(loan),
            _ => Ok(None),
        }
    }

    /// Ends a lease that the peer has finished with. Returns whether that is done. If not, either
    /// [`complete`](Self::complete) returns the token later, or the connection ends.
    ///
    /// # Safety
    ///
    /// The lease must be this connection's, and the peer must have said that its transfers have ended.
    #[allow(unsafe_code)]
    pub unsafe fn revoke(&mut self, lease: Lease, token: Token) -> bool {
        self.one_sided().is_some_and(|fabric| fabric.revoke(lease, token))
    }

    /// Moves the start of `local` from or to the peer's loan, at `offset`: into `local` if that is
    /// lent for writing, and otherwise out of it.
    ///
    /// # Safety
    ///
    /// The peer may be in this process. So `key` must have come from it, for a loan that has room for `local`
    /// at `offset`, is lent for that direction, and has not been given back.
    #[allow(unsafe_code)]
    pub unsafe fn transfer(
        &mut self,
        local: &Loan,
        key: RemoteKey,
        offset: usize,
        token: Token,
    ) -> Result<Progress> {
        if key == RemoteKey::default() {
            return Ok(Progress::Unsupported);
        }
        if !self.is_live() {
            return Err(Error::lost("the connection has ended"));
        }
        match self.one_sided() {
            Some(fabric) => fabric.transfer(local, key, offset, token),
            None => Ok(Progress::Unsupported),
        }
    }
}
