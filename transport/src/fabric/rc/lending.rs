//! Turns loans and transfers into work requests.
//!
//! Each range of a loan gets a memory window, or where the device will not bind one, a region. A loan under a
//! lasting key gets neither. A transfer goes in parts, each of which is one run of READs or WRITEs.

use std::mem;
use std::sync::Arc;

use slab::Slab;

use super::Limits;
use super::operations::{Operation, Operations, RUN, Request, SILENT_BINDS, Window};
use crate::fabric::{
    Access, DeviceMeter, Lease, OneSided, Progress, Rail, Remote, RemoteKey, Token,
};
use crate::memory::{Guard, Loan, Rights};
use crate::{Error, Result};

/// The most in one work request.
pub(crate) const MAX_TRANSFER_BYTES: usize = 1 << 20;

/// A part ends once it has this much.
const PART_BYTES: usize = 1 << 20;

/// No part starts while this much is under way. Packets share the queue, and wait behind it.
const MAX_MOVING_BYTES: usize = 8 << 20;

pub(super) struct Lending {
    pub operations: Operations,
    limits: Limits,
    leases: Slab<(Vec<Window>, Loan)>,
    /// The longest range that the device has bound a window to, and the shortest that it has refused.
    /// No device states its limit, which on ConnectX is 2 GiB.
    longest_bound: usize,
    shortest_refused: usize,
}

impl Lending {
    pub fn new(operations: Operations, limits: Limits) -> Self {
        Self {
            operations,
            limits,
            leases: Slab::new(),
            longest_bound: 0,
            shortest_refused: usize::MAX,
        }
    }

    /// Whether the bytes are a GPU's or the like, and this device cannot reach them.
    fn is_out_of_reach(&self, loan: &Loan) -> bool {
        loan.is_on_device() && self.operations.queue_pair.register(loan).is_err()
    }

    /// Opens a memory window on one range and sees to its bind, or returns `None` if it needs a region. The
    /// kernel binds no window to a dma-buf.
    ///
    /// The window's key goes into a request before the flush, when a refused bind would end the connection.
    /// So a bind that is longer than any before is posted at once, to see whether it is taken.
    fn bind(&mut self, range: &Loan, binds: &mut Vec<Request>) -> Result<Option<Window>> {
        let is_trial = range.size() > self.longest_bound;
        if !self.limits.has_windows
            || range.is_on_device()
            || range.size() >= self.shortest_refused
            || (is_trial && !self.operations.can_try())
        {
            return Ok(None);
        }
        let Ok(window) = self.operations.queue_pair.open_window(range) else { return Ok(None) };
        let request = Request::new(Operation::Bind { window, loan: range.clone() }, None);
        if !is_trial {
            binds.push(request);
            return Ok(Some(window));
        }
        let failed = |error| Error::lost(format_args!("posting a bind failed: {error}"));
        if self.operations.try_bind(request).map_err(failed)? {
            self.longest_bound = range.size();
            return Ok(Some(window));
        }
        self.shortest_refused = range.size();
        self.operations.queue_pair.close_window(window);
        Ok(None)
    }

    /// Opens each range of a loan to the peer.
    fn open(&mut self, loan: &Loan) -> Result<Vec<Window>> {
        let (mut windows, mut binds, mut offset) = (Vec::new(), Vec::new(), 0);
        let opened = loan.ranges().try_for_each(|range| -> Result<()> {
            let range = loan.slice(offset, range.len())?;
            offset += range.size();
            let bound = self.bind(&range, &mut binds)?;
            windows.push(bound.map_or_else(|| self.operations.queue_pair.open_region(&range), Ok)?);
            Ok(())
        });
        self.operations.queue(binds, None);
        opened.inspect_err(|_| _ = self.close(mem::take(&mut windows), loan, None))?;
        Ok(windows)
    }

    /// Closes a loan's windows, and returns whether that is done already.
    fn close(&mut self, windows: Vec<Window>, loan: &Loan, token: Option<Token>) -> bool {
        let (bound, regions): (Vec<_>, Vec<_>) = windows.into_iter().partition(|it| it.is_bound);
        for region in regions {
            self.operations.queue_pair.close_window(region);
        }
        let invalidate =
            |&window| Request::new(Operation::Invalidate { window }, Some((window, loan.clone())));
        self.operations.queue(bound.iter().map(invalidate).collect(), token);
        bound.is_empty()
    }
}

impl OneSided for Lending {
    fn meter(&self) -> &Arc<DeviceMeter> {
        self.operations.queue_pair.meter()
    }

