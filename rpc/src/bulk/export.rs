//! Memory that a server lets its clients read, with no handler.

use std::fmt;
use std::iter::once;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use spinrpc_transport::engine::{Extents, Host, Loan, Process, lock};

use super::loan::not_lent;
use super::{Memory, Writable};
use crate::cancellation::Cancellation;
use crate::runtime::Buffer;
use crate::session::{ExportSource, describe_read};
use crate::{Context, Result};

/// A [`Memory`] that clients may read while its owner goes on writing to it. Clones share it, on any threads.
///
/// A handler gives it to its client with [`export`](Self::export). It is revoked by [`revoke`](Self::revoke), or
/// when the last clone is dropped.
///
/// A read that overlaps a [`write`](Self::write) in time may see any mix of the old and the new bytes. Put a
/// checksum in each record, and read again when it does not match.
#[derive(Clone)]
pub struct ExportedMemory(Arc<Shared>);

struct Shared {
    export: Export,
    /// The memory, and the loan of all of it that writes go through.
    held: Mutex<Option<(Memory, Loan)>>,
    revoked: Cancellation,
    process: Process,
}

/// What a client names an [`ExportedMemory`] by, in [`Connection::read`](crate::Connection::read).
///
/// An `Export` is plain data, for a result or an item. It holds no key, and works only on the connections that
/// the memory was exported to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Export {
    name: u64,
    len: usize,
}

impl ExportedMemory {
    /// Takes over `memory`, and drops it if it has [loans](Memory::is_lent).
    pub fn new(mut memory: Memory) -> Result<Self> {
        let (process, len) = (Process::current(), memory.len());
        let loan = memory.0.lend_mut(once(0..len))?;
        let export = Export { name: Host::current().random(), len };
        let (held, revoked) = (Mutex::new(Some((memory, loan))), Cancellation::default());
        Ok(Self(Arc::new(Shared { export, held, revoked, process })))
    }

    /// The exported memory's size in bytes.
    pub fn len(&self) -> usize {
        self.0.export.len
    }

    /// Whether that is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn slice(&self, offset: usize, len: usize) -> Result<Loan> {
        self.0.process.check()?;
        lock(&self.0.held).as_ref().ok_or_else(revoked)?.1.slice(offset, len)
    }

    /// Lets the client of `cx` read it, until it is revoked or that connection ends. Return the result to the client.
    ///
    /// A connection has up to 4,096 exports. To export the same one again costs nothing more.
    pub fn export(&self, cx: &Context) -> Result<Export> {
        let Shared { export, revoked, .. } = &*self.0;
        let loan = self.slice(0, export.len)?.for_export();
        cx.grant(ExportSource { name: export.name, loan, revoked: revoked.clone() })
            .map(|()| *export)
    }

    /// Copies `bytes` to `offset`. A read that starts after this has returned sees them.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.slice(offset, bytes.len())?.fill(bytes)
    }

    /// Copies `len` bytes from `offset` on. It sees each [`write`](Self::write) whole, or not at all.
    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.slice(offset, len)?.for_export().append_to(&mut bytes).map(|()| bytes)
    }

    /// Recalls it from every client, and gives the memory back. That is still lent until no client can read it any
    /// more, which [`Memory::reclaim`] waits for.
    pub fn revoke(&self) -> Result<Memory> {
        self.0.process.check()?;
        let (memory, _loan) = lock(&self.0.held).take().ok_or_else(revoked)?;
        self.0.revoked.cancel();
        Ok(memory)
    }
}

fn revoked() -> crate::Error {
    not_lent("the export has been revoked")
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.process.is_ancestor() {
            self.revoked.cancel();
        }
    }
}

impl Export {
    /// The exported memory's size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether that is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes `request` that of a read from these ranges.
    pub(crate) fn describe_read(
        &self,
        request: &mut Buffer,
        ranges: Extents,
        into: Writable,
    ) -> Result<()> {
        into.into_own().map(|into| describe_read(request, self.name, &ranges, into))
    }
}

impl fmt::Debug for ExportedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExportedMemory({} bytes)", self.len())
    }
}
