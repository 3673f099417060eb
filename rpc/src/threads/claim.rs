//! Keeps the workers of different servers and processes on different cores.
//!
//! A worker claims its core by binding an abstract Unix socket that is named for that core. The kernel
//! gives a name to one socket at a time, and frees it however the process ends. Nothing listens on the
//! socket. The names belong to the network namespace, so other namespaces do not see the claims.

use std::os::fd::OwnedFd;

use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};
use spinrpc_transport::engine::CloseOnFork;

/// Every version must use this prefix to see the others' claims. No `shm` name starts with it.
pub(super) const PREFIX: &str = "spinrpc-core/";

/// A claim on a core, which lasts until it is dropped.
pub(super) struct Claim {
    _socket: CloseOnFork<OwnedFd>,
}

impl Claim {
    /// Claims `core`, or fails with `ADDRINUSE` if it is claimed already.
    pub fn take(prefix: &str, core: usize) -> io::Result<Self> {
        let name = SocketAddrUnix::new_abstract_name(format!("{prefix}{core}").as_bytes())?;
        let socket = CloseOnFork::open(|| {
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        })?;
        bind(&socket, &name)?;
        Ok(Self { _socket: socket })
    }
}

/// Allots `count` of the ascending `cores`, and returns them in that order. It claims the highest
/// that are free, since the lowest tend to take interrupts. If too few are free, the highest of the
/// others make up the number, each with the reason why it has no claim.
pub(super) fn allot(
    prefix: &str,
    cores: &[usize],
    count: usize,
) -> Vec<(usize, Result<Claim, Errno>)> {
    let (mut allotted, mut refused) = (Vec::new(), Vec::new());
    for &core in cores.iter().rev() {
        if allotted.len() == count {
            break;
        }
        match Claim::take(prefix, core) {
            Ok(claim) => allotted.push((core, Ok(claim))),
            Err(cause) => refused.push((core, Err(cause))),
        }
    }
    allotted.extend(refused.into_iter().take(count - allotted.len()));
    allotted.sort_by_key(|&(core, _)| core);
    allotted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_free_cores_are_claimed_and_busy_ones_make_up_the_number() {
        let prefix = format!("spinrpc-test-core-{}/", fastrand::u64(..));
        let allot = |count| allot(&prefix, &[0, 2, 4, 5, 7], count);
        let summary = |allotted: &[(usize, Result<Claim, Errno>)]| -> Vec<_> {
            allotted.iter().map(|(core, claim)| (*core, claim.is_ok())).collect()
        };
        let _named = Claim::take(&prefix, 5).unwrap();
        let first = allot(2);
        assert_eq!(summary(&first), [(4, true), (7, true)]);
        let second = allot(3);
        assert_eq!(summary(&second), [(0, true), (2, true), (7, false)]);
        drop(first);
        assert_eq!(summary(&allot(1)), [(7, true)]);
    }
}
