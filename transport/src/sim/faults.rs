//! What can be made to go wrong.

use std::time::Duration;

/// The faults of a whole network. A rate is a probability from 0 to 1.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// The rate at which data packets and their acknowledgements are lost.
    pub packet_loss: f64,
    /// The rate at which the connection manager's messages are lost.
    pub cm_loss: f64,
    /// The rate at which the connection manager's messages come twice.
    pub cm_duplication: f64,
    /// How much longer each of the connection manager's messages takes.
    pub cm_delay: Duration,
    /// The most that anything is delayed. The connection manager's messages overtake each other.
    pub jitter: Duration,
    /// The rate at which any [`Operation`] fails.
    pub failure: f64,
    /// The rate at which a thread misses a turn.
    pub lag: f64,
    /// Messages of these kinds are all lost.
    pub lost: Vec<CmMessage>,
    /// Each of these operations fails once, after the given number of successes.
    pub fail_after: Vec<(Operation, usize)>,
    /// Operations that start and never end. Only lookups and resolution can stall.
    pub stalled: Vec<Operation>,
    /// The connection manager waits for ever before it sends a message again.
    pub resends_nothing: bool,
    /// Every request to connect is rejected as stale.
    pub always_stale: bool,
    /// Send completions come this much later than they could.
    pub acknowledgement_delay: Duration,
    /// Whether data before the end of the handshake raises an event, as on ConnectX.
    pub raises_comm_est: bool,
    /// The longest completion queue that a device makes, if that is over 256.
    pub max_queue_entries: usize,
}

/// The messages of InfiniBand's connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmMessage {
    /// REQ.
    Request,
    /// REP.
    Reply,
    /// RTU, the last of the handshake.
    ReadyToUse,
    /// REJ.
    Reject,
    /// DREQ.
    DisconnectRequest,
    /// DREP.
    DisconnectReply,
}

/// The calls into the device and its libraries. All but `Notify` can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Operation {
    LookUp,
    Listen,
    Resolve,
    Register,
    CreateQueue,
    CreateQueuePair,
    PostReceive,
    Connect,
    Accept,
    Notify,
    PostSend,
}

/// What can happen to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It loses power, and tells nobody.
    Crash,
    /// Its process is killed, and its kernel disconnects.
    Kill,
    /// Every packet to and from it is dropped.
    Cut,
    /// Its device is removed.
    DeviceRemoval,
    /// Its port goes down.
    PortDown,
    /// Its addresses move to another device.
    AddressChange,
    /// One of its queue pairs has a fatal error.
    QueuePairFatal,
    /// Its completion queues have a fatal error.
    QueueFatal,
    /// Its cable, its port and its device come back.
    Repair,
}