    fn lend(&mut self, loan: &Loan) -> Result<Option<(Access, Lease)>> {
        if self.is_out_of_reach(loan) {
            return Ok(None);
        }
        let (address, layout) = loan.layout();
        let (key, windows) = if loan.has_lasting_key() {
            (self.operations.queue_pair.register(loan)?.remote, Vec::new())
        } else {
            self.open(loan).map(|windows| (windows[0].key, windows))?
        };
        let range_keys = windows.iter().filter(|_| layout.is_some()).map(|it| it.key).collect();
        let key = RemoteKey([address, key.into(), self.limits.max_transfer_bytes as u64]);
        let lease = Lease(self.leases.insert((windows, loan.clone())));
        Ok(Some((Access { key, layout, range_keys }, lease)))
    }

    unsafe fn revoke(&mut self, Lease(lease): Lease, token: Token) -> bool {
        let (windows, loan) = self.leases.remove(lease);
        // The answer came through another device, so what was written here may not be in memory yet. Closing a
        // window would show that it is, and so does an iWARP peer's READ.
        let may_be_unstored = self.operations.is_further_rail
            && loan.rights() == Rights::Write
            && !self.limits.is_iwarp;
        if may_be_unstored && windows.is_empty() {
            self.operations
                .queue(vec![Request::new(Operation::Fence { _loan: loan }, None)], Some(token));
            return false;
        }
        self.close(windows, &loan, Some(token))
    }

    unsafe fn transfer(
        &mut self,
        local: &Loan,
        remote: Remote<'_>,
        token: Token,
    ) -> Result<Progress> {
        let RemoteKey([_, common_key, their_limit]) = remote.access.key;
        let (limits, is_read) = (self.limits, local.rights() == Rights::Write);
        let max_bytes = limits.max_transfer_bytes.min(their_limit as usize);
        if max_bytes == 0 || (is_read && limits.read_depth == 0) || self.is_out_of_reach(local) {
            return Ok(Progress::Unsupported);
        }
        let (Operations { queue_pair, load, .. }, mut pieces, mut len) =
            (&self.operations, Vec::new(), 0);
        let room = limits.operation_slots - SILENT_BINDS - load.transfers;
        if room == 0 || load.transfer_bytes >= MAX_MOVING_BYTES {
            return Ok(Progress::Full);
        }
        for piece in remote.pieces(local, max_bytes).take(RUN) {
            let range = local.slice(len, piece.local.len())?;
            len += range.size();
            pieces.push((range, piece.remote_address, piece.key.unwrap_or(common_key as u32)));
            if len >= PART_BYTES {
                break;
            }
        }
        if pieces.len() > room {
            return Ok(Progress::Full);
        }

        // On iWARP the answer to a READ is a WRITE, so its target needs remote rights.
        let (mut sinks, mut local_key) = (Vec::new(), 0);
        if is_read && limits.is_iwarp && !local.has_lasting_key() {
            let open =
                |(range, ..): &(Loan, _, _)| queue_pair.open_region(range).map(|it| sinks.push(it));
            let opened = pieces.iter().try_for_each(open);
            opened.inspect_err(|_| sinks.iter().for_each(|sink| queue_pair.close_window(*sink)))?;
        } else {
            local_key = queue_pair.register(local)?.local;
        }
        let request = |(index, (local, address, key)): (usize, (Loan, _, _))| {
            let sink = sinks.get(index).map(|sink| (*sink, local.clone()));
            let local_key = sink.as_ref().map_or(local_key, |(sink, _)| sink.local_key);
            Request::new(Operation::Transfer { local, local_key, address, key }, sink)
        };
        // On iWARP a WRITE completes before it has landed, and nothing keeps another rail's packets behind it.
        let proof =
            self.operations.peer_byte.filter(|_| self.operations.is_further_rail && !is_read);
        let proof = proof.map(|byte| Request::new(Operation::Probe(byte), None));
        let requests = pieces.into_iter().enumerate().map(request).chain(proof).collect();
        self.operations.queue(requests, Some(token));
        Ok(Progress::Started(len))
    }

    fn rail(&mut self) -> Option<&mut dyn Rail> {
        Some(self)
    }
}

impl Rail for Lending {
    fn is_far(&self, loan: &Loan) -> bool {
        self.operations.queue_pair.is_far(loan)
    }

    fn make_further(&mut self) {
        self.operations.is_further_rail = true;
    }

    fn has_unconfirmed_binds(&self) -> bool {
        self.operations.load.binds > 0
    }

    fn hold_packets(&mut self, hold: bool) {
        self.operations.hold_packets(hold);
    }

    fn are_packets_held(&self) -> bool {
        self.operations.bars_packets()
    }

    fn keep(&mut self, guard: Guard) {
        self.operations.queue_pair.buffers().keep(guard);
    }
}

impl Drop for Lending {
    fn drop(&mut self) {
        self.operations.queue_pair.buffers().keep(mem::take(&mut self.leases));
    }
}
