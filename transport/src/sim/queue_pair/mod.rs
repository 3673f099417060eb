//! Queue pairs and completion queues, as their own host sees them: posting, completing and polling.

mod wire;

use std::collections::VecDeque;
use std::mem::take;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::credit_audit::CreditAudit;
use super::remote::{Access, Windows};
use super::world::World;
use crate::fabric::Id;
use crate::fabric::rc::{
    Buffers, Failure, Operation, Places, Posting, SendRequest, WorkCompletion, WorkId, status,
};
use crate::time::Time;

#[derive(Default)]
pub(super) struct Queue {
    pub node: usize,
    pub capacity: usize,
    /// Each completion, with its queue pair and the number of send slots that polling it frees.
    pub entries: VecDeque<(WorkCompletion, u64, usize)>,
    pub is_ruined: bool,
    /// The channel to signal at the next completion.
    pub armed: Option<Arc<std::os::fd::OwnedFd>>,
}

pub(super) struct QueuePair {
    node: usize,
    socket: Id,
    pub number: u32,
    pub first_sequence: u64,
    queue: u64,
    buffers: Arc<Buffers>,
    ack_timeout: Duration,
    is_stopped: bool,
    /// The peer's address and queue pair number, from when this queue pair may send and receive.
    peer: Option<(IpAddr, u32)>,
    /// iWARP lets a server send only after the client has.
    may_send: bool,
    receives: VecDeque<WorkId>,
    /// The check of this queue pair's credits, which starts once the connection's terms are known.
    pub audit: Option<CreditAudit>,
    expected_sequence: u64,
    /// The requests that are posted and not yet acknowledged, oldest first.
    sends: VecDeque<Outgoing>,
    pub windows: Windows,
    /// The windows whose binds are posted, and have not been carried out.
    binds: Windows,
    oldest_sequence: u64,
    send_slots_in_use: usize,
    operation_slots: usize,
    /// Whether a READ or a WRITE was ever posted. Until then, sends must keep to their own slots.
    has_transferred: bool,
    /// Sends that are acknowledged and have no completion yet to free their slots.
    silent_sends: usize,
    retries: u32,
    /// When the latest packet arrives. No later packet may overtake it.
    last_arrival: Time,
    /// When the latest bind or invalidation completes. Those keep their order too.
    last_local: Time,
}

struct Outgoing {
    request: SendRequest,
    access: Option<Access>,
    /// Whether it has completed already, as on iWARP, where that takes no acknowledgement.
    is_complete: bool,
    /// The bytes to send as they were when the request was posted, or what a READ has fetched.
    bytes: Vec<u8>,
}

impl QueuePair {
    fn read(&self, request: SendRequest, access: Option<Access>) -> Vec<u8> {
        if let Some(access) = access {
            return access.outgoing();
        }
        let Some(len) = request.len else { return Vec::new() };
        // SAFETY: the slot is the device's until it completes, and the simulation is one thread.
        unsafe { std::slice::from_raw_parts(self.buffers.sends.address(request.id.slot()), len) }
            .to_vec()
    }
}

impl World {
    /// Creates a queue pair with the lowest free number, so numbers come round again as soon as
    /// they can.
    pub fn create_queue_pair(
        &mut self,
        socket: Id,
        queue: u64,
        buffers: Arc<Buffers>,
        operation_slots: usize,
    ) -> u64 {
        let (handle, first_sequence) = (self.new_handle(), self.rng.u64(..1 << 48));
        let owner = self.sockets.get_mut(&socket).expect("the socket exists");
        owner.queue_pair = Some(handle);
        let numbers = &mut self.nodes[owner.node].numbers;
        let number =
            (1..).zip(numbers.keys()).take_while(|(free, taken)| free == *taken).count() as u32 + 1;
        numbers.insert(number, handle);
        let queue_pair = QueuePair {
            node: owner.node,
            socket,
            number,
            first_sequence,
            queue,
            buffers,
            ack_timeout: owner.ack_timeout,
            is_stopped: false,
            peer: None,
            may_send: false,
            receives: VecDeque::new(),
            audit: None,
            expected_sequence: 0,
            sends: VecDeque::new(),
            windows: Windows::default(),
            binds: Windows::default(),
            oldest_sequence: first_sequence,
            send_slots_in_use: 0,
            operation_slots,
            has_transferred: false,
            silent_sends: 0,
            retries: 0,
            last_arrival: Time::default(),
            last_local: Time::default(),
        };
        self.queue_pairs.insert(handle, queue_pair);
        handle
    }

