//! Windows, READ and WRITE. Like a device, the simulator knows memory by address alone, and keeps
//! none alive.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use crate::fabric::rc::Operation;
use crate::memory::region::Region;
use crate::memory::{Loan, Rights};

/// What each key opens, and for what. A lasting key is for both reading and writing.
#[derive(Default)]
pub(super) struct Windows(BTreeMap<u32, (Range<u64>, Option<Rights>)>);

/// A READ or a WRITE.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub is_read: bool,
    local: u64,
    remote: u64,
    len: usize,
    key: u32,
}

/// The bytes that a device reaches. They are valid while they are lent, and the simulation is one thread. Bytes that
/// are lent for reading may have other readers, so no `&mut` may be made of those.
fn bytes(address: u64, len: usize) -> *mut [u8] {
    std::ptr::slice_from_raw_parts_mut(with_exposed_provenance_mut(address as usize), len)
}

impl Access {
    pub fn of(operation: &Operation) -> Option<Self> {
        let Operation::Transfer { local, address, key, .. } = operation else { return None };
        Some(Self {
            is_read: local.rights() == Rights::Write,
            local: local.address(),
            remote: *address,
            len: local.size(),
            key: *key,
        })
    }

    /// Returns the bytes that a WRITE carries. A READ carries none.
    pub fn outgoing(&self) -> Vec<u8> {
        // SAFETY: it has been posted, and has not completed.
        if self.is_read { Vec::new() } else { unsafe { &*bytes(self.local, self.len) }.to_vec() }
    }

    /// Lands the answer to a READ.
    pub fn land(&self, fetched: &[u8]) {
        // SAFETY: as above, and a READ's target is lent for writing.
        unsafe { &mut *bytes(self.local, self.len) }.copy_from_slice(fetched);
    }
}

impl Windows {
    pub fn bind(&mut self, key: u32, loan: &Loan) {
        let start = loan.address();
        self.0.insert(key, (start..start + loan.size() as u64, Some(loan.rights())));
    }

    pub fn open_whole(&mut self, key: u32, memory: &Region) {
        let start = memory.at(&(0..0)).expose_provenance() as u64;
        self.0.insert(key, (start..start + memory.size() as u64, None));
    }

    pub fn take_from(&mut self, other: &mut Self, key: u32) {
        self.0.extend(other.0.remove_entry(&key));
    }

    pub fn take_all_from(&mut self, other: &mut Self) {
        self.0.extend(std::mem::take(&mut other.0));
    }

    pub fn invalidate(&mut self, key: u32) {
        self.0.remove(&key);
    }

    /// Carries an access out, and returns what it read. `None` if no window allows it.
    pub fn serve(&self, access: Access, written: &[u8]) -> Option<Vec<u8>> {
        let (range, rights) = self.0.get(&access.key)?;
        let is_inside =
            range.start <= access.remote && access.remote + access.len as u64 <= range.end;
        if !is_inside || rights.is_some_and(|rights| access.is_read != (rights == Rights::Read)) {
            return None;
        }
        let bytes = bytes(access.remote, access.len);
        if access.is_read {
            // SAFETY: a window that is bound covers them.
            return Some(unsafe { &*bytes }.to_vec());
        }
        // SAFETY: a window that is bound for writing covers them.
        unsafe { &mut *bytes }.copy_from_slice(written);
        Some(Vec::new())
    }
}
