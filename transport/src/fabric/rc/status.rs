//! Failed completions, and what they mean for a connection.

use std::fmt;
use std::num::NonZeroU32;

use crate::Error;
use crate::fabric::Completion;

// Values of `ibv_wc_status`, which are fixed by the kernel's interface.
pub const LOCAL_LENGTH: u32 = 1;
#[cfg(feature = "sim")]
pub const FLUSHED: u32 = 5;
pub const REMOTE_INVALID_REQUEST: u32 = 9;
pub const REMOTE_ACCESS: u32 = 10;
pub const RETRIES_EXCEEDED: u32 = 12;
pub const RECEIVER_NOT_READY: u32 = 13;

/// The names of all values, without their `IBV_WC_`.
const NAMES: [&str; 24] = [
    "SUCCESS",
    "LOC_LEN_ERR",
    "LOC_QP_OP_ERR",
    "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",
    "WR_FLUSH_ERR",
    "MW_BIND_ERR",
    "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",
    "REM_INV_REQ_ERR",
    "REM_ACCESS_ERR",
    "REM_OP_ERR",
    "RETRY_EXC_ERR",
    "RNR_RETRY_EXC_ERR",
    "LOC_RDD_VIOL_ERR",
    "REM_INV_RD_REQ_ERR",
    "REM_ABORT_ERR",
    "INV_EECN_ERR",
    "INV_EEC_STATE_ERR",
    "FATAL_ERR",
    "RESP_TIMEOUT_ERR",
    "GENERAL_ERR",
    "TM_ERR",
    "TM_RNDV_INCOMPLETE",
];

/// What a device says about a work request that has failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    pub status: NonZeroU32,
    /// The device's own code, which its vendor can look up.
    pub vendor_err: u32,
}

impl Failure {
    #[cfg(any(feature = "sim", feature = "null-device"))]
    pub fn new(status: u32) -> Self {
        Self { status: NonZeroU32::new(status).expect("zero is success"), vendor_err: 0 }
    }

    #[cold]
    pub(super) fn describe(self) -> Completion<'static> {
        let lost = |cause| Error::lost(format_args!("{cause} ({self})"));
        Completion::Failed(match self.status.get() {
            LOCAL_LENGTH => {
                Error::protocol(format_args!("it sent a packet longer than a slot ({self})"))
            }
            REMOTE_INVALID_REQUEST | REMOTE_ACCESS => {
                lost("the peer's device refused a packet, or access to its memory")
            }
            RETRIES_EXCEEDED => lost(
                "the peer's device stopped answering; its process or host is down or cut off, or if \
                 only large calls fail, check the MTU and PFC of each switch on the way",
            ),
            RECEIVER_NOT_READY => lost("receiver not ready: the peer had no receive posted"),
            _ => return Completion::Stopped(lost("the device stopped the queue pair")),
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.get(self.status.get() as usize) {
            Some(name) => write!(f, "IBV_WC_{name}")?,
            None => write!(f, "ibv_wc_status {}", self.status)?,
        }
        write!(f, ", vendor_err {:#x}", self.vendor_err)
    }
}