    /// Destroys a queue pair. Its completions stay in the queue, as on Soft-RoCE.
    pub fn destroy_queue_pair(&mut self, handle: u64) {
        let QueuePair { node, number, socket, .. } =
            self.queue_pairs.remove(&handle).expect("it exists");
        self.nodes[node].numbers.remove(&number);
        match self.sockets.get_mut(&socket) {
            Some(socket) => socket.queue_pair = None,
            None => self.violation("an id was destroyed before its queue pair"),
        }
    }

    pub fn queue_pair(&mut self, handle: u64) -> &mut QueuePair {
        self.queue_pairs.get_mut(&handle).expect("the queue pair exists")
    }

    /// Checks that the first `len` bytes of a place are registered under its key.
    fn check_registered(&mut self, places: &Places, id: WorkId, len: usize) {
        let (address, key) = places.registered(id.slot());
        let (start, region) = (address.addr(), self.regions.get(&key));
        if !region.is_some_and(|(_, range)| range.start <= start && start + len <= range.end) {
            self.violation("the device met memory that is not registered");
        }
    }

    pub fn check_ring_is_posted(&mut self, id: Id) {
        let queue_pair = self.sockets[&id].queue_pair.map(|handle| &self.queue_pairs[&handle]);
        if !queue_pair.is_some_and(|ours| {
            ours.is_stopped || ours.receives.len() == ours.buffers.receive_places(true).count()
        }) {
            self.violation("a connect or an accept came before the whole ring was posted");
        }
    }

    pub fn start_queue_pair(&mut self, id: Id, is_server: bool) {
        if let (Some(handle), Some(peer)) = (self.sockets[&id].queue_pair, self.sockets[&id].peer) {
            let ours = self.queue_pair(handle);
            (ours.peer, ours.expected_sequence, ours.may_send) =
                (Some((peer.ip, peer.number)), peer.first_sequence, !is_server);
        }
    }

    pub fn stop_socket(&mut self, id: Id) {
        if let Some(handle) = self.sockets[&id].queue_pair {
            self.stop(handle, status::FLUSHED);
        }
    }

    /// Moves to the error state. The oldest send gets `cause`, and the rest are flushed or, as on
    /// some devices, never heard of again.
    pub fn stop(&mut self, handle: u64, cause: u32) {
        let flushes = self.rng.u8(..4) > 0;
        let ours = self.queue_pair(handle);
        ours.is_stopped = true;
        let sends = take(&mut ours.sends).into_iter().filter(|sent| !sent.is_complete);
        let failed = sends.map(|sent| sent.request.id).chain(take(&mut ours.receives));
        for (position, id) in failed.enumerate() {
            let status = if position == 0 { cause } else { status::FLUSHED };
            if flushes || status != status::FLUSHED {
                self.complete(handle, WorkCompletion { id, outcome: Err(Failure::new(status)) }, 0);
            }
        }
    }

    fn complete(&mut self, handle: u64, completion: WorkCompletion, freed_slots: usize) {
        let queue = self.queue_pairs[&handle].queue;
        let queue = self.queues.get_mut(&queue).expect("a queue outlasts its pairs");
        queue.entries.push_back((completion, handle, freed_slots));
        self.nodes[queue.node].news.add();
        if let Some(channel) = queue.armed.take() {
            crate::os::wakeup::signal(&channel);
        }
        if queue.entries.len() > queue.capacity {
            self.violation("a completion queue overran");
        }
    }

    /// Takes completions from a queue. Nothing else frees a send slot.
    pub fn poll(&mut self, queue: u64, limit: usize, into: &mut Vec<WorkCompletion>) {
        let entries = &mut self.queues.get_mut(&queue).expect("the queue exists").entries;
        let mut has_dangled = false;
        for (completion, handle, freed_slots) in entries.drain(..limit.min(entries.len())) {
            match self.queue_pairs.get_mut(&handle) {
                Some(queue_pair) => queue_pair.send_slots_in_use -= freed_slots,
                None => has_dangled = self.profile.leaves_dangling,
            }
            into.push(completion);
        }
        if has_dangled {
            self.violation("a completion of a destroyed queue pair was polled");
        }
    }

