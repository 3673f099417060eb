//! Turns the error numbers of RDMA set-up into causes and cures.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::{Error, ErrorKind, Result};

const DEVICES: &str = "/sys/class/infiniband";

fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn file_contains(path: PathBuf, text: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|contents| contents.contains(text))
}

/// Explains why `rdma_cm` could not be opened.
pub(super) fn no_device(error: io::Error) -> Error {
    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
        return Error::os("opening rdma_cm", error);
    }
    let message = if entries(DEVICES).is_empty() {
        "this host has no RDMA device; add a software one with \
         `rdma link add rxe0 type rxe netdev INTERFACE`, or use tcp:// or shm://"
            .into()
    } else {
        format!(
            "this host has an RDMA device, but it cannot be opened ({error}); load `rdma_ucm`, install \
             `ibverbs-providers`, and give this process access to /dev/infiniband"
        )
    };
    Error::new(ErrorKind::NoDevice, message)
}

const USE_THE_INTERFACE: &str = "even on one host, use the address of the RDMA device's interface \
                                 (see `rdma link` and `ip address`)";

/// Fails for an address that RDMA cannot use. A loopback address has no network interface, so RoCE
/// can find no route with it.
pub(super) fn check_address(address: SocketAddr) -> Result<()> {
    let is_roce = |device: &PathBuf| {
        let is_ethernet = |port: &PathBuf| file_contains(port.join("link_layer"), "Ethernet");
        !file_contains(device.join("node_type"), "RNIC")
            && entries(device.join("ports")).iter().all(is_ethernet)
    };
    let problem = match address {
        _ if address.ip().to_canonical().is_loopback() && entries(DEVICES).iter().all(is_roce) => {
            format!("RoCE cannot use a loopback address; {USE_THE_INTERFACE}")
        }
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            "a link-local address needs its interface, as in [fe80::1%eth0]".into()
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::InvalidAddress, problem))
}

/// Explains why an address could not be bound.
pub(super) fn bind_failed(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::EADDRNOTAVAIL) => Error::new(
            ErrorKind::NoDevice,
            "no RDMA device of this host has that address; compare `rdma link` with `ip address`",
        ),
        _ => Error::os("binding the address", error),
    }
}

/// Explains why no route to a host was found.
pub(super) fn no_route(error: io::Error, peer: Option<SocketAddr>) -> Error {
    let message = if peer.is_some_and(|peer| peer.ip().to_canonical().is_loopback()) {
        format!("no RDMA device serves the loopback address ({error}); {USE_THE_INTERFACE}")
    } else if error.raw_os_error() == Some(libc::ENODEV) {
        let message = "the route to it does not go through an RDMA device; compare `rdma link` with `ip route`";
        return Error::new(ErrorKind::NoDevice, message);
    } else {
        format!("the host cannot be reached ({error}); check that it is up and on the RDMA network")
    };
    Error::new(ErrorKind::Unreachable, message)
}

/// RLIMIT_MEMLOCK in bytes, if it binds this process.
pub(super) fn memlock_limit() -> Option<u64> {
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

fn memlock_error(what: &str, limit: u64) -> Error {
    let message = format!(
        "RLIMIT_MEMLOCK is {} KiB; raise it with `ulimit -l` or LimitMEMLOCK= ({what})",
        limit >> 10
    );
    Error::new(ErrorKind::ResourceLimit, message)
}

/// Fails if not even one connection would fit, so that a server says so when it starts.
pub(super) fn check_memlock(bytes: usize) -> Result<()> {
    match memlock_limit() {
        Some(limit) if limit < bytes as u64 => {
            Err(memlock_error(&format!("each connection locks {} KiB", bytes >> 10), limit))
        }
        _ => Ok(()),
    }
}

/// Explains why a call that pins memory failed. A capability may not help: siw and user namespaces
/// ignore it.
pub(super) fn locking_failed(operation: &str, error: io::Error) -> Error {
    match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            memlock_error(&format!("{operation} failed"), limit)
        }
        _ => Error::os(operation, error),
    }
}
