//! Go-back-N between two queue pairs.
//!
//! A receiver takes only the packet that it expects, and acknowledges all that it has taken. A sender whose
//! oldest request is not acknowledged in time sends all of its requests again.

use std::net::IpAddr;

use super::{Outgoing, QueuePair};
use crate::fabric::Event;
use crate::fabric::rc::{WorkCompletion, status};
use crate::sim::cm::State;
use crate::sim::remote::Access;
use crate::sim::world::World;

const RETRIES: u32 = 7;

/// One transmission of an [`Outgoing`] request.
struct Packet {
    sender: u64,
    sequence: u64,
    /// Whether it takes a receive. If it has no `access` either, it is only acknowledged.
    is_send: bool,
    access: Option<Access>,
    bytes: Vec<u8>,
}

impl World {
    pub(super) fn transmit_packet(&mut self, handle: u64, position: usize) {
        let QueuePair { node, peer, .. } = *self.queue_pair(handle);
        let (ip, number) = peer.expect("it may send");
        let Some(earliest) = self.send_time(node, ip).map(|time| self.now() + time) else { return };
        let is_lost = self.chance(self.faults.packet_loss);
        let ours = self.queue_pair(handle);
        let Outgoing { request, access, ref bytes, .. } = ours.sends[position];
        let (sequence, is_send) = (ours.oldest_sequence + position as u64, request.len.is_some());
        let packet = Packet { sender: handle, sequence, is_send, access, bytes: bytes.clone() };
        ours.last_arrival = ours.last_arrival.max(earliest);
        let arrival = ours.last_arrival;
        // Some virtual fabrics drop a SEND of no bytes.
        if self.is_online(node) && !is_lost && request.len != Some(0) {
            self.at(arrival, move |world| {
                if let Some(target) = world.find_queue_pair(ip, number) {
                    world.on_packet(target, packet);
                }
            });
        }
    }

    fn find_queue_pair(&self, ip: IpAddr, number: u32) -> Option<u64> {
        let handle = *self.nodes[self.reach(ip)?].numbers.get(&number)?;
        let found = &self.queue_pairs[&handle];
        (found.peer.is_some() && !found.is_stopped).then_some(handle)
    }

    pub(super) fn start_timer(&mut self, handle: u64) {
        let delay = self.faults.acknowledgement_delay;
        let QueuePair { oldest_sequence, ack_timeout, .. } = *self.queue_pair(handle);
        self.after(ack_timeout + delay, move |world| {
            let is_waiting = |ours: &&mut QueuePair| {
                ours.oldest_sequence == oldest_sequence && !ours.sends.is_empty()
            };
            let Some(ours) = world.queue_pairs.get_mut(&handle).filter(is_waiting) else { return };
            ours.retries += 1;
            if ours.retries > RETRIES && !world.profile.is_iwarp {
                return world.stop(handle, status::RETRIES_EXCEEDED);
            }
            for position in 0..ours.sends.len() {
                world.transmit_packet(handle, position);
            }
            world.start_timer(handle);
        });
    }

    /// Serves a READ or a WRITE. A READ's bytes wait with its request, and land with the
    /// acknowledgement.
    fn serve(&mut self, handle: u64, access: Access, packet: &Packet) {
        let ours = &self.queue_pairs[&handle];
        let tables = [&ours.windows, &self.nodes[ours.node].lasting_keys];
        let Some(read) = tables.iter().find_map(|keys| keys.serve(access, &packet.bytes)) else {
            self.violation("a READ or a WRITE met no window that allows it");
            return self.stop(handle, status::FLUSHED);
        };
        if let Some(theirs) = self.queue_pairs.get_mut(&packet.sender).filter(|_| access.is_read)
            && let Some(position) = packet.sequence.checked_sub(theirs.oldest_sequence)
            && let Some(sent) = theirs.sends.get_mut(position as usize)
        {
            sent.bytes = read;
        }
    }

    fn on_packet(&mut self, handle: u64, packet: Packet) {
        let ours = self.queue_pair(handle);
        if packet.sequence == ours.expected_sequence {
            ours.expected_sequence += 1;
            if let Some(access) = packet.access {
                self.serve(handle, access, &packet);
            } else if packet.is_send {
                for bytes in self.tamper(packet.bytes) {
                    self.land(handle, bytes);
                }
            }
        }
        let QueuePair { node, peer, expected_sequence, is_stopped, .. } = *self.queue_pair(handle);
        if let Some((ip, number)) =
            peer.filter(|_| !is_stopped && !self.chance(self.faults.packet_loss))
            && let Some(time) = self.send_time(node, ip)
        {
            self.after(time.saturating_add(self.faults.acknowledgement_delay), move |world| {
                if let Some(sender) = world.find_queue_pair(ip, number) {
                    world.on_acknowledgement(sender, expected_sequence);
                }
            });
        }
    }

    fn land(&mut self, handle: u64, bytes: Vec<u8>) {
        let ours = self.queue_pair(handle);
        let Some(id) =
            ours.receives.pop_front().filter(|_| bytes.len() <= ours.buffers.ring.slot_bytes())
        else {
            self.violation("a packet met no receive that it fits");
            return self.stop(handle, status::FLUSHED);
        };
        let buffers = ours.buffers.clone();
        if let Some(Err(breach)) = ours.audit.as_mut().map(|audit| audit.land(&bytes, id)) {
            self.violation(breach);
        }
        self.check_registered(&buffers.receives, id, bytes.len());
        let slot = buffers.receives.address(id.slot());
        // SAFETY: the slot is posted and long enough, and the simulation is one thread.
        unsafe { slot.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        let ours = self.queue_pair(handle);
        let (was_first, socket, node) =
            (!std::mem::replace(&mut ours.may_send, true), ours.socket, ours.node);
        self.complete(handle, WorkCompletion { id, outcome: Ok(bytes.len() as u32) }, 0);
        self.nodes[node].last_packet = bytes;
        if was_first
            && self.faults.raises_comm_est
            && self.sockets[&socket].state == State::ReplySent
        {
            self.raise(socket, Event::DataArrived);
        }
    }

    fn on_acknowledgement(&mut self, handle: u64, next_sequence: u64) {
        let inline_bytes = self.profile.inline_bytes;
        let ours = self.queue_pair(handle);
        let count = next_sequence.wrapping_sub(ours.oldest_sequence);
        if count == 0 || count > ours.sends.len() as u64 {
            return;
        }
        (ours.oldest_sequence, ours.retries) = (next_sequence, 0);
        for _ in 0..count {
            let ours = self.queue_pair(handle);
            let Outgoing { request, access, is_complete, bytes } =
                ours.sends.pop_front().expect("it was counted");
            if is_complete {
                continue;
            }
            let read = access.filter(|access| access.is_read).inspect(|read| read.land(&bytes));
            let was_inline = request.len.is_some_and(|len| len <= inline_bytes);
            let was_changed = read.is_none() && !was_inline && ours.read(request, access) != bytes;
            self.finish_send(handle, request);
            if was_changed {
                self.violation("bytes to send were written while the device had them");
            }
        }
        if !self.queue_pair(handle).sends.is_empty() {
            self.start_timer(handle);
        }
    }

    pub fn inject(&mut self, node: usize, packet: &[u8]) {
        let (ip, numbers) = (self.nodes[node].ip, self.nodes[node].numbers.keys());
        let targets: Vec<_> = numbers.filter_map(|it| self.find_queue_pair(ip, *it)).collect();
        for target in targets {
            self.land(target, packet.to_vec());
        }
    }
}
