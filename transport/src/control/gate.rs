//! How a listener decides about its clients.

use std::sync::Arc;

use super::MailboxSender;
use crate::connect::{Protocol, Refusal};
use crate::permit::Permit;
use crate::tls::Starter;
use crate::{Address, Result, Settings};

/// Decides whether a client may connect, and to which worker. It runs on the control thread.
pub trait Gate: Send + Sync {
    /// Lets a handshake begin. What it returns is dropped when that ends.
    fn begin(&self) -> Result<Permit, Refusal> {
        Ok(Permit::default())
    }

    /// Admits a client or refuses it. `payload` is what the client gave to
    /// [`Endpoint::connect`](crate::engine::Endpoint::connect), and `numa_node` is that of the device
    /// that it has come through.
    fn admit(&self, payload: &[u8], numa_node: Option<usize>) -> Result<Admission, Refusal>;
}

/// A [`Gate`]'s consent.
pub struct Admission {
    /// The worker that gets the connection.
    pub worker: MailboxSender,
    /// Tells that worker which gate the connection came through.
    pub tag: u64,
    /// Bytes for the client, 18 at most.
    pub payload: Vec<u8>,
    /// A permit that is dropped when the connection's resources are, so its count is the gate's
    /// load.
    pub permit: Permit,
}

/// What control knows about a listener.
#[derive(Clone)]
pub(crate) struct Listening {
    pub address: Address,
    pub settings: Settings,
    pub protocol: Protocol,
    pub gate: Arc<dyn Gate>,
    pub tls: Option<Starter>,
}