    pub fn post_receive(&mut self, handle: u64, id: WorkId) {
        let ours = self.queue_pair(handle);
        if ours.receives.contains(&id) {
            return self.violation("a receive slot was posted twice");
        }
        ours.receives.push_back(id);
        if let Some(audit) = &mut ours.audit {
            audit.post_receive(id);
        }
        if ours.is_stopped {
            return self.stop(handle, status::FLUSHED);
        }
        // The slot is the device's now, so whoever still reads it gets nonsense.
        // SAFETY: the slot is this long, and the simulation is one thread.
        unsafe { ours.buffers.receives.address(id.slot()).write_bytes(0xdd, 16) };
    }

    /// Posts a one-sided operation. A bind or an invalidation takes effect after a delay, and then completes.
    /// A bind is hurried by any request that is sent behind it.
    pub fn post_operation(&mut self, handle: u64, posting: Posting<'_>) {
        let Posting { id, operation, signalled } = posting;
        let is_bind = matches!(operation, Operation::Bind { .. });
        let key = match operation {
            Operation::Bind { window, loan } => {
                self.queue_pair(handle).binds.bind(window.key, loan);
                window.key
            }
            Operation::Invalidate { window } => window.key,
            Operation::Transfer { .. } | Operation::Probe(_) | Operation::Fence { .. } => {
                let access = Access::of(operation);
                let is_read = access
                    .map_or(matches!(operation, Operation::Probe(_)), |access| access.is_read);
                self.queue_pair(handle).has_transferred = true;
                let request = SendRequest { id, len: None, signalled };
                return self.post(handle, request, access, is_read);
            }
        };
        let earliest = self.now() + self.travel_time();
        let ours = self.queue_pair(handle);
        ours.last_local = ours.last_local.max(earliest);
        let done = ours.last_local;
        self.at(done, move |world| {
            if let Some(ours) = world.queue_pairs.get_mut(&handle).filter(|ours| !ours.is_stopped) {
                ours.windows.take_from(&mut ours.binds, key);
                if !is_bind {
                    ours.windows.invalidate(key);
                }
                if signalled {
                    world.complete(handle, WorkCompletion { id, outcome: Ok(0) }, 0);
                }
            }
        });
    }

    pub fn post_send(&mut self, handle: u64, request: SendRequest) {
        if let Some(len) = request.len.filter(|len| *len > self.profile.inline_bytes) {
            let buffers = self.queue_pair(handle).buffers.clone();
            self.check_registered(&buffers.sends, request.id, len);
        }
        self.post(handle, request, None, false);
    }

    fn post(&mut self, handle: u64, request: SendRequest, access: Option<Access>, is_read: bool) {
        let is_complete = self.profile.is_iwarp && !is_read;
        let ours = self.queue_pair(handle);
        ours.send_slots_in_use += 1;
        ours.windows.take_all_from(&mut ours.binds);
        let (is_complete, bytes) = (is_complete && !ours.is_stopped, ours.read(request, access));
        let audit = ours.audit.as_mut().filter(|_| request.len.is_some() && !ours.is_stopped);
        let audited = audit.map_or(Ok(()), |audit| audit.send(&bytes, ours.receives.len()));
        ours.sends.push_back(Outgoing { request, access, is_complete, bytes });
        let (position, may_send) = (ours.sends.len() - 1, ours.may_send);
        let transfers = if ours.has_transferred { ours.operation_slots } else { 0 };
        let marker = usize::from(ours.is_stopped);
        if ours.send_slots_in_use > ours.buffers.sends.len() + transfers + marker {
            self.violation("a send queue overflowed");
        } else if ours.is_stopped {
            self.stop(handle, status::FLUSHED);
        } else if !may_send {
            self.violation("a send came before the client's first packet");
        } else if let Err(breach) = audited {
            self.violation(breach);
        } else {
            self.transmit_packet(handle, position);
            if position == 0 {
                self.start_timer(handle);
            }
            if is_complete {
                self.finish_send(handle, request);
            }
        }
    }

    /// Ends a request, with a completion if it has asked for one.
    fn finish_send(&mut self, handle: u64, request: SendRequest) {
        let ours = self.queue_pair(handle);
        ours.silent_sends += 1;
        if request.signalled {
            let freed_slots = take(&mut ours.silent_sends);
            self.complete(handle, WorkCompletion { id: request.id, outcome: Ok(0) }, freed_slots);
        }
    }

    /// How many READs and WRITEs have been posted, and not acknowledged.
    pub fn transfers_in_flight(&self) -> usize {
        let sends = self.queue_pairs.values().flat_map(|it| &it.sends);
        sends.filter(|sent| sent.access.is_some()).count()
    }
}
